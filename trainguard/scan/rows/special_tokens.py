"""Find the special tokens in a chunk of rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from trainguard.core.facts.base import Array
from trainguard.core.facts.model import ChatFormat, ModelFacts, TokenizerFacts
from trainguard.core.facts.ragged import Ragged
from trainguard.core.facts.rows import stop_ids_of

SPECIAL, STOP, END_OF_TURN, PAD, UNKNOWN, UNTRAINED, HEADER = (1 << bit for bit in range(7))

# Ids that lie closer than this are sought as one range.
_WIDEST_GAP = 128
# Comparing every token with more ranges than this takes longer than looking every token up.
_MAX_RANGES = 3


class TokenKinds:
    """Which token ids mean something, and what."""

    def __init__(self, model: ModelFacts, tokenizer: TokenizerFacts | None, chat: ChatFormat | None) -> None:
        flagged: list[tuple[int, list[int | None]]] = [
            (STOP | SPECIAL, list(stop_ids_of(model, tokenizer))),
            (UNTRAINED, list(model.untrained_ids)),
        ]
        if tokenizer:
            flagged += [(SPECIAL, list(tokenizer.special_ids)), (PAD | SPECIAL, [tokenizer.pad_id])]
            flagged.append((UNKNOWN, [tokenizer.unk_id]))
        if chat:
            flagged.append((END_OF_TURN, [chat.end_of_turn_id]))
            flagged.append((HEADER, [*chat.response_ids[:1], *chat.instruction_ids[:1]]))
        known = [(flag, [token for token in ids if token is not None and token >= 0]) for flag, ids in flagged]
        # Bit flags by token id. The last entry is 0, and stands for every higher id.
        self._flags = np.zeros(max((max(ids, default=0) for _, ids in known), default=0) + 2, np.uint8)
        for flag, ids in known:
            self._flags[ids] |= flag
        every_id = np.flatnonzero(self._flags)
        groups = np.split(every_id, np.flatnonzero(np.diff(every_id) > _WIDEST_GAP) + 1)
        self._ranges = [(int(group[0]), int(group[-1])) for group in groups if len(group)]

    def find(self, text: Ragged, trained: Array) -> SpecialTokens:
        (at,) = self._may_be_special(text.values).nonzero()
        ids = text.values[at]
        cuts = at.searchsorted(text.offsets)
        row = np.arange(len(text)).repeat(cuts[1:] - cuts[:-1])
        kind = self._flags.take(ids, mode="clip")
        kind[ids < 0] = 0
        return SpecialTokens(at, ids, row, kind, trained[at], len(text))

    def _may_be_special(self, values: Array) -> Array:
        """Tokenizers keep their special tokens together, so a few comparisons rule out nearly all the others."""
        if not 0 < len(self._ranges) <= _MAX_RANGES:
            return np.asarray(self._flags.take(values, mode="clip") != 0)
        found = _is_within(values, *self._ranges[0])
        for low, high in self._ranges[1:]:
            found |= _is_within(values, low, high)
        return found


def _is_within(values: Array, low: int, high: int) -> Array:
    """May hold for a few more values, where that saves a comparison."""
    if low == high:
        return np.asarray(values == low)
    if low <= _WIDEST_GAP:
        return values <= high
    return (values >= low) & (values <= high)


@dataclass(frozen=True, eq=False)
class SpecialTokens:
    """The few tokens of interest, in order. `at` is each one's place in the chunk, and `kind` has its flags, if any."""

    at: Array
    id: Array
    row: Array
    kind: Array
    trained: Array
    rows: int

    def has(self, flags: int) -> Array:
        found: Array = (self.kind & flags) != 0
        return found

    def count(self, chosen: Array) -> Array:
        """How many of the chosen tokens each row has."""
        return np.bincount(self.row.compress(chosen), minlength=self.rows)

    def last_id(self, chosen: Array) -> Array:
        """The id of each row's last chosen token, or -1."""
        (index,) = chosen.nonzero()
        ids = np.full(self.rows, -1, np.int32)
        if len(index):
            row = self.row[index]
            lasts = index[np.concatenate([row[1:] != row[:-1], [True]])]
            ids[self.row[lasts]] = self.id[lasts]
        return ids
