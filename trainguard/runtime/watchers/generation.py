"""Each call of generate() during the run: for rollouts, for evaluation, or from a user's callback."""

from __future__ import annotations

from typing import cast

from trainguard.adapters.protocols import OnlineTrainer
from trainguard.adapters.trainer.objectives import own_rollouts
from trainguard.facts.base import Task
from trainguard.facts.generation import DecodingFacts, LogitFacts, PromptFacts
from trainguard.runtime.generation import GenerationCheck, watch_generation
from trainguard.runtime.watchers.base import Phase, Watcher
from trainguard.runtime.wraps import Wraps


class Generation(Watcher):
    phase = Phase.EVALUATION
    in_lone_evaluation = True
    gives = (PromptFacts, DecodingFacts, LogitFacts)
    is_occasional = True

    def attach(self, wraps: Wraps) -> None:
        run = self.run
        check = GenerationCheck(
            run.judge,
            self.examine,
            origin=lambda: run.at_step("generate() at step {}"),
            transfer=lambda: run.transfer if run.can_wait_for_transfer else None,
            ids_are_in_range=self._prompts_fit_the_table(),
        )
        watch_generation(run.trainer.model, wraps, check)

    def _prompts_fit_the_table(self) -> bool:
        """A stock online trainer makes them with its tokenizer."""
        run, tokenizer = self.run, self.run.setup.tokenizer
        if run.task is not Task.ONLINE or tokenizer is None or own_rollouts(cast(OnlineTrainer, run.trainer)):
            return False
        return tokenizer.size <= (run.setup.model.input_size or 0)
