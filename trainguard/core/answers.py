"""Find the rows that share an answer."""

from __future__ import annotations

import re

import numpy as np

from trainguard.core.excerpts import row_text
from trainguard.core.facts.base import Array
from trainguard.core.facts.rows import RowFacts

_DECODED_TOKENS = 2048


def largest_groups(hashes: Array, most: int = 1) -> list[Array]:
    values, counts = np.unique(hashes, return_counts=True)
    return [np.flatnonzero(hashes == value) for value in values[np.argsort(-counts, kind="stable")[:most]]]


def words_of(rows: RowFacts, text: str) -> str:
    """The text without the tokens that only end it."""
    assert rows.tokenizer is not None
    chat = rows.tokenizer.chat
    ends = {*rows.stop_ids, rows.tokenizer.bos_id, rows.tokenizer.pad_id, chat.end_of_turn_id if chat else None}
    for token in ends:
        text = text if token is None else text.replace(rows.tokenizer.decode([token]), "")
    return re.sub(r"(<think>)?\s*</think>", "", text).strip()


def answer_words(rows: RowFacts, index: int) -> str:
    start, end = int(rows.detail.answer_start[index]), int(rows.detail.answer_end[index])
    return words_of(rows, row_text(rows, index, start, min(end, start + _DECODED_TOKENS)))


def rows_answering(rows: RowFacts, words: tuple[str, ...]) -> Array:
    """Positions of the rows whose answer is one of these words. Only the commonest answers are decoded."""
    answers = rows.counts.supervised > 0 if rows.has_labels else rows.detail.answers > 0
    groups = [group[answers[group]] for group in largest_groups(rows.detail.answer_hash, most=4)]
    found = [group for group in groups if len(group) and answer_words(rows, group[0]) in words]
    return np.sort(np.concatenate(found)) if found else np.zeros(0, int)
