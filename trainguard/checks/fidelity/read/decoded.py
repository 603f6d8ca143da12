"""A row's text as the model gets it, and a comparison that forgives what tokenizers and templates change."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trainguard.checks.fidelity.facts import PartKind
from trainguard.checks.fidelity.read.parts import Part
from trainguard.core.facts.base import IGNORE_INDEX, Array, Task
from trainguard.core.facts.rows import RowFacts
from trainguard.hf.tokenizer.response_spans import Spelling

Span = tuple[int, int]

_NOT_LETTERS = re.compile(r"[\W_]+")


def letters(text: str) -> str:
    """Only the letters and digits, without case or accents."""
    return _NOT_LETTERS.sub("", unicodedata.normalize("NFKD", text)).casefold()


@dataclass(frozen=True, eq=False)
class DecodedRow:
    """`starts` has the offset in `text` of each token, and then its length. `trained` has a flag for each token."""

    index: int
    text: str
    starts: Array
    trained: Array
    left_padding: int
    # Whether a length limit, or a tokenizer that lacks some characters, may have taken text away.
    may_lack_text: bool

    @cached_property
    def letters(self) -> str:
        return letters(self.text)

    def token_at(self, offset: int) -> int:
        return int(self.starts.searchsorted(offset, "right")) - 1

    def spans_of(self, parts: list[Part]) -> dict[Part, Span]:
        """Where each part stands word for word. They are sought in order, so that a short one is not found too soon."""
        spans, cursor = {}, 0
        for part in parts:
            wanted = part.text.strip()
            if wanted and part.kind is not PartKind.TOOL_CALL and (at := self.text.find(wanted, cursor)) >= 0:
                spans[part] = (at, at + len(wanted))
                # Some templates move the system prompt to the last question.
                cursor = cursor if part.kind is PartKind.SYSTEM else at + len(wanted)
        return spans


def read_seen(rows: RowFacts, index: int, spelling: Spelling, limits: tuple[int, int]) -> DecodedRow:
    """`limits` are the lengths of inputs and of labels at which rows were cut. A separate target follows its input."""
    padded, is_apart = rows.fetch(index), rows.task is Task.SEQ2SEQ
    row = padded.without_padding(labels_follow_ids=not is_apart)
    ids = row.ids.values.astype(np.int64)
    trained = row.labels.values != IGNORE_INDEX if row.labels is not None and row.aligned else np.zeros(len(ids), bool)
    if is_apart and row.labels is not None:
        targets = row.labels.values[row.labels.values != IGNORE_INDEX]
        ids, trained = np.concatenate([ids, targets]), np.arange(len(ids) + len(targets)) >= len(ids)
    spelled, byte_starts = spelling.spell(ids)
    # In UTF-8, every byte but 10xxxxxx begins a character.
    characters_before = np.append(0, np.cumsum(np.frombuffer(spelled, np.uint8) & 0xC0 != 0x80))
    is_cut = rows.counts.length[index] >= limits[0] or (is_apart and trained.sum() >= limits[1])
    # Some tokenizers add their EOS after they truncate, so a round length counts as a cut even then.
    is_round = len(ids) == rows.truncation.max_length or not len(ids) % 8 or not len(ids) % 10
    is_cut = is_cut and (is_apart or is_round or rows.stop_ids.isdisjoint(ids[-2:].tolist()))
    unknown_id = rows.tokenizer.unk_id if rows.tokenizer else None
    return DecodedRow(
        index=index,
        text=spelled.decode(errors="replace"),
        starts=characters_before[byte_starts],
        trained=trained,
        left_padding=0 if padded.attended is None or not len(ids) else int(padded.attended.values.argmax()),
        may_lack_text=bool(is_cut or (ids == unknown_id).any()),
    )
