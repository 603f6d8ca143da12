"""Stream the rows of data files, each with its line number, and note where `datasets` would read them otherwise."""

from __future__ import annotations

import codecs
import gzip
import io
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

import datasets
import pyarrow.parquet

from trainguard.adapters.compat import dataset_script_options
from trainguard.adapters.data_files.csv_rows import csv_rows
from trainguard.adapters.data_files.json_rows import json_rows
from trainguard.adapters.data_files.limits import lines
from trainguard.adapters.paths import UnreadableInput, expand
from trainguard.privacy import private

_DATA_SUFFIX = re.compile(r"\.(jsonl?|ndjson|csv|tsv|txt|parquet|arrow)(\.gz)?$", re.IGNORECASE)
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_READ = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "zstd-compressed",
    b"BZh9": "bzip2-compressed",
    b"\xfd7zX": "xz-compressed",
    b"\x93NUM": "a token file, which `trainguard tokens` reads",
}


@dataclass(frozen=True)
class Record:
    """One raw row. `place` and `number` name it: a line of a text file, or a row of anything else."""

    place: str
    number: int
    cells: Mapping[str, Any]

    def __str__(self) -> str:
        return self.place + str(self.number)


@dataclass
class Records:
    """Reads rows from any source. `known_names` are the column names that tell a CSV header from a title above it."""

    known_names: Collection[str]
    trust_remote_code: bool = False
    split: str | None = None
    # Each way in which `datasets` would differ, with its remedy.
    quirks: dict[str, str] = field(default_factory=dict)

    def read(self, data: Any) -> Iterator[Record]:
        is_path = isinstance(data, str | os.PathLike)
        if not is_path and not (isinstance(data, list | tuple) and data and isinstance(data[0], str | os.PathLike)):
            yield from self._objects("row ", data)
            return
        for name in [data] if is_path else data:
            if _is_hub_name(name):
                yield from self._objects(f"{name} row ", self._from_hub(name))
                continue
            for path in expand(name, _in_folder):
                with _as_unreadable(path):
                    yield from self._file(path)

    def _objects(self, place: str, rows: Any) -> Iterator[Record]:
        if isinstance(rows, Mapping) and all(hasattr(split, "features") for split in rows.values()):
            wanted = self.split or ("train" if "train" in rows else next(iter(rows), ""))
            if wanted not in rows:
                raise UnreadableInput(f"there is no split {wanted!r}; the splits are {', '.join(rows)}")
            rows = rows[wanted]
        if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
            raise TypeError(f"the data must be paths, a Dataset or a list of rows, not {type(rows).__name__}")
        plain = rows.with_format(None) if getattr(rows, "format", {}).get("type") not in (None, "custom") else rows  # type: ignore[attr-defined]
        for number, row in enumerate(plain):
            if not isinstance(row, Mapping):
                raise UnreadableInput(f"{place}{number}: a row must be a mapping of columns, not {type(row).__name__}")
            yield Record(place, number, row)

    def _from_hub(self, name: str) -> Any:
        scripts = dataset_script_options(trust_remote_code=self.trust_remote_code)
        try:
            return datasets.load_dataset(name, streaming=True, **scripts)
        except Exception as error:
            raise UnreadableInput(
                f"{name}: no such file, and the hub gave {type(error).__name__}: {str(error)[:200]}"
            ) from None

    def _file(self, path: Path) -> Iterator[Record]:
        if path.is_dir() or path.suffix == ".arrow":
            saved = datasets.load_from_disk(str(path)) if path.is_dir() else datasets.Dataset.from_file(str(path))
            yield from self._objects(f"{path} row ", saved)
            return
        with path.open("rb") as file:
            raw: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            start = raw.peek(4096)[:4096]
            if start[:4] in _NOT_READ:
                raise UnreadableInput(
                    f"{path}: this is {_NOT_READ[start[:4]]}; give JSON Lines, JSON, CSV, TSV or Parquet"
                )
            if start.startswith(b"PAR1"):
                batches = pyarrow.parquet.ParquetFile(raw).iter_batches(batch_size=256)
                yield from self._objects(f"{path} row ", (row for batch in batches for row in batch.to_pylist()))
                return
            encoding = self._encoding(path, start)
            text = io.TextIOWrapper(raw, encoding, errors="surrogateescape" if encoding == "utf-8-sig" else "strict")
            for line, cells in self._parser(path, start.decode(encoding, "ignore"))(text):
                yield Record(f"{path}:", line, cells)

    def _encoding(self, path: Path, start: bytes) -> str:
        encoding = next((name for bom, name in _BOMS if start.startswith(bom)), None)
        if encoding is None and b"\0" in start[:2] and start[:2] != b"\0\0":
            encoding = "utf-16-be" if start[0] == 0 else "utf-16-le"
        if encoding:
            self.quirks[f"{path.name} is {encoding.upper()}"] = "save it as UTF-8"
        elif start.count(0) > 2 + len(start) // 500:
            raise UnreadableInput(f"{path}: this is a binary file; give JSON Lines, JSON, CSV, TSV or Parquet")
        return encoding or "utf-8-sig"

    def _parser(self, path: Path, start: str) -> Callable[[TextIO], Iterator[tuple[int, Mapping[str, Any]]]]:
        found = _DATA_SUFFIX.search(path.name)
        suffix = found[1].lower() if found else ""
        looks_like_json = bool(re.match(r'\s*(\[\s*[{\]]|\{\s*["}])', start))
        if looks_like_json or "json" in suffix:
            if suffix in ("csv", "tsv"):
                self.quirks[f"{path.name} holds JSON"] = 'load it with load_dataset("json", ...)'
            return lambda text: json_rows(text, path, self.quirks)
        if suffix == "parquet":
            raise UnreadableInput(f"{path}: not a Parquet file, which starts with PAR1")
        if suffix == "txt" and not any(
            name in start.partition("\n")[0].lower().split("\t") for name in self.known_names
        ):
            return lambda text: _text_rows(text, path)
        return lambda text: csv_rows(text, path, self.known_names, self.quirks)


def _text_rows(text: TextIO, path: Path) -> Iterator[tuple[int, Mapping[str, Any]]]:
    return ((number, {"text": line.rstrip("\n")}) for number, line in enumerate(lines(text, path), 1) if line.strip())


def _is_hub_name(name: Any) -> bool:
    is_name = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not _DATA_SUFFIX.search(name)
    return bool(is_name) and not os.path.exists(name) and not os.path.isdir(name.partition("/")[0])


def _in_folder(folder: Path) -> list[Path]:
    if (folder / "state.json").exists() or (folder / "dataset_dict.json").exists():
        return [folder]
    files = (path for path in folder.iterdir() if _DATA_SUFFIX.search(path.name) and not path.name.startswith("."))
    return sorted(path for path in files if path.name != "dataset_info.json" and path.suffix != ".txt")


@contextmanager
def _as_unreadable(path: Path) -> Iterator[None]:
    try:
        yield
    except UnreadableInput:
        raise
    except (OSError, EOFError, zlib.error, ValueError, KeyError, NotImplementedError) as error:
        raise UnreadableInput(
            f"{path}: {getattr(error, 'strerror', None) or f'the file is damaged or cut short ({private(error)})'}"
        ) from None
