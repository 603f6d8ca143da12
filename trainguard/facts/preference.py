"""What is known of preference and reinforcement-learning runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from trainguard.edits import Edit
from trainguard.facts.base import Array, Facts
from trainguard.facts.rows import RowFacts

# From the KTO paper (arXiv 2402.01306): 1 <= (w_D n_D) / (w_U n_U) <= 4/3.
KTO_RATIO = (1.0, 4 / 3)


@dataclass(frozen=True)
class WeightBounds:
    """The (low, high) range for each KTO weight, with the other weight left as it is."""

    desirable: tuple[float, float]
    undesirable: tuple[float, float]
    balanced: bool


@dataclass(frozen=True, kw_only=True, eq=False)
class KtoClassFacts(Facts):
    """KTO's class counts and weights. `given` is the pair of counts before preparation dropped rows."""

    desirable: int
    undesirable: int
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0
    given: tuple[int, int] | None = None
    max_length: int | None = None
    is_final: bool = False
    rows: RowFacts | None = None
    is_desirable: Array | None = None

    @property
    def total(self) -> int:
        return self.desirable + self.undesirable

    @property
    def has_two_sides(self) -> bool:
        """Whether both classes reach the loss, without which there is no ratio and no bounds."""
        return min(self.desirable * self.desirable_weight, self.undesirable * self.undesirable_weight) > 0

    @property
    def ratio(self) -> float:
        return (self.desirable_weight * self.desirable) / (self.undesirable_weight * self.undesirable)

    @property
    def bounds(self) -> WeightBounds:
        low, high = KTO_RATIO
        even_desirable = self.undesirable_weight * self.undesirable / self.desirable
        even_undesirable = self.desirable_weight * self.desirable / self.undesirable
        return WeightBounds(
            desirable=(even_desirable * low, even_desirable * high),
            undesirable=(even_undesirable / high, even_undesirable / low),
            balanced=low * (1 - 1e-9) <= self.ratio <= high * (1 + 1e-9),
        )

    @property
    def remedy(self) -> Edit:
        """The lighter class's weight, raised to the middle of its range."""
        if self.ratio < KTO_RATIO[0]:
            return Edit("desirable_weight", float(f"{sum(self.bounds.desirable) / 2:.3g}"))
        return Edit("undesirable_weight", float(f"{sum(self.bounds.undesirable) / 2:.3g}"))


@dataclass(frozen=True, kw_only=True, eq=False)
class PairFacts(Facts):
    """Both sides of each pair, prompt included, after truncation."""

    chosen: RowFacts
    rejected: RowFacts
    # Of the pairs at these positions, which differ before truncation. None where that cannot be known.
    read_differs_in_full: Callable[[Array], Array | None] = lambda _: None


@dataclass(frozen=True, kw_only=True, eq=False)
class ObjectiveFacts(Facts):
    """The settings of a preference loss."""

    trainer: str
    beta: float | None = None
    loss_types: tuple[str, ...] = ()
    # Trainable tensors that the reference model holds too.
    shared_with_reference: tuple[str, ...] = ()
    has_adapter: bool = False
    # Names the code that may give these settings another meaning, if there is any.
    own_loss: str = ""


@dataclass(frozen=True, kw_only=True, eq=False)
class SamplingFacts(Facts):
    """The settings of an online trainer. `unmatched` maps a reward function to arguments that nothing supplies."""

    prompts: int | None
    prompts_per_batch: int
    generations: int
    # The setting that makes sampling greedy: as it is, and as it should be.
    greedy_setting: tuple[Edit, Edit] | None = None
    columns: tuple[str, ...] = ()
    removed_columns: tuple[str, ...] = ()
    unmatched: Mapping[str, tuple[str, ...]] | None = None
    # Names the code that may sample in another way or supply more arguments, if there is any.
    own_rollouts: str = ""


@dataclass(frozen=True)
class RewardHistory:
    """What one reward function has returned so far."""

    name: str
    weight: float = 1.0
    scored: int = 0
    has_varied: bool = False
    last_value: float = 0.0
    highest: float = -math.inf
    lowest: float = math.inf
    # The first few different scores.
    values: frozenset[float] = frozenset()
    # Whether it may give less than 0. That runs the function, so it is asked only of one that has always given 0.
    read_may_be_penalty: Callable[[], bool] = lambda: True


@dataclass(frozen=True, kw_only=True, eq=False)
class RolloutFacts(Facts):
    """All rounds of generation so far. A streak counts the groups in the latest unbroken run of such rounds."""

    rewards: tuple[RewardHistory, ...]
    rounds: int = 0
    groups: int = 0
    prompts: int | None = None
    flat_streak: int = 0
    flat_rounds: int = 0
    clone_streak: int = 0
    # The range of the total reward in all rounds, and its lowest in the flat streak.
    highest_total: float = -math.inf
    lowest_total: float = math.inf
    lowest_in_streak: float = math.inf
    completions: int = 0
    cut_off: int = 0
    max_completion_length: int | None = None
    masks_truncated: bool = False
    chat_completions: bool = False
    example: str = ""
    is_last: bool = False
