"""The first step: which trainable weights the backward passes reached."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace

from trainguard.adapters.trainer.gradients import ModuleCalls, keeps_gradients, read_gradients
from trainguard.adapters.trainer.parameters import read_parameters, trainable_weights
from trainguard.facts.base import Facts, Origin, Unavailable
from trainguard.facts.training import GradientFacts
from trainguard.runtime.run import CannotLook, MicroBatch, Run
from trainguard.runtime.watchers.base import Phase, Watcher


class Gradients(Watcher):
    phase = Phase.STEP
    gives = (GradientFacts,)

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._calls = ModuleCalls()

    def watch_pass(self, batch: MicroBatch, hooks: ExitStack) -> None:
        if self.run.can_hook:
            self._calls.attach(self.run.trainer.model, hooks)

    def look(self) -> Iterable[Facts]:
        self.is_done, run = True, self.run
        if not keeps_gradients(run.trainer):
            raise CannotLook("the gradients are not kept on the parameters")
        origin = run.at_step("step {}, before the optimizer step")
        reached = read_gradients(run.trainer.model, self._calls, run.task, origin)
        if not self._calls.at_all:
            reason = "the model is compiled, or its forward pass cannot be seen"
            return [Unavailable(kinds=self.gives, reason=reason), *self._suspects_reached(origin)]
        return [reached, *self._suspects_reached(origin)]

    def _suspects_reached(self, origin: Origin) -> list[Facts]:
        """Weights that are float16, or outside the optimizer, do harm only if they get a gradient."""
        weights = trainable_weights(self.run.trainer.model)
        facts = read_parameters(self.run.trainer, self.run.task, is_prepared=True)
        float16, outside = (
            tuple(name for name in names or () if weights[name].grad is not None)
            for names in (facts.float16, facts.outside_optimizer)
        )
        if not float16 and not outside:
            return []
        reached = replace(facts, origin=origin, float16=float16, outside_optimizer=outside)
        return [replace(reached, float16_is_updated=True, outside_gets_gradient=True)]
