"""Before step 1: what is trainable, and what the optimizer will do to it."""

from __future__ import annotations

from collections.abc import Iterable

from trainguard.adapters.trainer.parameters import read_parameters
from trainguard.facts.base import Facts
from trainguard.facts.training import ParameterFacts
from trainguard.runtime.watchers.base import Phase, Watcher


class Parameters(Watcher):
    phase = Phase.SETUP
    gives = (ParameterFacts,)

    def look(self) -> Iterable[Facts]:
        yield read_parameters(self.run.trainer, self.run.task, is_prepared=self.run.loader is not None)
