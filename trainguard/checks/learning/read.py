"""Follow a run's training loss, its evaluations, and how much a classifier's predictions differ from row to row."""

from __future__ import annotations

import math
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch

from trainguard.checks.learning.facts import Stretch
from trainguard.core.facts.base import Task
from trainguard.hf.model.hooks import Observer, hooked
from trainguard.hf.model.parts import heads_of
from trainguard.hf.protocols import Model, Trainer
from trainguard.hf.trainer.rates import parameter_groups
from trainguard.scan.rows.setup import Setup

STRETCH = 12
_MIN_STRETCH = 5
_MAX_ROWS = 64


class LossCurve:
    """Keeps the first loss and three stretches, so a step costs the same however long the run is."""

    def __init__(self, points_in_a_stretch: int = STRETCH) -> None:
        self._size = points_in_a_stretch
        self._open: list[tuple[int, float]] = []
        self.start: float | None = None
        self.stretches: dict[str, Stretch] = {}

    def add(self, step: int, loss: float) -> bool:
        """Return whether this loss completes a stretch."""
        if self.start is None:
            self.start = loss
            return False
        self._open.append((step, loss))
        return len(self._open) >= self._size and self.close()

    def close(self) -> bool:
        """End the open stretch. Return False if it is too short to say anything."""
        # A short stretch is noisier, so only a run that has no full one gets it.
        if len(self._open) < (self._size if self.stretches else min(self._size, _MIN_STRETCH)):
            return False
        steps, losses = zip(*self._open, strict=True)
        ordered = sorted(losses)
        low, high = ordered[len(losses) // 5], ordered[-max(len(losses) // 4, 2)]
        latest, self._open = Stretch(steps[0], steps[-1], float(np.median(losses)), low, high), []
        best = min(self.stretches.get("best", latest), latest, key=lambda stretch: stretch.median)
        self.stretches = {"first": self.stretches.get("first", latest), "best": best, "latest": latest}
        return True


def loss_of_guessing(setup: Setup) -> float | None:
    """The cross-entropy of a uniform guess. None for regression, and for an objective that is not known."""
    model = setup.model
    if setup.task in (Task.CAUSAL, Task.MASKED, Task.SEQ2SEQ):
        return math.log(model.output_size) if model.output_size else None
    if setup.task is Task.REWARD or model.problem_type == "multi_label_classification":
        return math.log(2)
    has_classes = setup.task in (Task.CLASSES, Task.TAGS) and model.problem_type != "regression"
    return math.log(model.num_labels) if has_classes and model.num_labels and model.num_labels > 1 else None


def given_rate(trainer: Trainer) -> float | None:
    groups = parameter_groups(trainer)
    # OneCycleLR starts low by design, and names its peak.
    if any("max_lr" in group for group in groups):
        return None
    return max((float(group["initial_lr"]) for group in groups if group.get("initial_lr")), default=None)


def maximizes(trainer: Trainer) -> bool:
    groups = parameter_groups(trainer)
    return bool(groups) and all(group.get("maximize") for group in groups)


class HeadInputs:
    """Collects some rows of the head's input, from each pass that it is attached to."""

    def __init__(self, model: Model, task: Task) -> None:
        self._heads = heads_of(model, task)
        self._observer = Observer()
        self._passes: list[Any] = []
        self._latest: Any = None

    @property
    def rows(self) -> int:
        return sum(map(len, self._passes))

    def attach(self, hooks: ExitStack, rows: int | None) -> None:
        """With `rows`, an input of another number of rows is left out."""
        for head in self._heads:
            hooks.enter_context(
                hooked(head.register_forward_pre_hook, self._observer.safely(partial(self._before_head, rows)))
            )
        hooks.callback(self._end_pass)

    def _before_head(self, rows: int | None, _: Any, arguments: tuple[Any, ...]) -> None:
        is_matrix = arguments and type(arguments[0]) is torch.Tensor and arguments[0].ndim in (2, 3)
        if is_matrix and rows in (None, len(arguments[0])):
            features = arguments[0].detach()
            # A head that scores every token is read in the middle of each row.
            features = features[:, features.shape[1] // 2] if features.ndim == 3 else features
            self._latest = features[:_MAX_ROWS].to(torch.float32, copy=True)

    def _end_pass(self) -> None:
        if self._latest is not None:
            self._passes.append(self._latest)
        self._latest = None

    def take_spread(self) -> float | None:
        """The standard deviation between rows, as a share of the values' size. It empties the collection."""
        self._observer.raise_any_failure()
        passes, self._passes = self._passes, []
        # Rows of one pass share their weights, so they are compared among themselves where there are several.
        groups = [one for one in passes if len(one) > 1]
        if passes and not groups:
            groups = [torch.cat(passes)]
        deviation = size = 0.0
        for features in (group.cpu() for group in groups):
            # Dropout zeroes values at random, which is no sign of the input.
            is_kept = features != 0
            kept = is_kept.sum(0)
            mean = features.sum(0) / kept.clamp(min=1)
            weight = (kept > 1) * kept / (kept - 1).clamp(min=1)
            deviation += float((((features - mean) * is_kept).square().sum(0) * weight).sum())
            size += float((features.square().sum(0) * (kept > 1)).sum())
        return float((deviation / size) ** 0.5) if size > 0 else None
