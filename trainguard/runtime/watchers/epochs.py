"""Each epoch: whether the data loader gave anything, and as much as it said it would."""

from __future__ import annotations

from collections.abc import Iterable

from trainguard.adapters.trainer.delivery import is_stream, worker_count
from trainguard.adapters.trainer.schedule import length_of
from trainguard.adapters.trainer.splits import TRAIN
from trainguard.facts.base import Facts, Origin, Task
from trainguard.facts.delivery import EpochLengthFacts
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


class EpochLength(Watcher):
    phase = Phase.EPOCH
    gives = (EpochLengthFacts,)
    is_occasional = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._has_looked = False

    def applies(self) -> bool:
        run = self.run
        is_planned_by_length = run.trainer.args.max_steps <= 0 and is_stream(run.loader)
        return bool(is_planned_by_length and not run.first_step and run.task is not Task.ONLINE)

    def look(self) -> Iterable[Facts]:
        run, is_first, self._has_looked = self.run, not self._has_looked, True
        control, declared = run.trainer.control, length_of(run.loader)
        # Each rank gets a share of the batches, which the length of its loader may not allow for.
        is_whole = not (control.should_training_stop or control.should_epoch_stop) and run.trainer.args.world_size == 1
        if is_first and is_whole and declared:
            yield EpochLengthFacts(
                task=run.task,
                origin=Origin(TRAIN, "the first epoch"),
                declared=declared,
                delivered=run.batches_seen,
                workers=worker_count(run.loader),
            )


def read_stream(run: Run, *, was_empty: bool) -> StreamFacts:
    state = run.trainer.state
    return StreamFacts(
        origin=Origin(TRAIN),
        batches_seen=run.batches_seen or state.global_step,
        steps_done=state.global_step,
        steps_planned=state.max_steps if was_empty else 0,
    )
