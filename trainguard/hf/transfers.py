"""Copy values from a device to the host. Each transfer waits for the device, so values travel together."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from trainguard.core.facts.base import Array
from trainguard.hf.shards import local_shard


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
    device, are_all_floats = tensors[0].device, all(tensor.is_floating_point() for tensor in tensors)
    parts = [tensor.reshape(-1).to(device) for tensor in tensors]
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


def read_numbers(values: Sequence[Any], along: Sequence[Any] = ()) -> tuple[list[float | None], list[Array]]:
    """Numbers and tensors as one float each, and the tensors of `along` as arrays, in one transfer."""
    if not along and all(map(_is_scalar_on_host, values)):
        return [None if value is None else float(value.item()) for value in values], []
    arrays = to_host({place: local_shard(value) for place, value in enumerate([*values, *along])})
    numbers = [arrays.get(place, value) for place, value in enumerate(values)]
    return list(map(_as_float, numbers)), [arrays[len(values) + place] for place in range(len(along))]


def _is_scalar_on_host(value: Any) -> bool:
    return value is None or (type(value) is torch.Tensor and value.is_cpu and not value.ndim)


def _as_float(number: Any) -> float | None:
    """DataParallel gives a loss for each replica."""
    if isinstance(number, np.ndarray):
        return float(number.item() if number.size == 1 else number.mean())
    return None if number is None else float(number)


def read_id_range_and_length(ids: Any, attention_mask: Any, position_ids: Any = None) -> dict[str, int]:
    """The "low" and "high" id and the "longest" row without its padding, as far as their tensors are given."""
    on_device = {}
    if ids is not None and ids.numel():
        on_device["low"], on_device["high"] = torch.aminmax(ids)
    if position_ids is not None:
        on_device["longest"] = position_ids.max() + 1
    elif attention_mask is not None and attention_mask.numel():
        on_device["longest"] = attention_mask.count_nonzero(-1).max()
    return {name: int(value) for name, value in to_host(on_device).items()}
