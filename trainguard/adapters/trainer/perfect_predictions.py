"""What a perfect model would predict, to tell a metric that is broken from one that an untrained model upsets."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np


def with_perfect_predictions(given: Any, pad_id: int | None) -> Any | None:
    """A copy of an EvalPrediction whose predictions agree with its labels. None where their layout is not known."""
    predictions, labels = given.predictions, given.label_ids
    first = predictions[0] if isinstance(predictions, tuple) and predictions else predictions
    if not isinstance(first, np.ndarray) or not isinstance(labels, np.ndarray):
        return None
    if (perfect := _perfect(first, labels, pad_id or 0)) is None:
        return None
    changed = copy.copy(given)
    changed.predictions = (perfect, *predictions[1:]) if isinstance(predictions, tuple) else perfect
    if hasattr(given, "elements"):  # what unpacking it gives
        changed.elements = (changed.predictions, *given.elements[1:])
    return changed


def _perfect(predictions: Any, labels: Any, pad_id: int) -> Any | None:
    are_ids = predictions.dtype.kind in "iu"
    if are_ids and predictions.ndim == labels.ndim and len(predictions) == len(labels):
        return np.where(labels < 0, pad_id, labels).astype(predictions.dtype)
    if labels.dtype.kind in "iu" and predictions.shape[:-1] == labels.shape and predictions.shape[-1] > 1:
        scores = np.full_like(predictions, -4)
        np.put_along_axis(scores, labels.clip(0, predictions.shape[-1] - 1)[..., None], 4, axis=-1)
        return scores
    if predictions.size == labels.size:
        return labels.reshape(predictions.shape).astype(predictions.dtype)
    return None
