"""A row that cannot be read, and the limits on one row, so that a damaged file is refused quickly."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from trainguard.core.paths import UnreadableInput

NAME_THE_ENCODING = 'name the encoding with --encoding or encoding=, such as "cp1252" for Excel on Western Windows'
# The reader keeps an invalid byte as a surrogate, so that its line can be named.
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")

# About 4 million tokens.
MAX_ROW_CHARACTERS = 1 << 24
MAX_NESTING = 64


@dataclass(frozen=True)
class BrokenRow:
    """`line` is where the damage is, and `source` is the row as the file has it."""

    line: int
    cause: str
    source: str

    def refusal(self, path: Path) -> UnreadableInput:
        return UnreadableInput(f"{path}:{self.line}: {self.cause}")


def with_invalid_byte(source: str, first_line: int) -> BrokenRow | None:
    if source.isascii() or not (found := _UNDECODED_BYTE.search(source)):
        return None
    line, byte = first_line + source.count("\n", 0, found.start()), ord(found.group()) - 0xDC00
    return BrokenRow(line, f"byte 0x{byte:02x} is not UTF-8; {NAME_THE_ENCODING}", source)


def too_long(path: Path, line: int) -> UnreadableInput:
    return UnreadableInput(f"{path}:{line}: this row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters")


def lines(text: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_long(path, number)
        yield line


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        groups = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if not groups:
            return False
        level = [item for group in groups for item in group]
    return True
