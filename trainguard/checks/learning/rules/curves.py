"""A run that loses what it knew, or starts to learn its train set by heart."""

import re

import numpy as np

from trainguard.checks.learning.facts import LANGUAGE, CurveFacts, EvalCurveFacts, OptimizerSettings, SpreadFacts
from trainguard.core.facts.training import Evaluation
from trainguard.core.needs import need
from trainguard.core.registry import Problem, check
from trainguard.core.wording import is_named_as_train_rows
from trainguard.findings import TOO_FEW_EVALUATIONS, Edit, Severity

_LOWER_IS_BETTER = re.compile(r"err|wer|cer|mse|mae|perplex|ppl|dist")


def _learning_rate_fix(optimizer: OptimizerSettings, other_cause: str) -> tuple[str, str, list[Edit]]:
    """Return the cause, the fix and its edit. The learning rate is the cause if it is far above the usual one."""
    if not optimizer.is_rate_high:
        fix = "restart from an earlier checkpoint with a lower learning_rate, a warm-up and max_grad_norm=1.0"
        return other_cause, fix, []
    fix, edit = optimizer.set_usual_rate()
    return optimizer.rate_against_usual(), fix, [edit]


@check("loss-climbs", Severity.WARNING, explains=["predictions-collapsed", "eval-loss-rises"])
def loss_climbs(facts: CurveFacts) -> Problem | None:
    """The training loss has risen far above where it was, and stays there.

    The loss must pass a bound in four fifths of 12 steps in a row, so a short spike is no finding. The loss of guessing
    is that of giving every token or class the same probability. The bounds are:

    - For a language model, all of these: its lowest plus 1.5, its lowest times 1.5, and 55% of the loss of guessing.
      On shuffled rows, 2.5 times its start and 2 above it is enough. So is a rise by 1.5 in half of the steps, if a
      quarter of them are worse than guessing.
    - For a language model at 4 times the usual learning rate, a quarter of the steps are enough: 2 above its start, and
      over half the loss of guessing. It then learns the train set anew, and has lost the rest of what it knew.
    - For a classifier: twice its start, and 1.5 times the loss of guessing.
    - For a loss of unknown scale: ten times its start. In a saved log, 2.5 times its best and 2 above it is enough.
    """
    before, after = _loss_before_climb(facts), facts.latest.median
    if before is None and _has_blown_up(facts):
        before, after = facts.start, facts.latest.high
    if before is None:
        return None
    optimizer = facts.optimizer
    cause, fix, edits = _learning_rate_fix(
        optimizer, "the updates are too large for this model, or the data has changed"
    )
    initial, peak = optimizer.initial_lr, optimizer.learning_rate
    if optimizer.maximize:
        cause, fix = "the optimizer has maximize=True, so it raises the loss", "remove maximize=True"
        edits = [Edit("maximize", False)]
    elif initial and peak and peak > 2 * initial:
        cause = f"the scheduler has raised the learning rate from {initial:g} to {peak:.3g}"
        fix, edits = "cap the scheduler's factor at 1, as in min(1, step / warmup_steps)", []
    guessing = "" if facts.guessing is None else f"; guessing costs {facts.guessing:.3g}"
    return Problem(
        f"the loss has climbed from {before:.3g} to {after:.3g}, so the model is losing what it knew",
        cause,
        fix,
        evidence=f"the first step's loss was {facts.start:.3g}{guessing}",
        edits=edits,
    )


def _has_blown_up(facts: CurveFacts) -> bool:
    if facts.task not in LANGUAGE or facts.guessing is None or not facts.is_shuffled:
        return False
    return facts.latest.high > max(facts.start + 2, facts.guessing / 2) and facts.optimizer.times_usual >= 4


def _loss_before_climb(facts: CurveFacts) -> float | None:
    now, guessing, start = facts.latest.low, facts.guessing, facts.start
    early = min(facts.first.median, start) if facts.has_large_steps else facts.first.median
    lowest = min(start, facts.best.median)
    if guessing is None:
        if facts.is_from_a_log and lowest > 0 and now > max(2.5 * lowest, lowest + 2, 0.55 * early):
            return lowest
        # A loss that starts near 0 may be ramped up, or be the distance from a copy of the model.
        if now > 10 * max(abs(facts.first.median), 1):
            return facts.first.median
        return start if now > (20 if facts.has_large_steps else 100) * max(abs(start), 1) else None
    if facts.task not in LANGUAGE:
        return start if now > max(2 * start, 1.5 * guessing) else None
    if lowest > guessing + 1:
        # The loss is on a larger scale than a mean cross-entropy, so only its ratio counts.
        level = lowest if facts.has_large_steps else facts.best.median
        return level if now > 1.5 * level else None
    if now > max(lowest + 1.5, min(1.5 * lowest, guessing), 0.55 * guessing):
        return lowest
    # The loss of a wrecked model soon falls again, as it learns how common each token is.
    if lowest < 0.75 * guessing and facts.latest.high > 1.1 * guessing and facts.latest.median > lowest + 1.5:
        return lowest
    return early if facts.is_shuffled and now > max(2.5 * early, early + 2) else None


@check("predictions-collapsed", Severity.WARNING)
def predictions_collapsed(facts: SpreadFacts) -> Problem | None:
    """A classifier's head gets the same input for every row, so it gives one answer to all.

    The spread of that input between rows is measured at growing intervals. It is a warning when it is under a quarter
    of what it was at the start, three times in a row, and the loss has not fallen by a fifth; or when it is under a
    hundredth, or 0 from the start. Predicting the commonest class at first, or failing to learn random labels, leaves
    the spread alone.
    """
    if facts.at_start < 1e-5 and len(facts.latest) > 1 and max(facts.latest) < 1e-5:
        return Problem(
            "the predictions do not depend on the input",
            "the head reads a position that sees nothing of the text, such as the first one of a causal model",
            "pool the last real token, or the mean over attention_mask; check that the rows differ and are attended",
            evidence="the head's input is the same for every row",
        )
    # A penalty on the weights can make the loss fall while it wipes the features out.
    has_learned = facts.loss < 0.8 * facts.loss_at_start and max(facts.latest) > facts.at_start / 100
    if len(facts.latest) < 3 or max(facts.latest) > facts.at_start / 4 or has_learned:
        return None
    cause, fix, edits = _learning_rate_fix(facts.optimizer, "large early updates have wiped out the encoder's features")
    return Problem(
        "the predictions no longer depend on the input",
        cause,
        fix,
        evidence=f"the head's input differed by {facts.at_start:.1%} between rows at the start, and by "
        f"{facts.latest[-1]:.1%} now; the loss was {facts.loss_at_start:.3g}, and is {facts.loss:.3g}",
        edits=edits,
    )


@check(
    "eval-loss-rises",
    Severity.WARNING,
    needs=[need("3 evaluations", lambda facts: len(facts.evaluations) >= 3, TOO_FEW_EVALUATIONS)],
)
def eval_loss_rises(facts: EvalCurveFacts) -> Problem | None:
    """The eval loss rises while the training loss falls: the model is overfitting.

    A warning when the last two evaluations are above the best by 15%, by 0.05, and by three times the noise between
    evaluations. It is info if the run goes back to its best checkpoint by itself, or if one of its metrics has improved
    since, as accuracy often does while a classifier grows overconfident. So it is while the loss of another eval set is
    at its best, since a second set is often there to show what the model gives up.
    """
    evaluations = facts.evaluations
    losses = np.array([evaluation.loss for evaluation in evaluations])
    best, latest = evaluations[int(losses.argmin())], evaluations[-1]
    # A steady rise has no noise, and a zigzag has much.
    noise = float(np.median(np.abs(np.diff(losses, 2)))) / 2.5 if len(losses) > 4 else losses[-2] - losses[-1]
    if losses[-2:].min() - best.loss <= max(0.15 * abs(best.loss), 0.05, 3 * noise):
        return None
    train_losses = (evaluation.train_loss for evaluation in evaluations if evaluation.step >= best.step)
    before = next((loss for loss in train_losses if loss is not None), None)
    if before is None or latest.train_loss is None or latest.train_loss >= before:
        return None
    is_traded = any(not is_named_as_train_rows(name) for name in facts.others_at_their_best)
    return Problem(
        f"{facts.name} was best at step {best.step:,}, and has risen since",
        "the model is overfitting: it fits the train rows better and the eval rows worse",
        _back_to(best.step, facts),
        evidence=f"it went from {best.loss:.3g} to {latest.loss:.3g}, "
        f"while the training loss fell from {before:.3g} to {latest.train_loss:.3g}",
        severity=Severity.INFO if facts.keeps_best or is_traded or _a_metric_improved(best, latest) else None,
    )


def _back_to(step: int, facts: EvalCurveFacts) -> str:
    if step == 0:
        return "check that the eval rows are of the same kind as the train rows, and lower learning_rate"
    if step not in facts.saved_steps:
        return f"train again, and stop at step {step:,}; or save at each evaluation, and keep the best checkpoint"
    if facts.keeps_best:
        return f"keep checkpoint-{step}; the next run can stop at step {step:,}"
    return (
        f"keep checkpoint-{step}; with load_best_model_at_end=True, Trainer goes back to the best checkpoint by itself"
    )


def _a_metric_improved(best: Evaluation, latest: Evaluation) -> bool:
    """Whether any metric is better. Its direction is guessed from its name, which can only make the finding milder."""
    return any(
        value < best.metrics[name] if _LOWER_IS_BETTER.search(name) else value > best.metrics[name]
        for name, value in latest.metrics.items()
        if name in best.metrics
    )
