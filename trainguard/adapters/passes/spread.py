"""Measure how much the input of a classifier's head differs from row to row."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from trainguard.adapters.model.hooks import hooked
from trainguard.adapters.passes.head import heads_of
from trainguard.adapters.passes.hooks import Observer
from trainguard.adapters.protocols import Model
from trainguard.facts.base import Task

_MOST_ROWS = 64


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
            self._latest = features[:_MOST_ROWS].to(torch.float32, copy=True)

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
