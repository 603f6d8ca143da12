"""The true loss and gradient norm, before the optimizer uses them."""

import math
from dataclasses import replace

from trainguard.core import crashes
from trainguard.core.crashes import Crash
from trainguard.core.facts.base import Task
from trainguard.core.facts.training import LossFacts, MaskSumFacts, Overflow, StepFacts
from trainguard.core.needs import need
from trainguard.core.privacy import private
from trainguard.core.registry import NotApplicable, Problem, check
from trainguard.core.wording import counted, listed, wake_the_adapter
from trainguard.findings import Edit, Severity

_SCALED_BAD_LOSSES = 3
_OVERFLOWS = 20
_FLAT_STEPS = 8
_FLAT_STEPS_TO_STOP = 64
_FIND_THE_SOURCE = (
    "replay the batch under torch.autograd.detect_anomaly(); try bf16 or float32, and a lower learning_rate"
)
_UNSEEN = "the training loop does not show the guard its loss"
_LOSSES = need("the loss", lambda step: step.losses, _UNSEEN)
_LOSSES_OR_NORM = need("the loss or the gradient norm", lambda step: step.losses or step.grad_norm is not None, _UNSEEN)
_GRADIENT_NORM = need(
    "the gradient norm",
    lambda step: step.grad_norm is not None,
    "the gradient norm cannot be read before the optimizer step",
)


def _not_finite(step: StepFacts, message: str, other_cause: str, other_fix: str = _FIND_THE_SOURCE) -> Problem:
    found = step.find_non_finite()
    if names := found.get("weights"):
        cause = f"weights were NaN or inf before this step: {listed(names)}"
        return Problem(message, cause, "start from a checkpoint with finite weights", outlasts_step=True)
    if names := found.get("inputs"):
        return Problem(
            message, f"the batch holds NaN or inf in {private(listed(names))}", "filter out or repair those rows"
        )
    if (overflow := step.replay()) is not None:
        return _overflow(overflow, message)
    return Problem(message, other_cause, other_fix)


def _overflow(found: Overflow, message: str) -> Problem:
    place = f"{'just before' if found.is_in_input else 'in'} {found.name} ({found.kind})"
    if found.dtype != "float16":
        cause = f"in a replay of the batch, the first value that is not finite arises {place}"
        return Problem(
            message, cause, "look there for a division by 0 or the log of 0; if it overflows, lower learning_rate"
        )
    edits = [Edit("fp16", False), Edit("bf16", True)]
    return Problem(
        message,
        f"activations pass float16's limit of 65,504 {place}, as they often do in a model pretrained in bfloat16",
        f"set {edits[0]} and {edits[1]}, and load no weights in float16; or train in float32",
        edits=edits,
        outlasts_step=True,
    )


@check(
    "non-finite-loss",
    Severity.ERROR,
    explains=["non-finite-gradients", "loss-scaler-stuck", "update-not-finite", "inputs-not-finite"],
    needs=[_LOSSES],
    spoils_step=True,
    is_never_meant=True,
)
def non_finite_loss(step: StepFacts) -> Problem | None:
    """The loss is NaN or infinite.

    Trainer's log hides that as 0, or as the mean of earlier steps. A batch with no target has a NaN loss and harmless
    gradients, and is exempt. A loss scaler skips such a step, so under one it is an error only from 3 steps in a row.
    When it stops the run, the batch is replayed once, to name the first module whose output is not finite.
    """
    if step.is_last:  # it was judged before the optimizer, and may have been skipped
        raise NotApplicable
    if not step.bad_loss_streak or (step.loss_scale is not None and step.bad_loss_streak < _SCALED_BAD_LOSSES):
        return None
    bad = next(loss for loss in step.losses if not math.isfinite(loss))
    harmless = step.grad_norm is not None and step.grad_norm == 0 and not any(step.had_targets)
    before = "" if step.last_good_loss is None else f"; the step before had {step.last_good_loss:.4g}"
    cause = "the inputs and weights are finite, so the forward pass or the loss overflowed or divided by 0"
    return replace(
        _not_finite(step, f"the loss is {bad}, which is not finite", cause),
        evidence=f"micro-batch losses: {listed((f'{loss:.4g}' for loss in step.losses), 8)}{before}",
        severity=Severity.INFO if harmless else None,
    )


@check(
    "non-finite-gradients",
    Severity.ERROR,
    explains=["update-not-finite"],
    needs=[_GRADIENT_NORM],
    spoils_step=True,
    is_never_meant=True,
)
def non_finite_gradients(step: StepFacts) -> Problem | None:
    """The gradient norm is NaN or infinite, and the optimizer step would spread that to the weights.

    Under a loss scaler an overflow is normal: the step is skipped.
    """
    assert step.grad_norm is not None
    if step.is_last:
        raise NotApplicable
    if math.isfinite(step.grad_norm) or step.loss_scale is not None:
        return None
    message = f"the gradient norm is {step.grad_norm}, which is not finite"
    if False in step.had_targets:
        cause = "a batch had no target, and the loss divided by their count"
        return _not_finite(step, message, cause, "divide by count.clamp(min=1), or filter out the rows with no target")
    return _not_finite(
        step, message, "the backward pass overflowed, or took the derivative of a sqrt, log or norm at 0"
    )


@check("loss-scaler-stuck", Severity.ERROR)
def loss_scaler_stuck(step: StepFacts) -> Problem | None:
    """The fp16 loss scaler skips step after step, while the step count advances.

    Halving from 65,536 reaches 1 after 16 skips, so 20 in a row cannot be the search for a scale. A shorter run in
    which all of 4 steps or more were skipped gives a warning at its end.
    """
    if step.loss_scale is None:
        raise NotApplicable
    never_stepped = step.is_last and step.overflow_streak == step.number >= 4
    if step.overflow_streak < _OVERFLOWS and not never_stepped:
        return None
    return Problem(
        f"the loss scaler skipped {step.overflow_streak} steps in a row",
        "the gradients overflow in float16 at every scale tried, so no weight is updated",
        "set bf16=True in place of fp16=True, or train in float32",
        evidence=f"the scale is down to {step.loss_scale:g}",
        severity=None if step.overflow_streak >= _OVERFLOWS else Severity.WARNING,
    )


@check("no-learning-signal", Severity.ERROR, needs=[_LOSSES_OR_NORM])
def no_learning_signal(step: StepFacts) -> Problem | None:
    """The gradients, or the loss, stay exactly 0.

    A warning after 8 steps in a row, since a weight can be ramped up from 0. An error when the gradients have been 0
    since step 1 for 64 steps, or for all of a shorter run of 3 or more. It is info where the loss had first fallen to a
    quarter of its start, as a margin loss does that is met in full. Steps with no target count only from 64 in a row.
    Online RL has flat steps by nature, and has its own checks.
    """
    if step.task is Task.ONLINE:
        raise NotApplicable
    streak = max(step.zero_gradient_streak, step.zero_loss_streak)
    is_certain = streak == step.number and streak >= (3 if step.is_last else _FLAT_STEPS_TO_STOP)
    had_no_target = bool(step.had_targets) and all(had is False for had in step.had_targets)
    if not is_certain and streak < (_FLAT_STEPS_TO_STOP if had_no_target else _FLAT_STEPS):
        return None
    no_gradient = step.zero_gradient_streak == streak
    cause = "the loss is multiplied by 0, saturated, or does not depend on the trainable weights"
    fix, severity = "check the labels, masks and weights that go into the loss on one batch", Severity.WARNING
    if had_no_target:
        cause = "the batches have no target: every label is masked (-100)"
    elif step.idle_adapter is not None:
        cause, fix = wake_the_adapter(step.idle_adapter)
    elif step.zero_loss_streak == streak and _has_faded(step):
        cause, severity = "the loss has fallen to 0, as one with a margin does once every row meets it", Severity.INFO
    return Problem(
        f"the {'gradient norm' if no_gradient else 'loss'} was exactly 0 for {counted(streak, 'step')} in a row",
        cause,
        fix,
        severity=None if no_gradient and is_certain else severity,
    )


def _has_faded(step: StepFacts) -> bool:
    return bool(step.first_loss and step.last_nonzero_loss and 0 < step.last_nonzero_loss < step.first_loss / 4)


@check("zero-loss-denominator", Severity.ERROR)
def zero_loss_denominator(mask: MaskSumFacts) -> Problem | None:
    """`masked_mean` was asked for a mean over no tokens."""
    if mask.total > 0:
        return None
    return Problem(
        "the loss would divide by zero",
        f"the sum of the mask is {mask.total:g}: every token is masked",
        "filter out the rows that have no target, or correct the mask",
    )


@check(
    "loss-not-scalar",
    Severity.ERROR,
    crashes=[
        Crash(RuntimeError, r"torch\.autograd\.", "scalar outputs"),
        Crash(AttributeError, r"accelerate\.accelerator\.backward"),
    ],
)
def loss_not_scalar(loss: LossFacts) -> Problem | None:
    """`compute_loss` returned something other than a tensor with one value."""
    if loss.shape is not None and math.prod(loss.shape) in (1, loss.replicas):
        return None
    if loss.shape is None:
        return Problem(
            f"the loss is a {loss.type_name}", "backward() needs a tensor", "return the tensor, with no .item()"
        )
    # Trainer takes a model's first output for the loss, and the mean of logits would train without complaint.
    fix = (
        "if it holds losses, reduce it, for example with trainguard.masked_mean(losses, mask); "
        "if it holds logits, compute the loss from them and return that first"
    )
    return Problem(f"the loss has shape {list(loss.shape)}", "backward() needs a single value", fix)


@check("loss-detached", Severity.ERROR, crashes=crashes.NO_GRADIENT)
def loss_detached(loss: LossFacts) -> Problem | None:
    """The loss is not attached to the graph, so no gradient can reach the weights."""
    if not loss.detached:
        return None
    return Problem(
        "the loss does not depend on any trainable weight",
        "it went through detach(), item(), argmax or no_grad, or reentrant checkpointing cut off a frozen input",
        'keep it a differentiable function of the outputs; set gradient_checkpointing_kwargs={"use_reentrant": False}',
    )
