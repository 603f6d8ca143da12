"""Before step 1: whether every row that goes into the user's own collator comes out."""

from __future__ import annotations

from collections.abc import Iterable

from trainguard.adapters.dataset.forked import TimeBudget, Unsafe
from trainguard.adapters.frameworks import is_library_code
from trainguard.adapters.trainer.lost_rows import read_lost_rows
from trainguard.facts.base import Facts, Task
from trainguard.facts.delivery import CollatedRowsFacts
from trainguard.runtime.run import CannotLook
from trainguard.runtime.watchers.base import Phase, Watcher

_SHARE_OF_SCAN_TIME = 0.2


class LostRows(Watcher):
    phase = Phase.SETUP
    gives = (CollatedRowsFacts,)
    # A stock collator keeps its rows.
    is_occasional = True

    def applies(self) -> bool:
        return self.run.task is not Task.ONLINE

    def look(self) -> Iterable[Facts]:
        run, split = self.run, self.run.train_split
        if split is None or split.collator is None or is_library_code(split.collator):
            return
        try:
            yield read_lost_rows(split, run.task, TimeBudget(_SHARE_OF_SCAN_TIME * run.judge.options.scan_seconds))
        except Unsafe as reason:
            raise CannotLook(f"the collator is not tried on rows of {split.origin.split}, because {reason}") from None
