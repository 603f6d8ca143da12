"""Before step 1, and after the scan: the rows as the user wrote them, against what the scan saw."""

from __future__ import annotations

from collections.abc import Iterable

from trainguard.adapters.trainer.written_rows import read_written_rows
from trainguard.facts.base import Facts
from trainguard.facts.fidelity import FidelityFacts, MaskStartFacts
from trainguard.facts.flaws import FlawFacts
from trainguard.facts.labelled import LabelledFacts
from trainguard.runtime.watchers.base import Phase, Watcher


class WrittenRows(Watcher):
    phase = Phase.SETUP
    gives = (FidelityFacts, MaskStartFacts, FlawFacts, LabelledFacts)
    # Many datasets hold only tokens, and the scan has said why if it could not read those.
    is_occasional = True

    def look(self) -> Iterable[Facts]:
        split = self.run.train_split
        return [] if split is None else read_written_rows(self.run.setup, split, self.run.setup_facts)
