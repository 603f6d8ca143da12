"""Find NaN and infinity in tensors."""

from collections.abc import Iterable
from typing import Any

import torch

from trainguard.hf.shards import without_fsdp
from trainguard.weights.samples import local_values


def is_finite(tensor: Any) -> bool:
    """Whether it holds no NaN and no infinity. What cannot be read counts as finite."""
    return bool(_min_and_max(tensor).isfinite().all())


def has_nan(tensor: Any) -> bool:
    return bool(_min_and_max(tensor).isnan().any())


def has_overflowed(tensor: Any) -> bool:
    """Whether it holds NaN or +inf. A weight may hold -inf on purpose, as a mask."""
    return not _min_and_max(tensor)[1] < torch.inf


def _min_and_max(tensor: Any) -> Any:
    """Any NaN or infinity shows in these two, and unlike a mask they take no memory."""
    values = local_values(tensor)
    return torch.zeros(2) if values is None else torch.stack(torch.aminmax(values))


def non_finite_names(tensors: Iterable[tuple[str, Any]]) -> tuple[str, ...]:
    return tuple(name for name, tensor in tensors if not is_finite(tensor))


def buffers_with_nan(model: Any) -> list[str]:
    """Name the buffers that hold a NaN. An infinity is no fault: masks and running minimums start with one."""
    return [name for name, buffer in model.named_buffers() if has_nan(buffer)]


def untrained_keys(model: Any) -> set[str]:
    """Name the frozen weights and the buffers, which may be infinite by design. Running statistics do learn."""
    frozen = {without_fsdp(name) for name, weight in model.named_parameters() if not weight.requires_grad}
    return frozen | {name for name, _ in model.named_buffers() if ".running_" not in name}
