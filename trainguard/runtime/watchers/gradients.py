"""The first step: which trainable weights the backward passes reached."""

from __future__ import annotations

from collections.abc import Iterable

from trainguard.adapters.trainer.parameters import read_gradients
from trainguard.facts.base import Facts
from trainguard.facts.training import GradientFacts
from trainguard.runtime.watchers.base import CannotLook, Phase, Watcher


class Gradients(Watcher):
    phase = Phase.STEP
    gives = (GradientFacts,)
    _has_looked = False

    def look(self) -> Iterable[Facts]:
        if self._has_looked:
            return []
        self._has_looked, run = True, self.run
        facts = read_gradients(run.trainer, run.task, run.at_step("step {}, before the optimizer step"))
        if facts is None:
            raise CannotLook("the gradients are not kept on the parameters, or LayerDrop skips layers at random")
        return [facts]
