"""What can be scored with no model, or with a cheap one: class priors, the mean, and naive Bayes on token ids."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from trainguard.checks.learning.comparisons import Comparison, above_baseline, below_baseline
from trainguard.core.facts.base import Array
from trainguard.core.facts.rows import Table
from trainguard.scorecard import Measure

_MIN_ROWS = 32
# With fewer rows for each class, the rows' own priors flatter the baseline.
_ROWS_A_CLASS = 8
_MAX_CLASSES = 64


@dataclass(frozen=True, eq=False)
class Scores(Table):
    """For each row or token: its target, the model's prediction and its loss. A prediction that was not seen is NaN.

    A class is a whole number. A score, or a row of several labels, is a vector of floats.
    """

    targets: Array
    predicted: Array
    losses: Array

    @property
    def has_classes(self) -> bool:
        return self.targets.ndim == 1

    @property
    def has_predictions(self) -> bool:
        return bool(np.isfinite(self.predicted).all())


def score_comparisons(scores: Scores, prefix: str, *, is_multi_label: bool) -> list[Comparison]:
    """The loss against that of the priors or the mean, and for classes the accuracy against the majority."""
    guessed = _losses_of_guessing(scores, is_multi_label=is_multi_label)
    loss = Measure(
        f"{prefix} loss",
        float(scores.losses.mean()),
        baseline=float(guessed.mean()),
        baseline_name="guessing",
        noise=_standard_error(guessed - scores.losses),
    )
    if not scores.has_classes:
        return [below_baseline(loss, can_fail=len(guessed) >= _MIN_ROWS)]
    classes, counts = np.unique(scores.targets, return_counts=True)
    has_enough_rows = len(guessed) >= max(_MIN_ROWS, _ROWS_A_CLASS * len(classes))
    # A rare class may be missing from these rows by chance, and then the priors cannot be beaten.
    can_fail = has_enough_rows and len(guessed) - counts.max() >= _ROWS_A_CLASS
    comparisons = [below_baseline(loss, can_fail=can_fail)]
    if scores.has_predictions:
        is_right = scores.predicted == scores.targets
        comparisons.append(above_baseline(_accuracy(f"{prefix} accuracy", is_right, scores.targets), can_fail=False))
        # Class weights trade the accuracy and the plain loss for this.
        if can_fail and counts.max() > 2 * counts.min():
            balanced = _balanced_accuracy(f"{prefix} balanced accuracy", is_right, scores.targets)
            comparisons.append(above_baseline(balanced, can_fail=False))
    return comparisons


def correlation(scores: Scores, prefix: str) -> Comparison:
    """Of the predictions with scores or labels, which holds under any loss, however it scales or shifts them."""
    targets, predicted = (values - values.mean(0) for values in (scores.targets, scores.predicted))
    size = math.sqrt(np.square(targets).sum() * np.square(predicted).sum())
    value = float((targets * predicted).sum() / size) if size else 0.0
    measure = Measure(f"{prefix} correlation", value, None, 0.0, "guessing", 1 / math.sqrt(len(targets)))
    return Comparison(measure, value, 0.05, 0.3, can_fail=len(targets) >= _MIN_ROWS)


def _losses_of_guessing(scores: Scores, *, is_multi_label: bool) -> Array:
    targets = scores.targets
    if scores.has_classes:
        _, classes, counts = np.unique(targets, return_inverse=True, return_counts=True)
        return np.asarray(np.log(len(targets) / counts[classes]))
    if not is_multi_label:
        return np.asarray(np.square(targets - targets.mean(0)).mean(1))
    priors = targets.mean(0).clip(1e-6, 1 - 1e-6)
    return np.asarray(-(targets * np.log(priors) + (1 - targets) * np.log1p(-priors)).mean(1))


def _standard_error(values: Array) -> float:
    return float(values.std() / math.sqrt(max(len(values) - 1, 1)))


def _accuracy(name: str, is_right: Array, targets: Array) -> Measure:
    majority = np.unique(targets, return_counts=True)[1].max() / len(targets)
    noise = math.sqrt(majority * (1 - majority) / len(targets))
    return Measure(name, float(is_right.mean()), None, float(majority), "majority", noise, is_share=True)


def _balanced_accuracy(name: str, is_right: Array, targets: Array) -> Measure:
    _, classes, counts = np.unique(targets, return_inverse=True, return_counts=True)
    recalls, chance = np.bincount(classes, is_right) / counts, 1 / len(counts)
    noise = math.sqrt((chance * (1 - chance) / counts).sum()) / len(counts)
    return Measure(name, float(recalls.mean()), None, chance, "chance", noise, is_share=True)


def never_predicted(scores: Scores) -> dict[int, int]:
    """The classes, or the labels of a multi-label task, that are never predicted; each with its number of targets.

    Dropout lets a few predictions through in training, so under a twentieth of that number counts as never.
    """
    if scores.has_classes:
        names, targets = np.unique(scores.targets, return_counts=True)
        predicted = np.bincount(scores.predicted.astype(int), minlength=names.max() + 1)[names]
    else:
        targets, predicted = (scores.targets > 0.5).sum(0), (scores.predicted > 0).sum(0)
        names = np.arange(len(targets))
    is_missing = 20 * predicted < targets
    return dict(zip(names[is_missing].tolist(), targets[is_missing].tolist(), strict=True))


def entropy_of(values: Sequence[Hashable]) -> float:
    shares = np.array(list(Counter(values).values())) / len(values)
    return float(-(shares * np.log(shares)).sum())


class NaiveBayes:
    """Predicts a row's class from which token ids it holds."""

    def __init__(self, rows: Sequence[Array], classes: Array) -> None:
        self._classes, numbers = np.unique(classes, return_inverse=True)
        rows = [np.unique(row) for row in rows]
        self._ids, columns = np.unique(np.concatenate(rows), return_inverse=True)
        counts = np.ones((len(self._classes), len(self._ids)))
        np.add.at(counts, (np.repeat(numbers, [len(row) for row in rows]), columns), 1)
        self._log_likelihoods = np.log(counts / counts.sum(1, keepdims=True))
        self._log_priors = np.log(np.bincount(numbers))

    @staticmethod
    def can_fit(rows: Sequence[Array], classes: Array) -> bool:
        count = len(np.unique(classes))
        has_enough_rows = len(rows) >= max(_MIN_ROWS, _ROWS_A_CLASS * count)
        return has_enough_rows and 1 < count <= _MAX_CLASSES and any(map(len, rows))

    def predict(self, rows: Sequence[Array], *, with_priors: bool = True) -> Array:
        columns = (np.intersect1d(self._ids, row, return_indices=True)[1] for row in rows)
        scores = [with_priors * self._log_priors + self._log_likelihoods[:, known].sum(1) for known in columns]
        return np.asarray(self._classes[np.argmax(scores, axis=1)])


def predictability(rows: Sequence[Array], classes: Array) -> Comparison | None:
    """The accuracy of naive Bayes against the majority. Each half of the rows is predicted from the other."""
    halves = [(rows[first::2], classes[first::2]) for first in (0, 1)]
    if not all(NaiveBayes.can_fit(*half) for half in halves):
        return None
    counts, predicted = np.bincount(classes), np.empty_like(classes)
    # A rare class is seldom the likeliest, however well its words give it away.
    is_even = counts.max() <= 2 * counts[counts > 0].min()
    for first, (held_out, _) in enumerate(halves):
        predicted[first::2] = NaiveBayes(*halves[1 - first]).predict(held_out, with_priors=is_even)
    name, score = ("accuracy", _accuracy) if is_even else ("balanced accuracy", _balanced_accuracy)
    return above_baseline(score(name, predicted == classes, classes))


def best_renumbering(targets: Array, predicted: Array) -> tuple[dict[int, int], Comparison, Measure]:
    """The class that each target stands for in the predictions; the accuracy with those, and without.

    Classes are paired greedily, the pair with the most rows first.
    """
    renumbering: dict[int, int] = {}
    pairs = Counter(zip(targets.tolist(), predicted.astype(int).tolist(), strict=True))
    for (target, prediction), _ in pairs.most_common():
        if target not in renumbering and prediction not in renumbering.values():
            renumbering[target] = prediction
    renumbered = np.array([renumbering.get(target, -1) for target in targets.tolist()])
    as_it_is = _accuracy("accuracy", predicted == targets, targets)
    return renumbering, above_baseline(replace(as_it_is, end=float((predicted == renumbered).mean()))), as_it_is
