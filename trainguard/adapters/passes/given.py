"""Line a batch's labels up with the positions of a head."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from trainguard.facts.base import IGNORE_INDEX, Array
from trainguard.facts.teaching import ids_ahead

_NEARLY_ALL = 0.9


class GivenBatch:
    """A batch as the loader gave it. It holds copies, since the trainer's code may edit the batch in place."""

    def __init__(self, batch: Mapping[str, Any]) -> None:
        self.ids, self.labels, self.attention = (
            _host_copy(batch.get(name)) for name in ("input_ids", "labels", "attention_mask")
        )
        self._others = [value for name, value in batch.items() if name != "labels" and _is_float(value)]

    def is_input_of(self, lookups: Sequence[Array], arguments: Sequence[Any]) -> bool:
        """Whether a pass read these rows in this order. A loss may leave out their last tokens."""
        if self.ids is None:
            return any(argument is value for argument in arguments for value in self._others)
        rows = self.ids.reshape(-1, self.ids.shape[-1])
        return any(ids.ndim == 2 and np.array_equal(ids, rows[:, : ids.shape[1]]) for ids in lookups)

    def class_targets(self, shape: tuple[int, int]) -> Array | None:
        """For a head whose position is scored against the label at the same position."""
        labels = self.labels
        if labels is None or labels.dtype.kind != "i" or labels.size != shape[0] * shape[1] or len(labels) != shape[0]:
            return None
        return labels.reshape(shape)

    def next_token_targets(self, width: int) -> Array | None:
        """Labels copy the ids for a loss that shifts them, or were shifted in the data for one that does not."""
        ids, labels = self.ids, self.labels
        if ids is None or labels is None or labels.shape != ids.shape or labels.dtype.kind != "i":
            return None
        for offset in (0, 1):
            compared = (labels != IGNORE_INDEX) & (ids_ahead(ids, offset) != IGNORE_INDEX)
            if compared.any() and (labels == ids_ahead(ids, offset))[compared].mean() >= _NEARLY_ALL:
                return ids_ahead(labels, 1 - offset)[:, :width]
        return None

    def padding(self, shape: tuple[int, int]) -> Array | None:
        attention = self.attention
        if attention is None or attention.ndim != 2 or attention[:, : shape[1]].shape != shape:
            return None
        return np.asarray(attention[:, : shape[1]] == 0)


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _host_copy(value: Any) -> Array | None:
    # A 4D attention mask is large, and says nothing about padding that is read here.
    if not isinstance(value, torch.Tensor) or not 0 < value.ndim < 4:
        return None
    return np.array(value.detach().to("cpu", torch.float64 if _is_float(value) else torch.int64).numpy())
