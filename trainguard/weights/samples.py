"""Tell whether a tensor's values can be read, take a sample of them, and compare two samples.

`sample_of` takes neighboring rows, which a file gives in one read. `spread_values` takes values from all over a tensor
in memory, for a change that may touch only some rows.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch

from trainguard.hf.model.parts import base_model
from trainguard.hf.shards import held_rows, is_shard, local_shard, whole_shape

_Item = TypeVar("_Item")
_MIN_VALUES, _MAX_VALUES = 512, 4096
# Unrelated samples of that size correlate by about 0.04. Fine-tuning, merging and rounding leave far more than this.
_MIN_CORRELATION = 0.3
# Twice the rounding error of bfloat16.
_ROUNDING = 2**-7
# The parts of a name that PEFT, torch.compile, FSDP and activation checkpointing put in.
_PEFT_WRAPPERS = ("base_layer", "original_module", "token_adapter")
_WRAPPERS = (*_PEFT_WRAPPERS, "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def is_plain_tensor(value: Any) -> bool:
    """Whether its values are all here, and can be copied. Sharded, quantized and lazy tensors are subclasses."""
    is_tensor = type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_tensor and not (value.is_meta or value.is_nested or value.is_quantized) and value.layout is torch.strided


def is_readable(tensor: Any) -> bool:
    """Whether it is a plain tensor with floats in it. Those of one byte are quantized, and need their scales."""
    return is_plain_tensor(tensor) and tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel() > 0


def local_values(tensor: Any) -> Any | None:
    """Return this rank's part of a tensor, detached, or None if that is not readable."""
    if not torch.is_tensor(tensor) or torch.nn.parameter.is_lazy(tensor):
        return None
    local = local_shard(tensor).detach()
    return local if is_readable(local) else None


def unwrapped_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def matrices_of(model: Any, *, with_shards: bool = False) -> dict[str, Any]:
    """Return the readable weights of two or more dimensions, by the names that they have without any adapter.

    `with_shards` adds those of which this rank holds some whole rows.
    """

    def is_matrix(weight: Any) -> bool:
        if is_shard(weight):
            return with_shards and len(whole_shape(weight)) > 1 and is_readable(held_rows(weight)[1])
        return weight.ndim > 1 and is_readable(weight)

    base = base_model(model)
    of_adapters = {
        id(weight)
        for module in base.modules()
        for name in getattr(type(module), "adapter_layer_names", ())
        if isinstance(layers := getattr(module, name, None), torch.nn.Module)
        for weight in layers.parameters()
    }
    return {
        unwrapped_name(name): weight
        for name, weight in base.named_parameters()
        if is_matrix(weight) and id(weight) not in of_adapters and ".modules_to_save." not in name
    }


def spread(items: Sequence[_Item], limit: int) -> Sequence[_Item]:
    """Return at most `limit` evenly spaced items."""
    return items[:: max(1, math.ceil(len(items) / limit))]


def spread_values(tensor: Any, count: int = 128) -> Any:
    """Return evenly spaced values. The stride is odd, so that they do not all fall into one column."""
    stride = max(tensor.numel() // count, 1)
    if stride % 2 == 0:
        stride -= 1
    return tensor.detach().reshape(-1)[::stride][:count]


def sample_rows(shape: Sequence[int], start: int | None = None) -> slice:
    """Choose the rows of a sample: by default the middle ones, since embeddings start and end with special tokens."""
    start = shape[0] // 2 if start is None else start
    return slice(start, min(start + math.ceil(_MIN_VALUES / math.prod(shape[1:])), shape[0]))


def rows_sampled_of(tensor: Any) -> slice:
    """The rows that `sample_of` takes by default. Of a sharded tensor they are this rank's, and may be none."""
    first, held = held_rows(tensor)
    rows = sample_rows(held.shape)
    return slice(first + rows.start, first + rows.stop)


def sample_of(tensor: Any, rows: slice | None = None) -> Any:
    """Copy some rows to the CPU, flattened. A scalar counts as one row."""
    first, held = held_rows(tensor)
    rows = rows or rows_sampled_of(tensor)
    return (
        held[(rows.start or 0) - first : rows.stop and rows.stop - first].flatten()[:_MAX_VALUES].to("cpu", copy=True)
    )


def are_close(first: Any, second: Any) -> bool:
    """Whether two samples hold the same values, in any precision."""
    return bool(torch.allclose(first.float(), second.float(), rtol=_ROUNDING, atol=1e-6))


def are_related(first: Any, second: Any) -> bool:
    """Whether one sample is the other, or may have been trained from it."""
    correlation = torch.corrcoef(torch.stack([first.float(), second.float()]))[0, 1]
    return are_close(first, second) or bool(correlation > _MIN_CORRELATION)


def weights_differ(first: Any, second: Any) -> bool | None:
    """Whether two models differ in a sample of the matrices that both have. None if there is none."""
    theirs = matrices_of(second)
    pairs = [
        (weight, theirs[name])
        for name, weight in matrices_of(first).items()
        if name in theirs and theirs[name].shape == weight.shape
    ]
    if not pairs:
        return None
    return not all(are_close(sample_of(weight), sample_of(other)) for weight, other in spread(pairs, 32))
