"""What to do about the hits of one moment: go on, skip this step, or stop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum

from trainguard.findings import Finding, Severity
from trainguard.ledger.hits import Hit

_STREAK = 3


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
    # Under fail_on="never" nothing stops the run, and a bad step is still left out on request.
    spoilers = reasons or [hit for hit in hits if hit.finding.severity is Severity.ERROR and hit.spoils_only_this_step]
    if can_skip and spoilers and all(hit.spoils_only_this_step for hit in spoilers):
        return Decision(Action.SKIP, tuple(spoilers))
    return Decision(Action.STOP, tuple(reasons)) if reasons else Decision(Action.GO)


def way_past(step: int | None, skipped_steps: Sequence[int]) -> str:
    """What to do about a bad step, which a resume would only repeat. `step` is None if it cannot be skipped."""
    if step is None:
        return "A resume meets the same batch again, so repair or replace its rows first."
    if list(skipped_steps[-_STREAK:]) == list(range(step - _STREAK, step)):
        return (
            f"The {_STREAK} steps before this one were skipped too, so skipping more will hardly help. "
            "Mend the cause, or resume from an earlier checkpoint with a lower learning rate."
        )
    return (
        "A resume meets the same batch again. Repair its rows, or leave the step out with "
        f"TrainGuard(skip_steps={len(skipped_steps) + 1}) or more."
    )


class StepAbandoned(Exception):
    """Leaves a forward pass that must not go on, in a step that is skipped."""
