"""What the loss teaches, by the gradient on the logits; and a loss that misreads its input or has the wrong weight."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from trainguard.checks.loss.facts import (
    A_FEW,
    ALL_BUT_A_FEW,
    ENOUGH,
    NOTHING,
    AccumulationFacts,
    Lesson,
    TeachingFacts,
    gather,
    labeled,
    plain_cross_entropy,
    tokens_ahead,
    wanted_by,
    with_labels,
)
from trainguard.core.facts.base import IGNORE_INDEX, Task
from trainguard.core.privacy import private
from trainguard.core.registry import NotApplicable, Problem, check
from trainguard.core.wording import counted, listed, of_all
from trainguard.findings import Edit, Severity

_WRONG_OFFSETS = {
    0: "to copy its own token",
    -1: "to copy the token before it",
    2: "the token two ahead, and not the next one",
    3: "the token three ahead, and not the next one",
}


def _times_taught(lessons: Sequence[Lesson], offset: int) -> tuple[int, int]:
    """How often the token at this offset is taught, and how often that could be told from teaching the next token."""
    matches = chances = 0
    for lesson in lessons:
        token, following = tokens_ahead(lesson, offset), tokens_ahead(lesson, 1)
        # Ascent from the next token raises whichever token the model likes best, and that may be its own.
        can_tell = (
            (lesson.toward != NOTHING) & (lesson.away != following) & (token != IGNORE_INDEX) & (token != following)
        )
        matches += int((can_tell & (lesson.toward == token)).sum())
        chances += int(can_tell.sum())
    return matches, chances


@check(
    "loss-teaches-wrong-position",
    Severity.ERROR,
    explains=["loss-ignores-mask", "loss-skips-targets", "loss-teaches-other-targets", "loss-climbs"],
)
def loss_teaches_wrong_position(facts: TeachingFacts) -> Problem | None:
    """The loss shifts the labels wrongly, so a position is taught another token than the next one.

    The gradient on the logits says which token each position is pulled toward. It is an error when 95% of 12 or more
    positions are taught their own token, the one before it, or one two or three ahead. Where the model is not known to
    make one plain pass, as an autoencoder or a multi-token head does not, it is a warning. Distillation pulls toward no
    single token, and unlearning pushes away from one, so both pass.
    """
    lessons = [lesson for lesson in facts.lessons if lesson.ids is not None and lesson.taught.any()]
    if not lessons:
        raise NotApplicable
    is_plain = all(lesson.is_plain_pass for lesson in lessons)
    for offset, lesson_taught in _WRONG_OFFSETS.items():
        matches, chances = _times_taught(lessons, offset)
        if matches < max(ENOUGH, ALL_BUT_A_FEW * chances):
            continue
        if facts.task is Task.MASKED:
            # Moving its labels by one is a known way to train an encoder, and noise may be added after the lookup.
            return _nothing_is_masked(matches, chances) if offset == 0 and is_plain else None
        is_certain = is_plain and facts.task is not Task.OTHER and (offset <= 0 or facts.has_stock_forward)
        return Problem(
            f"the loss teaches each position {lesson_taught}",
            *_why_misplaced(facts.task, offset),
            evidence=f"the gradient on the logits says so at {of_all(matches, chances, 'position')}",
            severity=None if is_certain else Severity.WARNING,
        )
    return None


def _nothing_is_masked(matches: int, chances: int) -> Problem:
    return Problem(
        "the loss teaches each position to copy its own token",
        "the tokens that are trained are not hidden from the model",
        "replace them by the mask token in input_ids, as DataCollatorForLanguageModeling(tokenizer, mlm=True) does",
        evidence=f"the gradient on the logits says so at {of_all(matches, chances, 'position')}",
        severity=Severity.WARNING,
    )


def _why_misplaced(task: Task, offset: int) -> tuple[str, str]:
    if task is Task.SEQ2SEQ:
        if offset > 0:
            return (
                "the decoder's input is shifted already, and the loss shifts again",
                "compare logits with labels as they are",
            )
        return (
            "the decoder is given the labels as they are, or the loss shifts them back",
            "let the model build decoder_input_ids from the labels, and compare logits with labels as they are",
        )
    shift_once = "compare logits[:, :-1] with labels[:, 1:]"
    if offset > 0:
        return (
            "the labels are shifted more than once: in the data or the collator, and again in the loss",
            f"shift once: keep labels[i] equal to input_ids[i], and {shift_once}",
        )
    return "nothing shifts the labels" if offset == 0 else "the loss shifts the labels the wrong way", shift_once


@check(
    "loss-teaches-other-targets",
    Severity.WARNING,
    explains=["loss-skips-targets", "loss-ignores-mask", "loss-teaches-away-from-labels"],
)
def loss_teaches_other_targets(facts: TeachingFacts) -> Problem | None:
    """The loss trains rows or positions on other labels than their own.

    It is judged where the loss is a plain cross-entropy. A warning when a third of 12 or more targets are not their own
    label, and they are the batch's labels in another order, or the classes are swapped one for one. Merged classes,
    pseudo-labels, mixup and ascent are fine.
    """
    lessons = [lesson for lesson in with_labels(facts) if lesson.has_even_weight]
    if facts.task is Task.MASKED:  # see loss-teaches-wrong-position
        raise NotApplicable
    is_aimed = gather(lessons, lambda lesson: lesson.toward != NOTHING)
    wanted, toward = (gather(lessons, read)[is_aimed] for read in (wanted_by, lambda lesson: lesson.toward))
    wrong = int((wanted != toward).sum())
    if len(wanted) < ENOUGH or wrong < max(A_FEW, len(wanted) / 3):
        return None
    evidence = f"{of_all(wrong, len(wanted), 'target')} are pulled toward something other than their label"
    swaps = set(zip(wanted.tolist(), toward.tolist(), strict=True))
    is_one_for_one = len(swaps) == len(set(wanted.tolist())) == len(set(toward.tolist())) > 1
    # Labels that are numbered from 1, and moved into range by the loss, do not hold every class that is taught.
    if is_one_for_one and set(wanted.tolist()) == set(toward.tolist()) and len(wanted) >= 4 * len(swaps):
        pairs = listed(f"{label} as {taught}" for label, taught in sorted(swaps) if label != taught)
        return Problem(
            f"the loss teaches the classes under each other's numbers: {private(pairs)}",
            "it flips or renumbers the labels, while evaluation and id2label use the original numbers",
            "give the loss the labels as they are; renumber them in the dataset if they need it",
            evidence,
        )
    if all(map(_teaches_its_labels_somewhere, lessons)):
        return Problem(
            "the loss teaches the batch's labels at the wrong rows or positions",
            "the logits and the labels are flattened, transposed, sorted or sliced in different ways",
            f"reshape both alike, as in {plain_cross_entropy(facts)}",
            evidence,
        )
    return None


def _teaches_its_labels_somewhere(lesson: Lesson) -> bool:
    taught = Counter(lesson.toward[lesson.toward != NOTHING].tolist())
    labels = Counter(wanted_by(lesson)[labeled(lesson)].tolist())
    # A shift loses a label at the edge of each row.
    return (taught & labels).total() >= 0.9 * max(
        taught.total(), labels.total() - len(lesson.taught) * (lesson.taught.shape[1] > 1)
    )


@check(
    "loss-teaches-away-from-labels",
    Severity.WARNING,
    explains=["predictions-collapsed", "loss-climbs"],
    tasks=[Task.CLASSES, Task.TAGS],
)
def loss_teaches_away_from_labels(facts: TeachingFacts) -> Problem | None:
    """The loss makes each row's own class less likely, in a new head that has nothing to unlearn.

    A warning when that holds for 95% of 24 or more targets. A classifier that was trained before may be unlearning.
    """
    lessons = with_labels(facts)
    has_target = gather(lessons, lambda lesson: labeled(lesson) & lesson.taught)
    lowered = int(gather(lessons, lambda lesson: lesson.away == wanted_by(lesson))[has_target].sum())
    if not facts.has_new_head or lowered < max(2 * ENOUGH, ALL_BUT_A_FEW * has_target.sum()):
        return None
    return Problem(
        "the loss teaches the model to avoid each row's label",
        "its sign is reversed: it minimizes the label's log-probability, and not the negative of that",
        "negate the loss",
        evidence=f"the gradient lowers the labeled class for {of_all(lowered, int(has_target.sum()), 'target')}",
    )


@check("loss-ignores-scores", Severity.WARNING, explains=["predictions-collapsed"])
def loss_ignores_scores(facts: TeachingFacts) -> Problem | None:
    """A head with one output is taught the same thing for every row, whatever that row's label is.

    Predictions of shape [rows, 1] against labels of shape [rows] are broadcast, so that each is compared with all
    labels. A warning when the gradient follows the order of the predictions alone, in 12 pairs of rows or more where
    the labels should have reversed it.
    """
    if not facts.score_lessons:
        raise NotApplicable
    reversals = 0
    for lesson in facts.score_lessons:
        if not np.isfinite([lesson.predicted, lesson.wanted, lesson.gradient]).all():
            continue
        by_prediction, by_error, by_gradient = (
            np.sign(np.subtract.outer(values, values))
            for values in (lesson.predicted, lesson.predicted - lesson.wanted, lesson.gradient)
        )
        if (by_gradient * by_prediction < 0).any():
            return None
        reversals += int(((by_prediction > 0) & (by_gradient > 0) & (by_error < 0)).sum())
    if reversals < ENOUGH:
        return None
    return Problem(
        "the loss does not teach each row its own label, so the model learns one value for all",
        "logits of shape [rows, 1] are broadcast against labels of shape [rows], or the labels are not used",
        "give both the same shape, as in loss(logits.squeeze(-1), labels)",
        evidence=f"the gradient ignored the labels in all {counted(reversals, 'pair')} of rows where they matter",
    )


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
