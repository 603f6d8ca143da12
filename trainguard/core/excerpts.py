"""Decode a row: into spans of trained, masked, padded and truncated text, or into the words of its answer."""

import re
from collections.abc import Sequence

import numpy as np

from trainguard.core.facts.base import IGNORE_INDEX, Array, Task
from trainguard.core.facts.model import TokenizerFacts
from trainguard.core.facts.ragged import Sequences
from trainguard.core.facts.rows import RowFacts
from trainguard.core.registry import Skip
from trainguard.findings import Excerpt, Span

_ROLES = ("masked", "trained", "padded", "plain", "truncated")
_BROKEN = "\ufffd"
_BYTES_PER_CHARACTER = 4
_RUNS_SHOWN = 8
_PADDING_SHOWN = 3
_DECODED_TOKENS = 2048


def text_excerpt(label: str, text: str, most: int = 200) -> Excerpt:
    return Excerpt(label, (Span(text if len(text) <= most else text[:most] + "…"),))


def row_excerpt(
    rows: RowFacts, index: int, run_tokens: int | None = 32, cut_off: Sequence[int] = (), start: int = 0
) -> Excerpt:
    """The row at this position, from token `start`. Each run is shortened to `run_tokens`, unless that is None."""
    ids, roles = _tokens_and_roles(rows, rows.fetch(int(index)))
    ids = np.concatenate([ids, np.asarray(cut_off, ids.dtype)])
    roles = np.concatenate([roles, np.full(len(cut_off), _ROLES.index("truncated"))])
    counts = np.bincount(roles, minlength=len(_ROLES))
    names = ("masked", "trained", "padding", "input", "cut off")
    always = ("masked", "trained") if not counts[_ROLES.index("plain")] else ()
    note = ", ".join(f"{count:,} {name}" for count, name in zip(counts, names, strict=True) if count or name in always)
    spans = _spans(rows.tokenizer, ids[start:], roles[start:], run_tokens)
    if run_tokens is None:
        spans = tuple(Span(_with_pad_tokens_folded(rows.tokenizer, span.text), span.role) for span in spans)
    if start > 0:
        spans = (Span("… "), *spans)
    return Excerpt(rows.origin.name_row(int(rows.numbers[index])), spans, note)


def row_text(rows: RowFacts, index: int, start: int = 0, end: int | None = None) -> str:
    """Part of a row's text, in the positions of `RowDetail`: of the labels where those are a text of their own."""
    sequence = rows.fetch(int(index)).without_padding(labels_follow_ids=rows.task is not Task.SEQ2SEQ)
    tokens = sequence.labels.values if rows.task is Task.SEQ2SEQ and sequence.labels else sequence.ids.values
    tokens = tokens[start:end]
    return _decode(rows.tokenizer, tokens[tokens != IGNORE_INDEX])


def input_text(rows: RowFacts, index: int) -> str:
    """All that the model reads of the row at this position, with its special tokens and without its padding."""
    sequence = rows.fetch(int(index)).without_padding(labels_follow_ids=rows.task is not Task.SEQ2SEQ)
    return _tokenizer_of(rows).decode(sequence.ids.values.tolist())


def trained_text(rows: RowFacts, index: int) -> str:
    """The text that the loss teaches in the row at this position. A line break parts the answers of a chat."""
    spans = _spans(_tokenizer_of(rows), *_tokens_and_roles(rows, rows.fetch(int(index))), run_tokens=None)
    return "\n".join(span.text for span in spans if span.role == "trained")


def _tokenizer_of(rows: RowFacts) -> TokenizerFacts:
    if rows.tokenizer is None:
        raise Skip("no tokenizer was given, so the rows cannot be read as text")
    return rows.tokenizer


def token_name(tokenizer: TokenizerFacts | None, token_id: int) -> str:
    known = tokenizer is not None and token_id in tokenizer.special_ids
    return f"{tokenizer.decode([token_id])} (id {token_id})" if tokenizer and known else f"id {token_id}"


def _tokens_and_roles(rows: RowFacts, sequence: Sequences) -> tuple[Array, Array]:
    ids = sequence.ids.values.astype(np.int64)
    roles = np.full(len(ids), _ROLES.index("plain"))
    labels = None if sequence.labels is None else sequence.labels.values
    in_line = labels is not None and sequence.aligned and rows.task is not Task.SEQ2SEQ
    if labels is not None and in_line:
        roles = (labels != IGNORE_INDEX).astype(np.int64)
        if rows.task.predicts_next_token and not rows.model.unshifted_loss:
            roles[:1] = _ROLES.index("masked")
    if sequence.attended is not None:
        roles[~sequence.attended.values & (roles != _ROLES.index("trained"))] = _ROLES.index("padded")
    if labels is None or in_line or rows.task is Task.TAGS:
        return ids, roles
    targets = labels[labels != IGNORE_INDEX].astype(np.int64)
    return np.concatenate([ids, targets]), np.concatenate([roles, np.ones(len(targets), np.int64)])


def _spans(tokenizer: TokenizerFacts | None, ids: Array, roles: Array, run_tokens: int | None) -> tuple[Span, ...]:
    ends = [*(np.flatnonzero(roles[1:] != roles[:-1]) + 1).tolist(), len(ids)]
    spans: list[Span] = []
    start = 0
    for end in ends:
        if end <= start:
            continue
        if run_tokens and len(spans) == _RUNS_SHOWN:
            return (*spans, Span(" …"))
        role = _ROLES[roles[end - 1]]
        end = _end_of_character(tokenizer, ids, end)
        limit = run_tokens and (4 if role == "padded" else run_tokens)
        if role == "padded" and not limit and end - start > _PADDING_SHOWN and (ids[start:end] == ids[start]).all():
            text = f"{_decode(tokenizer, ids[start : start + 1])} × {end - start:,}"
        elif limit and end - start > limit + 8:
            head = _decode_after(tokenizer, ids, start, start + limit // 2).rstrip(_BROKEN)
            text = f"{head} … {_decode(tokenizer, ids[end - limit // 2 : end]).lstrip(_BROKEN)}"
        else:
            text = _decode_after(tokenizer, ids, start, end)
        spans.append(Span(text, role))
        start = end
    return tuple(spans)


def _with_pad_tokens_folded(tokenizer: TokenizerFacts | None, text: str) -> str:
    """For padding that is attended to or trained, and so has no span of its own."""
    if tokenizer is None or tokenizer.pad_id is None or tokenizer.pad_id not in tokenizer.special_ids:
        return text
    pad = tokenizer.decode([tokenizer.pad_id])
    repeats = f"{re.escape(pad)}(?: ?{re.escape(pad)}){{{_PADDING_SHOWN},}}"
    return re.sub(repeats, lambda run: f"{pad} × {run[0].count(pad):,}", text) if pad.strip() else text


def _end_of_character(tokenizer: TokenizerFacts | None, ids: Array, end: int) -> int:
    """Move a boundary that falls between the bytes of one character to that character's end."""
    context = max(0, end - _BYTES_PER_CHARACTER)
    for later in range(end, min(end + _BYTES_PER_CHARACTER, len(ids) + 1)):
        if not _decode(tokenizer, ids[context:later]).endswith(_BROKEN):
            return later
    return end


def _decode_after(tokenizer: TokenizerFacts | None, ids: Array, start: int, end: int) -> str:
    """Decoded after the token before it, since some tokenizers drop a text's leading space."""
    before = _decode(tokenizer, ids[max(0, start - 1) : start])
    joined = _decode(tokenizer, ids[max(0, start - 1) : end])
    if _BROKEN not in before and joined.startswith(before):
        return joined[len(before) :]
    return _decode(tokenizer, ids[start:end])


def _decode(tokenizer: TokenizerFacts | None, ids: Array) -> str:
    return tokenizer.decode(ids.tolist()) if tokenizer else " ".join(map(str, ids.tolist()))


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
