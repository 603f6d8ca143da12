"""Confirm in a few array operations that a batch is like those that have passed the checks."""

from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch

from trainguard.core.facts.base import IGNORE_INDEX, Array, Task
from trainguard.core.facts.batches import BatchStructure
from trainguard.core.facts.ragged import Sequences, all_true
from trainguard.hf.transfers import to_host
from trainguard.scan.media.batch import Media
from trainguard.scan.rows.batch import Collated, Extent, sequences_of
from trainguard.scan.rows.layout import preference_layout
from trainguard.scan.rows.setup import Setup
from trainguard.scan.rows.targets import Targets

# The name, the dtype and the number of axes of each tensor of a batch.
Form = tuple[tuple[str, Any, int], ...]

_TASKS = (Task.CAUSAL, Task.MASKED, Task.SEQ2SEQ, Task.TAGS, Task.CLASSES, Task.OTHER)
_INTEGERS = (torch.int64, torch.int32)


class PlainBatch(Collated):
    """A matrix of token ids with its masks and its labels. It is split into rows only if a watcher asks for them."""

    media = Media()

    def __init__(self, form: Form, arrays: dict[str, Array], task: Task) -> None:
        self.form, self.arrays, self._task = form, arrays, task
        self.keys = tuple(arrays)
        self.extents = {
            name: Extent.of(arrays[name]) for name, dtype, _ in form if dtype in _INTEGERS and "mask" not in name
        }
        # How many values each row's target has.
        self.width = arrays["labels"].shape[1:] if task is Task.CLASSES and "labels" in arrays else None

    @cached_property
    def targets(self) -> Targets | None:  # type: ignore[override]
        return None if self.width is None else Targets.of_array("labels", self.arrays["labels"])

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:  # type: ignore[override]
        return {name: array.shape for name, array in self.arrays.items()}

    @cached_property
    def sides(self) -> list[Sequences]:  # type: ignore[override]
        return [self._rows[0]]

    @cached_property
    def structure(self) -> BatchStructure:  # type: ignore[override]
        return self._rows[1]

    @cached_property
    def _rows(self) -> tuple[Sequences, BatchStructure]:
        return sequences_of({name: array for name, array in self.arrays.items() if array.ndim == 2}, self._task)

    @property
    def has_sound_labels(self) -> bool:
        """What their range leaves open: that there is a target, only -100 masks, and causal labels copy the ids."""
        labels, ids = self.arrays.get("labels"), self.arrays["input_ids"]
        if labels is None or "labels" not in self.extents:
            return labels is None or all_true(np.isfinite(labels))
        if self._task is Task.CAUSAL:
            is_masked = labels == IGNORE_INDEX
            return labels.shape == ids.shape and all_true(is_masked | (labels == ids)) and not is_masked[:, 1:].all()
        extent = self.extents["labels"]
        return extent.high >= 0 and (extent.low >= 0 or all_true((labels >= 0) | (labels == IGNORE_INDEX)))


class PassedBatches:
    """The form and the extents of the batches in which no check has found anything.

    A batch inside them, with sound labels, cannot fail a built-in check either. Few batches of a run fall outside.
    """

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self._can_be_plain = setup.task in _TASKS and not (setup.model.media.is_needed or setup.has_text_columns)
        self._layout: object = None
        self._extents: dict[str, Extent] = {}

    def read(self, batch: Any) -> PlainBatch | None:
        """None if the batch is not a plain one."""
        if not self._can_be_plain or not isinstance(batch, dict | Mapping):
            return None
        form = []
        for name, value in batch.items():
            if not isinstance(value, torch.Tensor) or value.is_meta or not value.numel():
                return None
            form.append((name, value.dtype, value.ndim))
        task, key = self.setup.task, tuple(form)
        return PlainBatch(key, to_host(batch), task) if _is_plain(key, task is Task.CLASSES) else None

    def vouch_for(self, batch: PlainBatch) -> bool:
        if (batch.form, batch.width) != self._layout:
            return False
        return all(map(Extent.holds, self._extents.values(), batch.extents.values())) and batch.has_sound_labels

    def add(self, batch: PlainBatch) -> bool:
        """Return whether it can vouch for later batches."""
        model, extents = self.setup.model, batch.extents
        # The checks leave out padding and a row's first label, so a batch can pass with extents that overrun these.
        limits = [limit for limit in (model.position_limit, model.decoder_position_limit) if limit is not None]
        is_too_wide = any(extent.length > limit for extent in extents.values() for limit in limits)
        is_too_high = "labels" in extents and extents["labels"].high >= (model.output_size or np.inf)
        if is_too_wide or (is_too_high and self.setup.task is Task.CAUSAL) or not batch.has_sound_labels:
            return False
        earlier = self._extents if (batch.form, batch.width) == self._layout else extents
        self._extents = {name: extent.widened(earlier[name]) for name, extent in extents.items()}
        self._layout = (batch.form, batch.width)
        return True


@lru_cache(maxsize=64)
def _is_plain(form: Form, has_classes: bool) -> bool:
    axes = {name: ndim for name, dtype, ndim in form if isinstance(name, str) and ndim in (1, 2)}
    are_whole = all(dtype in _INTEGERS or (name == "labels" and has_classes) for name, dtype, _ in form)
    is_other_layout = preference_layout(axes) or {"shift_labels", "label", "label_ids"} & set(axes)
    return len(axes) == len(form) and are_whole and axes.get("input_ids") == 2 and not is_other_layout
