"""The texts and labels of an embedding model's or a reranker's datasets, beside their loss."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from trainguard.adapters import compat
from trainguard.adapters.dataset.forked import Unsafe
from trainguard.adapters.frameworks import kind_of
from trainguard.adapters.frameworks.profile import TextPlan
from trainguard.adapters.protocols import Trainer
from trainguard.adapters.trainer.loss import own_code_before_model
from trainguard.adapters.trainer.setup import column_names
from trainguard.adapters.trainer.splits import TRAIN
from trainguard.adapters.trainer.text_columns import is_read_early, read_loaded_rows, read_text_columns, rows_of_batch
from trainguard.facts.base import CONCLUSIVE_ROWS, Facts, Origin, Scope, Unavailable
from trainguard.facts.text_columns import TextColumnFacts
from trainguard.runtime.run import Run
from trainguard.runtime.watchers.base import Phase, Watcher

_UNKNOWN_LOSS = "it is not known how this loss, or this collator, reads the columns"


class TextColumns(Watcher):
    phase = Phase.SETUP
    gives = (TextColumnFacts,)

    def applies(self) -> bool:
        return kind_of(self.run.trainer).read_text_plan is not None

    def look(self) -> Iterable[Facts]:
        trainer, train = self.run.trainer, Origin(TRAIN, "before step 1")
        held_out = replace(train, split="eval_dataset", is_eval=True)
        yield from self._read_all(trainer.train_dataset, train)
        is_used = compat.evaluates_during_training(trainer.args)
        yield from self._read_all(getattr(trainer, "eval_dataset", None), replace(held_out, is_used=is_used))

    def _read_all(self, given: Any, origin: Origin) -> Iterator[Facts]:
        if isinstance(given, dict):
            for name, dataset in given.items():
                yield from self._read(name, dataset, replace(origin, split=f'{origin.split}["{name}"]'))
        elif given is not None:
            yield from self._read(None, given, origin)

    def _read(self, name: str | None, dataset: Any, origin: Origin) -> list[Facts]:
        trainer = self.run.trainer
        if (plan := _plan(trainer, name)) is None:
            reason = own_code_before_model(trainer) or _UNKNOWN_LOSS
        else:
            try:
                return read_text_columns(trainer, plan, dataset, origin)
            except Unsafe as error:
                reason = f"{origin.split} is not read early, because {error}"
        return [Unavailable(origin=origin, kinds=self.gives, reason=reason)]


class FirstTextRows(Watcher):
    """Where the train set is a stream or has a transform: its first rows, each time that they have doubled."""

    phase = Phase.STEP
    gives = (TextColumnFacts,)
    # These checks are listed as skipped already.
    is_occasional = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._plan = _plan(run.trainer, None)
        self._rows: list[dict[str, Any]] = []
        self._rows_judged = 0

    def applies(self) -> bool:
        dataset = self.run.trainer.train_dataset
        return self._plan is not None and not isinstance(dataset, dict) and not is_read_early(dataset)

    def look(self) -> Iterable[Facts]:
        run, plan = self.run, self._plan
        if plan is None or self._rows_judged >= CONCLUSIVE_ROWS:
            return []
        columns = column_names(run.trainer.train_dataset) or ()
        label = next((name for name in plan.label_names if name in columns), plan.label_names[0])
        for batch in run.micro_batches:
            self._rows += rows_of_batch(batch.readable, batch.collated, run.setup, label)
        count = len(self._rows)
        if count < max(1, min(2 * self._rows_judged, CONCLUSIVE_ROWS)):
            return []
        self._rows_judged = count
        origin = Origin(
            TRAIN,
            f"a sample: the first {count:,} rows loaded, up to step {run.step:,}",
            Scope.SAMPLE,
            is_conclusive=count >= CONCLUSIVE_ROWS,
            name_row="loaded row {}".format,
        )
        return read_loaded_rows(run.trainer, plan, self._rows, origin)


def _plan(trainer: Trainer, dataset_name: str | None) -> TextPlan | None:
    """None where the user's own code may give the columns another meaning."""
    read_plan = kind_of(trainer).read_text_plan
    return None if read_plan is None or own_code_before_model(trainer) else read_plan(trainer, dataset_name)
