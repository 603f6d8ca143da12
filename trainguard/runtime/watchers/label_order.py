"""The order of the class labels: before step 1 where a table is read in order, and as the batches arrive."""

from __future__ import annotations

from collections.abc import Iterable

import datasets

from trainguard.adapters.compat import has_lazy_transform
from trainguard.adapters.dataset.sources import ArrowSource
from trainguard.adapters.frameworks import is_library_code
from trainguard.adapters.rows.layout import target_name
from trainguard.adapters.trainer.delivery import LabelOrder, class_labels, is_stream, reads_in_order
from trainguard.adapters.trainer.splits import TRAIN
from trainguard.facts.base import Facts, Origin, Task
from trainguard.facts.delivery import LabelOrderFacts
from trainguard.runtime.run import Run
from trainguard.runtime.watchers.base import Phase, Watcher

_STEPS_BETWEEN_LOOKS = 4


class StoredLabelOrder(Watcher):
    phase = Phase.SETUP
    gives = (LabelOrderFacts,)
    is_occasional = True

    def applies(self) -> bool:
        return self.run.task in (Task.CLASSES, Task.KTO) and reads_in_order(self.run.loader)

    def look(self) -> Iterable[Facts]:
        run, split, args = self.run, self.run.train_split, self.run.trainer.args
        if split is None or not isinstance(split.dataset, datasets.Dataset):
            return
        # The user's code may give a row another label than the stored one.
        if has_lazy_transform(split.dataset) or not is_library_code(split.collator):
            return
        source = ArrowSource(split.dataset)
        column = target_name(source.columns, run.task)
        if column and (labels := class_labels(source.targets(column))) is not None and len(labels):
            order = LabelOrder()
            order.add(labels)
            rows_per_step = split.batch_size * args.gradient_accumulation_steps * args.world_size
            yield order.facts(run.loader, rows_per_step, run.task, split.origin)


class LiveLabelOrder(Watcher):
    phase = Phase.STEP
    gives = (LabelOrderFacts,)
    # Scores and multi-label targets have no classes to sort by.
    is_occasional = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._order = LabelOrder()
        self._steps_seen = 0

    def applies(self) -> bool:
        run, args = self.run, self.run.trainer.args
        # Batches of like length are shuffled anew each epoch, though a class may well go with the length.
        strategy = getattr(args, "train_sampling_strategy", "")
        groups_by_length = getattr(args, "group_by_length", False) or strategy == "group_by_length"
        return run.task in (Task.CLASSES, Task.KTO) and (is_stream(run.loader) or not groups_by_length)

    def look(self) -> Iterable[Facts]:
        self._steps_seen += 1
        for batch in self.run.micro_batches:
            if (labels := class_labels(batch.collated.targets)) is not None:
                self._order.add(labels)
        return self._so_far() if self._steps_seen % _STEPS_BETWEEN_LOOKS == 0 else []

    def finish(self) -> Iterable[Facts]:
        return self._so_far()

    def _so_far(self) -> list[Facts]:
        if not (rows := self._order.rows):
            return []
        origin = Origin(TRAIN, f"the first {rows:,} rows loaded")
        return [self._order.facts(self.run.loader, rows / self._steps_seen, self.run.task, origin)]
