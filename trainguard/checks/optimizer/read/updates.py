"""Compare the weight samples on both sides of an optimizer step, and keep the streaks that one step does not show."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch

from trainguard.checks.optimizer.facts import UpdateFacts
from trainguard.checks.optimizer.read.samples import TensorSample, WeightSample
from trainguard.core.facts.base import Array, Origin, Task
from trainguard.hf.model.parts import idle_adapter
from trainguard.hf.protocols import Trainer
from trainguard.hf.trainer.parameters import inner_optimizer, peak_learning_rate
from trainguard.hf.trainer.rates import rate_setting

# Two units in the last place of a float32. A value near 0, where any change shows, is held to a usual weight's.
_ROUNDING = 2.0**-22
_USUAL_WEIGHT = 0.01
_NEAR_PEAK = 0.25
_NEXT_TO_NO_VALUES = 0.01
# A gradient norm under the first is rounding noise. Under the second, a model that has learned may have converged.
_NOISE_NORM, _CONVERGED_NORM = 1e-5, 1e-2
# Well above Adam's epsilon, which damps the update of a smaller gradient.
_CLEAR_GRADIENT = 1e-6
# The sample of an embedding table often holds no row that a batch has used.
_A_FEW_TENSORS = 0.1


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
        moved: Array = np.abs(change) > _ROUNDING * np.maximum(np.abs(start), _USUAL_WEIGHT)
        return moved if self.before.gradient is None else moved[self.before.gradient != 0]


class UpdateHistory:
    """`first` is the sample of the first step of this call of train()."""

    def __init__(self, trainer: Trainer, task: Task, first: WeightSample) -> None:
        self._first, self._model = first, trainer.model
        optimizer = inner_optimizer(trainer.optimizer)
        self._is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        self._configured_rate = peak_learning_rate(trainer) or 0.0
        is_resumed = first.step > 1
        self._highest_rate = self._configured_rate if is_resumed else 0.0
        self._had_gradient: set[str] = set()
        self._moves_unheld_tensors = False
        self.facts = UpdateFacts(
            task=task,
            trainable=tuple(first.tensors),
            steps_measured=0,
            sees_gradients=first.sees_gradients,
            has_learned=is_resumed,
            never_had_gradient=not is_resumed,
            configured_rate=self._configured_rate,
            rate_setting=rate_setting(trainer),
            max_grad_norm=trainer.args.max_grad_norm or 0.0,
            optimizer=type(optimizer).__name__,
            starts_at_once=self._is_adam or type(optimizer) is torch.optim.SGD,
        )

    @property
    def is_in_doubt(self) -> bool:
        """Whether a streak is open, or no step has yet shown the weights moving at the full rate."""
        facts = self.facts
        streaks = (facts.stalled_streak, *facts.stalled_matrices.values(), *facts.left_out.values())
        has_many_zeros = len(facts.always_zero_gradient) > _A_FEW_TENSORS * len(facts.trainable)
        has_shown_health = facts.steps_at_full_rate and facts.has_learned
        return not has_shown_health or any(streaks) or bool(facts.losses_without_gradient) or has_many_zeros

    def add(self, before: WeightSample, after: WeightSample, loss: float, origin: Origin) -> None:
        """Add a step that the optimizer took. `loss` is that step's."""
        changes = {
            name: _Change(one, after.tensors[name])
            for name, one in before.tensors.items()
            if _is_same_tensor(one, after.tensors.get(name))
        }
        if not changes:
            if self._first.tensors and not before.tensors and not after.tensors:
                self.facts = replace(self.facts, origin=origin)
                self._note_missing_gradients(before, changes, loss)
            return
        self._highest_rate = max(self._highest_rate, before.rate or 0.0)
        self.facts = replace(
            self.facts, origin=origin, trainable=tuple(changes), steps_measured=self.facts.steps_measured + 1
        )
        if before.sees_gradients:
            self._note_missing_gradients(before, changes, loss)
            self._note_zero_gradients(changes)
            self._note_left_out(before, after, changes)
        self._note_stall(before, after, changes, loss)

    def _note_missing_gradients(self, before: WeightSample, changes: Mapping[str, _Change], loss: float) -> None:
        if before.any_gradient or not all(one.is_unchanged for one in changes.values()):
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
        reached = {name for name, one in changes.items() if one.before.has_gradient}
        if not reached:
            return
        self._had_gradient |= reached
        zero = [name for name, one in changes.items() if one.before.gradient is not None]
        self.facts = replace(
            self.facts,
            steps_with_gradient=self.facts.steps_with_gradient + 1,
            always_zero_gradient=tuple(name for name in zero if name not in self._had_gradient),
        )

    def _note_left_out(self, before: WeightSample, after: WeightSample, changes: Mapping[str, _Change]) -> None:
        unheld = {name: one for name, one in changes.items() if not one.before.is_in_optimizer}
        # Then the optimizer steps on copies, or there is a second one, and what it holds says nothing.
        self._moves_unheld_tensors |= not all(one.is_unchanged for one in unheld.values())
        if self._moves_unheld_tensors:
            self.facts = replace(self.facts, left_out={})
            return
        streaks = {name: self.facts.left_out.get(name, 0) for name in unheld}
        for name, one in unheld.items():
            # A float32 copy may take many small steps before its half-precision weight shows one.
            may_lag = before.optimizer_holds_other_tensors and one.before.is_half_precision
            could_move = self._is_at_full_rate(before, after) if may_lag else before.rate != 0
            if one.before.has_gradient and could_move:
                streaks[name] += 1
        first = self._first.tensors
        self.facts = replace(
            self.facts,
            left_out=streaks,
            replaced=frozenset(
                name for name, one in unheld.items() if name in first and first[name].identity != one.before.identity
            ),
            late=frozenset(unheld.keys() - first.keys()),
            optimizer_holds_other_tensors=before.optimizer_holds_other_tensors,
        )

    def _note_stall(
        self, before: WeightSample, after: WeightSample, changes: Mapping[str, _Change], loss: float
    ) -> None:
        facts = self.facts
        if before.sees_gradients:
            due = {name: one for name, one in changes.items() if one.before.has_gradient and one.is_at_steady_rate}
        else:
            due = dict(changes) if loss != 0 and facts.task is not Task.ONLINE else {}
        if not due:
            return
        moved = {name: one.moved() for name, one in due.items()}
        share = float(np.concatenate(list(moved.values())).mean())
        if share >= _NEXT_TO_NO_VALUES:
            facts = self.facts = replace(facts, has_learned=True, stalled_streak=0)
        is_half = 2 * sum(one.before.is_half_precision for one in due.values()) > len(due)
        # A warm-up in stages holds a small rate steady, which half precision cannot show.
        is_held_back = is_half and (before.rate or 0.0) < _NEAR_PEAK * self._configured_rate
        has_signal = _gradient_size(before) > (_CONVERGED_NORM if facts.has_learned else _NOISE_NORM)
        if is_held_back or not has_signal or not self._is_at_full_rate(before, after):
            return
        # Updates shrink as a model learns, and unseen gradients may be 0. There only a standstill counts.
        needs_standstill = facts.has_learned or not before.sees_gradients
        is_stalled = share == 0 if needs_standstill else share < _NEXT_TO_NO_VALUES
        matrices = {
            name: 0 if moved[name].any() else facts.stalled_matrices.get(name, 0) + 1
            for name, one in due.items()
            if self._is_adam and _shows_any_adam_step(one.before)
        }
        stalled_rates = [due[name].before.rate for name, streak in matrices.items() if streak]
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
    """On a sample this small, np.median takes ten times as long, and it is needed twice for each tensor."""
    ordered = np.sort(values)
    return float(ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2


def _is_same_tensor(before: TensorSample, after: TensorSample | None) -> bool:
    return after is not None and after.identity == before.identity and after.values.shape == before.values.shape


def _shows_any_adam_step(tensor: TensorSample) -> bool:
    if tensor.gradient is None or tensor.is_half_precision or not tensor.is_matrix:
        return False
    return bool(_median(np.abs(tensor.gradient)) > _CLEAR_GRADIENT)


def _gradient_size(sample: WeightSample) -> float:
    """The norm before clipping, or else the sample's part of it. Infinite where neither can be seen."""
    if sample.grad_norm:
        return sample.grad_norm
    gradients = [one.gradient for one in sample.tensors.values() if one.gradient is not None]
    return float(np.linalg.norm(np.concatenate(gradients))) if gradients else np.inf
