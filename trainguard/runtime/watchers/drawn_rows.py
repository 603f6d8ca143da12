"""The first batches: whether the sampler draws different rows, and the dataset gives different ones for them."""

from __future__ import annotations

from collections.abc import Iterable

from trainguard.adapters.frameworks import is_library_code
from trainguard.adapters.trainer.delivery import hash_rows
from trainguard.adapters.trainer.schedule import length_of
from trainguard.adapters.trainer.splits import TRAIN, train_batch_size
from trainguard.facts.base import Facts, Origin, Task
from trainguard.facts.delivery import DrawnRowFacts
from trainguard.runtime.run import Run
from trainguard.runtime.watchers.base import Phase, Watcher

_LEAST_BATCHES, _LEAST_ROWS = 8, 64


class DrawnRows(Watcher):
    phase = Phase.STEP
    gives = (DrawnRowFacts,)
    # A run of a few rows cannot be harmed by their order.
    is_occasional = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._numbers: list[int] = []
        self._hashes: list[tuple[int, ...]] = []
        self._batches_seen = 0

    def applies(self) -> bool:
        """Online RL repeats each prompt by design."""
        return self.run.task is not Task.ONLINE

    def look(self) -> Iterable[Facts]:
        run, dataset = self.run, self.run.trainer.train_dataset
        for batch in run.micro_batches:
            self._batches_seen += 1
            if batch.numbers is not None:
                self._numbers += batch.numbers.tolist()
            if not is_library_code(type(dataset)):
                self._hashes.append(hash_rows(batch.readable, batch.collated, run.task))
        batch_size = train_batch_size(run.trainer)
        if self._batches_seen >= _LEAST_BATCHES and self._batches_seen * batch_size >= _LEAST_ROWS:
            self.is_done = True
            yield DrawnRowFacts(
                task=run.task,
                origin=Origin(TRAIN, f"the first {self._batches_seen:,} batches"),
                rows=length_of(dataset),
                numbers=tuple(self._numbers),
                batch_size=batch_size,
                batches=tuple(self._hashes),
            )
