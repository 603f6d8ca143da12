"""What the scan knows of preference pairs and of KTO's labels."""

from collections.abc import Callable
from dataclasses import dataclass

from trainguard.core.facts.base import Array, Facts
from trainguard.core.facts.rows import RowFacts
from trainguard.findings import Edit

# From the KTO paper (arXiv 2402.01306): 1 <= (w_D n_D) / (w_U n_U) <= 4/3.
KTO_RATIO = (1.0, 4 / 3)


@dataclass(frozen=True)
class WeightBounds:
    """The (low, high) range for each KTO weight, with the other weight left as it is."""

    desirable: tuple[float, float]
    undesirable: tuple[float, float]
    balanced: bool


@dataclass(frozen=True, kw_only=True, eq=False)
class KtoClassFacts(Facts, when="constructor setup first_rows batch eval_batch check"):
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
class PairFacts(Facts, when="setup first_rows batch eval_batch check"):
    """Both sides of each pair, prompt included, after truncation."""

    chosen: RowFacts
    rejected: RowFacts
    # Of the pairs at these positions, which differ before truncation. None where that cannot be known.
    read_differs_in_full: Callable[[Array], Array | None] = lambda _: None
