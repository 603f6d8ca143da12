"""Each optimizer step: its true loss and its gradient norm, with one read from the device."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from trainguard.core.facts.base import Facts, Origin
from trainguard.core.facts.training import StepFacts
from trainguard.core.registry import all_checks
from trainguard.hf.model.parts import idle_adapter
from trainguard.hf.protocols import Model
from trainguard.hf.shards import local_shard, without_fsdp
from trainguard.hf.trainer.rates import scaler_skipped_last_step
from trainguard.runtime.batch_rows import with_rows_of_step
from trainguard.runtime.replay import first_overflow
from trainguard.runtime.run import Run
from trainguard.runtime.watcher import Order, Phase, Watcher
from trainguard.runtime.wraps import Wraps
from trainguard.scorecard import TRAIN_LOSS
from trainguard.weights.finite import non_finite_names

# torch's scaler starts here. DeepSpeed may start far higher, and then needs more skips to find a scale.
_USUAL_FIRST_SCALE = 2**16
# An engine that skips a bad step leaves the weights sound, so fewer than this in a row are a warning.
_SKIPS_THAT_STOP = 3


class Step(NamedTuple):
    """What was read of an optimizer step. `grad_norm` is the one before clipping, if there was one to measure."""

    number: int
    steps_seen: int
    losses: list[float]
    had_targets: list[bool | None]
    grad_norm: float | None
    loss_scale: float | None

    @property
    def is_sound(self) -> bool:
        """No built-in check finds anything in such a step, and it ends every streak."""
        return 0 < abs(sum(self.losses)) < math.inf and 0 < (self.grad_norm or 0) < math.inf


class StepHistory:
    """Makes the facts of steps, and keeps the streaks that one step alone does not show."""

    def __init__(self, run: Run) -> None:
        self._trainer, self._engine = run.trainer, run.engine
        self.last = self._before = StepFacts(task=run.task, losses=(), had_targets=(), steps_seen=0)

    def read(self, step: Step, batches: Sequence[Any], origin: Origin) -> StepFacts:
        before = self._before = self.last
        step_losses, had_targets, grad_norm = tuple(step.losses), step.had_targets, step.grad_norm
        # Layer-wise optimizers use up each gradient during the backward pass.
        if grad_norm == 0 and all(weight.grad is None for weight in self._trainer.model.parameters()):
            grad_norm = None
        is_bad = any(
            not math.isfinite(loss) and had is not False for loss, had in zip(step_losses, had_targets, strict=False)
        )
        last_loss = sum(before.losses) if before.losses else math.nan
        loss = sum(step_losses)
        nonzero_loss = loss if loss and math.isfinite(loss) else before.last_nonzero_loss
        last_good_loss = last_loss if math.isfinite(last_loss) else before.last_good_loss
        self.last = StepFacts(
            task=before.task,
            origin=origin,
            losses=step_losses,
            had_targets=tuple(had_targets),
            loss_scale=step.loss_scale,
            number=step.number,
            steps_seen=step.steps_seen,
            bad_loss_streak=before.bad_loss_streak + 1 if is_bad else 0,
            zero_loss_streak=before.zero_loss_streak + 1 if step_losses and not any(step_losses) else 0,
            last_good_loss=last_good_loss,
            first_loss=before.first_loss or nonzero_loss,
            last_nonzero_loss=nonzero_loss,
        )
        return self.add_norm(grad_norm, batches)

    def add_norm(self, grad_norm: float | None, batches: Sequence[Any]) -> StepFacts:
        """The step that was read last, with this gradient norm."""
        before, step, model = self._before, self.last, self._trainer.model
        overflows = grad_norm is not None and not math.isfinite(grad_norm)
        is_searching = (step.loss_scale or 0) > _USUAL_FIRST_SCALE
        self.last = replace(
            step,
            grad_norm=grad_norm,
            overflow_streak=before.overflow_streak + 1 if overflows and not is_searching else 0,
            zero_gradient_streak=before.zero_gradient_streak + 1 if grad_norm == 0 else 0,
            # A policy's loss may be 0 and have a gradient, since its advantages sum to 0.
            zero_loss_streak=0 if grad_norm else step.zero_loss_streak,
            idle_adapter=idle_adapter(model) if grad_norm == 0 else None,
        )
        if math.isfinite(sum(step.losses)) and not overflows:
            return self.last
        # Frozen weights that gave a finite loss once are not what has changed.
        search = partial(find_non_finite, model, batches, frozen_may_be_bad=step.last_good_loss is None)
        return replace(self.last, find_non_finite=search)

    def measure_norm(self) -> Any:
        """For trainers that compute none. It reads every gradient, as clipping would."""
        if not self._engine.keeps_gradients:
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
        (without_fsdp(name), weight)
        for name, weight in model.named_parameters()
        if weight.requires_grad or (frozen_may_be_bad and type(weight) is torch.nn.Parameter)
    ]
    return {
        "inputs": tuple(dict.fromkeys(non_finite_names(inputs))),
        "weights": non_finite_names(weights),
    }


class Steps(Watcher):
    phase = Phase.STEP
    in_own_loop = True
    order = Order.INPUTS
    gives = (StepFacts,)

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._history = StepHistory(run)
        self._has_own_checks = any(
            check.reads is StepFacts and not check.is_built_in for check in all_checks().values()
        )
        self._steps_seen, self._passes_sound_steps = 0, False
        # The latest step, if it was sound and so has not been judged.
        self._unjudged: Step | None = None

    def attach(self, wraps: Wraps) -> None:
        if (stepper := self.run.engine.stepper) is not None:
            wraps.add(stepper, "step", self._judge_norm_after)

    def _judge_norm_after(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """An engine that steps by itself computes the norm only in that step, and skips it if that is not finite."""
        run, result = self.run, step(*args, **kwargs)
        if not run.trainer.accelerator.sync_gradients:
            return result
        hits = self.examine(self._with_engines_norm)
        if not scaler_skipped_last_step(run.trainer):
            run.judge.defer(hits)
            return result
        with run.judge.safely("naming-the-rows"):
            hits = with_rows_of_step(run, hits)
        is_brief = self._history.last.overflow_streak < _SKIPS_THAT_STOP
        run.judge.decide([hit.at_most_a_warning() if is_brief else hit for hit in hits])
        return result

    def _with_engines_norm(self) -> Iterable[Facts]:
        run, norm = self.run, self.run.engine.latest_norm()
        step = self._history.add_norm(norm, [batch.inputs for batch in run.micro_batches])
        run.step_grad_norm = norm
        if step.overflow_streak:
            what = f"which {run.engine.name} skipped" if scaler_skipped_last_step(run.trainer) else "after its update"
            step = replace(step, origin=run.at_step(f"step {{}}, {what}"))
            # At a scale of 1 no overflow is the scaler's doing, and DeepSpeed would raise at the next.
            if step.loss_scale is not None and run.engine.loss_scale() <= 1:
                step = replace(step, loss_scale=None)
        yield step

    def look(self) -> Iterable[Facts]:
        run, history = self.run, self._history
        done = [batch for batch in run.micro_batches if batch.loss is not None]
        norm = history.measure_norm() if run.grad_norm is None else run.grad_norm
        values: list[Any] = run.transfer.read([norm, run.engine.loss_scale(), *[batch.loss for batch in done]])
        self._steps_seen += 1
        step = Step(run.step, self._steps_seen, values[2:], [], values[0], values[1])
        for batch, loss in zip(done, step.losses, strict=True):
            batch.loss = loss
            step.had_targets.append(batch.has_targets)
        loss, run.step_grad_norm = sum(step.losses), step.grad_norm
        run.step_loss = loss if math.isfinite(loss) and step.had_targets.count(False) < len(done) else None
        if run.step_loss is not None:
            run.loss_total += run.step_loss
            run.losses_counted += 1
        if done:
            run.judge.ledger.overview.plot(TRAIN_LOSS, step.number, loss)
        if step.is_sound and self._passes_sound_steps:
            self._unjudged = step
            return ()
        self._catch_up()
        # The checks must see one, to count as passed. An engine gives the norm only after its step.
        self._passes_sound_steps |= step.is_sound and not self._has_own_checks and run.engine.stepper is None
        facts = history.read(step, [batch.inputs for batch in done], run.at_step("step {}, before the optimizer step"))
        run.step_grad_norm = facts.grad_norm
        bad = next((batch for batch in done if not math.isfinite(batch.loss) and batch.has_targets is not False), None)
        if bad is not None and run.judge.would_stop_at("non-finite-loss"):
            facts = replace(facts, replay=partial(first_overflow, run.trainer, bad.inputs))
        return [facts]

    def finish(self) -> Iterable[Facts]:
        self._catch_up()
        if self._history.last.steps_seen:
            yield replace(self._history.last, origin=Origin(detail="the whole run"), is_last=True)

    def _catch_up(self) -> None:
        if self._unjudged is not None:
            self._history.read(self._unjudged, [], Origin())
            self._unjudged = None
