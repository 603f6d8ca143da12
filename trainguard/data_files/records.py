"""Stream the rows of data files, each with its line number, and note where `datasets` would read them otherwise."""

from __future__ import annotations

import codecs
import io
import json
import lzma
import os
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import datasets
import fsspec.compression
import pyarrow.dataset
import pyarrow.parquet
from datasets.utils.file_utils import MAGIC_NUMBER_TO_COMPRESSION_PROTOCOL

from trainguard.core.paths import UnreadableInput, expand
from trainguard.core.privacy import private
from trainguard.data_files.arrow_rows import arrow_rows, features_of_schema
from trainguard.data_files.csv_rows import csv_rows, plain_name
from trainguard.data_files.folders import DATA_SUFFIX, chosen_split, files_in, kind_of
from trainguard.data_files.json_rows import WRAPPERS, is_prose, json_rows, starts_as_json
from trainguard.data_files.limits import NAME_THE_ENCODING, BrokenRow, lines, with_invalid_byte
from trainguard.hf.compat import dataset_script_options, has_lazy_transform

_NOT_READ = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x93NUM": "a token file, which `trainguard tokens` reads",
}
_BATCH_ROWS = 256
_WHAT_TO_GIVE = "give JSON Lines, JSON, CSV, TSV or Parquet"


@dataclass(frozen=True)
class Record:
    """One raw row. `place` and `number` name it: a line of a text file, or a row of anything else.

    A row that could not be read has no cells, and `broken` says why.
    """

    place: str
    number: int
    cells: Mapping[str, Any]
    broken: str = ""
    # From CSV or TSV, where every cell is a string, or None if it is empty.
    is_from_table: bool = False
    # From a dataset or a Parquet file, which fills in None for the keys that only other rows have.
    is_from_arrow: bool = False

    def __str__(self) -> str:
        return self.place + str(self.number)


@dataclass
class Records:
    """Reads rows from any source. `known_names` are the column names that tell a CSV header from a title above it."""

    known_names: Collection[str]
    trust_remote_code: bool = False
    split: str | None = None
    # Whether a broken row is given as a record, where the rows after it can still be told apart. Otherwise it raises.
    keeps_going: bool = False
    # Of all text files. By default each is UTF-8, or the UTF-16 or UTF-32 that its first bytes show.
    encoding: str | None = None
    # Each way in which `datasets` would differ, with its remedy.
    quirks: dict[str, str] = field(default_factory=dict)
    # Whatever a file holds that is not a row.
    skipped: list[str] = field(default_factory=list)
    # For each file or dataset that has been opened, the features of its columns where it has any.
    _features: list[Mapping[str, Any]] = field(default_factory=list)
    # The local files and saved datasets that have been opened.
    paths: list[Path] = field(default_factory=list)

    def read(self, data: Any) -> Iterator[Record]:
        if not (names := _names(data)):
            yield from self._objects("row ", data)
        for name in names:
            if _is_hub_name(name):
                yield from self._objects(f"{name} row ", self._from_hub(name))
            for path in self.local_paths(name):
                self.paths.append(path)
                with _as_unreadable(path):
                    yield from self._file(path)

    @property
    def features(self) -> dict[str, Any]:
        """Those on which all that was read agrees."""
        first, *others = self._features or [{}]
        return {name: feature for name, feature in first.items() if all(one.get(name) == feature for one in others)}

    def local_paths(self, data: Any) -> list[Path]:
        """The files and saved datasets that `read` would open. None of them is read."""
        local = [name for name in _names(data) if not _is_hub_name(name)]
        return expand(local, self._in_folder) if local else []

    def _in_folder(self, folder: Path) -> list[Path]:
        with _as_unreadable(folder):
            return files_in(folder, self.split, self.quirks)

    def _objects(self, place: str, rows: Any) -> Iterator[Record]:
        if isinstance(rows, Mapping) and all(hasattr(split, "features") for split in rows.values()):
            rows = chosen_split(rows, self.split)
        if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
            raise TypeError(f"the data must be paths, a Dataset or a list of rows, not {type(rows).__name__}")
        if isinstance(rows, datasets.Dataset) and not has_lazy_transform(rows):
            yield from self._table(place, rows.features.arrow_schema, rows.with_format("arrow").iter(_BATCH_ROWS))
            return
        self._features.append({})
        for number, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise UnreadableInput(f"{place}{number}: a row must be a mapping of columns, not {type(row).__name__}")
            yield Record(place, number, row, is_from_arrow=hasattr(rows, "features"))

    def _from_hub(self, name: str) -> Any:
        scripts = dataset_script_options(trust_remote_code=self.trust_remote_code)
        try:
            return datasets.load_dataset(name, streaming=True, **scripts)
        except Exception as error:
            raise UnreadableInput(
                f"{name}: no such file, and the hub gave {type(error).__name__}: {str(error)[:200]}"
            ) from None

    def _file(self, path: Path) -> Iterator[Record]:
        place = f"{path} row "
        if path.is_dir():
            yield from self._objects(place, datasets.load_from_disk(str(path)))
            return
        with path.open("rb") as file, _decompressed(file) as content:
            start = content.peek(4096)[:4096]
            if start[:4] in _NOT_READ:
                raise UnreadableInput(f"{path}: this is {_NOT_READ[start[:4]]}; {_WHAT_TO_GIVE}")
            if start.startswith(b"PAR1"):
                parquet = pyarrow.parquet.ParquetFile(content)
                yield from self._table(place, parquet.schema_arrow, parquet.iter_batches(batch_size=_BATCH_ROWS))
            elif start.startswith(b"ARROW1"):
                table = pyarrow.dataset.dataset(path, format="ipc")
                yield from self._table(place, table.schema, table.to_batches(batch_size=_BATCH_ROWS))
            elif kind_of(path) == "arrow":
                yield from self._objects(place, datasets.Dataset.from_file(str(path)))
            else:
                yield from self._text_file(path, content, start)

    def _table(self, place: str, schema: Any, batches: Iterable[Any]) -> Iterator[Record]:
        if len(set(schema.names)) < len(schema.names):
            raise UnreadableInput(f"{place}0: two columns have the same name")
        features = features_of_schema(schema)
        for name, earlier in self.features.items():
            are_classes = all(isinstance(one, datasets.ClassLabel) for one in (earlier, features.get(name)))
            if are_classes and earlier.names != features[name].names:
                raise UnreadableInput(
                    f"{place}0: {private(name)} numbers its classes differently than in the files before; "
                    "give them one numbering with align_labels_with_mapping"
                )
        self._features.append(features)
        for number, row in enumerate(arrow_rows(batches, features)):
            yield Record(place, number, row, is_from_arrow=True)

    def _text_file(self, path: Path, content: io.BufferedReader, start: bytes) -> Iterator[Record]:
        self._features.append({})
        encoding = codecs.lookup(self.encoding or json.detect_encoding(start)).name
        is_utf8 = encoding.startswith("utf-8")
        opening = start.decode(encoding, "ignore")
        if opening.count("\0") > 2 + len(opening) // 500:
            raise UnreadableInput(f"{path}: this is a binary file; {_WHAT_TO_GIVE}")
        if not is_utf8:
            self.quirks[f"{path.name} is {encoding.upper()}"] = f'pass encoding="{encoding}", or save it as UTF-8'
        # "utf-8-sig" also reads a file that has no byte-order mark.
        text = io.TextIOWrapper(content, *(("utf-8-sig", "surrogateescape") if is_utf8 else (encoding, "strict")))
        form = self._form(path, opening)
        if form == "table":
            rows = csv_rows(text, path, self.known_names, self.quirks, self.skipped)
        else:
            rows = json_rows(text, path, partial(self._unwrap, path)) if form == "json" else _text_rows(text, path)
        for row in rows:
            if not isinstance(row, BrokenRow):
                yield Record(f"{path}:", *row, is_from_table=form == "table")
            elif self.keeps_going:
                yield Record(f"{path}:", row.line, {}, row.cause, is_from_table=form == "table")
            else:
                raise row.refusal(path)

    def _unwrap(self, path: Path, whole: dict[str, Any]) -> list[dict[str, Any]]:
        """The rows of a file that is one JSON object: a list of objects in it, unless it is a row itself."""
        lists = {
            name: rows
            for name, rows in whole.items()
            if isinstance(rows, list) and all(isinstance(row, dict) for row in rows) and (rows or len(whole) == 1)
        }
        name = next((name for name in (self.split, *WRAPPERS) if name in lists), None)
        if name is None or any(plain_name(key) in self.known_names for key in whole):
            return [whole]
        self.quirks[f'{path.name} keeps its rows under "{name}"'] = f'pass field="{name}"'
        if others := [key for key in whole if key != name]:
            self.skipped.append(f'{private(", ".join(others))} beside "{name}" in {path.name}')
        return chosen_split(lists, self.split) if name == "train" else lists[name]

    def _form(self, path: Path, opening: str) -> str:
        """Whether a text file holds "json", a "table" or plain "text"."""
        kind = kind_of(path)
        if "json" in kind or (starts_as_json(opening) and not (kind == "txt" and is_prose(opening))):
            if kind in ("csv", "tsv"):
                self.quirks[f"{path.name} holds JSON"] = 'load it with load_dataset("json", ...)'
            return "json"
        if kind == "parquet":
            raise UnreadableInput(f"{path}: not a Parquet file, which starts with PAR1")
        # A spreadsheet saves a table with tabs as .txt.
        first_cells = opening.splitlines()[0].lower().split("\t") if opening else []
        has_header = len(first_cells) > 1 and any(cell in self.known_names for cell in first_cells)
        return "text" if kind == "txt" and not has_header else "table"


def _decompressed(file: io.BufferedReader) -> io.BufferedReader:
    """The file's content. Its first bytes name the compression, as they do for `datasets`, whatever its suffix."""
    start = file.peek(8)
    codec = next((name for mark, name in MAGIC_NUMBER_TO_COMPRESSION_PROTOCOL.items() if start.startswith(mark)), None)
    if codec in (None, "zip"):
        return file
    # fsspec needs a further package for these two, and pyarrow has no xz.
    if codec in ("zstd", "lz4"):
        return io.BufferedReader(pyarrow.input_stream(file, compression=codec))
    return io.BufferedReader(fsspec.compression.compr[codec](file, mode="rb"))


def _text_rows(text: TextIO, path: Path) -> Iterator[tuple[int, dict[str, Any]] | BrokenRow]:
    for number, line in enumerate(lines(text, path), 1):
        if line.strip():
            yield with_invalid_byte(line, number) or (number, {"text": line.rstrip("\n")})


def _names(data: Any) -> list[Any]:
    """The paths and hub names in `data`. There are none if it holds the rows themselves."""
    given = data if isinstance(data, list | tuple) else [data]
    return list(given) if given and isinstance(given[0], str | os.PathLike) else []


def _is_hub_name(name: Any) -> bool:
    is_name = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not DATA_SUFFIX.search(name)
    return bool(is_name) and not os.path.exists(name) and not os.path.isdir(name.partition("/")[0])


@contextmanager
def _as_unreadable(path: Path) -> Iterator[None]:
    try:
        yield
    except UnreadableInput:
        raise
    except UnicodeDecodeError as error:
        cause = (
            f"byte 0x{error.object[error.start]:02x} cannot be decoded, so the file is damaged or in another encoding"
        )
        raise UnreadableInput(f"{path}: {cause}; {NAME_THE_ENCODING}") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, ValueError, KeyError, NotImplementedError) as error:
        raise UnreadableInput(
            f"{path}: {getattr(error, 'strerror', None) or f'the file is damaged or cut short ({private(error)})'}"
        ) from None
