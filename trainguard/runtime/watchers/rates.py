"""The learning rate: as its schedule foretells it before step 1, and as each step applies it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from trainguard.adapters.trainer.rates import RateHistory, forecast_rate
from trainguard.adapters.trainer.schedule import read_schedule
from trainguard.facts.base import Facts, Origin
from trainguard.facts.updates import RateFacts
from trainguard.runtime.run import Run
from trainguard.runtime.watchers.base import Phase, Watcher


class PlannedRate(Watcher):
    phase = Phase.SETUP
    gives = (RateFacts,)
    # A schedule that cannot be foreseen is measured as the run goes.
    is_occasional = True

    def look(self) -> Iterable[Facts]:
        run = self.run
        planned_steps = read_schedule(run.trainer, run.loader, run.task).total_steps
        if planned_steps and (forecast := forecast_rate(run.trainer, planned_steps, run.task)):
            yield forecast


class AppliedRate(Watcher):
    phase = Phase.STEP
    gives = (RateFacts,)
    why_missing = "the optimizer sets its own learning rate, or keeps it on the device"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._history = RateHistory(run.trainer, run.task)
        self._is_known = False

    def look(self) -> Iterable[Facts]:
        was_known, self._is_known = self._is_known, self._history.add(self.run.step)
        # One step at a rate above 0 says the same as the one before it.
        is_news = self._is_known and (self._history.idle_steps or not was_known)
        return [self._history.facts(self.run.at_step())] if is_news else []

    def finish(self) -> Iterable[Facts]:
        if self._is_known:
            yield replace(self._history.facts(Origin(detail="the whole run")), is_last=True)
