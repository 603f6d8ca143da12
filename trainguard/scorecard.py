"""What a run learned: a few measures, each against its baseline."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum

TRAIN_LOSS = "train loss"


class Outcome(str, Enum):
    """What the measures of a run add up to."""

    LEARNED = "learned"
    LITTLE = "learned little"
    NOTHING = "learned nothing"
    WORSE = "got worse"
    # The run is long enough, and its measures are too noisy, or their baseline is not known.
    UNCLEAR = "no clear change"
    TOO_SHORT = "too short to tell"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class Measure:
    """One number about a run, such as its eval loss. What is not known of it is None."""

    name: str
    end: float
    start: float | None = None
    # What a model that knows nothing would score, and the name for that, such as "guessing".
    baseline: float | None = None
    baseline_name: str = ""
    # The standard error of the comparison: of the end with the baseline, or else with the start.
    noise: float | None = None
    is_share: bool = False
    # Whether the outcome rests on it.
    is_decisive: bool = False
    # Whether its name may hold some of the user's data, as that of a metric for one class does.
    is_private: bool = False

    def __str__(self) -> str:
        start = "" if self.start is None else f"{self.format(self.start)} → "
        baseline = "" if self.baseline is None else f" ({self.baseline_name}: {self.format(self.baseline)})"
        return f"{self.name} {start}{self.format(self.end)}{baseline}"

    def format(self, value: float | None) -> str:
        """One of its numbers, as it is shown."""
        if value is None:
            return ""
        if self.is_share:
            return f"{value:.2%}" if 0 < value < 0.01 else f"{value:.0%}"
        if abs(value) >= 100:
            return f"{value:,.0f}" if abs(value) < 1e6 else f"{value:.3g}"
        return f"{value:.2g}" if 0 < abs(value) < 0.01 else f"{value:.2f}"


@dataclass(frozen=True)
class Scorecard:
    """The outcome of a run after `step` steps, and its measures. `scorecard["eval loss"]` finds one by its name."""

    outcome: Outcome
    step: int
    measures: tuple[Measure, ...] = ()

    def get(self, name: str) -> Measure | None:
        return next((measure for measure in self.measures if measure.name == name), None)

    def __getitem__(self, name: str) -> Measure:
        if (measure := self.get(name)) is None:
            raise KeyError(f"{name!r} is not among {[measure.name for measure in self.measures]}")
        return measure

    def without_excerpts(self) -> Scorecard:
        return replace(self, measures=tuple(measure for measure in self.measures if not measure.is_private))

    @property
    def evidence(self) -> str:
        """The decisive measures, in words."""
        return ", ".join(str(measure) for measure in self.measures if measure.is_decisive)

    def __str__(self) -> str:
        return f"{self.outcome}: {self.evidence}" if self.evidence else str(self.outcome)
