"""Compare weights by a few of their rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch

from trainguard.hf.model.parts import base_model
from trainguard.hf.protocols import Trainer
from trainguard.hf.trainer.parameters import local_shard, trainable_weights
from trainguard.hf.transfers import read_numbers

_Item = TypeVar("_Item")
_VALUES = 512
# Unrelated samples of that size correlate by about 0.04. Fine-tuning, merging and rounding leave far more than this.
_RELATED = 0.3
# Twice the rounding error of bfloat16.
_ROUNDING = 2**-7
# The parts of a name that PEFT, torch.compile, FSDP and activation checkpointing put in.
WRAPPERS = frozenset(
    [
        "base_layer",
        "original_module",
        "token_adapter",
        "_orig_mod",
        "_fsdp_wrapped_module",
        "_checkpoint_wrapped_module",
    ]
)
_VALUES_PER_TENSOR = 128
_VALUES_OF_A_WEIGHT = 4096


def is_readable(weight: Any) -> bool:
    """Whether it holds its own values, which a sharded, quantized or offloaded weight does not."""
    is_plain = type(weight) is torch.nn.Parameter and weight.is_floating_point() and weight.element_size() > 1
    return bool(is_plain and weight.numel() and not weight.is_meta)


def unwrapped_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPERS)


def matrices_of(model: Any) -> dict[str, Any]:
    """The readable weights of two or more dimensions, by the names that they have without any adapter."""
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
        if weight.ndim > 1 and is_readable(weight) and id(weight) not in of_adapters and ".modules_to_save." not in name
    }


def spread(items: Sequence[_Item], most: int) -> Sequence[_Item]:
    """At most so many, evenly spaced."""
    return items[:: max(1, math.ceil(len(items) / most))]


def rows_from(start: int, shape: Sequence[int]) -> slice:
    """As many rows of a tensor of this shape as make a sample."""
    return slice(start, min(start + math.ceil(_VALUES / math.prod(shape[1:])), shape[0]))


def middle_rows(shape: Sequence[int]) -> slice:
    """The first and last rows of a token table are special, and often alike or zero."""
    return rows_from(shape[0] // 2, shape)


def _values(rows: Any) -> Any:
    return rows.detach().flatten()[: 8 * _VALUES].to("cpu", torch.float32)


def are_equal(first: Any, second: Any) -> bool:
    """Whether they are the same values, in any precision."""
    return bool(torch.allclose(_values(first), _values(second), rtol=_ROUNDING, atol=1e-6))


def are_related(first: Any, second: Any) -> bool:
    """Whether one is the other, or may have been trained from it."""
    correlation = torch.corrcoef(torch.stack([_values(first), _values(second)]))[0, 1]
    return are_equal(first, second) or bool(correlation > _RELATED)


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
    return not all(
        are_equal(one.detach()[middle_rows(one.shape)], other.detach()[middle_rows(one.shape)])
        for one, other in spread(pairs, 32)
    )


def spread_values(tensor: Any, count: int = _VALUES_PER_TENSOR) -> Any:
    """Evenly spaced values. The stride is odd, so that they do not all fall into one column."""
    stride = max(tensor.numel() // count, 1)
    if stride % 2 == 0:
        stride -= 1
    return tensor.detach().reshape(-1)[::stride][:count]


def mostly_nan_weights(trainer: Trainer) -> list[str]:
    """Among the trainable ones. A few rows that are never looked up may be NaN and do no harm."""
    weights = {name: one for name, one in trainable_weights(trainer.model).items() if has_values(one)}
    shares, _ = read_numbers([some_rows(one, _VALUES_OF_A_WEIGHT).isnan().float().mean() for one in weights.values()])
    return [name for name, share in zip(weights, shares, strict=True) if share and share > 0.5]


def untrained_keys(model: Any) -> set[str]:
    """A frozen weight or a buffer may be infinite by design, or hold packed codes. Running statistics do learn."""
    frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
    return frozen | {name for name, _ in model.named_buffers() if ".running_" not in name}


def has_values(tensor: Any) -> bool:
    if not torch.is_tensor(tensor) or tensor.is_meta or not tensor.is_floating_point():
        return False
    local = local_shard(tensor.detach())
    return bool(
        type(local) is torch.Tensor and local.layout is torch.strided and local.element_size() > 1 and local.numel()
    )


def some_rows(tensor: Any, values: int) -> Any:
    """Evenly spaced rows with about so many values, as a view."""
    rows = torch.atleast_1d(local_shard(tensor.detach()))
    return rows[:: math.ceil(rows.numel() / max(values, 1))]
