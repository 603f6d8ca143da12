"""How a run goes over time: its loss, its eval loss, and whether its predictions depend on the input."""

from __future__ import annotations

from dataclasses import dataclass

from trainguard.core.facts.base import Facts
from trainguard.core.facts.training import Evaluation


@dataclass(frozen=True)
class Stretch:
    """The losses of some steps in a row. `low` is one that four fifths of them reach, and `high` a quarter."""

    first_step: int
    last_step: int
    median: float
    low: float
    high: float


@dataclass(frozen=True, kw_only=True, eq=False)
class CurveFacts(Facts, when="step end doctor"):
    """The training loss: of the first step, and of the first, the best and the latest stretch after it."""

    start: float
    first: Stretch
    best: Stretch
    latest: Stretch
    # The loss of a uniform guess. None where the loss is not known to be a mean cross-entropy.
    guessing: float | None
    # Whether any stretch is a fair sample of the data, and whether even one step is.
    is_shuffled: bool
    has_large_steps: bool
    learning_rate: float | None
    has_adapter: bool
    is_from_a_log: bool
    # The rate before any scheduler changed it, and whether the optimizer was told to maximize.
    given_rate: float | None
    maximizes: bool
    # "lr" where the optimizer does not take its rate from the arguments.
    rate_setting: str = "learning_rate"


@dataclass(frozen=True, kw_only=True, eq=False)
class SpreadFacts(Facts, when="step"):
    """How much the input of a classifier's head differs between rows, as a share of its size."""

    at_start: float
    # Of the latest watched steps, the newest last.
    latest: tuple[float, ...]
    loss_at_start: float
    loss: float
    learning_rate: float | None
    has_adapter: bool
    # "lr" where the optimizer does not take its rate from the arguments.
    rate_setting: str = "learning_rate"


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
