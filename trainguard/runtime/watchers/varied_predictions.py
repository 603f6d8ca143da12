"""A classifier's first steps, and a few more at growing intervals: whether its predictions depend on the input."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import ExitStack

import numpy as np

from trainguard.adapters.model.parts import peft_configs
from trainguard.adapters.passes.spread import HeadInputs
from trainguard.adapters.trainer.curve import rate_setting
from trainguard.adapters.trainer.parameters import peak_learning_rate
from trainguard.facts.base import Facts, Origin, Task
from trainguard.facts.curve import SpreadFacts
from trainguard.runtime.run import MicroBatch, Run
from trainguard.runtime.watchers.base import Phase, Watcher

_ROWS_IN_A_WATCH = 4
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 6, 512
_WATCHES_KEPT = 3


class VariedPredictions(Watcher):
    phase = Phase.STEP
    gives = (SpreadFacts,)
    why_missing = "the run took too few steps to tell, or the model's head was not found"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.is_occasional = run.task is Task.OTHER
        self._steps_seen = self._next_watch = 0
        self._inputs: HeadInputs | None = None
        self._spreads: list[float] = []
        self._loss_at_start: float | None = None
        # The run's sum and count of losses at each of the latest watches.
        self._totals: list[tuple[float, int]] = []

    def applies(self) -> bool:
        return self.run.task in (Task.CLASSES, Task.TAGS, Task.REWARD, Task.OTHER)

    def watch_pass(self, batch: MicroBatch, hooks: ExitStack) -> None:
        if self._steps_seen < self._next_watch:
            return
        rows = None
        if self.run.task is Task.OTHER:
            # A model of no known kind counts as a classifier if it has one label, and one input to its head, a row.
            labels = batch.inputs.get("labels") if isinstance(batch.inputs, Mapping) else None
            if labels is None or getattr(labels, "ndim", None) != 1:
                return
            rows = len(labels)
        self.run.require_hooks()
        self._inputs = self._inputs or HeadInputs(self.run.trainer.model, self.run.task)
        self._inputs.attach(hooks, rows)

    def look(self) -> Iterable[Facts]:
        run = self.run
        self._steps_seen += 1
        if self._loss_at_start is None:
            self._loss_at_start = run.step_loss
        if self._inputs is None or self._steps_seen <= self._next_watch or 0 < self._inputs.rows < _ROWS_IN_A_WATCH:
            return []
        self._next_watch = self._steps_seen + int(np.clip(self._steps_seen // 4, _SHORTEST_INTERVAL, _LONGEST_INTERVAL))
        if (spread := self._inputs.take_spread()) is None or self._loss_at_start is None:
            return []
        self._spreads.append(spread)
        self._totals = [*self._totals, (run.loss_total, run.losses_counted)][-_WATCHES_KEPT:]
        (total_before, count_before), (total, count) = self._totals[0], self._totals[-1]
        facts = SpreadFacts(
            task=run.task,
            origin=Origin(detail=f"watched steps up to step {run.step:,}"),
            at_start=self._spreads[0],
            latest=tuple(self._spreads[-_WATCHES_KEPT:]),
            loss_at_start=self._loss_at_start,
            loss=(total - total_before) / (count - count_before) if count > count_before else self._loss_at_start,
            learning_rate=peak_learning_rate(run.trainer),
            has_adapter=bool(peft_configs(run.trainer.model)),
            rate_setting=rate_setting(run.trainer),
        )
        return [facts]
