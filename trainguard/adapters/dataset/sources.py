"""Datasets that can be read early: Arrow tables in place, and lists and torch datasets row by row."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch

from trainguard.adapters.compat import has_lazy_transform
from trainguard.adapters.dataset.isolation import Unsafe, copy_row, sandbox
from trainguard.adapters.rows.layout import Getter
from trainguard.adapters.rows.targets import Targets
from trainguard.facts.base import Array
from trainguard.facts.ragged import Ragged

# Small enough that a chunk's arrays stay in the CPU's cache, and large enough to hide the cost of each NumPy call.
CHUNK_TOKENS = 1 << 18
_PYTHON_CHUNK_ROWS = 256
_FIRST_ROWS = 4
# Below this share of its table, a selection is cheaper to gather than to scan in place.
_SPARSE_SELECTION = 0.1


class Source(ABC):
    """Rows that can be read early. Positions count the rows that are read, and `numbers` are the user's own."""

    total: int
    numbers: Array
    columns: tuple[str, ...]
    # The rows that `chunks` gives in all, and the place among them of each position (None: the same).
    scanned_rows: int
    order: Array | None = None

    def __len__(self) -> int:
        return len(self.numbers)

    @abstractmethod
    def rows(self, positions: Sequence[int], kept: Collection[str] | None = None) -> list[Any]:
        """Copies of rows, as the collator would get them."""

    @abstractmethod
    def chunks(self, sized_by: str | None, part: int = 0, parts: int = 1) -> Iterator[tuple[Getter, int]]:
        """One rank's share of the rows: their columns, and how many rows they hold."""

    @abstractmethod
    def targets(self, column: str) -> Targets | None: ...

    def cells(self, position: int) -> Mapping[str, Any]:
        (row,) = self.rows([position])
        return row if isinstance(row, Mapping) else {}

    def getter(self, positions: Sequence[int]) -> Getter:
        return python_getter(self.rows(positions))


def open_source(dataset: Any, seconds: float) -> Source:
    """Raises Unsafe for data that reading would use up or change."""
    if isinstance(dataset, datasets.Dataset):
        if has_lazy_transform(dataset):
            raise Unsafe("has a lazy transform, which is never run early")
        return ArrowSource(dataset)
    is_stream = isinstance(dataset, torch.utils.data.IterableDataset | datasets.IterableDataset)
    if is_stream or not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        raise Unsafe("is a stream, which is never read early")
    try:
        return PythonSource(dataset, seconds)
    except Unsafe as reason:
        raise Unsafe(f"is not read early, because {reason}") from None


def spread(size: int, most: int) -> Array:
    return np.arange(size) if size <= most else np.linspace(0, size - 1, most).astype(np.int64)


def python_getter(rows: Sequence[Any]) -> Getter:
    @cache
    def get(name: str) -> Ragged | None:
        if not rows or not all(isinstance(row, Mapping) and name in row for row in rows):
            return None
        cells = [np.asarray(() if row[name] is None else row[name]) for row in rows]
        if any(cell.ndim != 1 or (cell.size and cell.dtype.kind not in "iub") for cell in cells):
            return None
        return Ragged.of(cells)

    return get


def arrow_column(table: Any, name: str) -> Ragged | None:
    """A view of a column of integer lists, or None for any other column."""
    if name not in table.schema.names:
        return None
    cells = table.column(name)
    if isinstance(cells, pa.ChunkedArray):
        cells = cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()
    if pa.types.is_fixed_size_list(cells.type):
        cells = cells.cast(pa.list_(cells.type.value_type))
    if not (pa.types.is_list(cells.type) or pa.types.is_large_list(cells.type)):
        return None
    item = cells.type.value_type
    if not (pa.types.is_integer(item) or pa.types.is_boolean(item) or pa.types.is_null(item)):
        return None
    offsets = cells.offsets.to_numpy().astype(np.int64)
    # `values` ignores the slice that the array is.
    values = cells.values.slice(offsets[0], offsets[-1] - offsets[0])
    if values.null_count or pa.types.is_null(item):
        # None is no token id and no label, and -1 makes the range checks say so.
        values = values.cast(pa.int64()).fill_null(-1)
    flat = values.to_numpy(zero_copy_only=False)
    return Ragged(flat.astype(np.int64) if flat.dtype.kind == "u" else flat, offsets - offsets[0])


class ArrowSource(Source):
    """A `datasets.Dataset`, scanned in its table's own buffers whatever shuffle or filter stands over it."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.table = dataset, dataset.data.table
        self.total = len(dataset)
        self.indices: Array | None = None
        if dataset._indices is not None:
            self.indices = (
                dataset._indices.column(0).to_numpy().astype(np.int64) if self.total else np.zeros(0, np.int64)
            )
        self.numbers = np.arange(self.total)
        shown = dataset.format["columns"]
        self.columns = tuple(dataset.column_names if shown is None or dataset.format["output_all_columns"] else shown)
        self._gathers = self.indices is not None and self.total < _SPARSE_SELECTION * len(self.table)
        self.scanned_rows = self.total if self._gathers else len(self.table)
        self.order = None if self._gathers else self.indices
        self._views: dict[frozenset[str], Any] = {}

    def rows(self, positions: Sequence[int], kept: Collection[str] | None = None) -> list[Any]:
        removed = frozenset() if kept is None else frozenset(self.dataset.column_names) - set(kept)
        if removed not in self._views:
            self._views[removed] = self.dataset.remove_columns(list(removed)) if removed else self.dataset
        return [self._views[removed][int(position)] for position in positions]

    def cells(self, position: int) -> Mapping[str, Any]:
        (row,) = self._slices([position])[0].to_pylist()
        return dict(row)

    def getter(self, positions: Sequence[int]) -> Getter:
        return cache(partial(arrow_column, pa.concat_tables(self._slices(positions))))

    def chunks(self, sized_by: str | None, part: int = 0, parts: int = 1) -> Iterator[tuple[Getter, int]]:
        start, stop = self.scanned_rows * part // parts, self.scanned_rows * (part + 1) // parts
        if self._gathers:
            for first in range(start, stop, _PYTHON_CHUNK_ROWS):
                positions = range(first, min(first + _PYTHON_CHUNK_ROWS, stop))
                yield self.getter(positions), len(positions)
            return
        pending: list[Any] = []
        tokens = 0
        for batch in self.table.slice(start, stop - start).to_batches():
            cells = batch.column(sized_by) if sized_by else None
            ends = (
                cells.offsets.to_numpy()
                if cells is not None and hasattr(cells, "offsets")
                else np.arange(len(batch) + 1) * 512
            )
            cuts = np.unique([*ends.searchsorted(np.arange(ends[0], ends[-1], CHUNK_TOKENS)), 0, len(batch)])
            for left, right in pairwise(cuts):
                pending.append(batch.slice(left, right - left))
                tokens += int(ends[right] - ends[left])
                # Only small pieces are joined, since joining copies.
                if tokens >= CHUNK_TOKENS // 8:
                    yield _joined(pending)
                    pending, tokens = [], 0
        if pending:
            yield _joined(pending)

    def column(self, name: str) -> Any:
        cells = self.table.column(name)
        return cells if self.indices is None else cells.take(self.indices)

    def targets(self, column: str) -> Targets | None:
        return Targets.of_arrow(column, self.column(column))

    def _slices(self, positions: Sequence[int]) -> list[Any]:
        rows = positions if self.indices is None else self.indices[np.asarray(positions)]
        return [self.dataset.data.fast_slice(int(row), 1) for row in rows]


def _joined(batches: list[Any]) -> tuple[Getter, int]:
    table = batches[0] if len(batches) == 1 else pa.Table.from_batches(batches)
    return cache(partial(arrow_column, table)), table.num_rows


class PythonSource(Source):
    """A list or a torch dataset. One that is too slow to read within `seconds` is sampled evenly."""

    def __init__(self, dataset: Any, seconds: float) -> None:
        self.dataset, self.total = dataset, len(dataset)
        self._is_data = type(dataset) in (list, tuple)
        with sandbox(None if self._is_data else dataset) as snapshot:
            started = time.perf_counter()
            first = [dataset[index] for index in range(min(self.total, _FIRST_ROWS))]
            per_row = (time.perf_counter() - started) / _FIRST_ROWS
            if snapshot.changed():
                raise Unsafe("reading a row changes it")
        self.columns = tuple(first[0]) if first and isinstance(first[0], Mapping) else ()
        self.numbers = spread(self.total, max(_PYTHON_CHUNK_ROWS, int(seconds / max(per_row, 1e-9))))
        self.scanned_rows = len(self.numbers)

    def rows(self, positions: Sequence[int], kept: Collection[str] | None = None) -> list[Any]:
        rows = map(copy_row, self._read(positions))
        return [
            {name: cell for name, cell in row.items() if name in kept}
            if kept is not None and isinstance(row, dict)
            else row
            for row in rows
        ]

    def chunks(self, sized_by: str | None, part: int = 0, parts: int = 1) -> Iterator[tuple[Getter, int]]:
        for rows in self._pages(len(self) * part // parts, len(self) * (part + 1) // parts):
            yield python_getter(rows), len(rows)

    def targets(self, column: str) -> Targets | None:
        return Targets.of_values(column, [row.get(column) for rows in self._pages(0, len(self)) for row in rows])

    def _pages(self, start: int, stop: int) -> Iterator[list[Any]]:
        # Each sandbox copies the dataset's lists, so a large dataset is read in fewer, longer pages.
        size = _PYTHON_CHUNK_ROWS if self._is_data else max(_PYTHON_CHUNK_ROWS, min(4096, self.total // 256))
        for first in range(start, stop, size):
            yield self._read(range(first, min(first + size, stop)))

    def _read(self, positions: Sequence[int]) -> list[Any]:
        with sandbox(None if self._is_data else self.dataset):
            return [self.dataset[int(self.numbers[position])] for position in positions]
