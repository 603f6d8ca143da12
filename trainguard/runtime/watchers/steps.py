"""Each optimizer step: its true loss and its gradient norm, with one read from the device."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from trainguard.core.facts.base import Facts, Origin, Task
from trainguard.core.facts.training import StepFacts
from trainguard.hf.model.parts import idle_adapter
from trainguard.hf.protocols import Model, Trainer
from trainguard.hf.trainer.parameters import local_shard, loss_scaler
from trainguard.runtime.replay import first_overflow
from trainguard.runtime.run import Run
from trainguard.runtime.watcher import Order, Phase, Watcher
from trainguard.weights.finite import non_finite_names


class StepHistory:
    """Reads each optimizer step, and keeps the streaks that one step alone does not show."""

    def __init__(self, trainer: Trainer, task: Task, to_floats: Callable[[Sequence[Any]], list[float | None]]) -> None:
        self._trainer, self._to_floats = trainer, to_floats
        self.last = StepFacts(task=task, losses=(), had_targets=(), steps_seen=0)

    def read(
        self,
        losses: Sequence[Any],
        had_targets: Sequence[bool | None],
        norm: Any,
        batches: Sequence[Any],
        origin: Origin,
    ) -> StepFacts:
        """`norm` is the gradient norm before clipping, or None where the gradients are not there to measure."""
        before = self.last
        *values, grad_norm, loss_scale = self._to_floats([*losses, norm, self._loss_scale()])
        # Layer-wise optimizers use up each gradient during the backward pass.
        if grad_norm == 0 and all(weight.grad is None for weight in self._trainer.model.parameters()):
            grad_norm = None
        step_losses = tuple(value for value in values if value is not None)
        is_bad = any(
            not math.isfinite(loss) and had is not False for loss, had in zip(step_losses, had_targets, strict=False)
        )
        overflows = grad_norm is not None and not math.isfinite(grad_norm)
        last_loss = sum(before.losses) if before.losses else math.nan
        loss = sum(step_losses)
        nonzero_loss = loss if loss and math.isfinite(loss) else before.last_nonzero_loss
        last_good_loss = last_loss if math.isfinite(last_loss) else before.last_good_loss
        self.last = StepFacts(
            task=before.task,
            origin=origin,
            losses=step_losses,
            had_targets=tuple(had_targets),
            grad_norm=grad_norm,
            loss_scale=loss_scale,
            number=self._trainer.state.global_step + 1,
            steps_seen=before.steps_seen + 1,
            overflow_streak=before.overflow_streak + 1 if overflows else 0,
            bad_loss_streak=before.bad_loss_streak + 1 if is_bad else 0,
            zero_gradient_streak=before.zero_gradient_streak + 1 if grad_norm == 0 else 0,
            zero_loss_streak=before.zero_loss_streak + 1 if step_losses and not any(step_losses) else 0,
            last_good_loss=last_good_loss,
            first_loss=before.first_loss or nonzero_loss,
            last_nonzero_loss=nonzero_loss,
            idle_adapter=idle_adapter(self._trainer.model) if grad_norm == 0 else None,
        )
        if math.isfinite(loss) and not overflows:
            return self.last
        # Frozen weights that gave a finite loss once are not what has changed.
        search = partial(find_non_finite, self._trainer.model, batches, frozen_may_be_bad=last_good_loss is None)
        return replace(self.last, find_non_finite=search)

    def _loss_scale(self) -> Any:
        """As a tensor where it is one, since get_scale() would be a transfer of its own."""
        if getattr(self._trainer, "is_deepspeed_enabled", False) and self._trainer.args.fp16:
            return getattr(self._trainer.optimizer.optimizer, "cur_scale", 1.0)
        if (scaler := loss_scaler(self._trainer)) is None:
            return None
        return scaler.get_scale() if scaler._scale is None else scaler._scale

    def measure_norm(self) -> Any:
        """For trainers that compute none. It reads every gradient, as clipping would."""
        if getattr(self._trainer, "is_deepspeed_enabled", False):
            return None
        grads = [weight.grad for weight in self._trainer.model.parameters() if weight.grad is not None]
        local = [grad.coalesce().values() if grad.is_sparse else local_shard(grad) for grad in grads]
        norms = [torch.linalg.vector_norm(grad, dtype=torch.promote_types(grad.dtype, torch.float32)) for grad in local]
        return torch.stack([norm.to(norms[0].device) for norm in norms]).norm() if norms else None


def find_non_finite(
    model: Model, batches: Sequence[Any], *, frozen_may_be_bad: bool = True
) -> dict[str, tuple[str, ...]]:
    inputs = [
        item for batch in batches if isinstance(batch, Mapping) for item in batch.items() if "mask" not in item[0]
    ]
    # A quantized weight packs its codes into a tensor of any type, where some read as NaN.
    weights = [
        (name, weight)
        for name, weight in model.named_parameters()
        if weight.requires_grad or (frozen_may_be_bad and type(weight) is torch.nn.Parameter)
    ]
    return {
        "inputs": tuple(dict.fromkeys(non_finite_names(inputs))),
        "weights": non_finite_names(weights),
    }


class Steps(Watcher):
    phase = Phase.STEP
    order = Order.INPUTS
    gives = (StepFacts,)

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._history = StepHistory(run.trainer, run.task, run.transfer.read)

    def look(self) -> Iterable[Facts]:
        run = self.run
        done = [batch for batch in run.micro_batches if batch.loss is not None]
        step = self._history.read(
            losses=[batch.loss for batch in done],
            had_targets=[batch.has_targets for batch in done],
            norm=self._history.measure_norm() if run.grad_norm is None else run.grad_norm,
            batches=[batch.inputs for batch in done],
            origin=run.at_step("step {}, before the optimizer step"),
        )
        for batch, loss in zip(done, step.losses, strict=True):
            batch.loss = loss
        loss, run.step_grad_norm = sum(step.losses), step.grad_norm
        run.step_loss = loss if math.isfinite(loss) and any(had is not False for had in step.had_targets) else None
        if run.step_loss is not None:
            run.loss_total += run.step_loss
            run.losses_counted += 1
        bad = next((batch for batch in done if not math.isfinite(batch.loss) and batch.has_targets is not False), None)
        if bad is not None and run.judge.would_stop_at("non-finite-loss"):
            step = replace(step, replay=partial(first_overflow, run.trainer, bad.inputs))
        yield step

    def finish(self) -> Iterable[Facts]:
        if self._history.last.steps_seen:
            yield replace(self._history.last, origin=Origin(detail="the whole run"), is_last=True)
