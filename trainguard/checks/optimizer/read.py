"""Sample each trainable tensor and its gradient, and compare the samples across a step and across ranks."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from trainguard.checks.optimizer.facts import MIN_USUAL_RATE, ReplicaFacts, UpdateFacts
from trainguard.core.facts.base import Array, Origin, Task
from trainguard.hf.model.hooks import Observer
from trainguard.hf.model.parts import idle_adapter
from trainguard.hf.protocols import Trainer
from trainguard.hf.shards import like_shard_of, local_shard, whole_shape
from trainguard.hf.trainer.engines import ddp_wrapper, engine_of, inner_optimizer
from trainguard.hf.trainer.parameters import peak_learning_rate, trainable_weights
from trainguard.hf.trainer.rates import effective_rate_of, highest_rate, parameter_groups, rate_setting
from trainguard.hf.transfers import to_host
from trainguard.weights.samples import local_values, spread_values

# Kernels on different devices may round differently, by about this share of a value.
_DEVICE_ROUNDING = 1e-5
# Two units in the last place of a float32. A value near 0, where any change shows, is held to a usual weight's.
_ROUNDING = 2.0**-22
_TYPICAL_WEIGHT = 0.01
_NEAR_PEAK = 0.25
_MIN_SHARE_MOVED = 0.01
# A gradient norm under the first is rounding noise. Under the second, a model that has learned may have converged.
_NOISE_NORM, _CONVERGED_NORM = 1e-5, 1e-2
# Well above Adam's epsilon, which damps the update of a smaller gradient.
_CLEAR_GRADIENT = 1e-6
# Half precision shows one step in a value that is at most this many steps from 0.
_STEPS_THAT_SHOW = 16
# The sample of the input embeddings often holds no row that a batch has used.
_MAX_SHARE_WITHOUT_GRADIENT = 0.1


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
    def gradients(self) -> list[Array]:
        return [tensor.gradient for tensor in self.tensors.values() if tensor.gradient is not None]

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.grad_norm or 0.0)) and all(np.isfinite(grad).all() for grad in self.gradients)


class GradientTap:
    """Adds up a sample of each weight's gradient as the backward passes give it, for an engine that keeps none.

    It is this rank's own gradient, before it is averaged or clipped.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self.observer = trainer, Observer()
        self.samples: dict[str, Any] = {}

    def attach(self, hooks: ExitStack) -> None:
        scale = engine_of(self._trainer).loss_scale() or 1.0
        for name, weight in trainable_weights(self._trainer.model).items():
            add = self.observer.safely(partial(self._add, name, weight, scale), in_backward=True)
            hooks.callback(weight.register_hook(add).remove)

    def _add(self, name: str, weight: Any, scale: float, gradient: Any) -> None:
        if gradient is not None:
            values = None if gradient.is_sparse else local_values(like_shard_of(weight, gradient))
            earlier = self.samples.get(name)
            sample = None if values is None else spread_values(values).float() / scale
            self.samples[name] = sample if sample is None or earlier is None else earlier + sample


def sample_weights(trainer: Trainer, step: int, grad_norm: Any, tap: GradientTap | None) -> WeightSample:
    """Sample the trainable tensors. They are looked up each time, since they may be replaced or frozen in mid-run."""
    weights, groups = trainable_weights(trainer.model), parameter_groups(trainer)
    rates = {id(held): effective_rate_of(group) or 0.0 for group in groups for held in group["params"]}
    on_device: dict[str, Any] = {"norm": local_shard(grad_norm)}
    for name, weight in weights.items():
        stored = local_values(weight)
        if stored is not None:
            on_device[f"values {name}"] = spread_values(stored)
            gradient = local_values(weight.grad)
            if tap is not None:
                on_device[f"gradient {name}"] = tap.samples.get(name)
            elif gradient is not None and gradient.shape == stored.shape:
                on_device[f"gradient {name}"] = spread_values(gradient)
    on_host = to_host(on_device)
    tensors = {
        name: TensorSample(
            values=on_host[f"values {name}"],
            gradient=on_host.get(f"gradient {name}"),
            identity=id(weight),
            is_matrix=len(whole_shape(weight)) > 1,
            is_half_precision=weight.element_size() < 4,
            is_in_optimizer=id(weight) in rates,
            rate=rates.get(id(weight), 0.0),
        )
        for name, weight in weights.items()
        if f"values {name}" in on_host
    }
    held = [weight for group in groups for weight in group["params"]]
    return WeightSample(
        step=step,
        tensors=tensors,
        rate=highest_rate(trainer, effective_rate_of),
        grad_norm=float(on_host["norm"].max()) if "norm" in on_host else None,
        sees_gradients=tap is not None or _leaves_gradients_on_weights(trainer, weights),
        any_gradient=bool(tap and tap.samples) or any(weight.grad is not None for weight in (*weights.values(), *held)),
        optimizer_holds_other_tensors=bool(rates.keys() - {id(weight) for weight in trainer.model.parameters()}),
    )


def _leaves_gradients_on_weights(trainer: Trainer, weights: Mapping[str, Any]) -> bool:
    """Whether the gradients last until the optimizer step. A hook can make any optimizer step inside backward."""
    is_hooked = any(getattr(weight, "_post_accumulate_grad_hooks", None) for weight in weights.values())
    return not (is_hooked or engine_of(trainer).steps_inside_backward)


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
    """Makes this rank's checksums, and compares those of all ranks."""

    def __init__(self, trainer: Trainer, task: Task) -> None:
        self._trainer, self._task = trainer, task
        self._first_values: dict[str, Array] = {}
        self._gradients_differ: set[str] = set()
        self._rates_differ = False
        self._differed_at_first: bool | None = None

    def checksums(self, sample: WeightSample) -> Checksums:
        # A tensor that DDP is told to ignore, such as a local expert, is each rank's own.
        local = getattr(ddp_wrapper(self._trainer), "parameters_to_ignore", ())
        shared = {name: tensor for name, tensor in sample.tensors.items() if name not in local}
        return Checksums({name: self._checksum(name, tensor) for name, tensor in shared.items()}, sample.rate)

    def compare(self, ranks: Sequence[Checksums], origin: Origin) -> ReplicaFacts:
        gaps = {}
        for name, first in ranks[0].tensors.items():
            copies = [rank.tensors[name] for rank in ranks if name in rank.tensors]
            gap = max(abs(copy.values - first.values) for copy in copies)
            distance = max(copy.distance for copy in copies)
            gaps[name] = gap / max(distance, gap) if gap > _DEVICE_ROUNDING * first.size else 0.0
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
    """Sum with another factor for each place, since equal and opposite updates would cancel in a plain sum."""
    return float(values @ np.cos(np.arange(len(values))))


@dataclass(frozen=True, eq=False)
class _Change:
    """One tensor on both sides of a step."""

    before: TensorSample
    after: TensorSample

    @property
    def is_unchanged(self) -> bool:
        return bool(np.array_equal(self.before.values, self.after.values))

    @property
    def is_at_steady_rate(self) -> bool:
        return self.before.rate > 0 and self.after.rate <= self.before.rate

    def moved(self) -> Array:
        """For each value with a gradient, whether it moved by more than weight decay and rounding account for."""
        start = self.before.values.astype(np.float64)
        change = self.after.values - start
        nonzero = start != 0
        if nonzero.sum() > 1:
            # Decay shrinks all values by one factor.
            change -= min(_median(change[nonzero] / start[nonzero]), 0) * start
        moved: Array = np.abs(change) > _ROUNDING * np.maximum(np.abs(start), _TYPICAL_WEIGHT)
        return moved if self.before.gradient is None else moved[self.before.gradient != 0]


class UpdateHistory:
    """Keeps the streaks that a single step does not show. `first` is the first sample of this call of train()."""

    def __init__(self, trainer: Trainer, task: Task, first: WeightSample) -> None:
        self._first, self._model = first, trainer.model
        self._steps_on_copies = engine_of(trainer).updates_in_float32
        optimizer = inner_optimizer(trainer.optimizer)
        self._is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        configured_rate = peak_learning_rate(trainer) or 0.0
        is_resumed = first.step > 1
        self._highest_rate = configured_rate if is_resumed else 0.0
        self._had_gradient: set[str] = set()
        self.has_measured = self._moves_unheld_tensors = False
        self.facts = UpdateFacts(
            task=task,
            trainable=tuple(first.tensors),
            sees_gradients=first.sees_gradients,
            has_learned=is_resumed,
            never_had_gradient=not is_resumed,
            configured_rate=configured_rate,
            rate_setting=rate_setting(trainer),
            max_grad_norm=trainer.args.max_grad_norm or 0.0,
            optimizer=type(optimizer).__name__,
            starts_at_once=self._is_adam or type(optimizer) is torch.optim.SGD,
        )

    @property
    def needs_more_samples(self) -> bool:
        """Whether a streak is open, or no step has yet shown the weights moving at the full rate."""
        facts = self.facts
        streaks = (facts.stalled_streak, *facts.stalled_matrices.values(), *facts.left_out.values())
        has_many_zeros = len(facts.always_zero_gradient) > _MAX_SHARE_WITHOUT_GRADIENT * len(facts.trainable)
        has_shown_health = facts.steps_at_full_rate and facts.has_learned
        return not has_shown_health or any(streaks) or bool(facts.losses_without_gradient) or has_many_zeros

    def add(self, before: WeightSample, after: WeightSample, loss: float, origin: Origin) -> None:
        """Add a step that the optimizer took. `loss` is that step's."""
        changes = {
            name: _Change(tensor, after.tensors[name])
            for name, tensor in before.tensors.items()
            if _is_same_tensor(tensor, after.tensors.get(name))
        }
        if not changes:
            if self._first.tensors and not before.tensors and not after.tensors:
                self.facts = replace(self.facts, origin=origin)
                self._note_missing_gradients(before, changes, loss)
            return
        self._highest_rate = max(self._highest_rate, before.rate or 0.0)
        self.has_measured = True
        self.facts = replace(self.facts, origin=origin, trainable=tuple(changes))
        if before.sees_gradients:
            self._note_missing_gradients(before, changes, loss)
            self._note_zero_gradients(changes)
            self._note_left_out(before, after, changes)
        self._note_stall(before, after, changes, loss)

    def _note_missing_gradients(self, before: WeightSample, changes: Mapping[str, _Change], loss: float) -> None:
        if before.any_gradient or not all(change.is_unchanged for change in changes.values()):
            self.facts = replace(self.facts, losses_without_gradient=(), never_had_gradient=False)
        elif loss != 0:  # a loss of 0 is the usual stand-in for a batch with nothing to learn from
            losses = (*self.facts.losses_without_gradient, loss)
            self.facts = replace(
                self.facts,
                losses_without_gradient=losses,
                gradients_were_cleared=bool(before.grad_norm),
                idle_adapter=idle_adapter(self._model),
                is_all_frozen=not before.tensors,
            )

    def _note_zero_gradients(self, changes: Mapping[str, _Change]) -> None:
        reached = {name for name, change in changes.items() if change.before.has_gradient}
        if not reached:
            return
        self._had_gradient |= reached
        zero = [name for name, change in changes.items() if change.before.gradient is not None]
        self.facts = replace(
            self.facts,
            steps_with_gradient=self.facts.steps_with_gradient + 1,
            always_zero_gradient=tuple(name for name in zero if name not in self._had_gradient),
        )

    def _note_left_out(self, before: WeightSample, after: WeightSample, changes: Mapping[str, _Change]) -> None:
        unheld = {name: change for name, change in changes.items() if not change.before.is_in_optimizer}
        # Then the optimizer steps on copies, or there is a second one, and what it holds says nothing.
        self._moves_unheld_tensors |= not all(change.is_unchanged for change in unheld.values())
        if self._moves_unheld_tensors:
            self.facts = replace(self.facts, left_out={})
            return
        streaks = {name: self.facts.left_out.get(name, 0) for name in unheld}
        for name, change in unheld.items():
            # A float32 copy may take many small steps before its half-precision weight shows one.
            may_lag = before.optimizer_holds_other_tensors and change.before.is_half_precision
            could_move = self._is_at_full_rate(before, after) if may_lag else before.rate != 0
            if change.before.has_gradient and could_move:
                streaks[name] += 1
        first = self._first.tensors
        self.facts = replace(
            self.facts,
            left_out=streaks,
            replaced=frozenset(
                name
                for name, change in unheld.items()
                if name in first and first[name].identity != change.before.identity
            ),
            late=frozenset(unheld.keys() - first.keys()),
            optimizer_holds_other_tensors=before.optimizer_holds_other_tensors,
        )

    def _note_stall(
        self, before: WeightSample, after: WeightSample, changes: Mapping[str, _Change], loss: float
    ) -> None:
        facts = self.facts
        if before.sees_gradients:
            should_move = {
                name: change
                for name, change in changes.items()
                if change.before.has_gradient and change.is_at_steady_rate
            }
        else:
            should_move = dict(changes) if loss != 0 and facts.task is not Task.ONLINE else {}
        if self._steps_on_copies:
            should_move = {name: change for name, change in should_move.items() if _shows_step_of_copy(change.before)}
        if not should_move:
            return
        moved = {name: change.moved() for name, change in should_move.items()}
        share = float(np.concatenate(list(moved.values())).mean())
        if share >= _MIN_SHARE_MOVED:
            facts = self.facts = replace(facts, has_learned=True, stalled_streak=0)
        is_half = 2 * sum(change.before.is_half_precision for change in should_move.values()) > len(should_move)
        # A warm-up in stages holds a small rate steady, which half precision cannot show.
        is_held_back = is_half and (before.rate or 0.0) < _NEAR_PEAK * facts.configured_rate
        has_signal = _gradient_size(before) > (_CONVERGED_NORM if facts.has_learned else _NOISE_NORM)
        if is_held_back or not has_signal or not self._is_at_full_rate(before, after):
            return
        # Updates shrink as a model learns, and unseen gradients may be 0. Of a float32 copy's steps only a few
        # show in half precision. There only a standstill counts.
        needs_standstill = facts.has_learned or not before.sees_gradients or (is_half and self._steps_on_copies)
        is_stalled = share == 0 if needs_standstill else share < _MIN_SHARE_MOVED
        matrices = {
            name: 0 if moved[name].any() else facts.stalled_matrices.get(name, 0) + 1
            for name, change in should_move.items()
            if self._is_adam and _shows_any_adam_step(change.before)
        }
        stalled_rates = [should_move[name].before.rate for name, streak in matrices.items() if streak]
        self.facts = replace(
            facts,
            steps_at_full_rate=facts.steps_at_full_rate + 1,
            stalled_streak=facts.stalled_streak + 1 if is_stalled else 0,
            stalled_matrices=matrices,
            rate=max(stalled_rates) if stalled_rates and not is_stalled else before.rate or 0.0,
            grad_norm=before.grad_norm,
            is_half_precision=is_half,
        )

    def _is_at_full_rate(self, before: WeightSample, after: WeightSample) -> bool:
        """Past the warm-up, and not far into the decay."""
        if not before.rate or after.rate is None:
            return False
        return after.rate <= before.rate and before.rate >= _NEAR_PEAK * self._highest_rate


def _median(values: Array) -> float:
    """Return the median. On a sample this small, np.median takes ten times as long."""
    ordered = np.sort(values)
    return float(ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2


def _is_same_tensor(before: TensorSample, after: TensorSample | None) -> bool:
    return after is not None and after.identity == before.identity and after.values.shape == before.values.shape


def _shows_any_adam_step(tensor: TensorSample) -> bool:
    if tensor.gradient is None or tensor.is_half_precision or not tensor.is_matrix:
        return False
    return bool(_median(np.abs(tensor.gradient)) > _CLEAR_GRADIENT)


def _shows_step_of_copy(tensor: TensorSample) -> bool:
    """Whether a standstill of this weight means one of its float32 copy, whose steps may be too small to show in it."""
    if not tensor.is_half_precision or tensor.rate < MIN_USUAL_RATE:
        return True
    values = tensor.values if tensor.gradient is None else tensor.values[tensor.gradient != 0]
    return bool((np.abs(values) < _STEPS_THAT_SHOW * tensor.rate).any())


def _gradient_size(sample: WeightSample) -> float:
    """The norm before clipping, or else the sample's part of it. Infinite where neither can be seen."""
    if sample.grad_norm:
        return sample.grad_norm
    return float(np.linalg.norm(np.concatenate(sample.gradients))) if sample.gradients else np.inf
