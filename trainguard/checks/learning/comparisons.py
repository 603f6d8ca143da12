"""Compare a run's numbers with their start or their baseline, given their noise, and add that up to an outcome."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import median

import numpy as np

from trainguard.core.facts.base import Array
from trainguard.scorecard import Measure, Outcome

_VALUES_KEPT = 256
_VALUES_FOR_NOISE = 32
_PEAK_WINDOW = 7
# In standard errors: a gain that is no chance, and one that may well be.
CLEAR, IN_DOUBT = 3.0, 2.0


class Series:
    """A number for each step. Only the first and the latest are kept, so its cost does not grow with the run."""

    def __init__(self) -> None:
        self.count = 0
        # The highest median of some steps in a row.
        self.peak = -math.inf
        self._first: list[float] = []
        self._latest: deque[float] = deque(maxlen=_VALUES_KEPT)

    def add(self, value: float) -> None:
        self.count += 1
        self._latest.append(value)
        if len(self._first) < _VALUES_KEPT:
            self._first.append(value)
        # The median cannot rise unless the value that joins it is higher.
        if self.count >= _PEAK_WINDOW and value > self.peak:
            self.peak = max(self.peak, median(islice(reversed(self._latest), _PEAK_WINDOW)))

    def level(self, name: str, *, is_share: bool = False) -> Measure:
        """The mean of the last quarter of the values."""
        latest = np.array(self._latest)
        size = int(np.clip(self.count // 4, 1, len(latest)))
        noise = _jitter(latest[-max(size, _VALUES_FOR_NOISE) :]) / math.sqrt(size)
        return Measure(name, float(latest[-size:].mean()), noise=noise, is_share=is_share)

    def change(self, name: str, *, is_share: bool = False) -> Measure:
        """The same with its start: the fewest first values that differ clearly from it, or else the first quarter.

        A loss may fall within a few steps, so a longer window would hide where it began.
        """
        end, first = self.level(name, is_share=is_share), np.array(self._first)
        longest = int(np.clip(self.count // 4, 1, len(first)))
        for size in (*(size for size in (2, 4, 8, 16, 32, 64) if size < longest), longest):
            start = float(first[:size].mean())
            noise = math.hypot(end.noise or 0, _jitter(first[: max(size, _VALUES_FOR_NOISE)]) / math.sqrt(size))
            if abs(start - end.end) > (CLEAR + 1) * noise:
                break
        return replace(end, start=start, noise=noise)


def _jitter(values: Array) -> float:
    """The standard deviation of a value, taken from its neighbors, so that a trend is not counted as noise."""
    return float(np.sqrt(np.mean(np.diff(values) ** 2) / 2)) if len(values) > 1 else 0.0


@dataclass(frozen=True)
class Comparison:
    """How much better a measure ends than its baseline or its start.

    A gain under `least` is none, and one under `useful` is little.
    """

    measure: Measure
    gain: float
    least: float
    useful: float
    # False where standing still would prove nothing: the start was not seen, or the later rows may be harder.
    can_fail: bool = True

    @property
    def is_better(self) -> bool:
        return self.gain > max(CLEAR * self._noise, self.least)

    @property
    def is_no_better(self) -> bool:
        """Whether no gain shows, and the noise is too small to hide a useful one."""
        margin = IN_DOUBT * self._noise
        return self.can_fail and self.gain <= max(margin, self.least) and self.gain + margin <= 2 * self.useful

    @property
    def is_worse_than_start(self) -> bool:
        start = self.measure.start
        return (
            start is not None and self.gain < 0 and self.measure.end - start > max(CLEAR * self._noise, 2 * self.useful)
        )

    @property
    def _noise(self) -> float:
        return self.measure.noise or 0.0


def fall_of(loss: Measure, *, can_fail: bool) -> Comparison:
    """A loss against its start. Continued pretraining gains under a percent, and that is learning too."""
    assert loss.start is not None
    return Comparison(loss, loss.start - loss.end, 0.003 * abs(loss.start), 0.05 * abs(loss.start), can_fail)


def below_baseline(loss: Measure, *, can_fail: bool = True) -> Comparison:
    assert loss.baseline is not None
    return Comparison(loss, loss.baseline - loss.end, 0.02 * loss.baseline, 0.1 * loss.baseline, can_fail)


def above_baseline(share: Measure, *, can_fail: bool = True) -> Comparison:
    assert share.baseline is not None
    room = 1 - share.baseline
    return Comparison(share, share.end - share.baseline, 0.05 * room, 0.2 * room, can_fail)


def outcome_of(comparisons: Sequence[Comparison]) -> Outcome:
    """One gain is enough. To have learned nothing, some measure must show that, and no other may hint at a gain."""
    if better := [comparison for comparison in comparisons if comparison.is_better]:
        return Outcome.LEARNED if any(found.gain >= found.useful for found in better) else Outcome.LITTLE
    failed = [comparison for comparison in comparisons if comparison.is_no_better]
    has_hope = any(found.gain > max(IN_DOUBT * (found.measure.noise or 0), found.least) for found in comparisons)
    if not failed or has_hope:
        return Outcome.UNCLEAR
    return Outcome.WORSE if all(found.is_worse_than_start for found in failed) else Outcome.NOTHING


def outcome_of_run(
    train: Sequence[Comparison], held_out: Sequence[Sequence[Comparison]], *, has_baseline: bool
) -> tuple[Outcome, Sequence[Comparison]]:
    """The outcome, and the comparisons that it rests on. The eval sets decide where they can.

    Without a baseline an eval set is held against its first evaluation, which may have come after most of the gain.
    """
    on_train_rows, outcomes = outcome_of(train), [(outcome_of(group), group) for group in held_out if group]
    for gain in (Outcome.LEARNED, Outcome.LITTLE):
        if found := next((found for found in outcomes if found[0] is gain), None):
            is_late = gain is Outcome.LITTLE and on_train_rows is Outcome.LEARNED and not has_baseline
            return (on_train_rows, train) if is_late else found
    if outcomes and all(outcome is not Outcome.UNCLEAR for outcome, _ in outcomes):
        return outcomes[0]
    for _, (first, *others) in outcomes:
        is_comparable = has_baseline and on_train_rows is Outcome.LEARNED and first.measure.baseline is not None
        # Had the gain on the train rows carried over, it would show.
        is_left_behind = is_comparable and first.gain + IN_DOUBT * (first.measure.noise or 0) < train[0].gain / 2
        if is_left_behind or (first.is_worse_than_start and on_train_rows is Outcome.LEARNED):
            return Outcome.UNCLEAR, [first, *others]
    return on_train_rows, train
