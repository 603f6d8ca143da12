"""Reduce logits and their gradient to a few numbers for each position, with no copy of either."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trainguard.checks.loss.facts import NOTHING
from trainguard.core.facts.base import IGNORE_INDEX, Array

_VALUES_SAMPLED = 1 << 21
_MIN_SAMPLED, _MAX_SAMPLED = 48, 2048
# A hard target takes all of the upward pull, a smoothed one most of it, and a teacher's distribution spreads it.
_FOCUSED = 0.75
_ALIKE = 0.9


@dataclass(frozen=True, eq=False)
class LogitSample:
    """What the logits predict at some positions. `rows` and `columns` say which."""

    rows: Array
    columns: Array
    # The two likeliest classes, and their probabilities.
    best: Array
    best_probability: Array
    entropy: Array
    targets: Array
    # Of `targets`. It means nothing where there is none.
    loss: Array


@dataclass(frozen=True, eq=False)
class GradientSummary:
    """Rows by positions, but for `at_best`, which has the gradient of a `LogitSample`'s two classes."""

    size: Array
    total: Array
    toward: Array
    away: Array
    at_best: Array


def by_position(tensor: Any) -> Any:
    """A view as rows, positions and classes."""
    return tensor.reshape(len(tensor), 1, -1) if tensor.ndim < 3 else tensor


@torch.no_grad()  # type: ignore[untyped-decorator]
def sample_logits(logits: Any, targets: Array, preferred: Array) -> LogitSample:
    """Half of the sample is from the `preferred` positions. It is evenly spaced, and draws no random number."""
    classes = logits.shape[-1]
    half = int(np.clip(_VALUES_SAMPLED // classes, _MIN_SAMPLED, _MAX_SAMPLED)) // 2
    chosen = np.concatenate([_spaced(np.flatnonzero(among), half) for among in (preferred, ~preferred)])
    rows, columns = np.unravel_index(chosen, preferred.shape)
    wanted = np.where((targets >= 0) & (targets < classes), targets, IGNORE_INDEX)[rows, columns]
    log_probabilities = logits[_on(logits, rows), _on(logits, columns)].float().log_softmax(-1)
    best = log_probabilities.topk(2)
    return LogitSample(
        rows=rows,
        columns=columns,
        best=best.indices.cpu().numpy(),
        best_probability=to_host(best.values.exp()),
        entropy=to_host(torch.special.entr(log_probabilities.exp()).sum(-1)),
        targets=wanted,
        loss=-to_host(log_probabilities.gather(1, _on(logits, wanted.clip(0))[:, None])[:, 0]),
    )


@torch.no_grad()  # type: ignore[untyped-decorator]
def summarise_gradient(gradient: Any, sample: LogitSample) -> GradientSummary:
    lowest, highest = gradient.min(-1), gradient.max(-1)
    pull, push = -to_host(lowest.values), to_host(highest.values)
    size = to_host(torch.linalg.vector_norm(gradient, ord=1, dim=-1))
    rows, columns = (_on(gradient, index)[:, None] for index in (sample.rows, sample.columns))
    # The gradient of a softmax sums to 0, so half of its size is the upward pull.
    return GradientSummary(
        size=size,
        total=to_host(gradient.sum(-1)),
        toward=np.where(pull > _FOCUSED * size / 2, lowest.indices.cpu().numpy(), NOTHING),
        away=np.where(push > _ALIKE * pull.clip(0), highest.indices.cpu().numpy(), NOTHING),
        at_best=to_host(gradient[rows, columns, _on(gradient, sample.best)]),
    )


def to_host(tensor: Any) -> Array:
    values: Array = tensor.detach().float().cpu().numpy().astype(np.float64)
    return values


def _on(tensor: Any, index: Array) -> Any:
    return torch.as_tensor(index, dtype=torch.long, device=tensor.device)


def _spaced(positions: Array, most: int) -> Array:
    if len(positions) <= most:
        return positions
    return positions.take(np.linspace(0, len(positions) - 1, most).astype(int))
