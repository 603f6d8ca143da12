"""Stream the objects of a JSON array, of JSON Lines, or of objects that simply follow one another."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from trainguard.adapters.data_files.limits import MAX_NESTING, MAX_ROW_CHARACTERS, is_too_deep, require_utf8, too_long
from trainguard.adapters.paths import UnreadableInput

_BLOCK = 1 << 18
# Files that were joined with cat keep a byte-order mark in the middle.
_SPACE = re.compile("[\\s\ufeff]*")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
# pandas writes NaN for a missing value.
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)
_WRAPPERS = ("data", "rows", "train", "examples", "records", "items", "instances", "dataset")


class _Cursor:
    def __init__(self, text: TextIO, path: Path) -> None:
        self._file, self._path, self._buffer, self._at, self.line = text, path, "", 0, 1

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

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
                break
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if not (may_go_on and self._fill()):
                    line = self.line + self._buffer.count("\n", self._at, error.pos)
                    later = f" on line {line}" if line > self.line else ""
                    raise self.error(
                        "the row is not valid JSON: "
                        f"{error.msg.removesuffix(' at').removesuffix(' starting').lower()}{later}"
                    ) from None
            except RecursionError:
                raise self.error(f"the row is nested more than {MAX_NESTING} deep") from None
            except ValueError:
                raise self.error("the row holds a number that is too long to read") from None
        self._check(value, self._buffer[self._at : end])
        self.advance(end - self._at)
        return value

    def error(self, cause: str) -> UnreadableInput:
        return UnreadableInput(f"{self._path}:{self.line}: {cause}")

    def _check(self, value: Any, source: str) -> None:
        if len(source) > MAX_ROW_CHARACTERS:
            raise too_long(self._path, self.line)
        if source.count("[") + source.count("{") > MAX_NESTING and is_too_deep(value):
            raise self.error(f"the row is nested more than {MAX_NESTING} deep")
        if _SURROGATE_ESCAPE.search(source):
            try:
                json.dumps(value, ensure_ascii=False).encode()
            except UnicodeEncodeError:
                raise self.error("the row holds half of a surrogate pair, as when an emoji is cut in two") from None

    def _fill(self) -> bool:
        rest = self._buffer[self._at :]
        if len(rest) > MAX_ROW_CHARACTERS:
            raise too_long(self._path, self.line)
        if not (more := self._file.read(max(_BLOCK, len(rest)))):
            return False
        require_utf8(more, self._path, self.line + rest.count("\n"))
        self._buffer, self._at = rest + more, 0
        return True


def json_rows(text: TextIO, path: Path, quirks: dict[str, str]) -> Iterator[tuple[int, dict[str, Any]]]:
    cursor, is_first = _Cursor(text, path), True
    while start := cursor.peek():
        for line, value in _items(cursor) if start == "[" else [(cursor.line, cursor.value())]:
            if not isinstance(value, dict):
                raise UnreadableInput(f"{path}:{line}: a row must be a JSON object, not {type(value).__name__}")
            is_lone = is_first and start != "[" and not cursor.peek()
            for row in _unwrapped(value, path, quirks) if is_lone else [value]:
                yield line, row
        is_first = False


def _items(cursor: _Cursor) -> Iterator[tuple[int, Any]]:
    cursor.advance(1)
    while (start := cursor.peek()) != "]":
        if not start:
            raise cursor.error("the file ends before the array does")
        yield cursor.line, cursor.value()
        if cursor.peek() == ",":
            cursor.advance(1)
            if cursor.peek() == "]":
                raise cursor.error("a comma stands before the closing bracket")
        elif cursor.peek() not in ("]", ""):
            raise cursor.error("a comma is missing between two rows")
    cursor.advance(1)


def _unwrapped(value: dict[str, Any], path: Path, quirks: dict[str, str]) -> list[dict[str, Any]]:
    """The rows of a file that is one object around a list of them."""
    for name in _WRAPPERS:
        if isinstance(rows := value.get(name), list) and all(isinstance(row, dict) for row in rows):
            quirks[f'{path.name} keeps its rows under "{name}"'] = f'pass field="{name}"'
            return rows
    return [value]
