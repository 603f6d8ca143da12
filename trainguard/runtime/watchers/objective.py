"""Before step 1: the settings of a preference or online objective, or that the objective is unknown."""

from __future__ import annotations

from collections.abc import Iterable
from typing import cast

from trainguard.adapters.protocols import OnlineTrainer
from trainguard.adapters.trainer.objectives import read_objective, read_sampling
from trainguard.facts.base import Facts, Task, Unavailable
from trainguard.facts.batches import BatchFacts
from trainguard.facts.media_plan import Head
from trainguard.facts.preference import ObjectiveFacts, SamplingFacts
from trainguard.facts.rows import RowFacts
from trainguard.runtime.watchers.base import Phase, Watcher


class PreferenceSettings(Watcher):
    phase = Phase.SETUP
    gives = (ObjectiveFacts,)

    def applies(self) -> bool:
        return self.run.task in (Task.KTO, Task.PAIRS, Task.ONLINE)

    def look(self) -> Iterable[Facts]:
        yield read_objective(self.run.trainer, self.run.task)


class SamplingSettings(Watcher):
    phase = Phase.SETUP
    gives = (SamplingFacts,)

    def applies(self) -> bool:
        return self.run.task is Task.ONLINE

    def look(self) -> Iterable[Facts]:
        yield read_sampling(cast(OnlineTrainer, self.run.trainer))


class UnknownObjective(Watcher):
    """Lists as skipped the checks that a language model would get and this run cannot."""

    phase = Phase.SETUP
    gives = ()

    def applies(self) -> bool:
        return self.run.task is Task.OTHER and self.run.setup.model.media.head is Head.OTHER

    def look(self) -> Iterable[Facts]:
        run = f"{type(self.run.trainer).__name__} on {self.run.setup.model.name}"
        reason = f"the objective of {run} is unknown, so only the generic checks ran"
        yield Unavailable(task=Task.CAUSAL, kinds=(RowFacts, BatchFacts), reason=reason, except_for=Task.OTHER)
