"""See each training batch on the host, before Accelerate copies it to the device."""

from __future__ import annotations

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
        # The addresses of each tensor of the batch that was drawn last.
        self._memory: dict[Any, range] = {}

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
        return self._latest[0] if _is_alike(self._latest[0], inputs) else None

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
        earlier, memory = self._memory, _memory_of(batch)
        self._memory = memory or {}
        if memory is None:
            self._latest.append(None)
        elif any(_overlap(addresses, earlier[name]) for name, addresses in memory.items() if name in earlier):
            # The collator fills one buffer again and again, so the batch before this one is left only on the device.
            self._latest.extend([None, None])
        else:
            self._latest.append(_same_tensors(batch))


def _hands_batches_on_whole(loader: Any) -> bool:
    """A dispatcher deals its batches out among the ranks. Before Accelerate 0.34 there is no inner loader."""
    is_alone = type(loader) is DataLoaderDispatcher and loader.state.num_processes == 1
    return (is_alone or type(loader) is DataLoaderShard) and "base_dataloader" in vars(loader)


def _moves_unchanged(batch: Any) -> bool:
    """A batch class of the user's may do anything in its own `to`."""
    return type(batch) is dict or getattr(type(batch), "to", None) in (BatchEncoding.to, BatchFeature.to)


def _memory_of(batch: Any) -> dict[Any, range] | None:
    """None for a batch that cannot be followed to the device."""
    if not _moves_unchanged(batch):
        return None
    memory = {}
    for name, value in batch.items():
        if isinstance(value, torch.Tensor):
            if value.is_nested:
                return None
            try:
                start = value.data_ptr()
            except RuntimeError:  # a sparse tensor has no address
                return None
            memory[name] = range(start, start + value.shape.numel() * value.itemsize)
    return memory


def _overlap(first: range, second: range) -> bool:
    return first.start < second.stop and second.start < first.stop


def _same_tensors(value: Any) -> Any:
    """In new containers, because `BatchEncoding.to` replaces the tensors in its own."""
    if _moves_unchanged(value):
        return {name: item if isinstance(item, torch.Tensor) else _same_tensors(item) for name, item in value.items()}
    if type(value) is list and value and _moves_unchanged(value[0]):
        return [_same_tensors(item) for item in value]
    return value


def _is_alike(on_host: Any, inputs: Any) -> bool:
    """A dispatcher cuts every tensor to the length of the first."""
    if on_host is None or not isinstance(inputs, Mapping) or len(inputs) != len(on_host):
        return False
    tensors = ((value, inputs.get(name)) for name, value in on_host.items() if isinstance(value, torch.Tensor))
    return all(isinstance(moved, torch.Tensor) and moved.shape == tensor.shape for tensor, moved in tensors)
