"""Each call of generate() during the run: for rollouts, for evaluation, or from a user's callback."""

from __future__ import annotations

from trainguard.facts.generation import DecodingFacts, LogitFacts, PromptFacts
from trainguard.runtime.generation import GenerationCheck, watch_generation
from trainguard.runtime.watchers.base import Phase, Watcher
from trainguard.runtime.wraps import Wraps


class Generation(Watcher):
    phase = Phase.EVALUATION
    gives = (PromptFacts, DecodingFacts, LogitFacts)
    is_occasional = True

    def attach(self, wraps: Wraps) -> None:
        run = self.run
        check = GenerationCheck(run.judge, self.examine, lambda: run.at_step("generate() at step {}"))
        watch_generation(run.trainer.model, wraps, check)
