"""Let a trainer evaluate and save, and leave no trace of it in the run."""

from __future__ import annotations

import copy
import multiprocessing
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from trainguard.adapters import compat
from trainguard.adapters.dataset.random_state import RandomState
from trainguard.adapters.model.parts import base_model, peft_configs
from trainguard.adapters.protocols import Trainer

# TRL keeps its figures as lists in dicts in a dict on the trainer.
_DEPTH = 4
_DATASETS = ("train_dataset", "eval_dataset")
# Larger buffers are masks and quantised weights, which no forward pass writes.
_LARGEST_BUFFER = 2**20


class _Snapshot:
    """The contents of some containers, and of the containers inside them, to be put back in place."""

    def __init__(self) -> None:
        self._contents: dict[int, tuple[Any, Any]] = {}

    def add(self, container: Any, depth: int = _DEPTH) -> None:
        if not depth or not isinstance(container, dict | list | deque | set) or id(container) in self._contents:
            return
        if isinstance(container, dict):
            self._contents[id(container)] = (container, dict(container))
            inner = [value for name, value in container.items() if name not in _DATASETS]
        else:
            inner = list(container)
            self._contents[id(container)] = (container, inner)
        for value in inner:
            self.add(value, depth - 1)

    def restore(self) -> None:
        for container, contents in self._contents.values():
            if isinstance(container, dict):
                for name in set(container) - set(contents):
                    del container[name]
                for name, value in contents.items():
                    if name not in container or container[name] is not value:
                        container[name] = value
            elif list(map(id, container)) != list(map(id, contents)):
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(contents)


@contextmanager
def sandboxed(trainer: Trainer) -> Iterator[None]:
    """Inside, no callback is called and nothing is pushed. After, the trainer and the generators are as they were."""
    random, snapshot = RandomState(), _Snapshot()
    modules = list(trainer.model.modules())
    modes = [module.training for module in modules]
    buffers = [one for module in modules for one in module.buffers(recurse=False) if one.numel() <= _LARGEST_BUFFER]
    values = [buffer.clone() for buffer in buffers]
    for holder in _holders_of_state(trainer):
        snapshot.add(getattr(holder, "__dict__", None))
    for module in modules:
        # Dynamic RoPE replaces its buffer, and keeps the length that it was made for beside it.
        if module._buffers:
            snapshot.add(vars(module), depth=2)
    trainer.callback_handler.callbacks = []
    trainer.args.push_to_hub = False
    try:
        yield
    finally:
        snapshot.restore()
        for module, mode in zip(modules, modes, strict=True):
            module.training = mode
        with torch.no_grad():
            for buffer, value in zip(buffers, values, strict=True):
                if not buffer.is_meta and not torch.equal(buffer, value):
                    buffer.copy_(value)
        random.restore()


def _holders_of_state(trainer: Trainer) -> list[Any]:
    model, accelerator = base_model(trainer.model), trainer.accelerator
    configs = [getattr(model, "config", None), getattr(model, "generation_config", None), *peft_configs(trainer.model)]
    parts = [trainer.args, trainer.state, trainer.control, trainer.callback_handler]
    return [
        trainer,
        *parts,
        accelerator,
        accelerator.gradient_state,
        getattr(trainer, "_memory_tracker", None),
        *configs,
    ]


def with_patience(loader: Any, seconds: float) -> Any:
    """The same loader, which now raises if a worker takes longer for a batch. A fork has none of the user's threads."""
    inner = getattr(loader, "base_dataloader", loader)
    if getattr(inner, "num_workers", 0):
        inner.timeout = seconds
    return loader


def is_caused_by_the_fork(error: Exception | None) -> bool:
    signs = ("forked subprocess", "DataLoader timed out", "daemonic processes")
    return any(sign in str(error) for sign in signs)


def load_in_a_child(trainer: Trainer) -> None:
    """Inside the sandbox: run the dataset and the collator in a forked worker, so that their own state stays as it is.

    Where a worker would not be forked, the collator is copied instead.
    """
    args = trainer.args
    args.dataloader_persistent_workers = False
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    if method == "fork" and not multiprocessing.current_process().daemon:
        args.dataloader_num_workers = 1
    else:
        shared = (compat.processing_class_of(trainer), trainer.model, base_model(trainer.model))
        trainer.data_collator = copy.deepcopy(trainer.data_collator, {id(one): one for one in shared})
