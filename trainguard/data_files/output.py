"""Keep converted rows on disk, and make a dataset or a file of them."""

import atexit
import json
import os
import pickle
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import Any
from uuid import UUID

import datasets
import numpy as np
import pyarrow as pa
from datasets.arrow_writer import ArrowWriter

from trainguard.core.paths import UnreadableInput
from trainguard.core.privacy import private
from trainguard.data_files.records import map_json_values
from trainguard.hf.compat import has_json_columns

Row = dict[str, Any]

_CHUNK_ROWS = 256
_INT64 = range(-(2**63), 2**63)
_LONG_NUMBER = re.compile("[0-9]{19}")
# An integer that a float64 may not hold exactly.
_BIG_INT = "big int"


class Spool:
    """Numbered rows in a temporary folder. It stays until the program ends, since a dataset reads from it."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="trainguard-"))
        atexit.register(_remove, self.folder, os.getpid())
        self._file = (self.folder / "rows.pickle").open("wb")
        self.columns: set[str] = set()
        self.other_columns: dict[str, None] = {}

    def add(self, number: int, example: Row, others: Row) -> None:
        self.columns.update(example)
        self.other_columns.update(dict.fromkeys(others))
        pickle.dump((number, example, others), self._file)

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
    in_nanoseconds = [name for name, feature in known.items() if name in features and _is_in_nanoseconds(feature)]
    with ArrowWriter(features=features, path=str(folder / "rows.arrow"), writer_batch_size=_CHUNK_ROWS) as writer:
        for row in read_rows():
            cells = map_json_values(_as_stored_json, {**blank, **row}, features)
            # datasets would cut a pandas Timestamp to microseconds.
            cells.update({name: cells[name].value for name in in_nanoseconds if cells[name] is not None})
            writer.write(features.encode_example(cells))
        writer.finalize()
    return datasets.Dataset.from_file(str(folder / "rows.arrow"))


def _is_in_nanoseconds(feature: Any) -> bool:
    return isinstance(feature, datasets.Value) and feature.dtype.startswith(("timestamp[ns", "duration[ns"))


def _as_stored_json(value: Any) -> str:
    """datasets would round the floats, take a string such as "12" for a number, and cannot read past 64 bits."""
    text = _as_json(value)
    if _LONG_NUMBER.search(text):
        return _as_json(json.loads(text, parse_int=lambda digits: int(digits) if int(digits) in _INT64 else digits))
    return text


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_as_text)


def _as_text(value: Any) -> Any:
    if isinstance(value, date | time | timedelta | Decimal | UUID):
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
    """Arrow gives all values at one place the same type and keys. Where that would alter any, the column is JSON."""

    def __init__(self, name: str) -> None:
        self._name, self._schema = name, pa.schema([(name, pa.null())])
        # By the keys that lead to a place, the kinds of values found there. None leads into a list.
        self._kinds: dict[tuple[str | None, ...], set[Any]] = defaultdict(set)
        self._is_json = False

    def add(self, cells: list[Any]) -> None:
        self._note_kinds(cells, ())
        self._is_json = self._is_json or not all(_share_a_type(kinds, path) for path, kinds in self._kinds.items())
        if not self._is_json:
            try:
                added = pa.schema([(self._name, pa.array(cells).type)])
                self._schema = pa.unify_schemas([self._schema, added], promote_options="permissive")
            except (pa.ArrowException, OverflowError):
                self._is_json = True

    def feature(self) -> Any:
        if not self._is_json:
            return datasets.Features.from_arrow_schema(self._schema)[self._name]
        if not has_json_columns():
            raise UnreadableInput(f"the values of {private(self._name)} fit no one type, which needs a newer datasets")
        return datasets.List(datasets.Json()) if self._kinds[()] == {list} else datasets.Json()

    def _note_kinds(self, values: Iterable[Any], path: tuple[str | None, ...]) -> None:
        kinds = self._kinds[path]
        for value in values:
            if isinstance(value, Mapping):
                # A datasets with no JSON columns can only fill in None for the keys that a mapping lacks.
                kinds.add(tuple(value) if has_json_columns() else Mapping)
                for key, item in value.items() if not self._is_json else ():
                    self._note_kinds([item], (*path, key))
            elif isinstance(value, list):
                kinds.add(list)
                self._note_kinds(value if not self._is_json else (), (*path, None))
            elif isinstance(value, int | Integral) and not isinstance(value, bool):
                kinds.add(int if abs(int(value)) <= 2**53 else _BIG_INT)
            elif value is not None:
                kinds.add(float if isinstance(value, float) else type(value))


def _share_a_type(kinds: set[Any], path: tuple[str | None, ...]) -> bool:
    """A score of 3 beside 2.5 may become 3.0, and a tool's argument may not. Parquet holds no empty mapping."""
    if kinds == {int, float}:
        return not any(path) or not has_json_columns()
    return kinds == {int, _BIG_INT} or (len(kinds) <= 1 and () not in kinds)
