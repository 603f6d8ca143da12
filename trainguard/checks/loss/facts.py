"""What the first passes show: what the loss teaches, and what the model predicts."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trainguard.core.facts.base import IGNORE_INDEX, Array, Facts, Task
from trainguard.core.facts.model import ModelFacts, TokenizerFacts
from trainguard.core.registry import NotApplicable

NOTHING = -1

# Fewer positions can fit a pattern by chance.
ENOUGH = 12
A_FEW = 6
ALL_BUT_A_FEW = 0.95


def ids_ahead(ids: Array, offset: int) -> Array:
    """For each position, the value `offset` places later, or -100 past either end."""
    sources = np.arange(ids.shape[1]) + offset
    is_inside = (sources >= 0) & (sources < ids.shape[1])
    return np.where(is_inside, ids.take(sources, axis=1, mode="clip"), IGNORE_INDEX)


@dataclass(frozen=True, kw_only=True, eq=False)
class Lesson:
    """The gradient on one call of the model's head. Each array is rows by positions; a classifier has one position."""

    classes: int
    # Whether the gradient is other than 0.
    taught: Array
    # The one token or class that the gradient raises, and the one that it lowers as much, or NOTHING.
    toward: Array
    away: Array
    # How far the gradient is from summing to 0 over the classes, as a share of its size.
    imbalance: Array
    # The factor that a cross-entropy would need to give this gradient. NaN where the logits were not sampled.
    weight: Array
    # Whether that factor is the same everywhere, as it is for a plain cross-entropy.
    has_even_weight: bool
    # The tokens that the model read, where its head predicts tokens.
    ids: Array | None = None
    # What the batch's labels ask of each position, or -100. None where they cannot be lined up with this call.
    wanted: Array | None = None
    # Positions that the attention mask hides.
    padding: Array | None = None
    # Whether the model's forward made one lookup and one call of its head, so that `ids` are surely what it read.
    is_plain_pass: bool = False


@dataclass(frozen=True, eq=False)
class ScoreLesson:
    """The gradient on a head with one output. Each array has a value for each row."""

    predicted: Array
    wanted: Array
    gradient: Array


@dataclass(frozen=True)
class LossGraph:
    """The operations between the model's last matrix product and the loss."""

    # An activation whose result goes into a loss that applies its own: "softmax" or "sigmoid", and that loss's name.
    activation: str = ""
    activated_loss: str = ""
    # What nll_loss is given, if no logarithm is taken anywhere: "logits" or "probabilities".
    nll_input: str = ""
    # Whether the logits reach the loss only through a softmax, with nothing but reshaping before it.
    is_all_softmax: bool = False


@dataclass(frozen=True, kw_only=True, eq=False)
class TeachingFacts(Facts, when="step"):
    """The lessons of the first micro-batches."""

    model: ModelFacts
    tokenizer: TokenizerFacts | None
    lessons: tuple[Lesson, ...]
    score_lessons: tuple[ScoreLesson, ...]
    graph: LossGraph
    # Whether the model's forward is the framework's, whoever computes the loss.
    has_stock_forward: bool
    # Whether a pretrained body has got a head that is still to be trained.
    has_new_head: bool


@dataclass(frozen=True, kw_only=True, eq=False)
class AccumulationFacts(Facts, when="step"):
    """The weight of each micro-batch's mean loss in one optimizer step. They should add up to 1."""

    # Empty where a stock model is given the step's count of targets, and weighs its loss itself.
    weights: tuple[float, ...]
    micro_batches: int
    loss_name: str
    has_scaling_switch: bool


@dataclass(frozen=True, kw_only=True, eq=False)
class FirstTokenFacts(Facts, when="step"):
    """A pretrained language model's predictions before its first update. Each array has a value for each target."""

    model: ModelFacts
    tokenizer: TokenizerFacts | None
    targets: Array
    losses: Array
    entropies: Array


@dataclass(frozen=True, kw_only=True, eq=False)
class FirstClassFacts(Facts, when="step"):
    """A classifier's first predictions. Each array has a value for each target."""

    wanted: Array
    predicted: Array
    confidence: Array
    class_names: Mapping[int, str]


@dataclass(frozen=True, kw_only=True, eq=False)
class AttendedTokenFacts(Facts, when="step"):
    """How many different tokens the attention mask of a step shows, and how many it hides."""

    attended: int
    hidden: int


def gather(lessons: Sequence[Lesson], read: Callable[[Lesson], Array]) -> Array:
    """One flat array, of what `read` gives for each lesson."""
    return np.concatenate([np.zeros(0, bool), *(np.ravel(read(lesson)) for lesson in lessons)])


def wanted_by(lesson: Lesson) -> Array:
    return np.full(lesson.taught.shape, IGNORE_INDEX) if lesson.wanted is None else lesson.wanted


def padding_of(lesson: Lesson) -> Array:
    return np.zeros(lesson.taught.shape, bool) if lesson.padding is None else lesson.padding


def tokens_ahead(lesson: Lesson, offset: int) -> Array:
    return np.full(lesson.taught.shape, IGNORE_INDEX) if lesson.ids is None else ids_ahead(lesson.ids, offset)


def labeled(lesson: Lesson) -> Array:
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
