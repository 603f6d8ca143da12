"""Before step 1: whether the evaluations to come will give a loss, the metrics and the best model."""

from __future__ import annotations

from collections.abc import Iterable

from trainguard.adapters import compat
from trainguard.adapters.trainer.evaluation_plan import read_evaluation_plan
from trainguard.facts.base import Facts
from trainguard.facts.evaluation import BestMetricFacts, EvalLabelFacts, GenerationRoomFacts, MetricTrendFacts
from trainguard.runtime.watchers.base import Phase, Watcher


class EvaluationPlan(Watcher):
    """Watchers look in the order of their modules' names, so the datasets have been scanned by now."""

    phase = Phase.SETUP
    gives = (EvalLabelFacts, GenerationRoomFacts, BestMetricFacts, MetricTrendFacts)
    is_occasional = True

    def applies(self) -> bool:
        return compat.evaluates_during_training(self.run.trainer.args) and hasattr(self.run.trainer, "label_names")

    def look(self) -> Iterable[Facts]:
        scanned = [facts for facts in self.run.setup_facts if facts.origin.is_eval]
        return read_evaluation_plan(self.run.trainer, scanned)
