"""Find out whether a transform, a collator or a training step needs a column that Trainer removes."""

from __future__ import annotations

import linecache
import re
import traceback
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import datasets

from trainguard.adapters.dataset.collator_probe import Split
from trainguard.adapters.dataset.collator_rule import collator_name
from trainguard.adapters.dataset.forked import TimeBudget, run_forked
from trainguard.adapters.dataset.pure_code import copy_row
from trainguard.facts.media import RemovedColumnFacts

_ROWS_TRIED = 2


def read_removed_columns(split: Split, kept: Collection[str], budget: TimeBudget) -> RemovedColumnFacts:
    """Raises Unsafe. The dataset and the collator run only in a forked process."""
    dataset = _with_every_column(split)

    def failure_without(removed: list[str]) -> tuple[str, str] | None:
        """Who raised, and what."""
        reader = "the dataset's transform"
        try:
            rows = _rows_without(dataset, removed)
            reader = f"the collator {collator_name(split.collator)}"
            split.collator(rows)
        except Exception as error:
            return reader, type(error).__name__
        return None

    def try_both() -> Iterator[tuple[str, tuple[str, ...], str]]:
        columns = dataset.column_names if isinstance(dataset, datasets.Dataset) else dataset[0]
        removed = [name for name in columns if name not in kept]
        if removed and (failure := failure_without(removed)) and not failure_without([]):
            needed = [name for name in removed if failure_without([name])] or removed
            yield failure[0], tuple(map(str, needed)), failure[1]

    reader, needed, error_type = next(iter(list(run_forked(try_both, budget))), ("", (), ""))
    return RemovedColumnFacts(origin=split.origin, reader=reader, needed=needed, error_type=error_type)


def was_asked_of_batch(crash: KeyError, column: str, batch_keys: Collection[str]) -> bool:
    """Whether a line that raised looks the column up in the batch, and not in another mapping."""
    lookup = re.compile(rf"""(\w+)(?:\[|\.pop\()["']{re.escape(column)}["']""")
    for frame, number in traceback.walk_tb(crash.__traceback__):
        for name in lookup.findall(linecache.getline(frame.f_code.co_filename, number)):
            asked = frame.f_locals.get(name)
            if isinstance(asked, Mapping) and any(key in asked for key in batch_keys):
                return True
    return False


def try_keeping(split: Split, column: str, others: list[str], budget: TimeBudget) -> tuple[str, tuple[str, ...]]:
    """The collator's name if it would still not pass the column on, and those of `others` that would crash it.

    Raises Unsafe. The dataset and the collator run only in a forked process.
    """

    def batch_keys(also_kept: str | None = None) -> set[str] | None:
        """None if no batch can be made."""
        removed = [name for name in others if name != also_kept]
        try:
            return set(split.collator(_rows_without(_with_every_column(split), removed)))
        except Exception:
            return None

    def try_each() -> Iterator[tuple[str, tuple[str, ...]]]:
        if column not in (batch_keys() or ()):
            yield collator_name(split.collator), ()
        else:
            yield "", tuple(name for name in others if batch_keys(also_kept=name) is None)

    (outcome,) = run_forked(try_each, budget)
    return outcome


def _with_every_column(split: Split) -> Any:
    return split.dataset if split.whole is None else split.whole


def _rows_without(dataset: Any, removed: list[str]) -> list[Any]:
    positions = list(range(min(_ROWS_TRIED, len(dataset))))
    if isinstance(dataset, datasets.Dataset):
        return list(dataset.remove_columns(removed).__getitems__(positions))
    return [{name: cell for name, cell in copy_row(dataset[at]).items() if name not in removed} for at in positions]
