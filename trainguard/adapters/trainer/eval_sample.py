"""The first rows of an eval set, as a dataset that the trainer treats in the same way."""

from __future__ import annotations

from typing import Any

import datasets
import torch


class _FirstRows(torch.utils.data.Dataset):  # type: ignore[misc]
    def __init__(self, dataset: Any, rows: int) -> None:
        self._dataset, self._rows = dataset, rows

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, index: int) -> Any:
        if index >= self._rows:
            raise IndexError(index)
        return self._dataset[index]


def can_be_sampled(eval_dataset: Any) -> bool:
    """A stream of the user's own may be readable only once."""
    if isinstance(eval_dataset, dict):
        return all(map(can_be_sampled, eval_dataset.values()))
    if isinstance(eval_dataset, datasets.IterableDataset):
        return True
    return hasattr(eval_dataset, "__len__") and not isinstance(eval_dataset, torch.utils.data.IterableDataset)


def is_no_longer_than(eval_dataset: Any, rows: int) -> bool:
    if isinstance(eval_dataset, dict):
        return all(is_no_longer_than(one, rows) for one in eval_dataset.values())
    return not isinstance(eval_dataset, datasets.IterableDataset) and len(eval_dataset) <= rows


def first_rows(eval_dataset: Any, rows: int) -> Any:
    """Of each set, where there is a dict of several."""
    if isinstance(eval_dataset, dict):
        return {name: first_rows(one, rows) for name, one in eval_dataset.items()}
    if isinstance(eval_dataset, datasets.IterableDataset):
        return eval_dataset.take(rows)
    if len(eval_dataset) <= rows:
        return eval_dataset
    if isinstance(eval_dataset, datasets.Dataset):
        return eval_dataset.select(range(rows))
    return _FirstRows(eval_dataset, rows)
