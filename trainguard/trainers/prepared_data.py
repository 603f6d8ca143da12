"""Read what a trainer's constructor has made of its raw rows."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from trainguard.checks.fidelity.read.rows import read_before_packing
from trainguard.core.facts.base import Facts, Origin, Task
from trainguard.core.facts.rows import DroppedFacts
from trainguard.hf.frameworks import is_library_code, kind_of, overrides_of
from trainguard.hf.protocols import Trainer
from trainguard.runtime.construction import Arguments
from trainguard.scan.raw_columns import has_images, is_arrow_dataset
from trainguard.scan.setup import read_setup
from trainguard.scan.sources import ArrowSource
from trainguard.scan.splits import TRAIN, named_eval_sets
from trainguard.scan.table_scan import text_lengths


def read_prepared_data(trainer: Trainer, given: Arguments, raw: list[tuple[Origin, Any]]) -> Iterable[Facts]:
    """What the constructor dropped or lost, which only a comparison with the raw data shows."""
    kind = kind_of(trainer)
    # The user's own code may leave out rows for any reason.
    has_own_code = overrides_of(trainer, kind.methods.prepare_dataset) or not all(
        map(is_library_code, given.constructors)
    )
    if not kind.settings.max_length or not raw or has_own_code:
        return
    setup = read_setup(trainer)
    prepared = {TRAIN: trainer.train_dataset, **named_eval_sets(getattr(trainer, "eval_dataset", None))}
    for origin, dataset in raw:
        after: Any = prepared.get(origin.split)
        if setup.truncation.packing and not origin.is_eval and not has_images(dataset):
            yield from read_before_packing(setup, dataset, origin, given.get("formatting_func"))
        # Where the table still holds the dropped rows, the scan before step 1 can name them too.
        if setup.truncation.packing or not is_arrow_dataset(after) or len(after) < len(after.data):
            continue
        rows = len(dataset) * (2 if setup.task is Task.KTO and "label" not in dataset.column_names else 1)
        yield DroppedFacts(
            task=setup.task,
            origin=Origin(origin.split, "after preparation", is_eval=origin.is_eval),
            given=rows,
            dropped=max(rows - len(after), 0),
            truncation=setup.truncation,
            model=setup.model,
            read_full_lengths=lambda data=dataset: text_lengths(setup, ArrowSource(data).cells, np.arange(len(data))),  # type: ignore[misc]
        )
