"""Rows of different lengths in one flat array, as Arrow stores them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from trainguard.facts.base import IGNORE_INDEX, Array


def offsets_of(lengths: Array) -> Array:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def reduce_spans(ufunc: np.ufunc, values: Array, offsets: Array, dtype: Any = None) -> Array:
    """Reduce each span between two offsets. An empty span gives 0, where reduceat gives its neighbour."""
    filled = offsets[1:] > offsets[:-1]
    if len(values) and filled.all():
        return ufunc.reduceat(values, offsets[:-1], dtype=dtype)
    result = np.zeros(len(filled), dtype or values.dtype)
    if len(values):
        result[filled] = ufunc.reduceat(values, offsets[:-1][filled], dtype=dtype)
    return result


def count_spans(flags: Array, offsets: Array) -> Array:
    return reduce_spans(np.add, flags.view(np.uint8), offsets, np.int32)


@dataclass(frozen=True, eq=False)
class Ragged:
    """Row i is `values[offsets[i] : offsets[i + 1]]`."""

    values: Array
    offsets: Array

    @staticmethod
    def of(rows: Sequence[Any]) -> Ragged:
        arrays = [np.asarray(row) for row in rows]
        filled = [array for array in arrays if array.size]
        values = np.concatenate(filled) if filled else np.zeros(0, np.int64)
        return Ragged(values, offsets_of(np.array([len(array) for array in arrays], np.int64)))

    @staticmethod
    def of_matrix(matrix: Array) -> Ragged:
        return Ragged(matrix.reshape(-1), np.arange(len(matrix) + 1, dtype=np.int64) * matrix.shape[1])

    @staticmethod
    def stack(parts: Sequence[Ragged]) -> Ragged:
        lengths = np.concatenate([part.lengths for part in parts])
        return Ragged(np.concatenate([part.values for part in parts]), offsets_of(lengths))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def lengths(self) -> Array:
        return self.offsets[1:] - self.offsets[:-1]

    def like(self, values: Array) -> Ragged:
        return Ragged(values, self.offsets)

    def same_shape(self, other: Ragged) -> bool:
        return self.offsets is other.offsets or np.array_equal(self.offsets, other.offsets)

    def row(self, index: int) -> Array:
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    def keep(self, flags: Array) -> Ragged:
        return Ragged(self.values[flags], offsets_of(count_spans(flags, self.offsets)))

    def take(self, rows: Array) -> Ragged:
        return self._gather(self.offsets[rows], self.lengths[rows])

    def truncate(self, limit: int, keep_end: bool = False) -> Ragged:
        if not len(self) or self.lengths.max() <= limit:
            return self
        lengths = np.minimum(self.lengths, limit)
        return self._gather(self.offsets[1:] - lengths if keep_end else self.offsets[:-1], lengths)

    def join(self, tails: Ragged) -> Ragged:
        """Each row followed by the same row of `tails`."""
        in_tail = np.repeat(np.tile([False, True], len(self)), np.column_stack([self.lengths, tails.lengths]).ravel())
        values = np.empty(len(in_tail), np.result_type(self.values, tails.values))
        values[~in_tail], values[in_tail] = self.values, tails.values
        return Ragged(values, self.offsets + tails.offsets)

    def _gather(self, starts: Array, lengths: Array) -> Ragged:
        offsets = offsets_of(lengths)
        return Ragged(self.values[np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)], offsets)


@dataclass(frozen=True, eq=False)
class Sequences:
    """Token rows as a model gets them. `positions` is what each row needs of a position table, if not its length."""

    ids: Ragged
    labels: Ragged | None = None
    attended: Ragged | None = None
    positions: Array | None = None

    @staticmethod
    def stack(parts: Sequence[Sequences]) -> Sequences:
        if len(parts) == 1:
            return parts[0]
        labels = [part.labels for part in parts if part.labels is not None]
        attended = [part.attended or part.ids.like(np.ones(len(part.ids.values), bool)) for part in parts]
        return Sequences(
            Ragged.stack([part.ids for part in parts]),
            Ragged.stack(labels) if len(labels) == len(parts) else None,
            Ragged.stack(attended) if any(part.attended is not None for part in parts) else None,
            np.concatenate([part.ids.lengths if part.positions is None else part.positions for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def aligned(self) -> bool:
        """Whether each token has one label."""
        return self.labels is not None and self.labels.same_shape(self.ids)

    def take(self, rows: Array) -> Sequences:
        return Sequences(
            self.ids.take(rows),
            None if self.labels is None else self.labels.take(rows),
            None if self.attended is None else self.attended.take(rows),
            None if self.positions is None else self.positions[rows],
        )

    def truncate(self, limit: int | None, keep_end: bool = False) -> Sequences:
        if limit is None:
            return self
        return Sequences(
            self.ids.truncate(limit, keep_end=keep_end),
            None if self.labels is None else self.labels.truncate(limit, keep_end=keep_end),
            None if self.attended is None else self.attended.truncate(limit, keep_end=keep_end),
            None if self.positions is None else np.minimum(self.positions, limit),
        )

    def without_padding(self, labels_follow_ids: bool = True) -> Sequences:
        """Drop the positions that are neither attended nor trained."""
        if self.attended is None or self.attended.values.all():
            return replace(self, attended=None)
        if not (labels_follow_ids and self.labels is not None and self.aligned):
            # Labels that should follow the ids and do not are a fault, which their lengths must go on showing.
            misaligned = labels_follow_ids and self.labels is not None
            return Sequences(self.ids if misaligned else self.ids.keep(self.attended.values), self.labels)
        kept = self.attended.values | (self.labels.values != IGNORE_INDEX)
        ids, attended = self.ids.keep(kept), self.attended.values[kept]
        return Sequences(ids, ids.like(self.labels.values[kept]), None if attended.all() else ids.like(attended))
