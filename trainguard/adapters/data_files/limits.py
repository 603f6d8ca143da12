"""Limits on one row, far above real use, so that a damaged file is refused before it fills the memory."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from trainguard.adapters.paths import UnreadableInput

# About 4 million tokens.
MAX_ROW_CHARACTERS = 1 << 24
MAX_NESTING = 64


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
        groups = [one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list)]
        if not groups:
            return False
        level = [item for group in groups for item in group]
    return True
