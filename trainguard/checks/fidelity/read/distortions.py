"""Find the parts of a row that arrive in another form, and text in a target that nobody wrote."""

from __future__ import annotations

import html
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from trainguard.checks.fidelity.facts import Change, PartKind
from trainguard.checks.fidelity.read.decoded import DecodedRow
from trainguard.checks.fidelity.read.losses import Comparison
from trainguard.checks.fidelity.read.parts import Part, parsed, strings_in
from trainguard.core.facts.rows import RowFacts

_PRINTED_MESSAGE = re.compile(r"\{'(role|from)': '\w+', '(content|value)': |\{'content': .*?, 'role': '\w+'\}")
_PRINTED_ROLE = re.compile(r"'(?:role|from)': '(\w+)'")
_WORD_NONE = re.compile(r"(?<![A-Za-z=] )(?<![A-Za-z=])None")
# A block inside a block, as in Python or YAML, where the indentation carries meaning.
_NESTED_BLOCKS = re.compile(r"^([ \t]+)\S.*:\n\1[ \t]+\S", re.MULTILINE)
_EMPTY_THOUGHT = re.compile(r"<think>\s*(</think>)?")


def distortions(row: Comparison) -> Iterator[tuple[Part, Change]]:
    text = row.seen.text
    for part in row.parts:
        change = _of_call(part, text) if part.kind is PartKind.TOOL_CALL else _of_text(part, text)
        if change is not None:
            yield part, change
    written = "\n".join(part.text for part in row.parts)
    if row.parts and _PRINTED_MESSAGE.search(text) and not _PRINTED_MESSAGE.search(written):
        yield row.parts[0], Change.PYTHON_REPR
    if _has_none_for_a_text(row):
        yield from ((part, Change.NONE_FOR_A_GAP) for part in row.parts if part.is_missing)
    silent = [part for part in row.parts if isinstance(part.value, Mapping) and part.value.get("content", "") is None]
    if silent and _has_none_for_a_text(row):
        yield silent[0], Change.NONE_PRINTED


def null_arguments(rows: Sequence[Comparison]) -> Iterator[tuple[Comparison, Part]]:
    """Calls that are trained with null for an argument which only other tools take.

    Arrow gives all mappings of a column the same keys, and fills the gaps with None.
    """
    calls = [(row, part) for row in rows for part in row.parts if part.kind is PartKind.TOOL_CALL]
    calls = [(row, call) for row, call in calls if isinstance(call.value, Mapping)]
    callers: dict[str, set[str]] = defaultdict(set)
    for _, call in calls:
        for key, value in call.value.items():
            if value is not None:
                callers[key].add(call.text)
    for row, call in calls:
        foreign = [key for key in call.value if callers[key] and call.text not in callers[key]]
        if any(re.search(rf"{re.escape(key)}\W+(null|None)", row.seen.text) for key in foreign):
            yield row, call


def opens_another_turn(seen: DecodedRow, rows: RowFacts) -> bool:
    """Whether the row has an answer, and then ends in the trained header of another."""
    tokenizer = rows.tokenizer
    if tokenizer is None or tokenizer.chat is None or seen.may_lack_text:
        return False
    marker = tokenizer.chat.response_marker.strip()
    before, _, rest = seen.text.rpartition(marker)
    eos = "" if tokenizer.eos_id is None else tokenizer.decode([tokenizer.eos_id])
    if marker not in before or _EMPTY_THOUGHT.sub("", rest).replace(eos, "").strip():
        return False
    follows_a_question = tokenizer.chat.instruction_marker.strip() in before.rpartition(marker)[2]
    return not follows_a_question and bool(seen.trained[seen.token_at(len(before)) :].any())


def opens_with_a_header(seen: DecodedRow, rows: RowFacts) -> bool:
    """Whether an answer's header is followed at once by another header, which is trained."""
    tokenizer = rows.tokenizer
    if tokenizer is None or (chat := tokenizer.chat) is None or not (marker := chat.response_marker.strip()):
        return False
    bos = "" if tokenizer.bos_id in (None, tokenizer.eos_id) else tokenizer.decode([tokenizer.bos_id])
    headers = (header.strip() for header in (marker, chat.instruction_marker, *chat.other_headers, bos))
    second = "|".join(re.escape(header) for header in headers if header)
    found = re.search(rf"{re.escape(marker)}\s*(?:{second})", seen.text)
    return found is not None and bool(seen.trained[seen.token_at(found.end() - 1)])


def _of_call(call: Part, text: str) -> Change | None:
    arguments = parsed(call.value)
    if not isinstance(arguments, Mapping) or not arguments:
        return None
    if isinstance(call.value, str) and json.dumps(call.value, ensure_ascii=False) in text:
        return Change.ENCODED_TWICE
    if repr(arguments) in text:
        return Change.PYTHON_REPR
    # A string of JSON is trained as it was written, with any escapes that it has.
    texts = () if isinstance(call.value, str) else strings_in(arguments)
    return Change.UNICODE_ESCAPES if any(_has_unicode_escapes(one, text) for one in texts) else None


def _of_text(part: Part, text: str) -> Change | None:
    wanted = part.text.strip()
    if not wanted:
        return None
    # A list of several answers may be the very target, as in extraction.
    is_wrapper = not isinstance(part.value, list) or len(part.value) == 1 or part.is_message
    if part.value is not None and is_wrapper and repr(part.value) in text and _holds_one_text(part):
        return Change.PYTHON_REPR
    if repr(part.text.encode()) in text or (
        part.kind is PartKind.ANSWER and repr([part.text]) in text and not isinstance(part.value, list)
    ):
        return Change.PYTHON_REPR
    if wanted in text:
        return Change.PYTHON_REPR if part.kind is PartKind.ANSWER and _is_printed_answer(wanted) else None
    if _has_unicode_escapes(wanted, text):
        return Change.UNICODE_ESCAPES
    if part.kind is PartKind.ANSWER and _NESTED_BLOCKS.search(wanted) and " ".join(wanted.split()) in text:
        return Change.ON_ONE_LINE
    is_escaped = text.count("&") and wanted in html.unescape(text)
    return Change.HTML_ESCAPES if is_escaped else None


def _is_printed_answer(text: str) -> bool:
    """A printed chat that ends with the user or the system wraps no answer. It is code that the answer gives."""
    if not text.startswith("[") or not _PRINTED_MESSAGE.match(text, 1):
        return False
    return _PRINTED_ROLE.findall(text)[-1] not in ("user", "human", "system")


def _holds_one_text(part: Part) -> bool:
    """Not a structured answer, such as a mapping of fields."""
    return part.is_message or not isinstance(part.value, Mapping) or "text" in part.value


def _has_unicode_escapes(wanted: str, text: str) -> bool:
    escaped = json.dumps(wanted)[1:-1]
    return not wanted.isascii() and wanted not in text and escaped in text


def _has_none_for_a_text(row: Comparison) -> bool:
    rest = row.seen.text
    if "None" not in rest:
        return False
    for written in strings_in([row.cells.get(column) for column in {part.column for part in row.parts}]):
        rest = rest.replace(written, "") if "None" in written else rest
    return any(rest[: found.start()].rstrip(" ")[-1:] in "\n>]:" for found in _WORD_NONE.finditer(rest))
