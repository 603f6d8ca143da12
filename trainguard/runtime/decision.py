"""What to do about the hits of one moment: go on, skip this step, or stop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum

from trainguard.findings import Finding
from trainguard.ledger.hits import Hit


class Action(Enum):
    GO = "go"
    SKIP = "skip"
    STOP = "stop"


@dataclass(frozen=True)
class Decision:
    """`reasons` are the hits that forbid going on, the most severe first."""

    action: Action
    reasons: tuple[Hit, ...] = ()


def decide(hits: Sequence[Hit], stops_at: Callable[[Finding], bool], *, can_skip: bool) -> Decision:
    """Every hit counts, also one that the report holds already: a fault is no less harmful the second time."""
    reasons = sorted((hit for hit in hits if stops_at(hit.finding)), key=lambda hit: -hit.finding.severity.weight)
    if not reasons:
        return Decision(Action.GO)
    if can_skip and all(hit.spoils_only_this_step for hit in reasons):
        return Decision(Action.SKIP, tuple(reasons))
    return Decision(Action.STOP, tuple(reasons))
