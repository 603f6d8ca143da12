"""Check each micro-batch, and judge the first rows together where no scan could."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from trainguard.adapters.dataset.collator_rule import describe
from trainguard.adapters.rows.batch import Collated, read_batch
from trainguard.adapters.rows.row_facts import (
    Provenance,
    facts_of_batch,
    structure_facts,
)
from trainguard.adapters.rows.sample import Sample
from trainguard.adapters.trainer.splits import TRAIN
from trainguard.facts.base import IGNORE_INDEX, Facts, Origin, Scope, Task, Unavailable
from trainguard.facts.preference import KtoClassFacts
from trainguard.facts.rows import RowFacts
from trainguard.runtime.preflight import Preflight

_SAMPLE_ROWS = 256
_SAMPLE_TOKENS = 2_000_000
# How a batch is made up does not change, so the first few are enough.
_BATCHES_INSPECTED = 8


def _row_of_batch(number: int) -> str:
    return f"batch row {number}"


class Batches:
    def __init__(self, preflight: Preflight) -> None:
        self._preflight, self._setup = preflight, preflight.setup
        collator = preflight.train.collator if preflight.train else None
        self._collator = describe(collator, None, None, self._setup.live_tokenizer)
        self._sample = Sample() if preflight.blocked else None
        self._next_judgement = 1
        self.seen = self._step = 0

    def read(self, batch: Any, step: int, is_eval: bool = False) -> tuple[Collated, list[Facts]]:
        """The facts of this batch alone."""
        self._step = step
        origin = Origin(
            "eval_dataset" if is_eval else TRAIN,
            f"a batch {'after' if is_eval else 'of'} step {step:,}",
            Scope.UNSCANNED_BATCH if self._preflight.blocked else Scope.SCANNED_BATCH,
            is_eval=is_eval,
            name_row=_row_of_batch,
        )
        collated = read_batch(batch, self._setup.task, self._setup.truncation)
        facts = facts_of_batch(self._setup, collated, origin, provenance=Provenance(self._collator))
        if collated.keys and not is_eval and self.seen < _BATCHES_INSPECTED:
            facts.append(
                structure_facts(self._setup, collated, origin, self._collator.name, self._preflight.removed_columns)
            )
        return collated, facts

    def add(self, collated: Collated) -> list[Facts]:
        """The sample's facts, each time that it has doubled."""
        self.seen += 1
        if (sample := self._sample) is None:
            return []
        sample.add(collated)
        is_full = sample.rows >= _SAMPLE_ROWS or sample.tokens >= _SAMPLE_TOKENS
        if sample.rows < self._next_judgement and not is_full:
            return []
        self._next_judgement = 2 * sample.rows
        return self.judge_sample(is_final=is_full)

    def judge_sample(self, is_final: bool) -> list[Facts]:
        sample, setup = self._sample, self._setup
        if sample is None or not sample.rows:
            return []
        if is_final:
            self._sample = None
        origin = Origin(
            TRAIN, f"a sample: the first {sample.rows:,} rows loaded, up to step {self._step:,}", Scope.SAMPLE
        )
        facts = facts_of_batch(setup, sample.joined(), origin, provenance=Provenance(self._collator))
        reason = f"{self._preflight.blocked}; the first {sample.rows:,} rows loaded were checked"
        return [
            *(replace(one, is_final=is_final) if isinstance(one, KtoClassFacts) else one for one in facts),
            Unavailable(
                task=setup.task, origin=origin, kinds=setup.data_kinds, reason=reason, batches_are_checked=True
            ),
        ]


def has_targets(collated: Collated, facts: list[Facts]) -> bool | None:
    """Whether the batch gives the loss anything, or None where that is not known."""
    if facts and facts[0].task is Task.CLASSES and collated.targets is not None and collated.targets.kind == "int":
        return bool((collated.targets.values != IGNORE_INDEX).any())
    rows = next((one for one in facts if isinstance(one, RowFacts) and one.has_labels), None)
    return None if rows is None else bool(rows.counts.supervised.any())
