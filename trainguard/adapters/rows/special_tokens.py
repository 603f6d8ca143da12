"""Find special tokens and chat turns in a chunk of rows."""

from __future__ import annotations

import numpy as np

from trainguard.facts.base import Array
from trainguard.facts.model import ChatFormat
from trainguard.facts.ragged import Ragged

SPECIAL, STOP, END_OF_TURN, PAD, UNKNOWN, UNTRAINED, HEADER = (1 << bit for bit in range(7))


class SpecialTokens:
    """The few positions that hold a token of interest."""

    def __init__(self, kinds: Array, text: Ragged, trained: Array) -> None:
        at = np.flatnonzero(kinds.take(text.values, mode="clip") != 0)
        self.at = at[text.values[at] >= 0]
        self.id = text.values[self.at]
        self.row = text.offsets.searchsorted(self.at, "right") - 1
        self.trained = trained[self.at]
        self._kind = kinds[self.id]
        self._rows = len(text)

    def has(self, flags: int) -> Array:
        found: Array = (self._kind & flags) != 0
        return found

    def count(self, chosen: Array) -> Array:
        return np.bincount(self.row[chosen], minlength=self._rows)

    def last_id(self, chosen: Array) -> Array:
        return _last_by_row(self.row[chosen], self.id[chosen], self._rows)


class Turns:
    """The bodies of chat turns: from a header to the end-of-turn token, the next header or the row's end."""

    def __init__(self, chat: ChatFormat | None, text: Ragged, specials: SpecialTokens, trained: Array) -> None:
        rows = len(text)
        answer_ids, question_ids = (chat.response_ids, chat.instruction_ids) if chat else ((), ())
        answer_at, answer_row = _find(text, specials, answer_ids)
        question_at, question_row = _find(text, specials, question_ids)
        limits = np.sort(
            np.concatenate([answer_at, question_at, specials.at[specials.has(END_OF_TURN)], text.offsets[1:]])
        )
        answer_start, question_start = answer_at + len(answer_ids), question_at + len(question_ids)
        answer_end, question_end = (
            limits[limits.searchsorted(answer_start)],
            limits[limits.searchsorted(question_start)],
        )
        # Masks differ on a turn's opening tokens, so an answer is judged by its end and a question by its middle.
        answer_trained = (answer_end > answer_start) & trained[answer_end - 1]
        question_trained = (question_end > question_start + 1) & trained[(question_start + question_end - 1) // 2]

        self.answers = np.bincount(answer_row, minlength=rows)
        self.questions = np.bincount(question_row, minlength=rows)
        self.answers_trained = np.bincount(answer_row[answer_trained], minlength=rows)
        self.questions_trained = np.bincount(question_row[question_trained], minlength=rows)
        self.first_question_trained = _last_by_row(question_row[::-1], question_trained[::-1], rows)
        self.first_start = _last_by_row(answer_row[::-1], answer_start[::-1], rows)
        self.last_start = _last_by_row(answer_row, answer_start, rows)
        self.last_end = _last_by_row(answer_row, answer_end, rows)


def _find(text: Ragged, specials: SpecialTokens, run: tuple[int, ...]) -> tuple[Array, Array]:
    """Where this run of ids starts, and in which rows."""
    if not run:
        return specials.at[:0], specials.row[:0]
    candidates = (specials.id == run[0]) & (specials.at + len(run) <= text.offsets[specials.row + 1])
    at, row = specials.at[candidates], specials.row[candidates]
    whole = (text.values[at[:, None] + np.arange(len(run))] == run).all(axis=1)
    return at[whole], row[whole]


def _last_by_row(row: Array, values: Array, rows: int) -> Array:
    """Each row's last value, or -1. Equal rows must be adjacent."""
    result = np.full(rows, -1, np.int64)
    is_last = np.append(row[1:] != row[:-1], True)[: len(row)]
    result[row[is_last]] = values[is_last]
    return result
