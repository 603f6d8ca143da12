"""Copy values from a device to the host. Each transfer waits for the device, so values travel together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from trainguard.facts.base import Array


def to_host(values: Mapping[Any, Any]) -> dict[Any, Array]:
    """Copies of the tensors and arrays among the values, in one transfer. Floats of any width become float32."""
    arrays, away = {}, {}
    for name, value in values.items():
        if isinstance(value, np.ndarray):
            arrays[name] = value.copy()
        elif isinstance(value, torch.Tensor) and not value.is_meta:
            tensor = value.detach().float() if value.is_floating_point() else value
            if tensor.is_cpu:
                arrays[name] = tensor.numpy().copy()
            else:
                away[name] = tensor
    if away:
        arrays.update(zip(away, _in_one_transfer(list(away.values())), strict=True))
    return arrays


def _in_one_transfer(tensors: Sequence[Any]) -> list[Array]:
    """Floats travel beside whole numbers as their bits, which come back exact."""
    device, are_all_floats = tensors[0].device, all(one.is_floating_point() for one in tensors)
    parts = [one.reshape(-1).to(device) for one in tensors]
    if not are_all_floats:
        parts = [(part.view(torch.int32) if part.is_floating_point() else part).long() for part in parts]
    joined = torch.cat(parts).cpu().numpy()
    arrays, start = [], 0
    for tensor in tensors:
        array = joined[start : start + tensor.numel()]
        start += len(array)
        if tensor.dtype is torch.bool:
            array = array != 0
        elif tensor.is_floating_point() and not are_all_floats:
            array = array.astype(np.int32).view(np.float32)
        arrays.append(array.reshape(tuple(tensor.shape)))
    return arrays
