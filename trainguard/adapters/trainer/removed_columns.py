"""Find out whether a transform or a collator needs a column that Trainer removes, by running it with and without."""

from __future__ import annotations

from collections.abc import Collection, Iterator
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
    dataset = split.dataset if split.whole is None else split.whole

    def rows_without(removed: list[str]) -> list[Any]:
        positions = list(range(min(_ROWS_TRIED, len(dataset))))
        if isinstance(dataset, datasets.Dataset):
            return list(dataset.remove_columns(removed).__getitems__(positions))
        return [{name: cell for name, cell in copy_row(dataset[at]).items() if name not in removed} for at in positions]

    def failure_without(removed: list[str]) -> tuple[str, str] | None:
        """Who raised, and what."""
        reader = "the dataset's transform"
        try:
            rows = rows_without(removed)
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
