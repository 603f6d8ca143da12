"""One vectorized pass over a chunk of token rows, giving a few values for each row."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from trainguard.core.facts.base import IGNORE_INDEX, Array, Task
from trainguard.core.facts.model import ModelFacts, TokenizerFacts
from trainguard.core.facts.ragged import Ragged, Sequences, all_true
from trainguard.core.facts.rows import RowCounts
from trainguard.scan.rows.special_tokens import TokenKinds


class Scanner:
    """Scans chunks of rows. It holds what stays the same from one to the next: which token ids mean something."""

    def __init__(self, task: Task, model: ModelFacts, tokenizer: TokenizerFacts | None) -> None:
        self.task, self.model, self.tokenizer = task, model, tokenizer
        self.chat = tokenizer.chat if tokenizer and task not in (Task.SEQ2SEQ, Task.TAGS, Task.MASKED) else None
        self.shifts = task.predicts_next_token and not model.unshifted_loss

    def scan(self, sequences: Sequences) -> ChunkScan:
        return ChunkScan(self, sequences)

    @cached_property
    def kinds(self) -> TokenKinds:
        return TokenKinds(self.model, self.tokenizer, self.chat)


class ChunkScan:
    """Which tokens of one chunk are targets, and the numbers that are cheap enough for every batch."""

    def __init__(self, scanner: Scanner, padded: Sequences) -> None:
        self.scanner, self._padded = scanner, padded
        follow = scanner.task is not Task.SEQ2SEQ
        self.rows = rows = padded.without_padding(labels_follow_ids=follow)
        self.aligned = follow and rows.aligned
        # The targets that differ from their own input token, if there are any.
        self.mismatch: Array | None = None
        if rows.labels is None:
            self.trained = np.zeros(len(rows.ids.values), bool)
        else:
            self.trained = rows.labels.values != IGNORE_INDEX
        if rows.labels is not None and self.aligned:
            if scanner.shifts:
                starts = rows.ids.offsets[:-1]
                self.trained[starts[rows.ids.lengths > 0] if rows.ids.has_empty_rows else starts] = False
            # Datasets stores ids in 32 bits and labels in 64, and NumPy compares two arrays of one type faster.
            common = np.result_type(rows.ids.values, rows.labels.values)
            mismatch = rows.labels.values != rows.ids.values.astype(common, copy=False)
            mismatch &= self.trained
            if np.count_nonzero(mismatch):
                self.mismatch = mismatch
        self.counts = self._count()

    def _count(self) -> RowCounts:
        padded, rows = self._padded, self.rows
        length = rows.ids.lengths.astype(np.int32)
        id_min = padded.ids.reduce(np.minimum, padded.ids.values)
        label_min = label_max = supervised = mismatched = unattended = label_length = np.zeros(len(length), np.int32)
        if rows.labels is not None:
            # Aligned labels are laid out as the ids are, whose lengths are known by now.
            layout = rows.ids if self.aligned else rows.labels
            label_length = length if self.aligned else layout.lengths.astype(np.int32)
            supervised = layout.count(self.trained)
            copies_ids = self.aligned and self.mismatch is None and not np.count_nonzero(id_min < 0)
            label_min, label_max = self._label_range(layout, rows.labels.values, copies_ids=copies_ids)
            if self.mismatch is not None:
                mismatched = layout.count(self.mismatch)
            if rows.attended is not None:
                unattended = layout.count(self.trained & ~rows.attended.values)
        if padded.positions is not None:
            positions = np.minimum(padded.positions, 2**31 - 1).astype(np.int32)
        elif self.scanner.model.positions_skip_padding or padded.ids is rows.ids:
            positions = length
        else:
            positions = padded.ids.lengths.astype(np.int32)
        return RowCounts(
            length=length,
            positions=positions,
            label_length=label_length,
            id_min=id_min,
            id_max=padded.ids.reduce(np.maximum, padded.ids.values),
            label_min=label_min,
            label_max=label_max,
            supervised=supervised,
            mismatched=mismatched,
            unattended=unattended,
        )

    def _label_range(self, layout: Ragged, labels: Array, *, copies_ids: bool) -> tuple[Array, Array]:
        is_tagging = self.scanner.task is Task.TAGS
        if copies_ids and not is_tagging:
            highest = np.maximum(layout.reduce(np.maximum, labels), 0)
            size = self.scanner.model.output_size
            if not size or all_true(highest < size):
                return np.zeros(len(highest), np.int32), highest
        targets = np.where(self.trained, labels, 0)
        highest = layout.reduce(np.maximum, targets)
        filler = highest.max(initial=0) if is_tagging else 0
        lowest = layout.reduce(np.minimum, np.where(self.trained, labels, filler) if is_tagging else targets)
        return np.minimum(lowest, filler), highest
