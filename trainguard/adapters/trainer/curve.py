"""What a trainer's losses have to be read against."""

from __future__ import annotations

import math

import torch

from trainguard.adapters.frameworks import overrides_of
from trainguard.adapters.protocols import Trainer
from trainguard.adapters.rows.setup import Setup
from trainguard.adapters.trainer.parameters import inner_optimizer
from trainguard.adapters.trainer.rates import parameter_groups
from trainguard.adapters.trainer.schedule import length_of
from trainguard.adapters.trainer.splits import has_own_train_loader
from trainguard.facts.base import Task


def loss_of_guessing(setup: Setup) -> float | None:
    """The cross-entropy of a uniform guess. None for regression, and for an objective that is not known."""
    model = setup.model
    if setup.task in (Task.CAUSAL, Task.MASKED, Task.SEQ2SEQ):
        return math.log(model.output_size) if model.output_size else None
    if setup.task is Task.REWARD or model.problem_type == "multi_label_classification":
        return math.log(2)
    has_classes = setup.task in (Task.CLASSES, Task.TAGS) and model.problem_type != "regression"
    return math.log(model.num_labels) if has_classes and model.num_labels and model.num_labels > 1 else None


def shuffles_rows(trainer: Trainer) -> bool:
    """Whether each stretch of steps is a random sample of the train set."""
    dataset, args = trainer.train_dataset, trainer.args
    if isinstance(dataset, torch.utils.data.IterableDataset) or length_of(dataset) is None:
        return False
    is_ordered = (
        getattr(args, "group_by_length", False) or getattr(args, "train_sampling_strategy", "random") != "random"
    )
    return not (is_ordered or has_own_train_loader(trainer) or overrides_of(trainer, "_get_train_sampler"))


def given_rate(trainer: Trainer) -> float | None:
    groups = parameter_groups(trainer)
    # OneCycleLR starts low by design, and names its peak.
    if any("max_lr" in group for group in groups):
        return None
    return max((float(group["initial_lr"]) for group in groups if group.get("initial_lr")), default=None)


def rate_setting(trainer: Trainer) -> str:
    """An optimizer that the user has built ignores `learning_rate`, and has an `lr` of its own."""
    rates = [group.get("initial_lr", group.get("lr")) for group in parameter_groups(trainer)]
    asked = getattr(inner_optimizer(trainer.optimizer), "defaults", {}).get("lr")
    return "learning_rate" if not rates or trainer.args.learning_rate in (asked, *rates) else "lr"


def maximises(trainer: Trainer) -> bool:
    groups = parameter_groups(trainer)
    return bool(groups) and all(group.get("maximize") for group in groups)
