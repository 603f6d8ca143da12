"""Each step of a preference or RL run: where the policy starts, and how far it has moved."""

from __future__ import annotations

from collections.abc import Iterable

from trainguard.adapters.trainer.drift import (
    ChosenHistory,
    PolicyHistory,
    StepFigures,
    has_reference,
    is_first_training,
    read_reference,
)
from trainguard.facts.base import Facts, Task
from trainguard.facts.drift import ChosenFacts, PolicyFacts
from trainguard.facts.other_models import ReferenceFacts
from trainguard.runtime.run import Run
from trainguard.runtime.watchers.base import Phase, Watcher

_NOT_COMPUTED = "this trainer does not keep the figures for it where the guard looks"


class StartingPoint(Watcher):
    phase = Phase.STEP
    gives = (ReferenceFacts,)
    why_missing = _NOT_COMPUTED

    def applies(self) -> bool:
        run = self.run
        is_compared = run.task in (Task.PAIRS, Task.KTO, Task.ONLINE) and has_reference(run.trainer)
        return is_compared and is_first_training(run.trainer)

    def look(self) -> Iterable[Facts]:
        self.is_done, run = True, self.run
        origin = run.at_step("step {}, before the optimizer step")
        facts = read_reference(run.trainer, StepFigures(run.trainer).read(), run.task, origin)
        return [facts] if facts else []


class ChosenAnswers(Watcher):
    phase = Phase.STEP
    gives = (ChosenFacts,)
    why_missing = _NOT_COMPUTED

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._figures, self._history = StepFigures(run.trainer), ChosenHistory(run.trainer, run.task)

    def applies(self) -> bool:
        return self.run.task in (Task.PAIRS, Task.KTO)

    def look(self) -> Iterable[Facts]:
        batches = [batch.readable for batch in self.run.micro_batches if batch.readable is not None]
        facts = self._history.add(self._figures.read(), batches, self.run.at_step())
        return [facts] if facts else []


class OnlinePolicy(Watcher):
    phase = Phase.STEP
    gives = (PolicyFacts,)
    why_missing = _NOT_COMPUTED

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._figures, self._history = StepFigures(run.trainer), PolicyHistory(run.trainer)

    def applies(self) -> bool:
        return self.run.task is Task.ONLINE

    def look(self) -> Iterable[Facts]:
        facts = self._history.add(self._figures.read(), self.run.at_step())
        return [facts] if facts else []
