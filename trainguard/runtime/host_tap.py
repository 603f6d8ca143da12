"""See each training batch on the host, before Accelerate copies it to the device."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard
from transformers import BatchEncoding, BatchFeature

from trainguard.runtime.wraps import Wrap


class HostTap:
    """Accelerate's loader draws each batch from a plain loader, one batch before it hands that on.

    So the next batch can be read while the device is busy with this one. The tap draws nothing itself. Wherever it is
    not sure which batch is which it gives None, and the batch is read back from the device.
    """

    def __init__(self) -> None:
        self._wrap: Wrap | None = None
        # The batch that was handed on last, and the one after it. None stands for the end, or for no sure copy.
        self._latest: deque[Any] = deque(maxlen=2)
        # How many batches are drawn and not yet handed on. It starts below 0 by those that a resume drops.
        self._lead = 0
        # The first and the last address of each tensor of the batch that was drawn last.
        self._memory: dict[Any, tuple[int, int]] = {}

    def follow(self, loader: Any) -> None:
        """Call it with an epoch's loader before that starts."""
        self.close()
        if _hands_batches_on_whole(loader):
            self._lead = -loader.skip_batches
            self._wrap = Wrap(loader.base_dataloader, "__iter__", self._start_pass)

    def close(self) -> None:
        if self._wrap is not None:
            self._wrap.remove()
        self._wrap, self._latest, self._lead, self._memory = None, deque(maxlen=2), 0, {}

    def take(self, inputs: Any) -> Any | None:
        """The host's copy of the batch that the loader has just handed on."""
        self._lead -= 1
        if self._lead != 1 or len(self._latest) != 2:
            return None
        return self._latest[0] if _is_alike(self._latest[0], items_of(inputs)) else None

    @property
    def upcoming(self) -> Any | None:
        """The host's copy of the batch that the loader will hand on next."""
        return self._latest[-1] if self._lead == 1 and self._latest else None

    def _start_pass(self, original: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        # Any later pass is a callback's.
        assert self._wrap is not None
        self._wrap.remove()
        return self._noting(original())

    def _noting(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            self._note(batch)
            yield batch
        self._note(None)

    def _note(self, batch: Any) -> None:
        self._lead += 1
        earlier, self._memory = self._memory, {}
        items = _same_tensors(batch) if _moves_unchanged(batch) else None
        is_refilled = False
        for name, value in (items or {}).items():
            if isinstance(value, torch.Tensor):
                try:
                    start, size = value.data_ptr(), value.shape.numel() * value.itemsize
                except (RuntimeError, AttributeError):  # a sparse tensor has no address, and a nested one no shape
                    items = None
                    break
                end, (earlier_start, earlier_end) = start + size, earlier.get(name, (0, 0))
                self._memory[name] = start, end
                is_refilled |= start < earlier_end and earlier_start < end
        # If the collator fills one buffer again and again, the batch before this one is left only on the device.
        self._latest.extend([None, None] if is_refilled else [items])


def _hands_batches_on_whole(loader: Any) -> bool:
    """A dispatcher deals its batches out among the ranks. Before Accelerate 0.34 there is no inner loader."""
    is_alone = type(loader) is DataLoaderDispatcher and loader.state.num_processes == 1
    return (is_alone or type(loader) is DataLoaderShard) and "base_dataloader" in vars(loader)


def _moves_unchanged(batch: Any) -> bool:
    """A batch class of the user's may do anything in its own `to`."""
    return type(batch) is dict or getattr(type(batch), "to", None) in (BatchEncoding.to, BatchFeature.to)


def items_of(batch: Any) -> Any:
    """The dict behind a batch of transformers, which is several times as fast to read. Any other batch as it is."""
    return batch.data if type(batch) in (BatchEncoding, BatchFeature) else batch


def _same_tensors(batch: Any) -> dict[Any, Any]:
    """In new containers, because `BatchEncoding.to` replaces the tensors in its own."""
    copy = dict(items_of(batch))
    for name, value in copy.items():
        if type(value) is list and value and _moves_unchanged(value[0]):
            copy[name] = [_same_tensors(item) if _moves_unchanged(item) else item for item in value]
        elif not isinstance(value, torch.Tensor) and _moves_unchanged(value):
            copy[name] = _same_tensors(value)
    return copy


def _is_alike(on_host: Any, inputs: Any) -> bool:
    """A dispatcher cuts every tensor to the length of the first."""
    if on_host is None or not isinstance(inputs, dict | Mapping) or len(inputs) != len(on_host):
        return False
    for name, value in on_host.items():
        if isinstance(value, torch.Tensor) and value.shape != getattr(inputs.get(name), "shape", None):
            return False
    return True
