"""Limits on one row, far above real use, so that a damaged file is refused before it fills the memory."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from trainguard.adapters.paths import UnreadableInput

# About 4 million tokens.
MAX_ROW_CHARACTERS = 1 << 24
MAX_NESTING = 64
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


def too_long(path: Path, line: int) -> UnreadableInput:
    return UnreadableInput(f"{path}:{line}: this row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters")


def require_utf8(text: str, path: Path, first_line: int) -> None:
    """The reader keeps an invalid byte as a surrogate, so that its line can be named."""
    if not text.isascii() and (found := _UNDECODED_BYTE.search(text)):
        line, byte = first_line + text.count("\n", 0, found.start()), ord(found.group()) - 0xDC00
        raise UnreadableInput(
            f"{path}:{line}: byte 0x{byte:02x} is not UTF-8 (Windows-1252, perhaps); save the file as UTF-8"
        )


def lines(text: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_long(path, number)
        require_utf8(line, path, number)
        yield line


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        groups = [one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list)]
        if not groups:
            return False
        level = [item for group in groups for item in group]
    return True
