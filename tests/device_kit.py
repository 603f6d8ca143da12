"""A stand-in for an accelerator on a CPU, which counts how often the guard would wait for it."""

import sys
from collections.abc import Mapping
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode

import trainguard

_SOURCE = str(Path(trainguard.__file__).parent)
_TORCH = str(Path(torch.__file__).parent)
# Each needs a value, or a size that depends on values, on the host.
_WAITING = {
    *("cpu", "item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__", "__index__", "__format__"),
    *("equal", "allclose", "nonzero", "unique", "masked_select", "bincount"),
}


class OnHost(torch.Tensor):
    """What a collator makes, and all that is computed from that. Any plain tensor counts as on the device."""


def collating_on_host(collator):
    def mark(value):
        if isinstance(value, Mapping):
            return type(value)({name: mark(one) for name, one in value.items()})
        if isinstance(value, list):
            return [mark(one) for one in value]
        return value.as_subclass(OnHost) if isinstance(value, torch.Tensor) else value

    return lambda rows: mark(collator(rows))


class Device(TorchFunctionMode):
    """While it is active, `waits` gains the file and line of each wait in the guard's own code."""

    def __init__(self):
        super().__init__()
        self.waits = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        tensor = args[0] if args and isinstance(args[0], torch.Tensor) else None
        if isinstance(tensor, OnHost):
            is_moved = name == "to" and any(isinstance(one, torch.device) for one in (*args, *(kwargs or {}).values()))
            return result.as_subclass(torch.Tensor).clone() if is_moved else result
        if tensor is None or not (place := _place_in_guard()):
            return result
        if func == torch.Tensor.is_cpu.__get__:
            return False
        if name in _WAITING or (name == "__getitem__" and _is_mask(args[1])):
            self.waits.append(place)
        return result.as_subclass(OnHost) if name == "cpu" else result


def _is_mask(index):
    return isinstance(index, torch.Tensor) and index.dtype is torch.bool


def _place_in_guard():
    """Where the guard has called torch, or "" if other code has."""
    frame = sys._getframe(2)
    while frame.f_code.co_filename.startswith(_TORCH):
        frame = frame.f_back
    file = frame.f_code.co_filename
    return f"{file.removeprefix(_SOURCE)}:{frame.f_lineno}" if file.startswith(_SOURCE) else ""
