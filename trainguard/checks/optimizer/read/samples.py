"""Copy a few fixed values of each trainable tensor and of its gradient, and compare those of the ranks."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainguard.checks.optimizer.facts import ReplicaFacts
from trainguard.core.facts.base import Array, Origin, Task
from trainguard.hf.protocols import Model, Trainer
from trainguard.hf.trainer.parallelism import ddp_wrapper
from trainguard.hf.trainer.parameters import local_shard, steps_inside_backward, trainable_weights
from trainguard.hf.trainer.rates import effective_rate_of, highest_rate, parameter_groups
from trainguard.hf.transfers import to_host
from trainguard.weights.samples import local_values, spread_values

# Kernels on different devices may round differently, by about this share of a value.
_ROUNDING = 1e-5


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
        stored = local_values(getattr(weight, "ds_tensor", weight))
        if stored is not None:
            on_device[f"values {name}"] = spread_values(stored)
            gradient = local_values(weight.grad)
            if gradient is not None and gradient.shape == stored.shape:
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


def _leaves_gradients_on_weights(trainer: Trainer, weights: Mapping[str, Any]) -> bool:
    """Such a hook is how any optimizer can be made to step, and to free the gradient, inside the backward pass."""
    is_hooked = any(getattr(weight, "_post_accumulate_grad_hooks", None) for weight in weights.values())
    return not (is_hooked or steps_inside_backward(trainer) or getattr(trainer, "is_fsdp_enabled", False))


@dataclass(frozen=True)
class TensorChecksum:
    values: float
    gradient: float
    # The length of the sample, and how far it has moved since the first step.
    size: float
    distance: float


@dataclass(frozen=True)
class Checksums:
    """What one rank sends to the others."""

    tensors: Mapping[str, TensorChecksum]
    rate: float | None


class ReplicaHistory:
    def __init__(self, trainer: Trainer, task: Task) -> None:
        self._trainer, self._task = trainer, task
        self._first_values: dict[str, Array] = {}
        self._gradients_differ: set[str] = set()
        self._rates_differ = False
        self._differed_at_first: bool | None = None

    def checksums(self, sample: WeightSample) -> Checksums:
        # A tensor that DDP is told to ignore, such as a local expert, is each rank's own.
        local = getattr(ddp_wrapper(self._trainer), "parameters_to_ignore", ())
        shared = {name: one for name, one in sample.tensors.items() if name not in local}
        return Checksums({name: self._checksum(name, one) for name, one in shared.items()}, sample.rate)

    def compare(self, ranks: Sequence[Checksums], origin: Origin) -> ReplicaFacts:
        gaps = {}
        for name, first in ranks[0].tensors.items():
            copies = [rank.tensors[name] for rank in ranks if name in rank.tensors]
            gap = max(abs(copy.values - first.values) for copy in copies)
            distance = max(copy.distance for copy in copies)
            gaps[name] = gap / max(distance, gap) if gap > _ROUNDING * first.size else 0.0
            gradients = [copy.gradient for copy in copies]
            if not np.allclose(gradients, first.gradient, rtol=1e-2, atol=0, equal_nan=True):
                self._gradients_differ.add(name)
        self._rates_differ |= len({rank.rate for rank in ranks}) > 1
        if self._differed_at_first is None:
            self._differed_at_first = any(gaps.values())
        return ReplicaFacts(
            task=self._task,
            origin=origin,
            ranks=len(ranks),
            gaps=gaps,
            gradients_differ=frozenset(self._gradients_differ),
            rates_differ=self._rates_differ,
            differed_at_first=self._differed_at_first,
            has_ddp_wrapper=ddp_wrapper(self._trainer) is not None,
        )

    def _checksum(self, name: str, tensor: TensorSample) -> TensorChecksum:
        values = tensor.values.astype(np.float64)
        if name not in self._first_values or self._first_values[name].shape != values.shape:
            self._first_values[name] = values
        return TensorChecksum(
            values=_weighted_sum(values),
            gradient=0.0 if tensor.gradient is None else _weighted_sum(tensor.gradient),
            size=float(np.linalg.norm(values)),
            distance=float(np.linalg.norm(values - self._first_values[name])),
        )


def _weighted_sum(values: Array) -> float:
    """Each place has its own weight, since equal and opposite updates would cancel in a plain sum."""
    return float(values @ np.cos(np.arange(len(values))))
