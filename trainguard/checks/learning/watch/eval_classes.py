"""Before step 1: predict each eval set's classes with a cheap model of the train set."""

from collections.abc import Iterable

import numpy as np

from trainguard.checks.learning.baselines import NaiveBayes, Scores
from trainguard.checks.learning.facts import ClassPredictionFacts
from trainguard.core.facts.base import Array, Facts, Origin, Task
from trainguard.core.facts.batches import TargetFacts
from trainguard.core.facts.rows import RowFacts
from trainguard.runtime.watcher import Phase, Watcher
from trainguard.scan.splits import TRAIN

_TRAIN_ROWS, _EVAL_ROWS = 256, 128


class EvalClasses(Watcher):
    phase = Phase.SETUP
    gives = (ClassPredictionFacts,)
    # Where this cannot look, the model's own predictions are judged at the first evaluation.
    is_occasional = True

    def applies(self) -> bool:
        return self.run.task is Task.CLASSES

    def look(self) -> Iterable[Facts]:
        scanned = [facts for facts in self.run.setup_facts if not facts.origin.scope.is_batch]
        rows = {facts.origin.split: facts for facts in scanned if isinstance(facts, RowFacts)}
        labeled = {
            facts.origin.split: facts
            for facts in scanned
            if isinstance(facts, TargetFacts) and _are_classes_of(facts, rows.get(facts.origin.split))
        }
        if len(labeled) < 2 or TRAIN not in labeled:
            return
        train = _sample(rows[TRAIN], labeled.pop(TRAIN), _TRAIN_ROWS)
        if not NaiveBayes.can_fit(*train):
            return
        model = NaiveBayes(*train)
        for split, targets in labeled.items():
            ids, classes = _sample(rows[split], targets, _EVAL_ROWS)
            if len(classes):
                scores = Scores(classes, model.predict(ids), np.zeros(len(classes)))
                predictor = "naive Bayes on the train set's tokens"
                yield ClassPredictionFacts(
                    task=Task.CLASSES,
                    origin=Origin(detail=f"{split}, before step 1"),
                    predictor=predictor,
                    scores=scores,
                )


def _are_classes_of(targets: TargetFacts, rows: RowFacts | None) -> bool:
    has_classes = targets.kind == "int" and targets.values.ndim == 1
    return has_classes and rows is not None and np.array_equal(rows.numbers, targets.numbers)


def _sample(rows: RowFacts, targets: TargetFacts, count: int) -> tuple[list[Array], Array]:
    labeled = np.flatnonzero((targets.values >= 0) & ~targets.missing)
    # Evenly spaced rows may all have one class, where the classes take turns.
    chosen = np.random.default_rng(0).permutation(labeled)[:count]
    return [rows.fetch(int(index)).without_padding().ids.values for index in chosen], targets.values[chosen]
