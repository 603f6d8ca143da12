"""Find the settings of a resumed run for which the checkpoint's value is in force, and not the one asked for."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from transformers import TrainingArguments

from trainguard.adapters.model.run_folder import CheckpointFolder
from trainguard.adapters.model.saved_arguments import saved_arguments
from trainguard.adapters.protocols import Trainer
from trainguard.adapters.trainer.parameters import inner_optimizer
from trainguard.adapters.trainer.rates import parameter_groups
from trainguard.adapters.trainer.splits import train_batch_size
from trainguard.facts.resuming import Change

_OF_OPTIMIZER = ("weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")


def overridden_settings(trainer: Trainer, folder: CheckpointFolder) -> tuple[Change, ...]:
    saved = saved_arguments(folder.path, ("learning_rate", *_OF_OPTIMIZER))
    changes = [*_intervals(trainer), *_batch_size(trainer)]
    if folder.has_optimizer_state and (groups := parameter_groups(trainer)):
        changes[:0] = [*_learning_rate(trainer, groups, saved), *_optimizer_settings(trainer.args, groups, saved)]
    return tuple(changes)


def _learning_rate(trainer: Trainer, groups: Sequence[Any], saved: Mapping[str, Any]) -> Iterator[Change]:
    """Loading a state replaces an optimizer's groups, and leaves its defaults as its constructor was given them."""
    optimizer = inner_optimizer(trainer.optimizer)
    scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
    asked = getattr(optimizer, "defaults", {}).get("lr")
    rates = getattr(scheduler, "base_lrs", None) or [group.get("lr") for group in groups]
    if not all(isinstance(rate, float) for rate in (asked, *rates)) or asked in rates:
        return
    earlier = saved.get("learning_rate")
    is_from_arguments = asked == trainer.args.learning_rate
    if is_from_arguments and earlier not in (None, asked) and (earlier in rates or not hasattr(scheduler, "base_lrs")):
        yield Change("learning_rate", earlier, asked)
    # A rate that is the class's own default may never have been asked for. Other schedulers choose their own base.
    elif type(scheduler) is torch.optim.lr_scheduler.LambdaLR and len(set(rates)) == 1:
        default = inspect.signature(type(optimizer)).parameters.get("lr")
        if default is not None and asked != default.default:
            yield Change("learning_rate" if is_from_arguments else "lr", rates[0], asked)


def _optimizer_settings(args: Any, groups: Sequence[Any], saved: Mapping[str, Any]) -> Iterator[Change]:
    betas = [group["betas"] for group in groups if len(group.get("betas") or ()) > 1]
    in_force = {
        # Norms and biases are in a group that never decays.
        "weight_decay": [max(group.get("weight_decay") or 0.0 for group in groups)],
        "adam_beta1": [pair[0] for pair in betas],
        "adam_beta2": [pair[1] for pair in betas],
        "adam_epsilon": [group.get("eps") for group in groups],
    }
    for name, values in in_force.items():
        if name in saved and saved[name] in values and getattr(args, name) not in values:
            yield Change(name, saved[name], getattr(args, name))


def _intervals(trainer: Trainer) -> Iterator[Change]:
    """An interval left at its default was not asked for, and one that is a share moves with the run's length."""
    for kind in ("save", "eval", "logging"):
        name = f"{kind}_steps"
        asked, in_force = getattr(trainer.args, name), getattr(trainer.state, name, None)
        is_used = getattr(trainer.args, f"{kind}_strategy", None) == "steps"
        if is_used and asked and asked >= 1 and asked not in (in_force, getattr(TrainingArguments, name)) and in_force:
            yield Change(name, in_force, asked)


def _batch_size(trainer: Trainer) -> Iterator[Change]:
    """transformers 4 goes on with the checkpoint's."""
    args, in_force = trainer.args, train_batch_size(trainer)
    if (
        in_force != args.train_batch_size
        and in_force == trainer.state.train_batch_size
        and not args.auto_find_batch_size
    ):
        yield Change("per_device_train_batch_size", in_force // max(1, args.n_gpu), args.per_device_train_batch_size)
