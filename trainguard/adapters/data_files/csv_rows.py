"""Stream the rows of a CSV or TSV file, whatever its separator and whatever stands above its header."""

from __future__ import annotations

import csv
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from trainguard.adapters.data_files.limits import MAX_ROW_CHARACTERS, lines
from trainguard.adapters.paths import UnreadableInput

_SEPARATORS = (",", "\t", ";", "|")
_LINES_ABOVE_HEADER = 20
# pandas, which datasets reads CSV with, turns these into missing values.
_READ_AS_MISSING = {"NA", "N/A", "n/a", "NULL", "null", "NaN", "nan", "None", "<NA>", "#N/A"}
_NUMBER = re.compile(r"[-+]?\d*\.?\d+(e[-+]?\d+)?", re.IGNORECASE)


def plain_name(name: Any) -> str:
    """A column's name without its case, its spaces and any invisible marks."""
    return re.sub(r"[\s-]+", "_", re.sub("[\ufeff\u200b]", "", str(name)).strip().lower())


def csv_rows(
    text: TextIO, path: Path, known: Collection[str], quirks: dict[str, str]
) -> Iterator[tuple[int, dict[str, Any]]]:
    source = lines(text, path)
    head = list(islice(source, _LINES_ABOVE_HEADER))
    if not any(line.strip() for line in head):
        return
    # The limit is the process's own, so it is put back.
    usual_limit = csv.field_size_limit(MAX_ROW_CHARACTERS)
    try:
        skipped, separator = _find_header(head, known)
        if any(line.strip() for line in head[:skipped]):
            quirks[f"{path.name} has text above its header"] = f"pass skiprows={skipped}"
        if separator != ("\t" if ".tsv" in path.suffixes else ","):
            quirks[f"{path.name} is separated by {separator!r}"] = f"pass sep={separator!r}"
        is_spaced = f"{separator} " in head[skipped] and all(
            cell.startswith(" ") for cell in head[skipped].split(separator)[1:]
        )
        if is_spaced:
            quirks[f"{path.name} has a space after each separator"] = "pass skipinitialspace=True"
        reader = csv.reader(chain(head[skipped:], source), delimiter=separator, strict=True, skipinitialspace=is_spaced)
        yield from _rows(reader, skipped, path, quirks)
    finally:
        csv.field_size_limit(usual_limit)


def _find_header(head: list[str], known: Collection[str]) -> tuple[int, str]:
    """The line and separator that give the most known names, or else the first line, split into the most cells."""
    choices = []
    for number, line in enumerate(head):
        for separator in _SEPARATORS:
            cells = [plain_name(cell.strip(' "')) for cell in line.split(separator) if cell.strip()]
            if cells and not line.lower().startswith("sep="):
                matches = len(set(cells) & set(known))
                choices.append(
                    (matches if 3 * matches >= len(cells) or not number else 0, -number, len(cells), separator)
                )
    _, line_number, _, separator = max(choices, key=lambda choice: choice[:3], default=(0, 0, 0, ","))
    return -line_number, separator


def _rows(reader: Any, skipped: int, path: Path, quirks: dict[str, str]) -> Iterator[tuple[int, dict[str, Any]]]:
    line = skipped + 1
    try:
        header = next(reader)
        names = [plain_name(name) for name in header if name.strip()]
        if len(set(names)) < len(names):
            raise UnreadableInput(f"{path}:{line}: the header names a column twice")
        width = max((index + 1 for index, name in enumerate(header) if name.strip()), default=0)
        numeric, line = {name for name in header if plain_name(name) != "label"}, skipped + reader.line_num + 1
        for cells in reader:
            if cells == header:
                quirks[f"{path.name} repeats its header"] = f"delete line {line}"
            elif any(cell.strip() for cell in cells):
                if len(cells) < width or any(cell.strip() for cell in cells[len(header) :]):
                    cause = (
                        f"{len(cells)} cells under a header of {width}; a cell that holds the separator needs quotes"
                    )
                    raise UnreadableInput(f"{path}:{line}: {cause}")
                if not _READ_AS_MISSING.isdisjoint(cells):
                    quirks[f"{path.name} has cells such as NA or None, which become missing values"] = (
                        "pass keep_default_na=False"
                    )
                row = {name: cell or None for name, cell in zip(header, cells, strict=False) if name.strip()}
                numeric = {name for name in numeric if _NUMBER.fullmatch(row.get(name) or "")}
                yield line, row
            elif any(cells) or len(cells) > 1:
                quirks[f"{path.name} has rows of empty cells, which become rows of None"] = "delete those rows"
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        cause = (
            f"a cell is longer than {MAX_ROW_CHARACTERS:,} characters"
            if "limit" in str(error)
            else f"a quote is not closed or not doubled ({error})"
        )
        raise UnreadableInput(f"{path}:{line}: {cause}") from None
    for name in sorted(
        numeric
        & {
            name
            for name in header
            if plain_name(name) in ("text", "prompt", "completion", "output", "chosen", "rejected")
        }
    ):
        quirks[f"every {name} in {path.name} is a number, and would not be read as text"] = (
            "pass features that make it a string"
        )
