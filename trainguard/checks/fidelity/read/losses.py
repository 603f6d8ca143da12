"""Find the parts of a row that do not arrive, or arrive twice."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from trainguard.checks.fidelity.facts import Change, PartKind
from trainguard.checks.fidelity.read.decoded import DecodedRow, Span, letters
from trainguard.checks.fidelity.read.parts import Part, parsed, strings_in

# A text is sought in pieces of this many letters, so that an edit here and there does not hide it.
_PIECE = 12
_MAX_PIECES = 24
# Each is sought in the whole row, and an agent's trace has hundreds.
_MAX_CALLS = 4
_MIN_PART = 6
_MIN_REPEAT = 16
_ASKED = (PartKind.QUESTION, PartKind.INPUT, PartKind.SYSTEM)


@dataclass(frozen=True, eq=False)
class Comparison:
    """One reading of a raw row, against the text that the model gets."""

    seen: DecodedRow
    parts: list[Part]
    cells: Mapping[str, Any]

    @cached_property
    def spans(self) -> dict[Part, Span]:
        return self.seen.spans_of(self.parts)

    @cached_property
    def fates(self) -> dict[Part, Change | None]:
        """None for a part that arrives. One that is too short to tell is left out."""
        fates: dict[Part, Change | None] = {}
        calls = [part for part in self.parts if part.kind is PartKind.TOOL_CALL]
        for call in calls[:_MAX_CALLS]:
            fates[call] = None if self._call_arrives(call) else Change.LOST
        for part in self.parts:
            if part.kind is not PartKind.TOOL_CALL and len(self._letters[part]) >= _MIN_PART:
                fates[part] = self._fate(part)
        return fates

    @property
    def fit(self) -> tuple[int, int]:
        """Of two readings, the better explains more of the text, and then has fewer parts that do not arrive."""
        arrived = [part for part, fate in self.fates.items() if fate is None]
        return sum(len(self._letters[part]) for part in arrived), len(arrived) - len(self.fates)

    @property
    def is_source(self) -> bool:
        """Whether the text was made from these columns, and they are not merely left over in the dataset."""
        arrived = [part for part, fate in self.fates.items() if fate is not Change.LOST]
        if any(part.kind is PartKind.QUESTION or part.is_message for part in arrived):
            return True
        return 2 * sum(len(self._letters[part]) for part in arrived) >= len(self.seen.letters) > 0

    @property
    def after_the_prompt(self) -> str:
        ends = (end for part, (_, end) in self.spans.items() if part.kind in _ASKED)
        return self.seen.text[max(ends, default=0) :]

    @cached_property
    def is_whole(self) -> bool:
        """Truncation takes a row's start or its end, so a row that has both was not cut."""
        said = [part for part in self.parts if part.kind in (PartKind.QUESTION, PartKind.ANSWER) and part.text.strip()]
        opening = [part for part in self.parts if part.kind is PartKind.SYSTEM] + said[:1]
        has_both_ends = len(said) > 1 and all(part in self.spans for part in (*opening, said[-1]))
        return has_both_ends or not self.seen.may_lack_text

    def losses(self) -> Iterator[tuple[Part, Change]]:
        for part, fate in self.fates.items():
            if fate is not None and not part.is_optional and self.is_whole:
                yield part, fate

    def trained_marks(self) -> Iterator[Part]:
        """The parts that are marked as not to be trained, and whose last token is trained."""
        said = [part for part in self.parts if part.kind is not PartKind.TOOL_CALL and part.text.strip()]
        turns = [part for part in said if part.kind is not PartKind.TOOL_SCHEMA and part.is_message]
        for part, following in zip(turns, [*turns[1:], *turns[-1:]], strict=True):
            # Where the user's code drops the turn, its words may be found in a later one, which is then missed.
            is_there = part in self.spans and (following in self.spans or not self.is_whole)
            if part.mark and is_there and self.seen.trained[self.seen.token_at(self.spans[part][1] - 1)]:
                yield part

    def repeats(self) -> Iterator[tuple[Part, Change]]:
        for part in self.parts:
            wanted = self._letters[part]
            if len(wanted) < _MIN_REPEAT or self.seen.letters.count(wanted) < 2:
                continue
            if part.kind is PartKind.QUESTION and (copy := self._copy_in_the_answer(part)):
                # A copy inside the text of a message takes another fix than a turn that is repeated.
                is_inside_a_message = copy.is_message and copy.kind is PartKind.ANSWER
                yield (copy if is_inside_a_message else part), Change.ANSWER_REPEATS_PROMPT
            elif self._belongs_once(part) and self.seen.letters.count(wanted) > self._times_written(wanted):
                yield part, Change.REPEATED

    @cached_property
    def _letters(self) -> dict[Part, str]:
        return {part: letters(part.text) for part in self.parts}

    @cached_property
    def _all_letters(self) -> str:
        return "|".join(self._letters.values())

    def _fate(self, part: Part) -> Change | None:
        wanted = self._letters[part]
        if wanted in self.seen.letters or letters(json.dumps(part.text)) in self.seen.letters:
            return None
        starts = range(0, max(len(wanted) - _PIECE, 0) + 1, max(_PIECE, len(wanted) // _MAX_PIECES))
        # A piece that another part holds too would be found even if this part were lost.
        pieces = [wanted[start : start + _PIECE] for start in starts]
        pieces = [piece for piece in pieces if self._all_letters.count(piece) == wanted.count(piece)]
        found = [piece in self.seen.letters for piece in pieces]
        if not found:
            return None
        if not found[0] and 5 * sum(found) < len(found):
            return Change.LOST
        only_the_start_arrives = not any(found[sum(found) :]) and found.count(False) >= max(2, 0.4 * len(found))
        return Change.CUT_SHORT if part.kind is PartKind.ANSWER and only_the_start_arrives else None

    def _call_arrives(self, call: Part) -> bool:
        """Its name, and one of its arguments, must follow the question. The schema before that has the name too."""
        earlier = self.parts[: self.parts.index(call)]
        asked = [self.spans[part][1] for part in earlier if part.kind is PartKind.QUESTION and part in self.spans]
        rest = self.seen.text[max(asked, default=0) :]
        values = list(_scalars_in(parsed(call.value)))
        spellings = [letters(form)[:_PIECE] for value in values for form in (str(value), json.dumps(value))]
        after_the_question = letters(rest)
        has_arguments = not values or any(spelling in after_the_question for spelling in spellings)
        for part in self.parts:
            if part.kind is not PartKind.TOOL_CALL and len(part.text) > len(call.text) + _MIN_PART:
                rest = rest.replace(part.text.strip(), "")
        return has_arguments and letters(call.text) in letters(rest)

    def _copy_in_the_answer(self, question: Part) -> Part | None:
        """The part with which the answer's column holds the prompt again, before the real answer."""
        wanted = self._letters[question]
        own = [part for part in self.parts if part.column == question.column]
        later = [part for part in self.parts if part.column != question.column and part.kind is not PartKind.SYSTEM]
        if not later or question is not next(part for part in own if part.kind is PartKind.QUESTION):
            return None
        first = self._letters[later[0]]
        is_copy = first.startswith(wanted) and (later[0].kind is PartKind.QUESTION or len(first) > len(wanted))
        return later[0] if is_copy else None

    def _belongs_once(self, part: Part) -> bool:
        """A plain answer may also be one of the options of a column that is gone, so only a doubled one counts."""
        if part.kind is PartKind.ANSWER:
            return part.is_message or self._letters[part] * 2 in self.seen.letters
        return part.kind in _ASKED

    def _times_written(self, wanted: str) -> int:
        """In the parts, and in other columns. One that holds the whole row is a formatter's result, and no source."""
        return sum(text.count(wanted) for text in (self._all_letters, *self._other_letters) if text != wanted)

    @cached_property
    def _other_letters(self) -> list[str]:
        columns = {part.column for part in self.parts}
        others = [
            letters(text) for name, cell in self.cells.items() if name not in columns for text in strings_in(cell)
        ]
        spare = [text for text in others if 2 * len(text) < len(self.seen.letters)]
        calls = [
            letters(text) for part in self.parts if part.kind is PartKind.TOOL_CALL for text in strings_in(part.value)
        ]
        return [*spare, "|" + "|".join(calls)]


def _scalars_in(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _scalars_in(item)
    elif value is not None and not isinstance(value, bool):
        yield value
