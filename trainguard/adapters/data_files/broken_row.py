"""A row of a text file that cannot be read, though the rows after it can."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from trainguard.adapters.paths import UnreadableInput

NAME_THE_ENCODING = 'name the encoding with --encoding or encoding=, such as "cp1252" for Excel on Western Windows'
# The reader keeps an invalid byte as a surrogate, so that its line can be named.
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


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
