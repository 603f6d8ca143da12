"""Find the rows whose training does not start where their answer does."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trainguard.checks.fidelity.facts import MaskStartFacts, PartKind, Slip
from trainguard.checks.fidelity.read.decoded import DecodedRow, Span, letters
from trainguard.checks.fidelity.read.losses import Comparison
from trainguard.core.facts.model import ChatFormat
from trainguard.core.facts.rows import RowFacts

_PLAIN_MARKER = re.compile(r"(?:#+ ?)?\b(?:Response|Answer|Assistant|Output|Completion):|\[/INST\]", re.IGNORECASE)
_MID_SENTENCE = re.compile(r"\w ?\w")
# A mask that ends on one of these was put there on purpose, as after a prefilled "Answer:" or a reasoning block.
_ENDS_OF_A_MARKER = tuple(">:]\n#=")
# A prefilled opening is longer than the slip of a special token or two.
_MAX_SLIP = 2
# A token that spans the boundary takes a few letters of the question with it.
_MERGED_LETTERS = 4


@dataclass(frozen=True)
class _Start:
    slip: Slip
    # The last masked token, and how many tokens of the answer are trained.
    after: str
    trained: int


def read_mask_starts(rows: RowFacts, sample: Sequence[tuple[DecodedRow, Comparison | None]]) -> MaskStartFacts:
    chat = rows.tokenizer.chat if rows.tokenizer else None
    judged, starts = 0, []
    for seen, raw in sample:
        questions, answers = _turns(seen, raw, chat)
        if answers and seen.trained.any() and not seen.trained[:2].any():
            judged += 1
            early = [*_in_system_turn(seen, chat, answers), *_early(seen, questions, answers)]
            starts += [*early, *_late(seen, answers)][:1]
    slips = () if _follow_a_marker(starts) else tuple(start.slip for start in starts)
    return MaskStartFacts(task=rows.task, origin=rows.origin, rows=rows, judged=judged, slips=slips)


def _turns(seen: DecodedRow, raw: Comparison | None, chat: ChatFormat | None) -> tuple[list[Span], list[Span]]:
    """Where the questions and the answers stand: by the raw row, or else by the markers in the text."""
    if raw is not None:
        questions = [span for part, span in raw.spans.items() if part.kind in (PartKind.QUESTION, PartKind.INPUT)]
        answers = [span for part, span in raw.spans.items() if part.kind is PartKind.ANSWER and not part.is_optional]
        # A very short answer is found by chance in the text around it.
        if questions and (answers := [span for span in answers if span[1] - span[0] > _MERGED_LETTERS]):
            return questions, answers
    if chat is not None and chat.response_marker.strip() in seen.text:
        return _bodies(seen.text, chat.instruction_marker, chat), _bodies(seen.text, chat.response_marker, chat)
    markers = list(_PLAIN_MARKER.finditer(seen.text))
    return ([(0, markers[0].start())], [(markers[0].end(), len(seen.text))]) if len(markers) == 1 else ([], [])


def _bodies(text: str, header: str, chat: ChatFormat) -> list[Span]:
    ends = [end.strip() for end in (*chat.closers, *chat.other_headers, chat.response_marker) if end.strip()]
    body = re.compile(rf"{re.escape(header.strip())}(.*?)(?={'|'.join(map(re.escape, ends))}|\Z)", re.DOTALL)
    return [found.span(1) for found in body.finditer(text)] if header.strip() else []


def _in_system_turn(seen: DecodedRow, chat: ChatFormat | None, answers: list[Span]) -> Iterator[_Start]:
    """A mask may cover the system turn alone, but not half of a sentence in it."""
    first = int(seen.trained.argmax())
    offset, first_question = int(seen.starts[first]), seen.text.find(chat.instruction_marker.strip()) if chat else -1
    if 0 < offset < min(first_question, answers[0][0]) and _MID_SENTENCE.match(seen.text, offset - 1):
        slip = Slip(seen.index, first - seen.token_at(answers[0][0]), seen.left_padding, is_in_system_turn=True)
        yield _Start(slip, after="", trained=0)


def _early(seen: DecodedRow, questions: list[Span], answers: list[Span]) -> Iterator[_Start]:
    for start, end in questions:
        answer = next((begin for begin, _ in answers if begin >= end), None)
        if answer is None or (first := _start_of_only_run(seen, (start, end))) is None:
            continue
        offset = int(seen.starts[first])
        if letters(seen.text[start:offset]) and len(letters(seen.text[offset:end])) > _MERGED_LETTERS:
            yield from _unless_at_a_marker(seen, first, first - seen.token_at(answer), 0)


def _late(seen: DecodedRow, answers: list[Span]) -> Iterator[_Start]:
    for start, end in answers:
        if (first := _start_of_only_run(seen, (start, end))) is None:
            continue
        skipped = seen.text[start : seen.starts[first]]
        if letters(skipped):
            opening = seen.token_at(start + len(skipped) - len(skipped.lstrip()))
            yield from _unless_at_a_marker(seen, first, first - opening, seen.token_at(end - 1) + 1 - first)


def _start_of_only_run(seen: DecodedRow, span: Span) -> int | None:
    """The token inside the span at which training starts. None where tokens are picked one by one, or none is."""
    first, last = seen.token_at(span[0]), seen.token_at(span[1] - 1)
    trained = seen.trained[first : last + 1]
    rises = np.flatnonzero(trained[1:] & ~trained[:-1])
    return first + 1 + int(rises[0]) if len(rises) == 1 and not trained[0] else None


def _unless_at_a_marker(seen: DecodedRow, first: int, tokens: int, trained: int) -> Iterator[_Start]:
    if not seen.text[: seen.starts[first]].rstrip(" ").endswith(_ENDS_OF_A_MARKER):
        after = seen.text[seen.starts[first - 1] : seen.starts[first]]
        yield _Start(Slip(seen.index, tokens, seen.left_padding), after, trained)


def _follow_a_marker(starts: list[_Start]) -> bool:
    """Whether training starts after the same words in every row, as after a prefilled "The answer is"."""
    if not starts or any(start.slip.tokens < 0 for start in starts):
        return False
    ((after, count),) = Counter(start.after for start in starts).most_common(1)
    is_short_slip = all(start.slip.tokens <= _MAX_SLIP and start.trained > start.slip.tokens for start in starts)
    return count >= 0.9 * len(starts) and not (is_short_slip and after[-1:].isalnum())
