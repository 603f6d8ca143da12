"""Positions that the loss trains and should not, and targets that it leaves out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from trainguard.checks.loss.facts import (
    A_FEW,
    ALL_BUT_A_FEW,
    ENOUGH,
    NOTHING,
    Lesson,
    TeachingFacts,
    gather,
    ids_ahead,
    labeled,
    padding_of,
    predicts_next,
    tokens_ahead,
    wanted_by,
    with_labels,
)
from trainguard.core.excerpts import token_name
from trainguard.core.facts.base import IGNORE_INDEX, Array, Task
from trainguard.core.facts.rows import stop_ids_of
from trainguard.core.registry import NotApplicable, Problem, check
from trainguard.core.wording import counted, listed, of_all
from trainguard.findings import Severity


@check("loss-ignores-mask", Severity.WARNING, explains=["loss-skips-targets"])
def loss_ignores_mask(facts: TeachingFacts) -> Problem | None:
    """The loss trains positions that the labels mask with -100, or that are padding, as strongly as the real targets.

    A warning when 95% of 12 or more such positions get the gradient of a cross-entropy. A prompt that is trained at a
    lower weight is fine, and so is distillation or a penalty at every position.
    """
    lessons = [lesson for lesson in facts.lessons if lesson.wanted is not None or lesson.padding is not None]
    if not lessons or not facts.model.unknown_loss:
        raise NotApplicable
    is_text = gather(lessons, lambda lesson: ~padding_of(lesson) & _is_in_reach(lesson, facts.task))
    is_masked = gather(lessons, lambda lesson: (wanted_by(lesson) == IGNORE_INDEX) & (lesson.wanted is not None))
    is_padding = gather(lessons, lambda lesson: padding_of(lesson) & _is_deep_in_padding(lesson))
    is_trained = gather(lessons, lambda lesson: _is_trained_as_a_target(lesson, facts.task))
    weight = gather(lessons, lambda lesson: lesson.weight / _usual_weight(lesson))
    for name, chosen in (("masked", is_text & is_masked), ("padding", is_padding)):
        trained, weights = int((chosen & is_trained).sum()), weight[chosen & np.isfinite(weight)]
        is_most = trained >= max(ENOUGH, ALL_BUT_A_FEW * chosen.sum(), 0.05 * is_trained.sum())
        if not is_most or not len(weights) or np.median(weights) < 0.9:
            continue
        evidence = f"{of_all(trained, int(chosen.sum()), f'{name} position')} get the gradient of a full target"
        if name == "padding":
            return Problem(
                "the loss is trained on padding",
                "its targets hold a real id at padded positions, as they do when they are taken from input_ids",
                "set the targets to -100 where attention_mask is 0, and keep ignore_index=-100",
                evidence,
            )
        return Problem(
            "the loss ignores the mask, and trains positions whose label is -100",
            "its targets are taken from input_ids, or each -100 is replaced by a real id",
            "take the targets from labels, with ignore_index=-100",
            evidence,
        )
    return None


def _is_in_reach(lesson: Lesson, task: Task) -> Array:
    """The last token of a row has no next one to be taught."""
    if predicts_next(lesson, task):
        return np.asarray(ids_ahead(padding_of(lesson), 1) == 0)
    return np.ones(lesson.taught.shape, bool)


def _is_deep_in_padding(lesson: Lesson) -> Array:
    return np.asarray(ids_ahead(padding_of(lesson), 1) == 1)


def _is_trained_as_a_target(lesson: Lesson, task: Task) -> Array:
    if predicts_next(lesson, task):
        return np.asarray((lesson.toward == tokens_ahead(lesson, 1)) | _is_taught_a_filler(lesson))
    return np.asarray((lesson.toward != NOTHING) & lesson.has_even_weight)


def _is_taught_a_filler(lesson: Lesson) -> Array:
    """Where each -100 was replaced by one id, all masked positions are pulled toward that."""
    is_masked = (wanted_by(lesson) == IGNORE_INDEX) & (lesson.toward != NOTHING)
    has_filler = lesson.has_even_weight and len(np.unique(lesson.toward[is_masked])) == 1
    return np.asarray(is_masked & has_filler)


def _usual_weight(lesson: Lesson) -> float:
    """That of the real targets, or of the text where none of those is trained."""
    for chosen in (labeled(lesson), ~padding_of(lesson)):
        if len(weights := lesson.weight[chosen & np.isfinite(lesson.weight)]):
            return float(np.median(weights))
    return np.nan


@check("loss-skips-targets", Severity.WARNING)
def loss_skips_targets(facts: TeachingFacts) -> Problem | None:
    """One kind of labeled target never gets a gradient, while 95% of the others do.

    The kinds are: a class, the stop token, the first or last token of each answer, and the same rows of every batch.
    A loss that picks its hardest targets, or that is content with a margin, skips no such kind and passes.
    """
    lessons = [lesson for lesson in with_labels(facts) if lesson.taught.any()]
    has_target, taught = gather(lessons, labeled), gather(lessons, lambda lesson: lesson.taught)
    if taught[has_target].all():
        return None

    def count_if_skipped(kind: Array, least: int = A_FEW) -> int:
        skipped, others = taught[has_target & kind], taught[has_target & ~kind]
        is_skipped = len(skipped) >= least and not skipped.any() and len(others) and others.mean() >= ALL_BUT_A_FEW
        return len(skipped) if is_skipped else 0

    def problem(what: str, count: int, cause: str, fix: str) -> Problem:
        return Problem(f"the loss never teaches {what}", cause, fix, f"{counted(count, 'such target')} had no gradient")

    wanted = gather(lessons, wanted_by)
    if facts.task in (Task.CLASSES, Task.TAGS):
        for label in np.unique(wanted[has_target & ~taught]):
            # Some taggers give padding and special tokens a class of their own, and ignore it.
            least = 0.3 * has_target.sum() if facts.task is Task.TAGS else 0
            if count := count_if_skipped(wanted == label, max(A_FEW, int(least))):
                cause = f"ignore_index is {label}, or that class has a weight of 0"
                return problem(
                    f"class {label}", count, cause, "keep ignore_index=-100, and give each class a weight above 0"
                )
    else:
        for token in sorted(stop_ids_of(facts.model, facts.tokenizer)):
            if count := count_if_skipped(wanted == token):
                cause = "it leaves out the pad token by its id, and that is the stop token too"
                fix = "use ignore_index=-100, and mask padding in the labels by position"
                return problem(f"the stop token {token_name(facts.tokenizer, token)}", count, cause, fix)
        for edge, offset in (("first", -1), ("last", 1)):
            is_edge = gather(lessons, lambda lesson, offset=offset: ids_ahead(labeled(lesson), offset) != 1)  # type: ignore[misc]
            if count := count_if_skipped(is_edge):
                cause = "its mask or its slice is off by one position from its targets"
                return problem(
                    f"the {edge} token of an answer", count, cause, "shift the mask exactly as the labels are shifted"
                )
    return _skipped_rows(facts, lessons)


def _skipped_rows(facts: TeachingFacts, lessons: Sequence[Lesson]) -> Problem | None:
    if facts.task is Task.OTHER:  # each row may be meant for a head of its own
        return None
    patterns = Counter(tuple(lesson.taught.sum(axis=1) > 0) for lesson in lessons if labeled(lesson).any(axis=1).all())
    if not patterns:
        return None
    ((pattern, batches),) = patterns.most_common(1)
    others = [other for other in patterns if other != pattern and len(other) == len(pattern)]
    # A loss that picks the hardest rows could pick the same ones by chance.
    if all(pattern) or others or len(pattern) ** (batches - 1) < 1000:
        return None
    return Problem(
        f"the loss teaches only {sum(pattern)} of the {len(pattern)} rows in each batch",
        "it indexes or slices the batch dimension, or returns from inside a loop over the rows",
        "compute the loss over all rows of the logits and the labels",
        evidence=f"only batch row {listed(np.flatnonzero(pattern))} had a gradient, in {counted(batches, 'batch')}",
    )
