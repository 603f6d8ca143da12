"""Scan all rows of a source under a rule, and recall what they were before it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from trainguard.core.facts.base import Array, Origin
from trainguard.core.facts.rows import CollatorFacts, FullLengths, RowCounts, RowDetail, RowFacts
from trainguard.hf.progress import progress
from trainguard.hf.tokenizer.row_text import full_lengths
from trainguard.scan.collator_rule import CollatorRule
from trainguard.scan.rows.detail import read_detail
from trainguard.scan.rows.row_facts import Provenance, ScannedSide, row_facts
from trainguard.scan.rows.setup import Setup
from trainguard.scan.sources import Source, spread

# For each chunk, the tables of each side.
Chunks = list[list[tuple[RowCounts, RowDetail]]]

_ROWS_READ_AGAIN = 2000


@dataclass(frozen=True, eq=False)
class TableScan:
    """Scans every row of a source. `stored` is the rule that reads the rows as they are stored."""

    setup: Setup
    source: Source
    origin: Origin
    stored: CollatorRule | None
    show_progress: bool = False

    def scan(self, rule: CollatorRule, part: int = 0, parts: int = 1) -> Chunks:
        chunks = []
        with progress(self.source.scanned_rows // parts, self.origin.split, show=self.show_progress) as bar:
            for get, rows in self.source.chunks(rule.sides[0].ids, part, parts) if rule.sides else ():
                scans = map(self.setup.scanner.scan, rule.apply(get))
                chunks.append([(scan.counts, read_detail(scan)) for scan in scans])
                bar.update(rows)
        return chunks

    def sides(self, rule: CollatorRule, chunks: Chunks | None = None) -> list[ScannedSide]:
        chunks = self.scan(rule) if chunks is None else chunks
        return [self._side(rule, index, chunks) for index in range(len(rule.sides))]

    @cached_property
    def stored_sides(self) -> list[ScannedSide]:
        try:
            return [] if self.stored is None else self.sides(self.stored)
        except KeyError:  # the column does not hold lists of integers
            return []

    def provenance(self, rule: CollatorRule | None, at: Array, collator: CollatorFacts) -> Provenance:
        """What the rows at these positions were before the rule, or the collator, changed them."""
        source, truncates = self.source, rule is None or rule.max_length is not None

        def read_stored() -> RowFacts | None:
            if rule == self.stored or len(self.stored_sides) != 1:
                return None
            return row_facts(self.setup, self.stored_sides[0].take(at), self.origin, source.numbers[at])

        def read_full_lengths(rows: Array) -> FullLengths | None:
            if not (truncates and self.stored_sides):
                return text_lengths(self.setup, source.cells, at[rows])
            starts = self.stored_sides[0].read_detail().first_trained[at[rows]]
            longest = max(int(side.counts.length[at[rows]].max()) for side in self.stored_sides)
            return FullLengths(longest, (int(starts.min()), int(starts.max())) if starts.min() > 1 else None)

        def read_differs_in_full(rows: Array) -> Array | None:
            if truncates and len(self.stored_sides) == 2:
                chosen, rejected = (side.read_detail().row_hash[at[rows]] for side in self.stored_sides)
                return np.asarray(chosen != rejected)
            if not {"chosen", "rejected"} <= set(source.columns):
                return None
            cells = map(source.cells, at[rows[:_ROWS_READ_AGAIN]].tolist())
            return np.resize([row["chosen"] != row["rejected"] for row in cells], len(rows))

        read_cells = cache(lambda row: source.cells(int(at[row])))
        return Provenance(collator, read_cells, read_stored, read_full_lengths, read_differs_in_full)

    def _side(self, rule: CollatorRule, index: int, chunks: Chunks) -> ScannedSide:
        counts = RowCounts.stack([chunk[index][0] for chunk in chunks], self.source.order)
        detail = RowDetail.stack([chunk[index][1] for chunk in chunks], self.source.order)
        # A column of labels that are no flat lists is not read.
        has_labels = bool(len(self.source)) and rule.apply(self.source.getter([0]))[index].labels is not None
        return ScannedSide(counts, lambda: detail, lambda row: rule.apply(self.source.getter([row]))[index], has_labels)


def text_lengths(setup: Setup, cells: Callable[[int], Mapping[str, Any]], rows: Array) -> FullLengths | None:
    if setup.live_tokenizer is None:
        return None
    chosen = rows[spread(len(rows), _ROWS_READ_AGAIN)]
    sampled = len(chosen) if len(chosen) < len(rows) else None
    try:
        full = full_lengths(setup.live_tokenizer, map(cells, chosen), setup.text_field, sampled)
    except Exception:
        # Leftover columns need not be what the trainer tokenized. The finding stands without a length.
        return None
    if full is not None and _adds_bos(setup, cells(chosen[0])):
        return replace(full, longest=full.longest + 1)
    return full


def _adds_bos(setup: Setup, row: Mapping[str, Any]) -> bool:
    """ORPO, CPO and older preference trainers put a BOS before a prompt that has none."""
    prompt = row.get("prompt_input_ids")
    return bool(prompt and setup.tokenizer and prompt[0] == setup.tokenizer.bos_id)
