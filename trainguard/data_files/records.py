"""Stream the rows of files, folders and datasets with their line numbers, and note where `datasets` would differ."""

import codecs
import glob
import io
import json
import lzma
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TextIO, TypeVar

import datasets
import fsspec.compression
import pyarrow.dataset
import pyarrow.parquet
from datasets.data_files import FILES_TO_IGNORE, get_data_patterns, resolve_pattern
from datasets.utils.file_utils import MAGIC_NUMBER_TO_COMPRESSION_PROTOCOL

from trainguard.core.paths import UnreadableInput, expand
from trainguard.core.privacy import private
from trainguard.data_files.csv_rows import csv_rows, plain_name
from trainguard.data_files.json_rows import WRAPPERS, is_prose, json_rows, starts_as_json
from trainguard.data_files.limits import NAME_THE_ENCODING, BrokenRow, lines, with_invalid_byte
from trainguard.hf.compat import dataset_script_options, has_json_columns, has_lazy_transform

_NOT_READ = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x93NUM": "a token file, which `trainguard tokens` reads",
}
_BATCH_ROWS = 256
_WHAT_TO_GIVE = "give JSON Lines, JSON, CSV, TSV or Parquet"
_DATA_SUFFIX = re.compile(r"\.(jsonl?|ndjson|csv|tsv|txt|parquet|arrow)(\.(gz|zst|zstd|bz2|xz|lz4))?$", re.IGNORECASE)
_Split = TypeVar("_Split")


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
        if not (names := paths_in(data)):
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
        """The features on which all files and datasets that were read agree."""
        first, *others = self._features or [{}]
        return {name: feature for name, feature in first.items() if all(other.get(name) == feature for other in others)}

    def local_paths(self, data: Any) -> list[Path]:
        """The files and saved datasets that `read` would open. None of them is read."""
        local = [name for name in paths_in(data) if not _is_hub_name(name)]
        return expand(local, self._in_folder) if local else []

    def _in_folder(self, folder: Path) -> list[Path]:
        with _as_unreadable(folder):
            return _files_in(folder, self.split, self.quirks)

    def _objects(self, place: str, rows: Any) -> Iterator[Record]:
        if isinstance(rows, Mapping) and all(hasattr(split, "features") for split in rows.values()):
            rows = _chosen_split(rows, self.split)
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
            elif _format_of(path) == "arrow":
                yield from self._objects(place, datasets.Dataset.from_file(str(path)))
            else:
                yield from self._text_file(path, content, start)

    def _table(self, place: str, schema: Any, batches: Iterable[Any]) -> Iterator[Record]:
        if len(set(schema.names)) < len(schema.names):
            raise UnreadableInput(f"{place}0: two columns have the same name")
        features: dict[str, Any] = {}
        # They hold the class names and image types that `datasets` wrote. It raises on an Arrow type that it lacks.
        with suppress(ValueError, NotImplementedError):
            features = dict(datasets.Features.from_arrow_schema(schema))
        for name, earlier in self.features.items():
            are_classes = all(isinstance(feature, datasets.ClassLabel) for feature in (earlier, features.get(name)))
            if are_classes and earlier.names != features[name].names:
                raise UnreadableInput(
                    f"{place}0: {private(name)} numbers its classes differently than in the files before; "
                    "give them one numbering with align_labels_with_mapping"
                )
        self._features.append(features)
        json_columns = [column.name for column in schema if "arrow.json" in str(column.type)]
        # Read as stored, so that images and audio stay bytes and can be written again unchanged.
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            row.update({name: map_json_values(json.loads, row[name], features.get(name)) for name in json_columns})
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
        return _chosen_split(lists, self.split) if name == "train" else lists[name]

    def _form(self, path: Path, opening: str) -> str:
        """Whether a text file holds "json", a "table" or plain "text"."""
        kind = _format_of(path)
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


def paths_in(data: Any) -> list[Any]:
    """The paths and hub names in `data`. There are none if it holds the rows themselves."""
    given = data if isinstance(data, list | tuple) else [data]
    return list(given) if given and isinstance(given[0], str | os.PathLike) else []


def _is_hub_name(name: Any) -> bool:
    is_name = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not _DATA_SUFFIX.search(name)
    return bool(is_name) and not os.path.exists(name) and not os.path.isdir(name.partition("/")[0])


@contextmanager
def _as_unreadable(path: Path) -> Iterator[None]:
    try:
        yield
    except UnreadableInput:
        raise
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        cause = f"byte 0x{byte:02x} cannot be decoded, so the file is damaged or in another encoding"
        raise UnreadableInput(f"{path}: {cause}; {NAME_THE_ENCODING}") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, ValueError, KeyError, NotImplementedError) as error:
        cause = getattr(error, "strerror", None) or f"the file is damaged or cut short ({private(error)})"
        raise UnreadableInput(f"{path}: {cause}") from None


def _format_of(path: Path) -> str:
    """The suffix that names a file's format, such as "csv" for rows.csv.gz, or else ""."""
    found = _DATA_SUFFIX.search(path.name)
    return found[1].lower() if found else ""


def _chosen_split(splits: Mapping[str, _Split], name: str | None) -> _Split:
    wanted = name or ("train" if "train" in splits else next(iter(splits), ""))
    if wanted not in splits:
        raise UnreadableInput(f"there is no split {wanted!r}; the splits are {', '.join(splits)}")
    return splits[wanted]


def _files_in(folder: Path, split: str | None, quirks: dict[str, str]) -> list[Path]:
    """The files of one split, or the folder itself if it is a saved dataset."""
    if (folder / "state.json").exists() or (folder / "dataset_dict.json").exists():
        return [folder]
    splits = _splits(folder)
    in_splits = {path for paths in splits.values() for path in paths}
    strays = {path for path in folder.glob("[!.]*") if _is_data(path)} - in_splits
    if split and splits:
        return _without_notes(_chosen_split(splits, split))
    files = _without_notes(splits.get("train", in_splits) | strays)
    if left_out := [path.name for path in files if path in strays]:
        quirks[f"the folder's splits leave out {', '.join(left_out[:3])}"] = "name the files in data_files"
    return files


def _splits(folder: Path) -> dict[str, set[Path]]:
    root = folder.resolve()
    base = glob.escape(str(root))
    splits: dict[str, set[Path]] = {}
    # datasets raises this for an empty folder, and for each pattern that matches nothing.
    with suppress(FileNotFoundError):
        for name, patterns in get_data_patterns(base).items():
            for pattern in patterns:
                with suppress(FileNotFoundError):
                    paths = (folder / Path(found).relative_to(root) for found in resolve_pattern(pattern, base))
                    splits.setdefault(str(name), set()).update(filter(_is_data, paths))
    return {name: paths for name, paths in splits.items() if paths}


def _is_data(path: Path) -> bool:
    return bool(_format_of(path)) and path.name not in (*FILES_TO_IGNORE, "state.json")


def _without_notes(paths: Iterable[Path]) -> list[Path]:
    """Beside files of another kind, a .txt file is a license or a note."""
    ordered = sorted(paths)
    return [path for path in ordered if _format_of(path) != "txt"] or ordered


def map_json_values(convert: Callable[[Any], Any], cell: Any, feature: Any) -> Any:
    """The cell, with `convert` applied to each value in it whose feature is `Json`."""
    if cell is None or not has_json_columns():
        return cell
    if isinstance(feature, datasets.Json):
        return convert(cell)
    if isinstance(feature, Mapping):
        return {key: map_json_values(convert, value, feature[key]) for key, value in cell.items()}
    if isinstance(feature, datasets.List | datasets.LargeList) and not isinstance(feature.feature, datasets.Value):
        return [map_json_values(convert, item, feature.feature) for item in cell]
    return cell
