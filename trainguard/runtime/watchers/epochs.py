"""Each epoch: whether the data loader gave anything."""

from __future__ import annotations

from collections.abc import Iterable

from trainguard.adapters.trainer.splits import TRAIN
from trainguard.facts.base import Facts, Origin
from trainguard.facts.training import StreamFacts
from trainguard.runtime.run import Run
from trainguard.runtime.watchers.base import Phase, Watcher


class Epochs(Watcher):
    phase = Phase.EPOCH
    gives = (StreamFacts,)

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        # A resume may skip every batch of its first epoch, so that one is never taken for empty.
        self._progress_before: tuple[int, int] | None = None if run.first_step else (0, 0)

    def look(self) -> Iterable[Facts]:
        progress = (self.run.batches_seen, self.run.trainer.state.global_step)
        was_empty, self._progress_before = progress == self._progress_before, progress
        yield read_stream(self.run, was_empty=was_empty)


def read_stream(run: Run, *, was_empty: bool) -> StreamFacts:
    state = run.trainer.state
    return StreamFacts(
        origin=Origin(TRAIN),
        batches_seen=run.batches_seen or state.global_step,
        steps_done=state.global_step,
        steps_planned=state.max_steps if was_empty else 0,
    )
