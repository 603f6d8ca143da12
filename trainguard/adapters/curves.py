"""Follow a run's training loss and its evaluations. It reads plain numbers, from a live run or from a saved log."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trainguard.facts.curve import Evaluation, Stretch

STRETCH = 12
EVAL_LOSS = re.compile(r"eval_(.+_)?loss")
_SHORTEST_STRETCH = 5
_NOT_A_METRIC = re.compile(r"loss$|runtime$|_per_second$|_time$|num_tokens$|entropy$|mean_token_accuracy$")


class LossCurve:
    """Keeps the first loss and three stretches, so a step costs the same however long the run is."""

    def __init__(self, points_in_a_stretch: int = STRETCH) -> None:
        self._size = points_in_a_stretch
        self._open: list[tuple[int, float]] = []
        self.start: float | None = None
        self.stretches: dict[str, Stretch] = {}

    def add(self, step: int, loss: float) -> bool:
        """Return whether this loss completes a stretch."""
        if self.start is None:
            self.start = loss
            return False
        self._open.append((step, loss))
        return len(self._open) >= self._size and self.close()

    def close(self) -> bool:
        """End the open stretch. Return False if it is too short to say anything."""
        # A short stretch is noisier, so only a run that has no full one gets it.
        if len(self._open) < (self._size if self.stretches else min(self._size, _SHORTEST_STRETCH)):
            return False
        steps, losses = zip(*self._open, strict=True)
        ordered = sorted(losses)
        low, high = ordered[len(losses) // 5], ordered[-max(len(losses) // 4, 2)]
        latest, self._open = Stretch(steps[0], steps[-1], float(np.median(losses)), low, high), []
        best = min(self.stretches.get("best", latest), latest, key=lambda stretch: stretch.median)
        self.stretches = {"first": self.stretches.get("first", latest), "best": best, "latest": latest}
        return True


def read_evaluations(
    log: Sequence[Mapping[str, Any]], train_losses: Mapping[int, float]
) -> dict[str, list[Evaluation]]:
    """The evaluations in a Trainer's log, by their loss's key. `train_losses` has the mean before each, by step."""
    found: dict[str, dict[int, Evaluation]] = {}
    for entry in log:
        name = next((key for key in entry if EVAL_LOSS.fullmatch(key)), None)
        if name is None or not _is_number(entry[name]) or "step" not in entry:
            continue
        metrics = {
            key: float(value)
            for key, value in entry.items()
            if key.startswith("eval_") and _is_number(value) and not _NOT_A_METRIC.search(key)
        }
        step = int(entry["step"])
        found.setdefault(name, {})[step] = Evaluation(step, float(entry[name]), train_losses.get(step), metrics)
    return {name: list(by_step.values()) for name, by_step in found.items()}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
