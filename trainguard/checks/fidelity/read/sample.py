"""Choose the rows to compare, and gather what differs in them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from trainguard.checks.fidelity.facts import Change, Difference, FidelityFacts, PartKind
from trainguard.checks.fidelity.read.decoded import DecodedRow, letters, read_seen
from trainguard.checks.fidelity.read.distortions import (
    distortions,
    null_arguments,
    opens_another_turn,
    opens_with_a_header,
)
from trainguard.checks.fidelity.read.losses import Comparison
from trainguard.checks.fidelity.read.marked_turns import MARKS, marked_rows, may_have_marks
from trainguard.checks.fidelity.read.mask_starts import read_mask_starts
from trainguard.checks.fidelity.read.parts import Part, readings, sides_part_at_a_question, texts_of_a_pair
from trainguard.core.facts.base import Array, Facts, Task
from trainguard.core.facts.rows import RowFacts
from trainguard.hf.tokenizer.response_spans import Spelling
from trainguard.scan.python_sources import spread_order
from trainguard.scan.rows.setup import Setup
from trainguard.scan.sources import spread

TASKS = (Task.CAUSAL, Task.SEQ2SEQ, Task.KTO, Task.PAIRS, Task.REWARD)
SAMPLE_ROWS = 64
_MIN_ROWS = 8
_ROWS_WITH_NO_RAW = 16
_MAX_TOKENS = 60_000
_ROWS_SEARCHED_FOR_MARKS = 2000
_NO_LIMIT = 2**31

Cells = Mapping[str, Any]


def read_fidelity(
    setup: Setup, rows: RowFacts, raw_row: Callable[[int], Cells], candidates: Sequence[int] | None = None
) -> list[Facts]:
    """`raw_row` gives the cells of the row at a position. `candidates` are the positions that it knows, if not all."""
    if setup.live_tokenizer is None or rows.task not in TASKS or not len(rows):
        return []
    spelling = Spelling(setup.live_tokenizer)
    limits = _limit(rows.counts.length, rows.truncation.max_length), _limit(rows.counts.supervised, None)
    sample = []
    for index, side in _chosen(rows, candidates):
        seen = read_seen(rows, index, spelling, limits)
        sample.append((seen, _best_reading(seen, raw_row(index), side, setup.text_field)))
        # With tokens alone, only what code does to most rows can be seen.
        if len(sample) == _ROWS_WITH_NO_RAW and all(raw is None for _, raw in sample):
            break
    compared = [raw for _, raw in sample if raw is not None]
    # Leftover columns agree with the text in a few rows by chance.
    if 2 * len(compared) < len(sample):
        sample, compared = [(seen, None) for seen, _ in sample], []
    differences = list(_differences(compared))
    if rows.task is Task.CAUSAL:
        differences += [one for raw in compared for one in _passed_over(raw, setup)]
    if rows.task in (Task.PAIRS, Task.REWARD):
        by_words = rows.task is Task.REWARD
        unlike = [raw.seen.index for raw in compared if sides_part_at_a_question(raw.cells, by_words=by_words)]
        differences += [Difference(index, Change.SIDES_DIFFER, PartKind.QUESTION) for index in unlike]
    for change, is_in in ((Change.TURN_OPENED, opens_another_turn), (Change.HEADER_TWICE, opens_with_a_header)):
        differences += [Difference(seen.index, change, PartKind.ANSWER) for seen, _ in sample if is_in(seen, rows)]
    if candidates is not None or any(may_have_marks(raw.cells) for raw in compared):
        further = _marked_beyond(rows, raw_row, candidates, {seen.index for seen, _ in sample})
        found = (
            _best_reading(read_seen(rows, at, spelling, limits), raw_row(at), None, setup.text_field) for at in further
        )
        differences += _trained_marks(rows, [*compared, *filter(None, found)])
    rows_with = Counter(kind for raw in compared for kind in {part.kind for part in raw.parts if part.text.strip()})
    facts = FidelityFacts(
        task=rows.task,
        origin=rows.origin,
        rows=rows,
        sampled=len(sample),
        rows_with=rows_with,
        columns=frozenset(part.column for raw in compared for part in raw.parts),
        differences=tuple(differences),
    )
    return [facts, read_mask_starts(rows, sample)]


def read_text_pairs(setup: Setup, rows: RowFacts) -> list[Facts]:
    """For a classifier of two texts. A model with inputs of its own may be given the second text apart."""
    if setup.live_tokenizer is None or rows.model.custom_inputs or not len(rows):
        return []
    if not texts_of_a_pair(rows.read_cells(0)):
        return []
    spelling = Spelling(setup.live_tokenizer)
    limits = _limit(rows.counts.length, rows.truncation.max_length), _NO_LIMIT
    sample = [
        Comparison(read_seen(rows, index, spelling, limits), texts_of_a_pair(rows.read_cells(index)), {})
        for index, _ in _chosen(rows, None)
    ]
    compared = [raw for raw in sample if raw.is_source]
    if 2 * len(compared) < len(sample):
        return []
    facts = FidelityFacts(
        task=rows.task,
        origin=rows.origin,
        rows=rows,
        sampled=len(sample),
        rows_with={PartKind.INPUT: len(compared)},
        columns=frozenset(part.column for raw in compared for part in raw.parts),
        differences=tuple(_difference(raw, part, change) for raw in compared for part, change in raw.losses()),
    )
    return [facts]


def _limit(lengths: Array, setting: int | None) -> int:
    """The length at which rows were cut. Where no setting says, rows that share the greatest length probably were."""
    longest = int(lengths.max())
    is_crowded = (lengths == longest).sum() > 1 + (lengths == longest - 1).sum()
    return longest if longest == setting or is_crowded else _NO_LIMIT


def _chosen(rows: RowFacts, candidates: Sequence[int] | None) -> Iterator[tuple[int, str | None]]:
    """Positions spread over the data, each with its side if the rows are pairs. The sides take turns."""
    is_paired = rows.task in (Task.PAIRS, Task.REWARD)
    size = len(rows) // 2 if is_paired else len(rows)
    known = range(size) if candidates is None else candidates
    tokens = 0
    for count, place in enumerate(spread_order(len(known))):
        if count >= SAMPLE_ROWS or (count >= _MIN_ROWS and tokens > _MAX_TOKENS):
            return
        index = known[place] + (size if is_paired and count % 2 else 0)
        tokens += int(rows.counts.length[index])
        yield index, ("chosen", "rejected")[count % 2] if is_paired else None


def _marked_beyond(
    rows: RowFacts, raw_row: Callable[[int], Cells], candidates: Sequence[int] | None, sampled: set[int]
) -> list[int]:
    """Marks are often rare, so some rows that have one are sought outside the sample."""
    if rows.task in (Task.PAIRS, Task.REWARD):
        return []
    positions = spread(len(rows), _ROWS_SEARCHED_FOR_MARKS).tolist() if candidates is None else candidates
    return marked_rows(raw_row, (position for position in positions if position not in sampled))


def _trained_marks(rows: RowFacts, compared: list[Comparison]) -> Iterator[Difference]:
    for raw in compared:
        for part in raw.trained_marks():
            # Rows that were rendered before packing have no cells, and do not show whether questions are masked.
            if part.kind in (PartKind.ANSWER, PartKind.REASONING) or rows.read_cells(raw.seen.index):
                yield replace(_difference(raw, part, Change.MARK_IGNORED), mark=(part.mark, MARKS[part.mark]))


def _best_reading(seen: DecodedRow, cells: Cells, side: str | None, text_column: str) -> Comparison | None:
    comparisons = (Comparison(seen, parts, cells) for parts in readings(cells, side))
    # Training on the answers' column alone is a choice.
    wanted = (one for one in comparisons if not any(_is_answer_in(part, text_column) for part in one.parts))
    return max((one for one in wanted if one.is_source), key=lambda one: one.fit, default=None)


def _is_answer_in(part: Part, column: str) -> bool:
    return part.kind is PartKind.ANSWER and part.column == column and not part.is_message


def _differences(compared: list[Comparison]) -> Iterator[Difference]:
    # Where the prompt is followed by something that varies, the answers come from elsewhere than their column.
    has_other_answers = len({raw.after_the_prompt for raw in compared if not raw.seen.may_lack_text}) > 1
    for raw in compared:
        distorted = dict(distortions(raw))
        lost = [
            (part, change)
            for part, change in raw.losses()
            if part not in distorted and not (has_other_answers and _is_from_elsewhere(raw, part))
        ]
        for part, change in (*distorted.items(), *lost, *raw.repeats()):
            yield _difference(raw, part, change)
    for raw, call in null_arguments(compared):
        yield _difference(raw, call, Change.NULL_ARGUMENTS)


def _passed_over(raw: Comparison, setup: Setup) -> Iterator[Difference]:
    """A text column that holds the same row in another form than the one that is trained."""
    text, chat = raw.cells.get(setup.text_field), setup.tokenizer.chat if setup.tokenizer else None
    question = next((part for part in raw.parts if part.kind is PartKind.QUESTION), None)
    if not isinstance(text, str) or question is None or question.column not in ("messages", "prompt"):
        return
    written, trained = letters(text), raw.seen.letters
    is_trained = written in trained or trained in written
    if question.text.strip() in text and not is_trained and not raw.seen.may_lack_text:
        kind = PartKind.RENDERED if chat and chat.response_marker.strip() in text else PartKind.BACKGROUND
        yield Difference(raw.seen.index, Change.PASSED_OVER, kind, setup.text_field, text)


def _is_from_elsewhere(raw: Comparison, part: Part) -> bool:
    """Whether nothing at all arrives of a plain column of answers."""
    fates = [fate for other, fate in raw.fates.items() if other.column == part.column]
    is_answer = part.kind in (PartKind.ANSWER, PartKind.REASONING)
    return is_answer and not part.is_message and all(fate is Change.LOST for fate in fates)


def _difference(raw: Comparison, part: Part, change: Change) -> Difference:
    written = f"{part.text}({part.value})" if part.kind is PartKind.TOOL_CALL else part.text
    return Difference(raw.seen.index, change, part.kind, part.column, written, part.is_message, part.has_old_name)
