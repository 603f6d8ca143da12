"""Before each checkpoint and after the last step: whether an update has left NaN in the weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from trainguard.adapters.trainer.resumed_weights import mostly_nan_weights
from trainguard.facts.base import Facts, Origin
from trainguard.facts.updates import FiniteWeightFacts
from trainguard.runtime.run import Run
from trainguard.runtime.watchers.base import Phase, Watcher
from trainguard.runtime.wraps import Wraps


class FiniteWeights(Watcher):
    """After any other step the next loss shows it. Here that would come too late, or never."""

    phase = Phase.END
    gives = (FiniteWeightFacts,)

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        # An unused weight may never have been initialised. A used one shows in the first loss.
        self._nan_at_start = set(mostly_nan_weights(run.trainer))

    def attach(self, wraps: Wraps) -> None:
        wraps.add(self.run.trainer, "save_model", self._before_save)

    def _before_save(self, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # The save would rotate the last good checkpoint away.
        self.run.judge.decide_alone(self.examine(self.look))
        return save(*args, **kwargs)

    def look(self) -> Iterable[Facts]:
        origin = Origin(detail=f"after step {self.run.step - 1:,}")
        ruined = tuple(name for name in mostly_nan_weights(self.run.trainer) if name not in self._nan_at_start)
        yield FiniteWeightFacts(task=self.run.task, origin=origin, ruined=ruined)
