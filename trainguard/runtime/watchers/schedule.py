"""Before step 1: the number of steps and the learning rate."""

from __future__ import annotations

from collections.abc import Iterable

from trainguard.adapters.trainer.schedule import read_schedule
from trainguard.facts.base import Facts
from trainguard.facts.training import ScheduleFacts
from trainguard.runtime.watchers.base import Phase, Watcher


class Schedule(Watcher):
    phase = Phase.SETUP
    gives = (ScheduleFacts,)

    def look(self) -> Iterable[Facts]:
        yield read_schedule(self.run.trainer, self.run.loader, self.run.task)
