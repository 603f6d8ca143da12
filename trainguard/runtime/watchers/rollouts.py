"""Online training: each round of completions, and their rewards."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, cast

from trainguard.adapters.protocols import OnlineTrainer
from trainguard.adapters.trainer.objectives import RolloutHistory
from trainguard.facts.base import Array, Facts, Origin, Task
from trainguard.facts.preference import RolloutFacts
from trainguard.runtime.watchers.base import Phase, Watcher
from trainguard.runtime.wraps import Call, Wraps


class Rollouts(Watcher):
    phase = Phase.STEP
    gives = (RolloutFacts,)
    why_missing = "this trainer does not score its completions where the guard looks"
    _history: RolloutHistory | None = None

    def applies(self) -> bool:
        return self.run.task is Task.ONLINE

    def attach(self, wraps: Wraps) -> None:
        run = self.run
        if wraps.add(run.trainer, run.methods.score_completions, self._score, is_optional=True):
            self._history = RolloutHistory(cast(OnlineTrainer, run.trainer), run.setup, run.judge.options.scan_seconds)

    def finish(self) -> Iterable[Facts]:
        if self._history is not None and self._history.facts.rounds:
            yield replace(self._history.facts, origin=Origin(detail="the whole run"), is_last=True)

    def _score(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        rewards, run = original(*args, **kwargs), self.run
        # Evaluation scores completions too, outside any training step.
        if run.current is not None and self._history is not None:
            with run.judge.safely("reading-the-rewards"):
                call = Call(original, args, kwargs)
                completions, ids = call.argument(2, "completions"), call.argument(3, "completion_ids_list")
                self._history.keep_first_row(call.argument(0, "inputs"), call.argument(1, "prompts"), completions)
                run.transfer.send_along(rewards, partial(self._judge, completions, ids, run.at_step()))
                if not run.can_wait_for_transfer:
                    run.transfer.deliver()
        return rewards

    def _judge(self, completions: Any, completion_ids: Any, origin: Origin, rewards: Array) -> None:
        if (history := self._history) is not None:
            self.run.judge.defer(self.examine(lambda: [history.add(rewards, completions, completion_ids, origin)]))
