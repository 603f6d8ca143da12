"""Learn which rows of the dataset each training batch holds, by watching the loader's batch sampler."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import DataLoaderDispatcher, SkipBatchSampler

from trainguard.facts.base import Array
from trainguard.runtime.wraps import Wraps, find_caller


class SamplerTap:
    """The sampler runs in the main process and its batches arrive in order, also with workers and prefetching."""

    def __init__(self) -> None:
        self._waiting: deque[Any] = deque()
        # Set from the start of an epoch until the sampler starts. A pass that starts at any other time is a callback's.
        self._expects_pass = False

    def attach(self, trainer: Any, loader: Any, wraps: Wraps) -> None:
        if (sampler := _batch_sampler_of(loader)) is None:
            return
        original = type(sampler)

        def iterate(this: Any) -> Iterator[Any]:
            return self._noting(original.__iter__(this))

        # Python looks __iter__ up on the class, so a wrap on the object would not be called.
        fields = {"__iter__": iterate, "__module__": original.__module__, "__slots__": ()}
        sampler.__class__ = type(original.__name__, (original,), fields)
        wraps.on_removal(lambda: setattr(sampler, "__class__", original))
        wraps.add(trainer.callback_handler, "on_epoch_begin", self._on_epoch_begin)

    def take(self) -> Array | None:
        """The positions in the dataset of the batch that the loader has just given, if they are known."""
        positions = self._waiting.popleft() if self._waiting else []
        return np.array(positions) if positions else None

    def _on_epoch_begin(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        control = original(*args, **kwargs)
        self._waiting, self._expects_pass = deque(), True
        return control

    def _noting(self, batches: Iterator[Any]) -> Iterator[Any]:
        if not self._expects_pass:
            yield from batches
            return
        self._expects_pass, waiting = False, self._waiting
        # A resume draws the batches that were trained on before, and drops them.
        skipper = find_caller(lambda one: isinstance(one, SkipBatchSampler), "__iter__")
        dropped = 0 if skipper is None else skipper.skip_batches
        for number, positions in enumerate(batches):
            if number >= dropped:
                waiting.append(_plain_copy(positions))
            yield positions


def _batch_sampler_of(loader: Any) -> Any | None:
    """None where the batches are not the sampler's, in its order. A stateful loader saves its sampler's iterator."""
    inner = getattr(loader, "base_dataloader", loader)
    is_plain = type(inner) is torch.utils.data.DataLoader or type(inner).__name__ == "DataLoaderShard"
    if not is_plain or type(loader) is DataLoaderDispatcher or not getattr(inner, "in_order", True):
        return None
    sampler = inner.batch_sampler
    is_stream = isinstance(inner.dataset, torch.utils.data.IterableDataset)
    return None if is_stream or not hasattr(sampler, "__dict__") else sampler


def _plain_copy(positions: Any) -> list[int]:
    """Empty for a sampler that gives anything but numbers. A sampler may also fill the same list again."""
    is_numbers = isinstance(positions, list | tuple) and all(isinstance(one, int | np.integer) for one in positions)
    return list(positions) if is_numbers else []
