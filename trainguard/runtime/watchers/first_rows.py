"""Where no scan could read the train set: its first rows, judged together as they are trained on."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from trainguard.adapters.dataset.collator_rule import describe
from trainguard.adapters.rows.row_facts import Provenance, facts_of_batch
from trainguard.adapters.rows.sample import Sample
from trainguard.adapters.trainer.splits import TRAIN
from trainguard.facts.base import CONCLUSIVE_ROWS, Facts, Origin, Scope, Unavailable
from trainguard.facts.preference import KtoClassFacts
from trainguard.ledger.hits import Hit
from trainguard.runtime.run import Run
from trainguard.runtime.watchers.base import Phase, Watcher

_SAMPLE_TOKENS = 2_000_000


class FirstRows(Watcher):
    """The sample is judged each time that it has doubled in size, and once more when it is full or the run ends."""

    phase = Phase.STEP
    # The scan has listed these checks as skipped already, with its own reason.
    is_occasional = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.gives = run.setup.data_kinds
        self._sample = Sample()
        self._rows_judged = self._last_step = 0

    def applies(self) -> bool:
        return bool(self.run.unscanned_because)

    def look(self) -> Iterable[Facts]:
        sample, self._last_step = self._sample, self.run.step
        for batch in self.run.micro_batches:
            sample.add(batch.collated)
        is_full = sample.rows >= CONCLUSIVE_ROWS or sample.tokens >= _SAMPLE_TOKENS
        return self._read(sample, is_final=is_full) if is_full or sample.rows >= 2 * self._rows_judged else []

    def finish(self) -> Iterable[Facts]:
        return [] if self.is_done else self._read(self._sample, is_final=True)

    def examine(self, read: Callable[[], Iterable[Facts]]) -> list[Hit]:
        # Each rank has its own first rows, and those of another may well have targets.
        return [replace(hit, needs_every_rank=True) for hit in super().examine(read)]

    def _read(self, sample: Sample, *, is_final: bool) -> list[Facts]:
        run, self._rows_judged = self.run, sample.rows
        if is_final:
            self.is_done, self._sample = True, Sample()
        if not sample.rows:
            return []
        first_rows = f"the first {sample.rows:,} rows loaded"
        detail = f"a sample: {first_rows}, up to step {self._last_step:,}"
        # The rows after a resume say nothing of those that the run has trained on before.
        origin = Origin(TRAIN, detail, Scope.SAMPLE, is_conclusive=is_final and not run.first_step)
        collator = describe(run.train_split and run.train_split.collator, None, None, run.setup.live_tokenizer)
        facts = facts_of_batch(run.setup, sample.joined(), origin, provenance=Provenance(collator))
        facts = [replace(one, is_final=is_final) if isinstance(one, KtoClassFacts) else one for one in facts]
        reason = f"{run.unscanned_because}; {first_rows} were checked"
        return [
            *facts,
            Unavailable(task=run.task, origin=origin, kinds=self.gives, reason=reason, batches_are_checked=True),
        ]
