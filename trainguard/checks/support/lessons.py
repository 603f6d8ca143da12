"""What the checks of a loss read from its lessons."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from trainguard.checks.support.registry import NotApplicable
from trainguard.facts.base import IGNORE_INDEX, Array, Task
from trainguard.facts.teaching import Lesson, TeachingFacts, ids_ahead

# Fewer positions can fit a pattern by chance.
ENOUGH = 12
A_FEW = 6
ALL_BUT_A_FEW = 0.95


def gather(lessons: Sequence[Lesson], read: Callable[[Lesson], Array]) -> Array:
    """One flat array, of what `read` gives for each lesson."""
    return np.concatenate([np.zeros(0, bool), *(np.ravel(read(lesson)) for lesson in lessons)])


def wanted_by(lesson: Lesson) -> Array:
    return np.full(lesson.taught.shape, IGNORE_INDEX) if lesson.wanted is None else lesson.wanted


def padding_of(lesson: Lesson) -> Array:
    return np.zeros(lesson.taught.shape, bool) if lesson.padding is None else lesson.padding


def tokens_ahead(lesson: Lesson, offset: int) -> Array:
    return np.full(lesson.taught.shape, IGNORE_INDEX) if lesson.ids is None else ids_ahead(lesson.ids, offset)


def labelled(lesson: Lesson) -> Array:
    return np.asarray((wanted_by(lesson) >= 0) & (wanted_by(lesson) < lesson.classes) & ~padding_of(lesson))


def predicts_next(lesson: Lesson, task: Task) -> bool:
    return lesson.ids is not None and task not in (Task.MASKED, Task.SEQ2SEQ)


def plain_cross_entropy(facts: TeachingFacts) -> str:
    """The right loss for this model, ready to paste."""
    if not any(predicts_next(lesson, facts.task) for lesson in facts.lessons):
        return "cross_entropy(logits.reshape(-1, logits.size(-1)), labels.reshape(-1))"
    return (
        "cross_entropy(logits[:, :-1].reshape(-1, logits.size(-1)), labels[:, 1:].reshape(-1)); "
        "leave out both slices if the labels are shifted already"
    )


def with_labels(facts: TeachingFacts) -> list[Lesson]:
    lessons = [lesson for lesson in facts.lessons if lesson.wanted is not None]
    if not lessons:
        raise NotApplicable
    return lessons
