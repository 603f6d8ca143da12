"""Copy the buffers that a forward pass may update by itself, and put them back."""

from __future__ import annotations

from typing import Any

import torch

from trainguard.hf.protocols import Model

_MAX_SMALL_NUMEL = 2**16


class BufferCopies:
    """Running statistics, moving averages, codebooks and queues: whether a pass writes into them or replaces them."""

    def __init__(self, model: Model) -> None:
        self._places = [(module._buffers, name) for module in model.modules() for name in stateful_buffers(module)]
        self._buffers: list[Any] = [None] * len(self._places)
        self._copies: list[Any] = [None] * len(self._places)

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def take(self) -> None:
        copies, buffers = [], []
        for index, (held, name) in enumerate(self._places):
            buffer, copy = held.get(name), self._copies[index]
            self._buffers[index] = buffer
            if not is_plain_tensor(buffer):
                self._copies[index] = None
            elif copy is None or not _is_alike(copy, buffer):
                self._copies[index] = buffer.clone(memory_format=torch.contiguous_format)
            else:
                copies.append(copy)
                buffers.append(buffer)
        if copies:
            torch._foreach_copy_(copies, buffers)

    def put_back(self) -> None:
        for (held, name), buffer, copy in zip(self._places, self._buffers, self._copies, strict=True):
            held[name] = buffer
            if copy is not None:
                set_values(buffer, copy)


def is_plain_tensor(value: Any) -> bool:
    """Whether its values are all here, and can be copied. Sharded, quantized and lazy tensors are subclasses."""
    is_tensor = type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_tensor and not (value.is_meta or value.is_nested or value.is_quantized) and value.layout is torch.strided


def set_values(tensor: Any, values: Any) -> None:
    """Write only what has changed, since an expanded tensor takes no write."""
    values = values.to(tensor.device)
    with torch.inference_mode():  # in which a tensor that was made in it can be written too
        if not _is_alike(tensor, values):
            tensor.data = values
        elif not torch.allclose(tensor, values, rtol=0, atol=0, equal_nan=True):
            tensor.copy_(values)


def buffers_with_nan(model: Any) -> list[str]:
    """An infinite value is no fault: masks and running minimums start with one."""
    buffers = (one for one in model.named_buffers() if is_plain_tensor(one[1]) and one[1].element_size() > 1)
    return [name for name, buffer in buffers if buffer.isnan().any()]


def stateful_buffers(module: Any) -> list[str]:
    """All but the large ones that no pass updates, whose copies would cost too much memory."""
    large = {
        name: one for name, one in module._buffers.items() if is_plain_tensor(one) and one.numel() > _MAX_SMALL_NUMEL
    }
    # Quantized weights with their scales, as GPTQ and AWQ keep them.
    if any(
        one.dtype is torch.int32 or (one.element_size() == 1 and one.dtype is not torch.bool) for one in large.values()
    ):
        return []
    # Attention masks, and caches that no checkpoint holds.
    constant = {
        name for name, one in large.items() if one.dtype is torch.bool or name in module._non_persistent_buffers_set
    }
    return [name for name in module._buffers if name not in constant]


def _is_alike(first: Any, second: Any) -> bool:
    return bool(first.shape == second.shape and first.dtype is second.dtype and first.device == second.device)
