"""Run a user's dataset or collator early, and put back everything that it changed.

The state that the code can reach (attributes, closures, globals, generators) is recorded before and restored after.
Code that can reach state which cannot be restored, such as an iterator or an open file, is not run at all.
"""

from __future__ import annotations

import collections
import enum
import functools
import logging
import os
import random
import re
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch

from trainguard.adapters.compat import has_lazy_transform

_LIBRARIES = {
    "accelerate",
    "datasets",
    "numpy",
    "pandas",
    "peft",
    "PIL",
    "pyarrow",
    "tokenizers",
    "torch",
    "trl",
    "transformers",
}
_STATELESS = (
    *(type(None), type(...), bool, int, float, complex, str, bytes, range, slice, enum.Enum, os.PathLike, re.Pattern),
    *(logging.Logger, np.generic, np.dtype, np.ufunc, torch.dtype, torch.device, property),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.MethodDescriptorType, types.WrapperDescriptorType),
)
_READ_ONLY = {
    "PreTrainedTokenizerBase",
    "ProcessorMixin",
    "FeatureExtractionMixin",
    "ImageProcessingMixin",
    "PretrainedConfig",
    "PreTrainedConfig",
    "TrainingArguments",
}
_MOST_OBJECTS = 5000
# Of a long list of rows, the first few show what kind of thing it holds.
_ITEMS_WALKED = 32
_SMALL_ARRAY = 64


class Unsafe(Exception):
    """The code cannot be run early without changing the run. The text says why."""


class RandomState:
    """The global generators, and this rank's own GPU's."""

    def __init__(self) -> None:
        self._states = (random.getstate(), np.random.get_state(), torch.get_rng_state())
        self._cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None

    def restore(self) -> None:
        random.setstate(self._states[0])
        np.random.set_state(self._states[1])
        torch.set_rng_state(self._states[2])
        if self._cuda is not None:
            torch.cuda.set_rng_state(self._cuda)


@contextmanager
def sandbox(root: Any) -> Iterator[Snapshot]:
    snapshot = Snapshot(root)
    try:
        yield snapshot
    finally:
        snapshot.restore()


def copy_row(value: Any) -> Any:
    """A copy for a collator to edit. deepcopy would copy the whole tensor that a row is a view of."""
    if isinstance(value, Mapping):
        return {key: copy_row(item) for key, item in value.items()}
    if isinstance(value, list):
        return [copy_row(item) for item in value] if value and not isinstance(value[0], int | float) else list(value)
    if isinstance(value, torch.Tensor):
        return value.clone()
    return value.copy() if isinstance(value, np.ndarray) else value


def is_library(thing: Any) -> bool:
    name = thing.__name__ if isinstance(thing, types.ModuleType) else getattr(thing, "__module__", None) or "builtins"
    package = name.partition(".")[0]
    return package in _LIBRARIES or package in sys.stdlib_module_names


class Snapshot:
    def __init__(self, root: Any) -> None:
        self._random = RandomState()
        self._seen: dict[int, Any] = {}
        self._undo: list[Callable[[], object]] = []
        self._containers: list[tuple[Any, Any]] = []
        self._bindings: list[tuple[Any, str, Any]] = []
        self._walk(root)

    def changed(self) -> bool:
        """Whether anything but a random generator has changed."""
        return any(_differs(*pair) for pair in self._containers) or any(
            getattr(owner, name, None) is not value for owner, name, value in self._bindings
        )

    def restore(self) -> None:
        for container, before in self._containers:
            if _differs(container, before):
                container.clear()
                (container.extend if isinstance(container, list | collections.deque) else container.update)(before)
        for owner, name, value in self._bindings:
            if getattr(owner, name, None) is not value:
                setattr(owner, name, value)
        for undo in self._undo:
            undo()
        self._random.restore()

    def _walk(self, thing: Any, in_library: bool = False) -> None:
        if isinstance(thing, _STATELESS) or id(thing) in self._seen:
            return
        self._seen[id(thing)] = thing
        if len(self._seen) > _MOST_OBJECTS:
            raise Unsafe("it can reach too much state to put back")
        if not (self._keep_generator(thing) or self._walk_code(thing) or self._walk_container(thing, in_library)):
            self._walk_object(thing, in_library)

    def _keep_generator(self, thing: Any) -> bool:
        if isinstance(thing, random.SystemRandom):
            return True
        if isinstance(thing, random.Random):
            self._undo.append(functools.partial(thing.setstate, thing.getstate()))
        elif isinstance(thing, np.random.RandomState | torch.Generator):
            self._undo.append(functools.partial(thing.set_state, thing.get_state()))
        elif isinstance(thing, np.random.Generator):
            self._undo.append(functools.partial(setattr, thing.bit_generator, "state", thing.bit_generator.state))
        else:
            return False
        return True

    def _walk_code(self, thing: Any) -> bool:
        if isinstance(thing, types.FunctionType):
            self._walk_function(thing)
        elif isinstance(thing, types.MethodType | types.BuiltinFunctionType | types.MethodWrapperType):
            self._walk(thing.__self__)
            self._walk(getattr(thing, "__func__", None))
        elif isinstance(thing, staticmethod | classmethod):
            self._walk(thing.__func__)
        elif isinstance(thing, functools.partial):
            self._walk((thing.func, thing.args, thing.keywords))
        elif isinstance(thing, type):
            for cls in thing.__mro__:
                if not is_library(cls):
                    self._walk_class(cls)
        elif not isinstance(thing, types.ModuleType):
            return False
        return True

    def _walk_class(self, cls: type) -> None:
        for name, value in vars(cls).items():
            is_bookkeeping = name.startswith(("__", "_abc")) and name not in ("__call__", "__getitem__", "__getitems__")
            if not is_bookkeeping:
                if not hasattr(value, "__get__"):
                    self._bindings.append((cls, name, value))
                self._walk(value.fget if isinstance(value, property) else value)

    def _walk_function(self, function: types.FunctionType) -> None:
        for cell in function.__closure__ or ():
            try:
                self._bindings.append((cell, "cell_contents", cell.cell_contents))
            except ValueError:  # the variable has no value yet
                continue
            self._walk(cell.cell_contents)
        if function.__globals__.get("__name__", "").partition(".")[0] in _LIBRARIES | sys.stdlib_module_names:
            return
        self._walk((function.__defaults__, function.__kwdefaults__, vars(function)))
        self._walk_namespace(function.__globals__, _names_in(function.__code__))

    def _walk_namespace(self, namespace: dict[str, Any], names: set[str]) -> None:
        used = {name: namespace[name] for name in names & namespace.keys()}
        self._undo.append(functools.partial(namespace.update, used))
        for value in used.values():
            if isinstance(value, types.ModuleType) and not is_library(value):
                self._walk_namespace(vars(value), names - {name for name, one in used.items() if one is value})
            self._walk(value)

    def _walk_container(self, thing: Any, in_library: bool) -> bool:
        if isinstance(thing, list | dict | set | collections.deque):
            self._containers.append((thing, dict(thing) if isinstance(thing, dict) else list(thing)))
        elif not isinstance(thing, tuple | frozenset):
            return False
        items = thing.values() if isinstance(thing, dict) else thing
        is_record = isinstance(thing, dict) and len(thing) <= 8 * _ITEMS_WALKED
        for item in items if is_record else islice(items, _ITEMS_WALKED):
            self._walk(item, in_library)
        return True

    def _walk_object(self, thing: Any, in_library: bool) -> None:
        cls = type(thing)
        package = cls.__module__.partition(".")[0]
        if isinstance(thing, np.ndarray | torch.Tensor):
            self._keep_small_array(thing)
        elif package == "datasets" and hasattr(thing, "format"):
            if has_lazy_transform(thing):
                raise Unsafe("it reads a dataset with a lazy transform")
        elif package in ("pandas", "pyarrow", "tokenizers", "PIL", "typing") or _READ_ONLY & {
            one.__name__ for one in cls.__mro__
        }:
            pass
        elif isinstance(thing, torch.nn.Module):
            # transformers' own collators ask their model only to shift labels.
            if not in_library:
                raise Unsafe(f"it holds a {cls.__name__} module")
        elif hasattr(cls, "__next__") or not hasattr(thing, "__dict__") or hasattr(thing, "cache_clear"):
            raise Unsafe(f"it holds a {cls.__name__}, whose state cannot be put back")
        else:
            self._walk(cls)
            self._walk(
                vars(thing), in_library=any(one.__module__.startswith("transformers.data") for one in cls.__mro__[:1])
            )

    def _keep_small_array(self, array: Any) -> None:
        """A counter may be kept in one. Large arrays are data."""
        if isinstance(array, np.ndarray) and array.size <= _SMALL_ARRAY and array.flags.writeable:
            self._undo.append(functools.partial(np.copyto, array, array.copy()))
        elif isinstance(array, torch.Tensor) and array.numel() <= _SMALL_ARRAY and not array.requires_grad:
            before, version = array.clone(), array._version
            self._undo.append(lambda: array._version == version or array.copy_(before))


def _names_in(code: types.CodeType) -> set[str]:
    nested = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*nested)


def _differs(container: Any, before: Any) -> bool:
    if len(container) != len(before):
        return True
    if isinstance(container, dict):
        return any(key not in container or container[key] is not value for key, value in before.items())
    return any(now is not then for now, then in zip(container, before, strict=True))
