"""Assemble scanned rows into facts, in the same way for a dataset, a sample and one batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from trainguard.adapters.rows.batch import Collated
from trainguard.adapters.rows.scanner import Scanner
from trainguard.adapters.rows.targets import Targets
from trainguard.facts.base import Array, Facts, Origin, Task
from trainguard.facts.batches import BatchFacts, TargetFacts
from trainguard.facts.model import ModelFacts, TokenizerFacts
from trainguard.facts.preference import KtoClassFacts, PairFacts
from trainguard.facts.ragged import Sequences
from trainguard.facts.rows import RowCounts, RowDetail, RowFacts, Truncation


@dataclass(frozen=True, eq=False)
class ScannedSide:
    counts: RowCounts
    read_detail: Callable[[], RowDetail]
    fetch: Callable[[int], Sequences]
    has_labels: bool

    def take(self, at: Array) -> ScannedSide:
        return ScannedSide(
            self.counts.take(at), lambda: self.read_detail().take(at), lambda row: self.fetch(at[row]), self.has_labels
        )


@dataclass(frozen=True, eq=False)
class Setup:
    """What stays the same for every row of a run."""

    task: Task
    model: ModelFacts
    tokenizer: TokenizerFacts | None = None
    # The tokenizer object, to tokenise text again when a length has to be explained.
    live_tokenizer: Any = None
    truncation: Truncation = field(default_factory=Truncation)
    text_field: str = "text"
    kto_weights: tuple[float, float] = (1.0, 1.0)
    kto_needs_bool: bool = False

    @cached_property
    def scanner(self) -> Scanner:
        return Scanner(self.task, self.model, self.tokenizer)

    @property
    def data_kinds(self) -> tuple[type[Facts], ...]:
        """The facts that rows give under this objective."""
        more: dict[Task, tuple[type[Facts], ...]] = {
            Task.CLASSES: (TargetFacts,),
            Task.KTO: (TargetFacts, KtoClassFacts),
            Task.PAIRS: (PairFacts,),
            Task.REWARD: (PairFacts,),
        }
        return (RowFacts, *more.get(self.task, ()))

    def of_batch(self, batch: Collated, origin: Origin, numbers: Array | None = None, **extras: Any) -> list[Facts]:
        numbers = np.arange(len(batch)) if numbers is None or len(numbers) != len(batch) else numbers
        return self.assemble(origin, [self.scan(side) for side in batch.sides], batch.targets, numbers, **extras)

    def make_up(self, batch: Collated, origin: Origin, **extras: Any) -> BatchFacts:
        return BatchFacts(
            task=self.task, origin=origin, model=self.model, keys=batch.keys, **{**batch.make_up, **extras}
        )

    def scan(self, sequences: Sequences) -> ScannedSide:
        scan = self.scanner.scan(sequences)
        return ScannedSide(
            scan.counts, lambda: scan.detail, lambda row: sequences.take(np.array([row])), sequences.labels is not None
        )

    def assemble(
        self,
        origin: Origin,
        sides: Sequence[ScannedSide],
        targets: Targets | None,
        numbers: Array,
        read_differs_in_full: Callable[[Array], Array | None] = lambda _: None,
        **extras: Any,
    ) -> list[Facts]:
        """`extras` are further fields of RowFacts, whose functions take positions among `numbers`."""
        facts: list[Facts] = []
        each = [self.rows(origin, side, numbers, **extras) for side in sides]
        if len(each) == 2:
            facts.append(_both(each[0], each[1]))
            facts.append(
                PairFacts(
                    task=self.task,
                    origin=origin,
                    chosen=each[0],
                    rejected=each[1],
                    read_differs_in_full=read_differs_in_full,
                )
            )
        else:
            facts += each
        if targets is not None and len(targets.values):
            same_rows = len(targets.values) == len(numbers)
            facts += self.of_targets(
                origin,
                targets,
                numbers if same_rows else np.arange(len(targets.values)),
                each[0] if each and same_rows else None,
            )
        return facts

    def of_targets(self, origin: Origin, targets: Targets, numbers: Array, rows: RowFacts | None = None) -> list[Facts]:
        facts: list[Facts] = [
            TargetFacts(
                task=self.task,
                origin=origin,
                model=replace(self.model, num_labels=self.model.num_labels or targets.choices),
                column=targets.column,
                kind=targets.kind,
                values=targets.values,
                missing=targets.missing,
                numbers=numbers,
                needs_bool=self.kto_needs_bool,
            )
        ]
        if self.task is Task.KTO and targets.kind != "text" and not origin.scope.is_batch:
            is_desirable = targets.values.astype(bool)
            facts.append(
                KtoClassFacts(
                    task=self.task,
                    origin=origin,
                    desirable=int(is_desirable.sum()),
                    undesirable=int((~is_desirable).sum()),
                    desirable_weight=self.kto_weights[0],
                    undesirable_weight=self.kto_weights[1],
                    max_length=self.truncation.max_length,
                    rows=rows,
                    is_desirable=is_desirable,
                )
            )
        return facts

    def rows(self, origin: Origin, side: ScannedSide, numbers: Array, **extras: Any) -> RowFacts:
        return RowFacts(
            task=self.task,
            origin=origin,
            tokenizer=self.tokenizer,
            counts=side.counts,
            numbers=numbers,
            has_labels=side.has_labels,
            fetch=side.fetch,
            read_detail=side.read_detail,
            **{"model": self.model, "truncation": self.truncation, **extras},
        )


def _both(chosen: RowFacts, rejected: RowFacts) -> RowFacts:
    """Every chosen side and then every rejected one, for the checks that judge a sequence by itself."""
    pairs = len(chosen)
    return replace(
        chosen,
        counts=RowCounts.stack([chosen.counts, rejected.counts]),
        numbers=np.tile(chosen.numbers, 2),
        fetch=lambda row: (chosen if row < pairs else rejected).fetch(row % pairs),
        read_detail=lambda: RowDetail.stack([chosen.detail, rejected.detail]),
        read_cells=lambda row: chosen.read_cells(row % pairs),
        read_full_lengths=lambda rows: chosen.read_full_lengths(np.unique(rows % pairs)),
    )


class Sample:
    """Batches that are kept, to be judged together as rows."""

    def __init__(self) -> None:
        self.batches: list[Collated] = []
        self.rows = self.tokens = 0

    def add(self, batch: Collated) -> None:
        if len(batch) and (not self.batches or len(batch.sides) == len(self.batches[0].sides)):
            self.batches.append(batch)
            self.rows += len(batch)
            self.tokens += sum(len(side.ids.values) for side in batch.sides)

    def joined(self) -> Collated:
        sides = [Sequences.stack(parts) for parts in zip(*(batch.sides for batch in self.batches), strict=True)]
        targets = [batch.targets for batch in self.batches if batch.targets is not None]
        return Collated(sides=sides, targets=Targets.stack(targets) if len(targets) == len(self.batches) else None)
