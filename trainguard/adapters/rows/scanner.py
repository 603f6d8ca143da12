"""One vectorised pass over a chunk of token rows, giving a few values for each row."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from trainguard.adapters.rows.hashes import HASH_BASE, row_hashes
from trainguard.adapters.rows.special_tokens import (
    END_OF_TURN,
    HEADER,
    PAD,
    SPECIAL,
    STOP,
    UNKNOWN,
    UNTRAINED,
    SpecialTokens,
    Turns,
)
from trainguard.facts.base import IGNORE_INDEX, Array, Task
from trainguard.facts.model import ModelFacts, TokenizerFacts
from trainguard.facts.ragged import Ragged, Sequences, count_spans, reduce_spans
from trainguard.facts.rows import RowCounts, RowDetail, stop_ids_of


class Scanner:
    """Scans chunks of rows. It holds what stays the same from one to the next: which token ids mean something."""

    def __init__(self, task: Task, model: ModelFacts, tokenizer: TokenizerFacts | None) -> None:
        self.task, self.model, self.tokenizer = task, model, tokenizer
        self.chat = tokenizer.chat if tokenizer and task not in (Task.SEQ2SEQ, Task.TAGS, Task.MASKED) else None
        self.shifts = task.predicts_next_token and not model.unshifted_loss

    def scan(self, sequences: Sequences) -> ChunkScan:
        return ChunkScan(self, sequences)

    @cached_property
    def kinds(self) -> Array:
        """Bit flags by token id. The last entry is 0, and stands for every higher id."""
        flagged: list[tuple[int, list[int | None]]] = [
            (STOP | SPECIAL, list(stop_ids_of(self.model, self.tokenizer))),
            (UNTRAINED, list(self.model.untrained_ids)),
        ]
        if tokenizer := self.tokenizer:
            flagged += [(SPECIAL, list(tokenizer.special_ids)), (PAD | SPECIAL, [tokenizer.pad_id])]
            flagged.append((UNKNOWN, [tokenizer.unk_id]))
        if chat := self.chat:
            flagged.append((END_OF_TURN, [chat.end_of_turn_id]))
            flagged.append((HEADER, [*chat.response_ids[:1], *chat.instruction_ids[:1]]))
        known = [(flag, [token for token in ids if token is not None and token >= 0]) for flag, ids in flagged]
        kinds = np.zeros(max((max(ids, default=0) for _, ids in known), default=0) + 2, np.uint8)
        for flag, ids in known:
            kinds[ids] |= flag
        return kinds


class ChunkScan:
    """The scan of one chunk. `counts` is cheap; `detail` is worked out only if it is asked for."""

    def __init__(self, scanner: Scanner, padded: Sequences) -> None:
        self._scanner, self._padded = scanner, padded
        follow = scanner.task is not Task.SEQ2SEQ
        self._rows = rows = padded.without_padding(labels_follow_ids=follow)
        self._aligned = follow and rows.aligned
        self._mismatch: Array | None = None
        if rows.labels is None:
            self._trained = np.zeros(len(rows.ids.values), bool)
            return
        self._trained = rows.labels.values != IGNORE_INDEX
        if self._aligned and scanner.shifts:
            self._trained[rows.ids.offsets[:-1][rows.ids.lengths > 0]] = False
        if self._aligned and (mismatch := (rows.labels.values != rows.ids.values) & self._trained).any():
            self._mismatch = mismatch

    @cached_property
    def _targets(self) -> Array:
        return np.flatnonzero(self._trained)

    @cached_property
    def counts(self) -> RowCounts:
        padded, rows, trained = self._padded, self._rows, self._trained
        zeros = np.zeros(len(rows), np.int32)
        id_min = reduce_spans(np.minimum, padded.ids.values, padded.ids.offsets)
        label_min = label_max = supervised = mismatched = unattended = label_length = zeros
        if (labels := rows.labels) is not None:
            label_length = labels.lengths
            supervised = np.diff(self._targets.searchsorted(labels.offsets))
            label_min, label_max = self._label_range(
                labels, copies_ids=self._aligned and self._mismatch is None and id_min.min(initial=0) >= 0
            )
            if self._mismatch is not None:
                mismatched = count_spans(self._mismatch, labels.offsets)
            if rows.attended is not None:
                unattended = count_spans(trained & ~rows.attended.values, labels.offsets)
        positions = rows.ids.lengths if self._scanner.model.positions_skip_padding else padded.ids.lengths
        return RowCounts(
            length=rows.ids.lengths.astype(np.int32),
            positions=(positions if padded.positions is None else np.minimum(padded.positions, 2**31 - 1)).astype(
                np.int32
            ),
            label_length=label_length.astype(np.int32),
            id_min=id_min,
            id_max=reduce_spans(np.maximum, padded.ids.values, padded.ids.offsets),
            label_min=label_min,
            label_max=label_max,
            supervised=supervised.astype(np.int32),
            mismatched=mismatched,
            unattended=unattended,
        )

    def _label_range(self, labels: Ragged, *, copies_ids: bool) -> tuple[Array, Array]:
        values, offsets, trained = labels.values, labels.offsets, self._trained
        if copies_ids and self._scanner.task is not Task.TAGS:
            highest = np.maximum(reduce_spans(np.maximum, values, offsets), 0)
            if highest.max(initial=0) < (self._scanner.model.output_size or np.inf):
                return np.zeros(len(labels), np.int32), highest
        highest = reduce_spans(np.maximum, np.where(trained, values, 0), offsets)
        filler = highest.max(initial=0) if self._scanner.task is Task.TAGS else 0
        lowest = reduce_spans(np.minimum, np.where(trained, values, filler), offsets)
        return np.minimum(lowest, filler), highest

    @cached_property
    def detail(self) -> RowDetail:
        text = self._text()
        starts, ends, targets = text.offsets[:-1], text.offsets[1:], self._targets
        cuts = targets.searchsorted(text.offsets)
        learns = cuts[1:] > cuts[:-1]
        first, last = starts - 1, starts - 1
        first[learns], last[learns] = targets[cuts[:-1][learns]], targets[cuts[1:][learns] - 1]

        specials = SpecialTokens(self._scanner.kinds, text, self._trained)
        turns = Turns(self._scanner.chat, text, specials, self._trained)
        answer_start = np.where(turns.answers > 0, turns.last_start, np.where(learns, first, starts))
        answer_end = np.where(turns.answers > 0, turns.last_end, np.where(learns, last + 1, starts))
        # A stop token inside the prompt teaches nothing about ending an answer.
        counted_from = np.where(turns.answers > 0, turns.first_start, np.where(turns.questions > 0, last - 1, starts))
        in_answer = specials.at >= counted_from[specials.row]
        after_trained = (specials.at > starts[specials.row]) & self._trained[specials.at - 1]
        special = specials.has(SPECIAL) & ~specials.has(UNKNOWN)

        tail = np.where(learns, ends - 1 - last - specials.count(special & (specials.at > last[specials.row])), 0)
        long_tail = np.flatnonzero(tail > 1)
        # A run of one token is padding that no mask or tokenizer has named.
        tail[long_tail[text.values[ends[long_tail] - 1] == text.values[ends[long_tail] - 2]]] = 0

        pad_targets, hidden_targets = self._padding(text, specials)
        prompt_hash, answer_hash, row_hash = row_hashes(text, answer_start, answer_end)
        if text is not self._rows.ids:
            ids = self._rows.ids
            row_hash = row_hashes(ids, ids.offsets[1:], ids.offsets[1:])[0]
            if not self._aligned:
                prompt_hash, row_hash = row_hash, row_hash * HASH_BASE + answer_hash
        narrow = {
            "first_trained": first - starts,
            "last_trained": last - starts,
            "shifted": self._shifted(),
            "pad_targets": pad_targets,
            "unknown_targets": specials.count(specials.has(UNKNOWN) & specials.trained),
            "hidden_targets": hidden_targets,
            "masked_tail": tail,
            "stops_trained": specials.count(specials.has(STOP) & specials.trained & in_answer),
            "closing_id": specials.last_id(special & specials.trained & (specials.at >= last[specials.row] - 1)),
            "masked_closing_id": specials.last_id(
                specials.has(STOP | END_OF_TURN) & ~specials.trained & in_answer & after_trained
            ),
            "untrained_id": specials.last_id(specials.has(UNTRAINED)),
            "answers": turns.answers,
            "answers_trained": turns.answers_trained,
            "questions": turns.questions,
            "questions_trained": turns.questions_trained,
            "first_question_trained": turns.first_question_trained,
            "answer_start": answer_start - starts,
            "answer_end": answer_end - starts,
        }
        return RowDetail(
            **{name: values.astype(np.int32) for name, values in narrow.items()},
            double_bos=self._double_bos(),
            row_hash=row_hash,
            prompt_hash=prompt_hash,
            answer_hash=answer_hash,
        )

    def _text(self) -> Ragged:
        """The tokens that the model is taught to write, in their context."""
        ids, labels = self._rows.ids, self._rows.labels
        if labels is not None and not self._aligned:
            return labels
        if labels is not None and self._mismatch is not None and self._scanner.task.predicts_next_token:
            return ids.like(np.where(self._mismatch, labels.values, ids.values))
        return ids

    def _shifted(self) -> Array:
        ids, labels = self._rows.ids, self._rows.labels
        if labels is None or self._mismatch is None:
            return np.zeros(len(ids), np.int32)
        is_next = np.append(labels.values[:-1] == ids.values[1:], False) & self._mismatch
        is_next[ids.offsets[1:][ids.lengths > 0] - 1] = False
        return count_spans(is_next, ids.offsets)

    def _padding(self, text: Ragged, specials: SpecialTokens) -> tuple[Array, Array]:
        """Per row: the targets that are padding, and the ordinary targets that the attention mask hides."""
        values, depth = text.values, specials.at - text.offsets[specials.row]
        second = (depth > 0) & (values[specials.at - 1] == specials.id)
        third = second & (depth > 1) & (values[np.maximum(specials.at - 2, 0)] == specials.id)
        ends_text = specials.has(STOP | END_OF_TURN)
        padding = specials.trained & np.where(ends_text, third, specials.has(PAD) & second)
        if self._rows.attended is None:
            return specials.count(padding), np.zeros(len(text), np.int32)
        unattended = self._trained & ~self._rows.attended.values
        is_pad = unattended & np.append(False, values[1:] == values[:-1])
        is_pad[specials.at[padding]] = True
        hidden = unattended & ~is_pad & ~np.append(is_pad[1:], False)
        hidden[specials.at[specials.has(SPECIAL)]] = False
        return count_spans(is_pad, text.offsets), count_spans(hidden, text.offsets)

    def _double_bos(self) -> Array:
        ids, tokenizer = self._rows.ids, self._scanner.tokenizer
        doubled = np.zeros(len(ids), bool)
        if tokenizer is not None and tokenizer.bos_id is not None:
            long_enough = ids.lengths > 2
            is_bos = ids.values[ids.offsets[:-1][long_enough, None] + np.arange(3)] == tokenizer.bos_id
            # Where BOS also pads, a leading run is left padding.
            doubled[long_enough] = is_bos[:, 0] & is_bos[:, 1] & ~is_bos[:, 2]
        return doubled
