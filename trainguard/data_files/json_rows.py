"""Stream the objects of a JSON array, of JSON Lines, or of objects that simply follow one another."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import mode
from typing import Any, TextIO

from trainguard.core.paths import UnreadableInput
from trainguard.core.privacy import private
from trainguard.data_files.limits import (
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    BrokenRow,
    is_too_deep,
    too_long,
    with_invalid_byte,
)

_BLOCK = 1 << 18
# Files that were joined with cat keep a byte-order mark in the middle.
_SPACE = re.compile("[\\s\ufeff]*")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
WRAPPERS = ("data", "rows", "train", "examples", "records", "items", "instances", "dataset")
_WRAPPER = re.compile(rf'"({"|".join(WRAPPERS)})"\s*:\s*\[\s*\{{')
# The second line of an object that is spread over lines: a key, or an indented item of a list.
_INNER_LINE = re.compile(r'\s*("[^"\n]*"\s*:|[ \t]\{(.*\},)? *\n)')
# What may follow a row on its line: nothing, or the next row.
_NEXT_ROW = re.compile(r"(?:[^\S\n]|\ufeff)*([\n{\[]|$)")
_ARRAY_OF_ROWS = re.compile(r"\[\s*[\n{\]]")
_TOO_DEEP = f"the row is nested more than {MAX_NESTING} deep"

_Row = tuple[int, dict[str, Any]] | BrokenRow


def starts_as_json(opening: str) -> bool:
    return bool(re.match(r'\s*(\[\s*[{\]]|\{\s*["}])', opening))


def is_prose(opening: str) -> bool:
    """Whether the JSON value that opens a text is followed by words, and not by more JSON."""
    try:
        _, end = json.JSONDecoder().raw_decode(opening.lstrip())
    except (ValueError, RecursionError):
        return False
    return opening.lstrip()[end:].lstrip()[:1] not in ("", "{", "[", ",", "\ufeff")


def _constant(word: str) -> float | None:
    """pandas writes NaN for a missing value."""
    return None if word == "NaN" else float(word)


class _NotJson(Exception):
    """The text at the cursor does not parse, so it is not known where the row ends."""


class _Cursor:
    def __init__(self, text: TextIO, path: Path) -> None:
        self._file, self.path, self._buffer, self._at, self.line = text, path, "", 0, 1
        # A key that one object of the last value has twice. JSON keeps only its second value.
        self.repeated_key: str | None = None
        self._decoder = json.JSONDecoder(parse_constant=_constant, object_pairs_hook=self._object)

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._at)
            self.advance(space.end() - self._at if space else 0)
            if self._at < len(self._buffer) or not self._fill():
                return self._buffer[self._at : self._at + 1]

    def advance(self, characters: int) -> None:
        self.line += self._buffer.count("\n", self._at, self._at + characters)
        self._at += characters

    def ahead(self, characters: int) -> str:
        while len(self._buffer) - self._at < characters and self._fill():
            pass
        return self._buffer[self._at : self._at + characters]

    def rest_of_line(self) -> str:
        """The text up to the next line break. The cursor does not move."""
        while (end := self._buffer.find("\n", self._at)) < 0 and self._fill():
            pass
        return self._buffer[self._at : end if end >= 0 else None]

    def value(self) -> tuple[Any, str]:
        """Take the next value, and give it with its text."""
        while True:
            self.repeated_key = None
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at)
                break
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if not (may_go_on and self._fill()):
                    raise _NotJson(self._syntax_error(error)) from None
            except RecursionError:
                raise _NotJson(_TOO_DEEP) from None
            except ValueError:
                raise _NotJson("the row holds a number that is too long to read") from None
        if end - self._at > MAX_ROW_CHARACTERS:
            raise too_long(self.path, self.line)
        source = self._buffer[self._at : end]
        self.advance(len(source))
        return value, source

    def error(self, cause: object) -> UnreadableInput:
        return UnreadableInput(f"{self.path}:{self.line}: {cause}")

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        value = dict(pairs)
        if len(value) < len(pairs):
            self.repeated_key = mode(key for key, _ in pairs)
        return value

    def _syntax_error(self, error: json.JSONDecodeError) -> str:
        line = self.line + self._buffer.count("\n", self._at, error.pos)
        cause = error.msg.removesuffix(" at").removesuffix(" starting").lower()
        if error.pos == self._at:
            cause = "it does not start with {"
        elif cause == "invalid control character" and self._buffer[error.pos] == "\n":
            cause = "a quote is not closed"
        return f"the row is not valid JSON: {cause}" + (f" on line {line}" if line > self.line else "")

    def _fill(self) -> bool:
        rest = self._buffer[self._at :]
        if len(rest) > MAX_ROW_CHARACTERS:
            raise too_long(self.path, self.line)
        if not (more := self._file.read(max(_BLOCK, len(rest)))):
            return False
        self._buffer, self._at = rest + more, 0
        return True


def json_rows(text: TextIO, path: Path, unwrap: Callable[[dict[str, Any]], list[dict[str, Any]]]) -> Iterator[_Row]:
    """`unwrap` gives the rows of a file that is a single object."""
    cursor, is_first = _Cursor(text, path), True
    while start := cursor.peek():
        if is_first and start == "[" and _ARRAY_OF_ROWS.match(cursor.ahead(4096)):
            yield from _array(cursor)
            continue
        rows = _next_rows(cursor)
        if is_first and len(rows) == 1 and not cursor.peek():
            rows = _unwrapped(rows[0], path, unwrap)
        yield from rows
        is_first = False


def _next_rows(cursor: _Cursor) -> list[_Row]:
    """The next object, or the next list of objects. Damage costs the rest of its line, and no more."""
    line = cursor.line
    try:
        value, source = cursor.value()
    except _NotJson as error:
        source = cursor.rest_of_line()
        cursor.advance(len(source))
        broken = with_invalid_byte(source, line) or BrokenRow(line, str(error), source)
        if source.rstrip().endswith(("{", "[", ",")) and _INNER_LINE.match(cursor.ahead(4096)):
            raise broken.refusal(cursor.path) from None
        return [broken]
    if cursor.ahead(1) != "\n" and not _NEXT_ROW.match(cursor.ahead(4096)):
        rest = cursor.rest_of_line()
        cursor.advance(len(rest))
        cause = "the row is not valid JSON: text follows its end"
        return [with_invalid_byte(source + rest, line) or BrokenRow(line, cause, source + rest)]
    if not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        return [_judged(value, source, line, cursor.repeated_key)]
    # The list shares one text, so it is judged as one.
    whole = _judged({"rows": value}, source, line, cursor.repeated_key)
    return [whole] if isinstance(whole, BrokenRow) else [(line, item) for item in value]


def _judged(value: Any, source: str, line: int, repeated_key: str | None) -> _Row:
    """A value that has parsed, as a row, or else what is wrong with it."""
    if broken := with_invalid_byte(source, line):
        return broken
    if source.count("[") + source.count("{") > MAX_NESTING and is_too_deep(value):
        return BrokenRow(line, _TOO_DEEP, source)
    if not isinstance(value, dict):
        return BrokenRow(line, f"a row must be a JSON object, not {type(value).__name__}", source)
    if repeated_key is not None:
        return BrokenRow(line, f"an object has the key {private(repr(repeated_key))} twice", source)
    if _SURROGATE_ESCAPE.search(source):
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            return BrokenRow(line, "the row holds half of a surrogate pair, as when an emoji is cut in two", source)
    return line, value


def _array(cursor: _Cursor) -> Iterator[_Row]:
    cursor.advance(1)
    while (start := cursor.peek()) != "]":
        if not start:
            raise cursor.error("the file ends before the array does")
        line = cursor.line
        try:
            value, source = cursor.value()
        except _NotJson as error:
            raise cursor.error(error) from None
        yield _judged(value, source, line, cursor.repeated_key)
        if cursor.peek() == ",":
            cursor.advance(1)
            if cursor.peek() == "]":
                raise cursor.error("a comma stands before the closing bracket")
        elif cursor.peek() not in ("]", ""):
            raise cursor.error("a comma is missing between two rows")
    cursor.advance(1)


def _unwrapped(only: _Row, path: Path, unwrap: Callable[[dict[str, Any]], list[dict[str, Any]]]) -> list[_Row]:
    if isinstance(only, BrokenRow):
        if _WRAPPER.search(only.source):
            raise only.refusal(path)
        return [only]
    line, value = only
    return [(line, row) for row in unwrap(value)]
