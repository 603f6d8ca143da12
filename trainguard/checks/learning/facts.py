"""How a run goes over time: its loss, its eval loss, and whether its predictions depend on the input."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import median
from typing import Any

from trainguard.core.facts.base import Facts, Origin
from trainguard.core.facts.training import Evaluation

WINDOW_SIZE, _MIN_WINDOW_SIZE = 12, 5


@dataclass(frozen=True)
class OptimizerSettings:
    """What a run that does not learn may have to change. `learning_rate` is the peak."""

    learning_rate: float | None
    has_adapter: bool
    # "lr" where the optimizer does not take its learning rate from the arguments.
    rate_setting: str = "learning_rate"
    # The learning rate before any scheduler changed it.
    initial_lr: float | None = None
    maximize: bool = False


@dataclass(frozen=True)
class LossWindow:
    """The losses of some steps in a row. `low` is one that four fifths of them reach, and `high` a quarter."""

    first_step: int
    last_step: int
    median: float
    low: float
    high: float


@dataclass(frozen=True, kw_only=True, eq=False)
class CurveFacts(Facts, when="step end doctor"):
    """The training loss: of the first step, and of the first, the best and the latest window after it."""

    start: float
    first: LossWindow
    best: LossWindow
    latest: LossWindow
    # The loss of a uniform guess. None where the loss is not known to be a mean cross-entropy.
    guessing: float | None
    # Whether any window is a fair sample of the data, and whether even one step is.
    is_shuffled: bool
    has_large_steps: bool
    optimizer: OptimizerSettings
    is_from_a_log: bool = False


class LossCurve:
    """Keeps the first loss, and the first, the best and the latest window, so its cost does not grow with the run."""

    def __init__(self, window_size: int = WINDOW_SIZE) -> None:
        self._size = window_size
        self._open: list[tuple[int, float]] = []
        self._start: float | None = None
        self._windows: tuple[LossWindow, ...] = ()

    def add(self, step: int, loss: float) -> bool:
        """Return whether this loss completes a window."""
        if self._start is None:
            self._start = loss
            return False
        self._open.append((step, loss))
        return len(self._open) >= self._size and self.close()

    def close(self) -> bool:
        """End the open window. Return False if it is too short to say anything."""
        # A short window is noisier, so only a run that has no full one gets it.
        if len(self._open) < (self._size if self._windows else min(self._size, _MIN_WINDOW_SIZE)):
            return False
        steps, losses = zip(*self._open, strict=True)
        ordered = sorted(losses)
        low, high = ordered[len(losses) // 5], ordered[-max(len(losses) // 4, 2)]
        latest, self._open = LossWindow(steps[0], steps[-1], median(losses), low, high), []
        first, best = self._windows[:2] or (latest, latest)
        self._windows = (first, min(best, latest, key=lambda window: window.median), latest)
        return True

    def facts(self, **about_the_run: Any) -> CurveFacts:
        assert self._start is not None
        first, best, latest = self._windows
        origin = Origin(detail=f"steps {latest.first_step:,} to {latest.last_step:,}")
        return CurveFacts(origin=origin, start=self._start, first=first, best=best, latest=latest, **about_the_run)


@dataclass(frozen=True, kw_only=True, eq=False)
class SpreadFacts(Facts, when="step"):
    """How much the input of a classifier's head differs between rows, as a share of its size."""

    at_start: float
    # Of the latest watched steps, the newest last.
    latest: tuple[float, ...]
    loss_at_start: float
    loss: float
    optimizer: OptimizerSettings


@dataclass(frozen=True, kw_only=True, eq=False)
class EvalCurveFacts(Facts, when="evaluation doctor"):
    """The evaluations of one eval set: at least the best and the latest. `name` is its loss's key in the log."""

    name: str
    evaluations: tuple[Evaluation, ...]
    # Whether the run will go back to its best checkpoint, or stop early, by itself.
    keeps_best: bool
    # Steps that have a checkpoint. Only the best evaluation's is looked for in it.
    saved_steps: tuple[int, ...]
    # The other eval sets whose latest loss is their lowest, by their loss's key.
    others_at_their_best: tuple[str, ...] = ()
