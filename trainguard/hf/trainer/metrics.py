"""Read the metrics that a TRL trainer computes for each step, whenever it logs them."""

from collections.abc import Callable
from typing import Any

from trainguard.hf import compat
from trainguard.hf.protocols import Trainer


class StepMetrics:
    """Reads what each step adds to the lists that the trainer averages, and empties, when it logs."""

    def __init__(self, trainer: Trainer, is_wanted: Callable[[str], bool]) -> None:
        self._trainer, self._is_wanted = trainer, is_wanted
        self._seen: dict[str, tuple[list[Any], int]] = {}

    def read(self) -> dict[str, float]:
        """The mean of each wanted metric over the micro-batches since the last call."""
        metrics = {}
        for name, values in compat.unlogged_metrics(self._trainer).items():
            if self._is_wanted(name):
                earlier, count = self._seen.get(name, (None, 0))
                if new := values[count:] if values is earlier else values:
                    metrics[name] = sum(map(float, new)) / len(new)
                self._seen[name] = (values, len(values))
        return metrics
