"""Reduce a weight sample to checksums, and compare those of the data-parallel ranks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trainguard.adapters.protocols import Trainer
from trainguard.adapters.trainer.parallelism import ddp_wrapper
from trainguard.adapters.trainer.weight_sample import TensorSample, WeightSample
from trainguard.facts.base import Array, Origin, Task
from trainguard.facts.updates import ReplicaFacts

# Kernels on different devices may round differently, by about this share of a value.
_ROUNDING = 1e-5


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
