"""Find the rows that a collator loses, by running it with and without each of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from trainguard.adapters.dataset.collator_probe import Split
from trainguard.adapters.dataset.collator_rule import collator_name
from trainguard.adapters.dataset.forked import OutOfTime, TimeBudget, Unsafe, run_forked
from trainguard.adapters.dataset.pure_code import copy_row
from trainguard.adapters.dataset.python_sources import open_source
from trainguard.adapters.dataset.random_state import RandomState
from trainguard.adapters.dataset.sources import spread
from trainguard.adapters.transfers import to_host
from trainguard.facts.base import Array, Task
from trainguard.facts.delivery import CollatedRowsFacts

_ROWS, _FEWEST_BATCHES, _LARGEST_BATCH = 48, 4, 32


def read_lost_rows(split: Split, task: Task, budget: TimeBudget) -> CollatedRowsFacts:
    """Raises Unsafe if the dataset or the collator cannot be run early. Both run only in a forked process."""
    source = open_source(split.dataset, budget, lambda total: _batches_to_try(total, split.batch_size).ravel())
    numbers = _batches_to_try(source.total, split.batch_size)

    def try_batches() -> Iterator[list[bool]]:
        for positions in source.numbers.searchsorted(numbers):
            try:
                rows = source.rows(positions.tolist(), split.kept)
            except Exception as error:
                raise Unsafe(f"reading a row raised {type(error).__name__}") from None
            yield _lost_rows(split.collator, rows)

    is_lost: list[list[bool]] = []
    try:
        for batch in run_forked(try_batches, budget):
            is_lost.append(batch)
    except OutOfTime:
        if not is_lost:
            raise
    return CollatedRowsFacts(
        task=task,
        origin=split.origin,
        collator=collator_name(split.collator),
        is_lost=np.array(is_lost),
        numbers=numbers[: len(is_lost)],
    )


def _batches_to_try(total: int, batch_size: int) -> Array:
    """Row numbers, a line for each batch. They are neighbours, since some collators expect a group side by side."""
    size = max(min(batch_size, _LARGEST_BATCH, total), 1)
    starts = spread(total // size, max(_FEWEST_BATCHES, _ROWS // size)) * size
    numbers: Array = starts[:, None] + np.arange(size)
    return numbers


def _lost_rows(collator: Any, rows: list[Any]) -> list[bool]:
    batch = _collate(collator, rows)
    if batch is None:
        raise Unsafe("it raised an exception, or gave no batch")
    if len(rows) == 1 or _distinct_rows(batch) >= len(rows):
        return [False] * len(rows)
    if not _is_same(batch, _collate(collator, rows)):
        raise Unsafe("it does not give the same batch twice")
    alone = [_collate(collator, [row]) for row in rows]
    is_lost = []
    for index in range(len(rows)):
        before, after = rows[:index], rows[index + 1 :]
        trials = [before + after]
        # Leaving a row out moves the later ones up, which hides a collator that picks by position.
        unlike = (row for row, its in zip(rows, alone, strict=True) if _differs(its, alone[index]))
        if (substitute := next(unlike, None)) is not None:
            trials.append([*before, substitute, *after])
        is_lost.append(any(_is_same(batch, _collate(collator, trial)) for trial in trials))
    return is_lost


def _collate(collator: Any, rows: Sequence[Any]) -> Any:
    """None if it raises. Each call starts from the same random state, so that random masks come out alike."""
    random_state = RandomState()
    try:
        return collator([copy_row(row) for row in rows])
    except Exception:
        return None
    finally:
        random_state.restore()


def _distinct_rows(batch: Any) -> int:
    """In the tensor that has most of them."""
    arrays = to_host(batch).values() if isinstance(batch, Mapping) else ()
    return max((len({row.tobytes() for row in array}) for array in arrays if array.ndim > 1), default=0)


def _differs(first: Any, second: Any) -> bool:
    return first is not None and second is not None and not _is_same(first, second)


def _is_same(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, Mapping):
        return list(first) == list(second) and all(_is_same(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    if isinstance(first, torch.Tensor):
        return bool(torch.equal(first, second))
    if isinstance(first, np.ndarray):
        return bool(np.array_equal(first, second))
    return first is second or (isinstance(first, str | int | float) and bool(first == second))
