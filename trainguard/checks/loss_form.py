"""Loss and gradients: a loss that misreads its input, or has the wrong weight."""

from __future__ import annotations

from trainguard.checks.support.lessons import (
    A_FEW,
    gather,
    plain_cross_entropy,
)
from trainguard.checks.support.registry import NotApplicable, Problem, check
from trainguard.checks.support.wording import of_all
from trainguard.edits import Edit
from trainguard.facts.teaching import AccumulationFacts, TeachingFacts
from trainguard.findings import Severity


@check(
    "loss-misreads-logits",
    Severity.WARNING,
    explains=["loss-ignores-mask", "loss-skips-targets", "loss-teaches-other-targets", "updates-vanish"],
)
def loss_misreads_logits(facts: TeachingFacts) -> Problem | None:
    """The loss gets probabilities for logits or the reverse, or takes its softmax along the wrong dimension.

    Autograd's record of the loss shows a softmax or sigmoid before a loss that applies its own, and `nll_loss` with no
    logarithm. The gradient of a softmax over the classes sums to 0 at each position, so one that is off by 5% was taken
    over rows or positions.
    """
    graph = facts.graph
    if not facts.model.custom_loss:
        raise NotApplicable
    if graph.activation:
        return Problem(
            "the loss is given probabilities, and takes them for logits",
            f"the result of a {graph.activation} goes into {graph.activated_loss}, which applies its own, "
            "so the gradient is weakest where the model is most wrong",
            f"remove that {graph.activation}, and give the loss the logits",
        )
    if graph.nll_input:
        return Problem(
            f"nll_loss is given {graph.nll_input}, and takes them for log-probabilities",
            "no logarithm is taken, so this is not a cross-entropy, and it goes below 0",
            "use cross_entropy on the logits, or apply log_softmax(dim=-1) first",
        )
    # A span head and a listwise ranker take their softmax over positions or rows by design.
    lessons = [lesson for lesson in facts.lessons if lesson.wanted is not None]
    imbalance = gather(lessons, lambda lesson: lesson.imbalance[lesson.taught])
    if not graph.is_all_softmax or len(imbalance) < A_FEW or (imbalance > 0.05).mean() < 0.25:
        return None
    return Problem(
        "the loss takes its softmax over rows or positions, and not over the classes",
        "the softmax has the wrong dim, or view() stands where the logits need transpose()",
        f"take it over dim=-1, or call {plain_cross_entropy(facts)}",
        evidence=f"the gradient does not sum to 0 over the classes at "
        f"{of_all(int((imbalance > 0.05).sum()), len(imbalance), 'position')}",
    )


@check("loss-ignores-accumulation", Severity.WARNING)
def loss_ignores_accumulation(facts: AccumulationFacts) -> Problem | None:
    """A custom loss does not use `num_items_in_batch`, and Trainer assumes that it does.

    Trainer then skips its own division by the accumulation steps. The gradient shows how many times each micro-batch's
    mean loss counts in its step. It is a warning when each counts once, to within 15%, where together they should.
    """
    if not facts.weights or any(abs(weight - 1) > 0.15 for weight in facts.weights):
        return None
    fix = "divide the summed loss by num_items_in_batch"
    edits = []
    if facts.has_scaling_switch:
        edits = [Edit("loss_is_scaled_for_ga", False)]
    elif facts.loss_name != "compute_loss_func":
        edits = [Edit("model_accepts_loss_kwargs", False)]
    if edits:
        fix += f", or set trainer.{edits[0]}"
    return Problem(
        f"the loss and its gradients are {facts.micro_batches} times too large",
        f"{facts.loss_name} ignores num_items_in_batch, so {facts.micro_batches} accumulated means are added up",
        fix,
        edits=edits,
    )
