"""Keep converted rows on disk, and make a dataset or a file of them."""

from __future__ import annotations

import atexit
import json
import os
import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import date, time
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from datasets.arrow_writer import ArrowWriter

from trainguard.adapters.compat import has_json_columns

Row = dict[str, Any]

_CHUNK_ROWS = 256


class Spool:
    """Numbered rows in a temporary folder. It stays until the program ends, since a dataset reads from it."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="trainguard-"))
        atexit.register(_remove, self.folder, os.getpid())
        self._file = (self.folder / "rows.pickle").open("wb")

    def add(self, *entry: Any) -> None:
        pickle.dump(entry, self._file)

    def close(self) -> None:
        self._file.close()

    def __iter__(self) -> Iterator[Any]:
        with open(self._file.name, "rb") as file:
            while file.peek(1):
                yield pickle.load(file)


def _remove(folder: Path, owner: int) -> None:
    # A forked worker must leave it to its parent.
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def as_dataset(read_rows: Callable[[], Iterable[Row]], folder: Path, known: Mapping[str, Any]) -> Any:
    """A memory-mapped dataset. The rows are read twice, first for their types. `known` has some columns' features."""
    features = datasets.Features(_features_of(read_rows(), known))
    if not features:
        return datasets.Dataset.from_dict({})
    # TRL passes this cell on with **, which None does not survive.
    blank: Row = {name: {} if name == "chat_template_kwargs" else None for name in features}
    with ArrowWriter(features=features, path=str(folder / "rows.arrow"), writer_batch_size=_CHUNK_ROWS) as writer:
        for row in read_rows():
            cells = {name: _stored(cell, features[name]) for name, cell in {**blank, **row}.items()}
            writer.write(features.encode_example(cells))
        writer.finalize()
    return datasets.Dataset.from_file(str(folder / "rows.arrow"))


def _stored(cell: Any, feature: Any) -> Any:
    """datasets would round the floats of a JSON column, and take a string such as "12" for a number."""
    if cell is None or not has_json_columns():
        return cell
    if isinstance(feature, datasets.List) and isinstance(feature.feature, datasets.Json):
        return [_as_json(item) for item in cell]
    return _as_json(cell) if isinstance(feature, datasets.Json) else cell


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_as_text)


def _as_text(value: Any) -> Any:
    if isinstance(value, date | time | Decimal):
        return str(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise ValueError(f"JSON cannot hold a {type(value).__name__}; give such data as a Dataset, and save it as .parquet")


def write_lines(rows: Iterable[Row], path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for row in rows:
            file.write(_as_json(row) + "\n")


def _features_of(rows: Iterable[Row], known: Mapping[str, Any]) -> dict[str, Any]:
    columns: dict[str, _ColumnType] = {}
    rest = iter(rows)
    while chunk := list(islice(rest, _CHUNK_ROWS)):
        for name in dict.fromkeys(name for row in chunk for name in row):
            column = columns.setdefault(name, _ColumnType(name))
            if name not in known:
                column.add([row[name] for row in chunk if row.get(name) is not None])
    return {name: known[name] if name in known else column.feature() for name, column in columns.items()}


class _ColumnType:
    """Arrow gives all mappings of a column the same keys. Where that would add some, the column is stored as JSON."""

    def __init__(self, name: str) -> None:
        self._name, self._schema = name, pa.schema([(name, pa.null())])
        self._shapes: dict[tuple[str, ...], tuple[str, ...]] = {}
        self._holds_lists, self._is_json = True, False

    def add(self, cells: list[Any]) -> None:
        self._holds_lists = self._holds_lists and all(isinstance(cell, list) for cell in cells)
        self._is_json = self._is_json or (has_json_columns() and not _has_one_shape(cells, self._shapes))
        if self._is_json:
            return
        try:
            added = pa.schema([(self._name, pa.array(cells).type)])
            self._schema = pa.unify_schemas([self._schema, added], promote_options="permissive")
        except (pa.ArrowException, OverflowError):
            if not has_json_columns():
                raise ValueError(f"{self._name} holds values of several types, which needs a newer datasets") from None
            self._is_json = True

    def feature(self) -> Any:
        if self._is_json:
            return datasets.List(datasets.Json()) if self._holds_lists else datasets.Json()
        return datasets.Features.from_arrow_schema(self._schema)[self._name]


def _has_one_shape(value: Any, shapes: dict[tuple[str, ...], tuple[str, ...]], path: tuple[str, ...] = ()) -> bool:
    """Whether each mapping has the keys that the others at its place had. `shapes` remembers those."""
    if isinstance(value, list):
        return all(_has_one_shape(item, shapes, path) for item in value if isinstance(item, list | Mapping))
    if not value or shapes.setdefault(path, tuple(value)) != tuple(value):
        return False
    # Arrow would also turn an argument of 3 into 3.0, if another row has 2.5 there.
    numbers = ((key, (type(item).__name__,)) for key, item in value.items() if type(item) in (int, float))
    if any(shapes.setdefault((*path, key), kind) != kind for key, kind in numbers):
        return False
    inner = ((key, item) for key, item in value.items() if isinstance(item, list | Mapping))
    return all(_has_one_shape(item, shapes, (*path, key)) for key, item in inner)
