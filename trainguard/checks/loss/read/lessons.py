"""Turn what a probe saw into lessons, and into the model's first predictions."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from trainguard.checks.loss.facts import NOTHING, Lesson
from trainguard.checks.loss.read.logits import GradientSummary, LogitSample
from trainguard.checks.loss.read.probe import HeadCall, PassProbe
from trainguard.core.facts.base import IGNORE_INDEX, Array

# Wide enough for bfloat16's rounding.
_EVEN = 0.02


def lessons_of(probe: PassProbe, loss_scale: float) -> list[Lesson]:
    """One for each call of the head that got a finite gradient."""
    return [
        _lesson(call, call.gradient, loss_scale)
        for call in probe.calls
        if call.gradient is not None and np.isfinite(call.gradient.size).all()
    ]


def _lesson(call: HeadCall, gradient: GradientSummary, loss_scale: float) -> Lesson:
    sample, taught = call.sample, gradient.size > 0
    weights, ascent_weights = _implied_weights(sample, gradient)
    weight = np.full(taught.shape, np.nan)
    weight[sample.rows, sample.columns] = weights / loss_scale
    # With two classes, ascent from one looks like descent toward the other, but for how it scales.
    unevenness = _unevenness(weights)
    return Lesson(
        classes=call.classes,
        taught=taught,
        toward=gradient.toward,
        away=gradient.away,
        imbalance=np.abs(gradient.total) / np.where(taught, gradient.size, 1),
        weight=weight,
        has_even_weight=unevenness < _EVEN and 3 * unevenness < _unevenness(ascent_weights),
        ids=call.ids,
        wanted=call.wanted,
        padding=call.padding,
        is_plain_pass=call.is_plain_pass,
    )


def _implied_weights(sample: LogitSample, gradient: GradientSummary) -> tuple[Array, Array]:
    """A cross-entropy of weight w gives every class but its target a gradient of w times that class's probability."""
    toward = gradient.toward[sample.rows, sample.columns]
    other = (sample.best[:, 0] == toward).astype(int)
    positions = np.arange(len(toward))
    push, probability = gradient.at_best[positions, other], sample.best_probability[positions, other]
    is_readable = (toward != NOTHING) & (push > 0) & (probability > 1e-6) & (probability < 1 - 1e-6)
    probability = np.where(is_readable, probability, np.nan)
    return push / probability, push / (1 - probability)


def _unevenness(weights: Array) -> float:
    known = weights[np.isfinite(weights)]
    return float(known.std() / known.mean()) if len(known) > 1 else math.inf


def weight_of_mean(
    probe: PassProbe, lessons: Sequence[Lesson], loss_scale: float, *, has_stock_forward: bool
) -> float | None:
    """How many times a micro-batch's mean loss counts in what is optimized. None if that cannot be told."""
    # Only a stock forward is known to return a mean.
    if has_stock_forward and len(probe.mean_loss_weights) == 1:
        return probe.mean_loss_weights[0] / loss_scale
    if len(lessons) != 1:
        return None
    (lesson,) = lessons
    weights = lesson.weight[np.isfinite(lesson.weight)]
    is_cross_entropy = len(weights) and (lesson.toward != NOTHING).sum() >= lesson.taught.sum() / 2
    if not is_cross_entropy or np.median(lesson.imbalance[lesson.taught]) > _EVEN:
        return None
    return float(weights.mean() * lesson.taught.sum())


def first_tokens(probes: Sequence[PassProbe]) -> dict[str, Array]:
    """The arrays of `FirstTokenFacts`, or nothing if no prediction was seen."""
    parts = [(one.targets, one.losses, one.entropies) for probe in probes for one in probe.fused_scores]
    # Logits that the loss does not use, as when it matches hidden states, need not mean anything.
    for sample in (call.sample for probe in probes for call in probe.calls if call.gradient is not None):
        known = sample.targets != IGNORE_INDEX
        parts.append((sample.targets[known], sample.loss[known], sample.entropy[known]))
    return _joined(("targets", "losses", "entropies"), parts)


def first_classes(probes: Sequence[PassProbe]) -> dict[str, Array]:
    """The arrays of `FirstClassFacts`, or nothing if no prediction was seen."""
    parts = []
    for sample in (call.sample for probe in probes for call in probe.calls if call.wanted is not None):
        known = sample.targets != IGNORE_INDEX
        parts.append((sample.targets[known], sample.best[known, 0], sample.best_probability[known, 0]))
    return _joined(("wanted", "predicted", "confidence"), parts)


def _joined(names: Sequence[str], parts: Sequence[Sequence[Array]]) -> dict[str, Array]:
    return {name: np.concatenate(column) for name, column in zip(names, zip(*parts, strict=True), strict=False)}
