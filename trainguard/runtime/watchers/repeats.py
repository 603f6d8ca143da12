"""The first batches: whether the loader's workers, or the ranks, deliver each other's rows."""

from __future__ import annotations

from collections.abc import Iterable

from trainguard.adapters.frameworks import is_library_code
from trainguard.adapters.trainer.curve import shuffles_rows
from trainguard.adapters.trainer.delivery import hash_rows, is_dispatched, is_stream, worker_count
from trainguard.adapters.trainer.parallelism import ranks_share_batches
from trainguard.adapters.trainer.splits import TRAIN, has_own_train_loader
from trainguard.facts.base import Facts, Origin, Task, Unavailable
from trainguard.facts.delivery import BatchHashes, RankBatchFacts, WorkerFacts
from trainguard.runtime.run import Run
from trainguard.runtime.watchers.base import Phase, Watcher

# The same on every rank, since the ranks compare their hashes then.
_STEPS_JUDGED = (4, 8, 16, 32, 64)
_MOST_BATCHES = 256


class Repeats(Watcher):
    phase = Phase.STEP
    why_missing = "the batches hold no rows in a layout that the guard knows"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.gives = ()
        if worker_count(run.loader) > 1 and (is_stream(run.loader) or self._reads_rows_by_own_code()):
            self.gives += (WorkerFacts,)
        if not run.judge.ranks.is_whole_run:
            self.gives += (RankBatchFacts,)
        self._batches: list[tuple[int, ...]] = []
        self._steps_seen = 0

    def _reads_rows_by_own_code(self) -> bool:
        """Its __getitem__ may draw at random. A sampler of the user's own may repeat batches on purpose."""
        trainer = self.run.trainer
        return not is_library_code(type(trainer.train_dataset)) and shuffles_rows(trainer)

    def applies(self) -> bool:
        return bool(self.gives)

    def look(self) -> Iterable[Facts]:
        self._steps_seen += 1
        self.is_done = self._steps_seen == _STEPS_JUDGED[-1]
        try:
            self._hash_batches()
        finally:
            # The other ranks wait here, whatever has crashed on this one.
            ranks = self._gather() if self._steps_seen in _STEPS_JUDGED else []
        return self._facts(ranks)

    def finish(self) -> Iterable[Facts]:
        return self._facts(self._gather()) if not self.is_done else []

    def _hash_batches(self) -> None:
        # Online RL repeats each prompt by design, also across ranks.
        if self.run.task is not Task.ONLINE:
            for batch in self.run.micro_batches[: _MOST_BATCHES - len(self._batches)]:
                self._batches.append(hash_rows(batch.readable, batch.collated, self.run.task))

    def _gather(self) -> list[BatchHashes]:
        return self.run.judge.ranks.gather(tuple(self._batches))

    def _facts(self, ranks: list[BatchHashes]) -> list[Facts]:
        run = self.run
        if not ranks or not all(any(batches) for batches in ranks):
            return []
        if run.judge.ranks.is_apart:
            return [Unavailable(kinds=self.gives, reason=run.judge.ranks.why_apart)]
        if ranks_share_batches(run.trainer):
            return [Unavailable(kinds=self.gives, reason="ranks share their batches by design")]
        origin = Origin(TRAIN, f"the first {len(self._batches):,} batches")
        facts: list[Facts] = []
        if WorkerFacts in self.gives:
            dealt = tuple(batch for turn in zip(*ranks, strict=False) for batch in turn)
            batches = dealt if is_dispatched(run.loader) else tuple(self._batches)
            facts.append(
                WorkerFacts(
                    task=run.task,
                    origin=origin,
                    workers=worker_count(run.loader),
                    batches=batches,
                    is_stream=is_stream(run.loader),
                )
            )
        if RankBatchFacts in self.gives:
            facts.append(
                RankBatchFacts(
                    task=run.task,
                    origin=origin,
                    ranks=tuple(ranks),
                    has_own_loader=has_own_train_loader(run.trainer),
                    is_stream=is_stream(run.loader),
                )
            )
        return facts
