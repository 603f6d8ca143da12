"""Read which rows a loader delivers, and the order of their labels."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from trainguard.adapters.rows.batch import Collated
from trainguard.adapters.rows.targets import Targets
from trainguard.adapters.trainer.weight_sample import spread_values
from trainguard.adapters.transfers import to_host
from trainguard.facts.base import IGNORE_INDEX, Array, Origin, Task
from trainguard.facts.delivery import LabelOrderFacts
from trainguard.facts.ragged import Sequences


def is_stream(loader: Any) -> bool:
    return isinstance(getattr(loader, "dataset", None), torch.utils.data.IterableDataset)


def is_dispatched(loader: Any) -> bool:
    """Whether rank 0 reads every batch, and deals them out to the ranks in turn."""
    return type(loader).__name__ == "DataLoaderDispatcher"


def worker_count(loader: Any) -> int:
    return int(getattr(getattr(loader, "base_dataloader", loader), "num_workers", 0))


def reads_in_order(loader: Any) -> bool:
    """Whether it reads an indexed dataset from first row to last."""
    batches = getattr(loader, "batch_sampler", None)
    unsharded = getattr(batches, "batch_sampler", batches)
    return type(getattr(unsharded, "sampler", None)) is torch.utils.data.SequentialSampler


def hash_rows(inputs: Any, collated: Collated, task: Task) -> tuple[int, ...]:
    """A hash of each row that leaves out its padding and any random mask. Empty for a batch in an unknown layout."""
    if collated.sides:
        sides = [[_tokens(side, row, task) for row in range(len(side))] for side in collated.sides]
        return tuple(zlib.crc32(b"".join(parts)) for parts in zip(*sides, strict=True))
    values = inputs.values() if isinstance(inputs, Mapping) else ()
    tensors = [one for one in values if isinstance(one, torch.Tensor) and one.ndim > 1 and one.numel()]
    if not tensors:
        return ()
    # The largest holds the images, the sound or the features.
    samples = torch.stack([spread_values(row) for row in max(tensors, key=torch.numel)])
    return tuple(zlib.crc32(row.tobytes()) for row in to_host({"rows": samples})["rows"])


def _tokens(side: Sequences, row: int, task: Task) -> bytes:
    span = slice(side.ids.offsets[row], side.ids.offsets[row + 1])
    ids, answer = side.ids.values[span], b""
    if side.labels is not None:
        labels = side.labels.values[side.labels.offsets[row] : side.labels.offsets[row + 1]]
        if task is Task.MASKED and labels.shape == ids.shape:
            ids = np.where(labels == IGNORE_INDEX, ids, labels)
        else:
            answer = labels[labels != IGNORE_INDEX].tobytes()
    if side.attended is not None:
        ids = ids[side.attended.values[span]]
    return bytes(ids.tobytes() + answer)


def class_labels(targets: Targets | None) -> Array | None:
    """Those of the labelled rows. None for scores, and for several labels a row."""
    if targets is None or targets.kind not in ("int", "bool") or targets.values.size != len(targets.values):
        return None
    values = targets.values.ravel().astype(np.int64)
    labels: Array = values[~targets.missing & (values != IGNORE_INDEX)]
    return labels


class LabelOrder:
    """Counts the classes and the changes between them. It keeps no rows, so a run of any length costs the same."""

    def __init__(self) -> None:
        self._sizes: Counter[int] = Counter()
        self._changes = 0
        self._last: Array = np.zeros(0, np.int64)

    @property
    def rows(self) -> int:
        return self._sizes.total()

    def add(self, labels: Array) -> None:
        self._sizes.update(labels.tolist())
        joined = np.concatenate([self._last, labels])
        self._changes += int(np.count_nonzero(np.diff(joined)))
        self._last = joined[-1:]

    def facts(self, loader: Any, rows_per_step: float, task: Task, origin: Origin) -> LabelOrderFacts:
        return LabelOrderFacts(
            task=task,
            origin=origin,
            class_sizes=np.array(list(self._sizes.values())),
            changes=self._changes,
            rows_per_step=rows_per_step,
            is_stream=is_stream(loader),
        )
