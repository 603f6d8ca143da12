"""Read each batch that the loader hands on, ahead of time where that is possible."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

from trainguard.facts.base import Array, Task
from trainguard.runtime.batch_rows import with_rows_of_batch
from trainguard.runtime.host_tap import HostTap
from trainguard.runtime.run import MicroBatch, Run
from trainguard.runtime.sampler_tap import SamplerTap
from trainguard.runtime.watch import Watch
from trainguard.runtime.watchers.base import Phase
from trainguard.runtime.wraps import Wraps


class BatchReader:
    """It only finds a batch's hits. The loop acts on them when the batch's turn has come, which it may never do."""

    def __init__(self, run: Run, watch: Watch) -> None:
        self._run, self._watch = run, watch
        self._sampler, self._host = SamplerTap(), HostTap()
        self._ahead: MicroBatch | None = None

    def attach(self, wraps: Wraps) -> None:
        run = self._run
        wraps.on_removal(self._host.close)
        # An online trainer trains on what it generates from a batch, over several steps.
        if run.task is not Task.ONLINE:
            with run.judge.safely("naming-the-rows"):
                self._sampler.attach(run.trainer, run.loader, wraps)

    def follow(self, iterator: Iterator[Any]) -> None:
        """Call it before each fetch from the epoch's iterator."""
        if inspect.isgenerator(iterator) and inspect.getgeneratorstate(iterator) == inspect.GEN_CREATED:
            self._ahead = None
            with self._run.judge.safely("reading-batches-on-the-host"):
                self._host.follow(iterator)

    def from_loader(self, inputs: Any) -> MicroBatch:
        on_host, ahead, self._ahead = self._host.take(inputs), self._ahead, None
        if ahead is not None and ahead.readable is on_host:
            ahead.inputs = inputs
            return ahead
        numbers = self._next_numbers() if ahead is None else ahead.numbers
        return self._read(inputs, inputs if on_host is None else on_host, numbers, self._run.step)

    def from_elsewhere(self, inputs: Any) -> MicroBatch:
        """For a batch that the user's code has made."""
        return self._read(inputs, inputs, None, self._run.step)

    def read_ahead(self) -> None:
        """Call it when a backward pass has been queued. The host would only wait for the device then."""
        run, upcoming = self._run, self._host.upcoming
        # The first step may still change what is known of the model.
        is_between_steps = run.first_step + 1 < run.step < run.trainer.state.max_steps
        if upcoming is not None and self._ahead is None and is_between_steps:
            self._ahead = self._read(upcoming, upcoming, self._next_numbers(), run.step + 1)

    def _next_numbers(self) -> Array | None:
        positions, numbers = self._sampler.take(), self._run.row_numbers
        if positions is None or numbers is None:
            return positions
        with self._run.judge.safely("naming-the-rows"):
            return numbers[positions]
        return None

    def _read(self, inputs: Any, readable: Any, numbers: Array | None, step: int) -> MicroBatch:
        run = self._run
        batch = run.arriving = MicroBatch(inputs, readable, step, run.batches_seen + 1, numbers)
        batch.hits = self._watch.look(Phase.BATCH)
        run.arriving = None
        if batch.hits:
            with run.judge.safely("naming-the-rows"):
                batch.hits = with_rows_of_batch(run, batch)
        return batch
