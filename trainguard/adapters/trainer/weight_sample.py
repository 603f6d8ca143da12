"""Copy a few fixed values of each trainable tensor, and of its gradient, to the host in one transfer."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trainguard.adapters.protocols import Model, Trainer
from trainguard.adapters.trainer.parameters import local_shard, steps_inside_backward, trainable_weights
from trainguard.adapters.trainer.rates import effective_rate_of, highest_rate, parameter_groups
from trainguard.adapters.transfers import to_host
from trainguard.facts.base import Array

_VALUES_PER_TENSOR = 128


@dataclass(frozen=True, eq=False)
class TensorSample:
    values: Array
    # At the same places, after clipping. None where the tensor has no dense gradient.
    gradient: Array | None
    # Tells a tensor from the one that replaced it, without keeping either alive.
    identity: int
    is_matrix: bool
    is_half_precision: bool
    is_in_optimizer: bool
    # Of its parameter group; 0 where it has none, or that is not known.
    rate: float

    @property
    def has_gradient(self) -> bool:
        return self.gradient is not None and bool(self.gradient.any())


@dataclass(frozen=True, eq=False)
class WeightSample:
    """The trainable tensors just before one optimizer step."""

    step: int
    tensors: Mapping[str, TensorSample]
    rate: float | None
    # Before clipping, where the trainer computed it.
    grad_norm: float | None
    sees_gradients: bool
    # Whether any tensor of the model or of the optimizer has a gradient, even one of 0.
    any_gradient: bool
    optimizer_holds_other_tensors: bool

    @property
    def is_finite(self) -> bool:
        gradients = (one.gradient for one in self.tensors.values() if one.gradient is not None)
        return bool(np.isfinite(self.grad_norm or 0.0)) and all(np.isfinite(one).all() for one in gradients)


def sample_weights(trainer: Trainer, step: int, grad_norm: Any) -> WeightSample:
    """The tensors are looked up by name each time, since they may be replaced, frozen or unfrozen in mid-run."""
    weights, groups = trainable_weights(trainer.model), parameter_groups(trainer)
    rates = {id(held): effective_rate_of(group) or 0.0 for group in groups for held in group["params"]}
    on_device: dict[str, Any] = {"norm": local_shard(grad_norm)}
    for name, weight in weights.items():
        # ZeRO-3 empties the weight itself, and keeps this rank's part beside it.
        stored = local_shard(getattr(weight, "ds_tensor", weight).detach())
        if _is_readable(stored):
            on_device[f"values {name}"] = spread_values(stored)
            gradient = local_shard(weight.grad)
            if _is_readable(gradient) and gradient.shape == stored.shape:
                on_device[f"gradient {name}"] = spread_values(gradient)
    on_host = to_host(on_device)
    tensors = {
        name: TensorSample(
            values=on_host[f"values {name}"],
            gradient=on_host.get(f"gradient {name}"),
            identity=id(weight),
            is_matrix=weight.ndim > 1,
            is_half_precision=weight.element_size() < 4,
            is_in_optimizer=id(weight) in rates,
            rate=rates.get(id(weight), 0.0),
        )
        for name, weight in weights.items()
        if f"values {name}" in on_host
    }
    held = [one for group in groups for one in group["params"]]
    return WeightSample(
        step=step,
        tensors=tensors,
        rate=highest_rate(trainer, effective_rate_of),
        grad_norm=float(on_host["norm"].max()) if "norm" in on_host else None,
        sees_gradients=_leaves_gradients_on_weights(trainer, weights),
        any_gradient=any(one.grad is not None for one in (*weights.values(), *held)),
        optimizer_holds_other_tensors=bool(rates.keys() - {id(one) for one in trainer.model.parameters()}),
    )


class TrainableSet:
    """Tells, without walking the model or reading the device, whether other tensors are trained than at the start."""

    def __init__(self, model: Model) -> None:
        # Weakly, so that a module which the run drops is freed.
        self._owners = [weakref.ref(module) for module in model.modules() if module._parameters]
        self._at_start = self._identities()

    def has_changed(self) -> bool:
        return self._identities() != self._at_start

    def _identities(self) -> list[int]:
        modules = (module for owner in self._owners if (module := owner()) is not None)
        weights = (weight for module in modules for weight in module._parameters.values())
        return [id(weight) for weight in weights if weight is not None and weight.requires_grad]


def spread_values(tensor: Any, count: int = _VALUES_PER_TENSOR) -> Any:
    """Evenly spaced values. The stride is odd, so that they do not all fall into one column."""
    stride = max(tensor.numel() // count, 1)
    if stride % 2 == 0:
        stride -= 1
    return tensor.detach().reshape(-1)[::stride][:count]


def _is_readable(tensor: Any) -> bool:
    """A subclass, such as a quantised tensor, may hold codes in place of values."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return bool(tensor.layout is torch.strided and tensor.is_floating_point() and tensor.numel() and not tensor.is_meta)


def _leaves_gradients_on_weights(trainer: Trainer, weights: Mapping[str, Any]) -> bool:
    """Such a hook is how any optimizer can be made to step, and to free the gradient, inside the backward pass."""
    is_hooked = any(getattr(weight, "_post_accumulate_grad_hooks", None) for weight in weights.values())
    return not (is_hooked or steps_inside_backward(trainer) or getattr(trainer, "is_fsdp_enabled", False))
