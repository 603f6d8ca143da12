"""Where the scan cannot make a batch, or a step crashes: whether that is for lack of a column that Trainer removes."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

import datasets

from trainguard.adapters.dataset.forked import TimeBudget, Unsafe
from trainguard.adapters.frameworks import is_library_code
from trainguard.adapters.trainer.removed_columns import read_removed_columns, try_keeping, was_asked_of_batch
from trainguard.adapters.trainer.splits import TRAIN, has_own_train_loader, kept_columns
from trainguard.facts.base import Facts, Origin
from trainguard.facts.batches import CollationFacts
from trainguard.facts.media import RemovedColumnFacts
from trainguard.runtime.run import MicroBatch, Run
from trainguard.runtime.watchers.base import Phase, Watcher

_SHARE_OF_SCAN_TIME = 0.3


class RemovedColumns(Watcher):
    phase = Phase.SETUP
    gives = (RemovedColumnFacts,)
    is_occasional = True

    def applies(self) -> bool:
        return not has_own_train_loader(self.run.trainer)

    def look(self) -> Iterable[Facts]:
        run, split = self.run, self.run.train_split
        if split is None or (split.whole is None and is_library_code(split.collator)):
            return
        collated = [one for one in run.setup_facts if isinstance(one, CollationFacts) and not one.origin.is_eval]
        if any(not one.error for one in collated):
            yield RemovedColumnFacts(origin=split.origin, reader="", needed=())
        elif (kept := kept_columns(run.trainer)) is not None and (
            collated or isinstance(split.dataset, datasets.Dataset)
        ):
            # The scan has said why the rows cannot be read early.
            with suppress(Unsafe):
                yield read_removed_columns(split, kept, _budget(run))


class ColumnLackedByStep(Watcher):
    """Which columns a loss reads shows only in a crash."""

    phase = Phase.BATCH
    gives = ()
    is_done = True

    def suspects(self, batch: MicroBatch, crash: Exception) -> Iterable[Facts]:
        run, split = self.run, self.run.train_split
        column = next((name for name in run.removed_columns if crash.args == (name,)), None)
        if not isinstance(crash, KeyError) or column is None or split is None:
            return
        if column in batch.collated.keys or not was_asked_of_batch(crash, column, batch.collated.keys):
            return
        others = [name for name in run.removed_columns if name != column]
        try:
            dropping_collator, crashing_columns = try_keeping(split, column, others, _budget(run))
        except Unsafe:
            dropping_collator, crashing_columns = "", ()
        yield RemovedColumnFacts(
            origin=Origin(TRAIN, f"step {run.step:,}"),
            reader="the training step",
            needed=(column,),
            error_type="KeyError",
            dropping_collator=dropping_collator,
            crashing_columns=crashing_columns,
        )


def _budget(run: Run) -> TimeBudget:
    return TimeBudget(_SHARE_OF_SCAN_TIME * run.judge.options.scan_seconds)
