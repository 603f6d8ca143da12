"""Confirm a doubtful index at the lookup itself, and stop before the device can assert."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from trainguard.core.facts.base import Facts, Origin
from trainguard.core.facts.batches import LookupFacts
from trainguard.core.hits import Hit
from trainguard.findings import Severity
from trainguard.runtime.batch_rows import among_rows
from trainguard.runtime.judge import Action, Judge, StepAbandoned
from trainguard.scan.rows.batch import Extent

Examine = Callable[[Callable[[], Iterable[Facts]]], list[Hit]]

_OF_TOKENS = ("token-id-out-of-range", "prompt-id-out-of-range")
_OF_POSITIONS = ("position-overflow", "generation-past-positions")


def suspects_among(hits: Iterable[Hit]) -> list[Hit]:
    """The hits that a lookup can confirm."""
    return [hit for hit in hits if hit.finding.code in (*_OF_TOKENS, *_OF_POSITIONS)]


@dataclass
class LookupJudge:
    """Judges the lookups of one batch. A suspect that a lookup confirms becomes the error, since it knows the cause."""

    judge: Judge
    examine: Examine
    origin: Origin
    suspects: Sequence[Hit] = ()
    extents: Mapping[str, Extent] = field(default_factory=dict)
    # For a training batch: its rows, and its step if that can be left out.
    numbers: Iterable[int] = ()
    skippable_step: int | None = None

    def __call__(self, read: Callable[[], LookupFacts]) -> None:
        seen: list[LookupFacts] = []

        def read_in_context() -> list[LookupFacts]:
            lookup = read()
            seen.append(replace(lookup, origin=self.origin, source=self._source_of(lookup)))
            return seen

        if not (found := self.examine(read_in_context)):
            return
        hits = [*self._confirmed_by(seen[0]), *(among_rows(hit, self.numbers) for hit in found)]
        # Inside a forward pass the ranks cannot vote, so only a run of one process can skip from here.
        if self.skippable_step is None or not self.judge.ranks.is_whole_run:
            self.judge.decide_alone(hits)
        elif self.judge.decide(hits, skippable_step=self.skippable_step) is Action.SKIP:
            raise StepAbandoned

    def _source_of(self, lookup: LookupFacts) -> str:
        holders = (name for name, extent in self.extents.items() if lookup.bad_index in (extent.low, extent.high))
        return next(holders, "") if lookup.is_out_of_range else ""

    def _confirmed_by(self, lookup: LookupFacts) -> list[Hit]:
        if lookup.is_input_embeddings or lookup.source == "input_ids":
            codes: tuple[str, ...] = _OF_TOKENS
        else:
            codes = _OF_POSITIONS if lookup.source in ("", "position_ids") else ()
        return [hit.with_finding(severity=Severity.ERROR) for hit in self.suspects if hit.finding.code in codes]
