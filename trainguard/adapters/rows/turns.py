"""Find the chat turns in a chunk of rows, by the headers of the chat template."""

from __future__ import annotations

import numpy as np

from trainguard.adapters.rows.special_tokens import END_OF_TURN, SpecialTokens
from trainguard.facts.base import Array
from trainguard.facts.model import ChatFormat
from trainguard.facts.ragged import Ragged


class Turns:
    """The turns of one role, in order. A turn is the tokens from `start` to `end`, as places in the chunk."""

    def __init__(self, row: Array, start: Array, end: Array, rows: int) -> None:
        self.start, self.end = start, end
        self._row = row
        self.per_row = np.bincount(row, minlength=rows)
        self._ends = self.per_row.cumsum()
        self._has_any = self.per_row > 0

    def count(self, chosen: Array) -> Array:
        """How many of the chosen turns each row has."""
        return np.bincount(self._row.compress(chosen), minlength=len(self.per_row))

    def first(self, values: Array, otherwise: Array | int) -> Array:
        """Given a value for each turn, that of each row's first turn."""
        return self._pick(values, self._ends - self.per_row, otherwise)

    def last(self, values: Array, otherwise: Array | int) -> Array:
        return self._pick(values, self._ends - 1, otherwise)

    def _pick(self, values: Array, turn: Array, otherwise: Array | int) -> Array:
        picked = values.take(turn, mode="clip") if len(values) else 0
        return np.where(self._has_any, picked, otherwise)


def find_turns(chat: ChatFormat | None, text: Ragged, specials: SpecialTokens) -> tuple[Turns, Turns]:
    """The answers and the questions: from a header to the end-of-turn token, the next header or the row's end."""
    headers = (chat.response_ids, chat.instruction_ids) if chat else ((), ())
    found = [_find(text, specials, header) for header in headers]
    ends_a_turn = specials.has(END_OF_TURN)
    for index in found:
        ends_a_turn[index] = True
    limits = np.concatenate([specials.at.compress(ends_a_turn), [len(text.values)]])
    roles = []
    for header, index in zip(headers, found, strict=True):
        row, start = specials.row[index], specials.at[index] + len(header)
        end = np.minimum(limits[limits.searchsorted(start)], text.offsets[1:][row])
        roles.append(Turns(row, start, end, len(text)))
    return roles[0], roles[1]


def _find(text: Ragged, specials: SpecialTokens, header: tuple[int, ...]) -> Array:
    """Which of the special tokens open this header."""
    if not header:
        return np.zeros(0, np.int64)
    (index,) = (specials.id == header[0]).nonzero()
    at = specials.at[index]
    is_whole = at + len(header) <= text.offsets[1:][specials.row[index]]
    for distance, token in enumerate(header[1:], 1):
        is_whole &= text.values.take(at + distance, mode="clip") == token
    return np.compress(is_whole, index)
