"""Stream the rows of a CSV or TSV file, whatever its separator and whatever stands above its header."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any, TextIO

from trainguard.core.paths import UnreadableInput
from trainguard.core.privacy import private
from trainguard.data_files.limits import MAX_ROW_CHARACTERS, BrokenRow, lines, with_invalid_byte

_SEPARATORS = (",", "\t", ";", "|")
_LINES_ABOVE_HEADER = 20
# pandas, which datasets reads CSV with, turns these into missing values.
READ_AS_MISSING = {"NA", "N/A", "n/a", "NULL", "null", "NaN", "nan", "None", "<NA>", "#N/A"}
# And it gives this name, with its place, to a column that has none.
UNNAMED = "Unnamed: "
_TEXT_COLUMNS = ("text", "prompt", "completion", "output", "chosen", "rejected")
_NUMBER = re.compile(r"[-+]?\d*\.?\d+(e[-+]?\d+)?", re.IGNORECASE)


def plain_name(name: Any) -> str:
    """A column's name without its case, its spaces and any invisible marks."""
    return re.sub(r"[\s-]+", "_", re.sub("[\ufeff\u200b]", "", str(name)).strip().lower())


def csv_rows(
    text: TextIO, path: Path, known: Collection[str], quirks: dict[str, str], not_rows: list[str]
) -> Iterator[tuple[int, dict[str, Any]] | BrokenRow]:
    """It notes in `quirks` what `datasets` would read otherwise, and in `not_rows` the text that it skips."""
    source = lines(text, path)
    head = list(islice(source, _LINES_ABOVE_HEADER))
    if not any(line.strip() for line in head):
        return
    # The limit is the process's own, so it is put back.
    usual_limit = csv.field_size_limit(MAX_ROW_CHARACTERS)
    try:
        skipped, separator = _find_header(head, path, known)
        if broken := with_invalid_byte("".join(head[: skipped + 1]), 1):
            raise broken.refusal(path)
        if any(line.strip() for line in head[:skipped]):
            quirks[f"{path.name} has text above its header"] = f"pass skiprows={skipped}"
            not_rows.append(f"the text above the header at {path}:{skipped + 1}")
        if separator != ("\t" if ".tsv" in path.suffixes else ","):
            quirks[f"{path.name} is separated by {separator!r}"] = f"pass sep={separator!r}"
        is_spaced = f"{separator} " in head[skipped] and all(
            cell.startswith(" ") for cell in head[skipped].split(separator)[1:]
        )
        if is_spaced:
            quirks[f"{path.name} has a space after each separator"] = "pass skipinitialspace=True"
        body = chain(head[skipped:], source)
        rows = _split(body, path, skipped + 1, delimiter=separator, strict=True, skipinitialspace=is_spaced)
        yield from _under_header(rows, path, quirks, not_rows)
    finally:
        csv.field_size_limit(usual_limit)


def _split(source: Iterable[str], path: Path, line: int, **dialect: Any) -> Iterator[tuple[int, list[str], str]]:
    """Each row's first line, its cells and its text. A quoted cell may span lines."""
    to_split, to_copy = tee(source)
    reader, lines_read = csv.reader(to_split, **dialect), 0
    try:
        for cells in reader:
            yield line + lines_read, cells, "".join(islice(to_copy, reader.line_num - lines_read))
            lines_read = reader.line_num
    except csv.Error as error:
        cause = (
            f"a cell is longer than {MAX_ROW_CHARACTERS:,} characters"
            if "limit" in str(error)
            else f"a quote is not closed or not doubled ({error})"
        )
        raise UnreadableInput(f"{path}:{line + lines_read}: {cause}") from None


def _find_header(head: list[str], path: Path, known: Collection[str]) -> tuple[int, str]:
    """How many lines stand above the header, and the separator.

    The header is the row with the most known names, or else the first row, split into the most cells.
    """
    readings = {
        separator: {
            line - 1: cells for line, cells, _ in _split(head, path, 1, delimiter=separator, skipinitialspace=True)
        }
        for separator in _SEPARATORS
    }
    # A line that any separator puts inside a quoted cell is no header.
    starts = [index for index in range(len(head)) if all(index in rows for rows in readings.values())]
    choices = []
    for separator, rows in readings.items():
        rival_width = 0
        for index in starts:
            names = [plain_name(cell) for cell in rows[index] if cell.strip()]
            if not names or head[index].lower().startswith("sep="):
                rival_width = 0
                continue
            matches = len(set(names) & set(known))
            # Under a row that could be the header itself, one known word is only a cell that says "text".
            is_data = 3 * matches < len(names) or (matches == 1 and 1 < len(rows[index]) <= rival_width)
            choices.append((0 if index and is_data else matches, -index, len(names), separator))
            if len(names) > 1 and all(name.isidentifier() for name in names):
                rival_width = max(rival_width, len(rows[index]))
    _, negated_index, _, separator = max(choices, key=lambda choice: choice[:3], default=(0, 0, 0, ","))
    return -negated_index, separator


def _under_header(
    rows: Iterator[tuple[int, list[str], str]], path: Path, quirks: dict[str, str], not_rows: list[str]
) -> Iterator[tuple[int, dict[str, Any]] | BrokenRow]:
    line, header, _ = next(rows)
    names = [plain_name(name) for name in header if name.strip()]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UnreadableInput(f"{path}:{line}: the header names a column twice: {private(repr(repeated[0]))}")
    width = max((index + 1 for index, name in enumerate(header) if name.strip()), default=0)
    unnamed = [index for index, name in enumerate(header) if not name.strip()]
    numeric = {name for name in header if plain_name(name) in _TEXT_COLUMNS}
    for line, cells, source in rows:
        if broken := with_invalid_byte(source, line):
            yield broken
        elif cells == header:
            quirks[f"{path.name} repeats its header"] = f"delete line {line}"
            not_rows.append(f"the repeated header at {path}:{line}")
        elif not any(cell.strip() for cell in cells):
            if any(cells) or len(cells) > 1:
                quirks[f"{path.name} has rows of empty cells, which become rows of None"] = "delete those rows"
        elif len(cells) < width or any(cell.strip() for cell in cells[len(header) :]):
            cause = f"{len(cells)} cells under a header of {width}; a cell that holds the separator needs quotes"
            yield BrokenRow(line, cause, source)
        else:
            if not READ_AS_MISSING.isdisjoint(cells):
                quirk = f"{path.name} has cells such as NA or None, which become missing values"
                quirks[quirk] = "pass keep_default_na=False"
            row = {name: cell or None for name, cell in zip(header, cells, strict=False) if name.strip()}
            row.update({f"{UNNAMED}{index}": cells[index] for index in unnamed if "".join(cells[index : index + 1])})
            numeric = {name for name in numeric if _NUMBER.fullmatch(row.get(name) or "")}
            yield line, row
    for name in sorted(numeric):
        quirk = f"every {name} in {path.name} is a number, and would not be read as text"
        quirks[quirk] = "pass features that make it a string"
