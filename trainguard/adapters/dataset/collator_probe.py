"""Run the real collator on a few rows, inside the sandbox, and find the rule that it follows."""

from __future__ import annotations

import traceback
from collections.abc import Collection, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainguard.adapters.dataset.collator_rule import CollatorRule, candidate_rules, collator_name
from trainguard.adapters.dataset.isolation import copy_row, sandbox
from trainguard.adapters.dataset.sources import Source, python_getter
from trainguard.adapters.rows.batch import Collated, read_batch
from trainguard.adapters.rows.layout import Getter, target_name
from trainguard.adapters.rows.row_facts import (
    facts_of_targets,
)
from trainguard.adapters.rows.setup import Setup
from trainguard.adapters.rows.targets import Targets
from trainguard.facts.base import Array, Facts, Origin, Task
from trainguard.facts.batches import CollationFacts


@dataclass(frozen=True, eq=False)
class Split:
    """A dataset with its collator. `kept` is None where the trainer removes no column."""

    origin: Origin
    dataset: Any
    collator: Any
    kept: Collection[str] | None
    batch_size: int
    # Whether the trainer's own preparation made the dataset's index, so that its table is in the user's order.
    is_indexed_by_trainer: bool = False


@dataclass(frozen=True, eq=False)
class Probe:
    """Some rows before and after the collator."""

    positions: Array
    get: Getter
    stored_targets: Targets | None
    batch: Collated


class CollatorCrashed(Exception):
    def __init__(self, rows: list[Any], error: Exception) -> None:
        self.rows, self.error = rows, error


def collate(setup: Setup, split: Split, source: Source, groups: Iterable[Array]) -> Generator[Probe, None, None]:
    """Raises Unsafe or CollatorCrashed. The collator's state is put back when the iterator ends or is closed."""
    with sandbox(split.collator):
        for positions in groups:
            stored = source.rows(positions.tolist(), split.kept)
            try:
                batch = split.collator([copy_row(row) for row in stored])
            except Exception as error:
                raise CollatorCrashed(stored, error) from None
            collated = read_batch(batch, setup.task, setup.truncation)
            yield Probe(positions, python_getter(stored), _targets_of(stored, setup.task), collated)


def fitting_rule(
    setup: Setup, stored: CollatorRule | None, columns: Collection[str], probes: Sequence[Probe]
) -> CollatorRule | None:
    """The simplest rule that gives every probed batch, or None."""
    batches = [probe.batch for probe in probes]
    if not all(setup.task is Task.KTO or _same_targets(probe) for probe in probes):
        return None
    if not any(batch.sides for batch in batches):
        return None if batches[0].targets is None else CollatorRule(())
    if stored is None or not all(batch.sides for batch in batches):
        return None
    pad_id, shifts = setup.tokenizer.pad_id if setup.tokenizer else None, setup.task.predicts_next_token
    candidates = candidate_rules(stored, columns, batches, setup.truncation, pad_id)
    return next(
        (rule for rule in candidates if all(rule.explains(one.get, one.batch, shifts=shifts) for one in probes)), None
    )


def crash_facts(
    setup: Setup, split: Split, error: BaseException, rows: Sequence[Any], source: Source | None = None
) -> list[Facts]:
    """What may explain a crash of the collator on these rows."""
    labels = python_getter(rows)("labels")
    found: list[Facts] = [
        CollationFacts(
            task=setup.task,
            origin=split.origin,
            collator=collator_name(split.collator),
            error=f"{error} {error.__cause__ or ''}",
            label_lengths=() if labels is None else tuple(labels.lengths.tolist()),
        )
    ]
    if setup.task is Task.TAGS and labels is None and rows and "labels" in rows[0]:
        tags = np.ravel(rows[0]["labels"])
        return found + facts_of_targets(setup, Targets.of_array("labels", tags), split.origin, np.zeros(len(tags), int))
    targets, numbers = _targets_of(rows, setup.task), np.arange(len(rows))
    if targets is not None and source is not None:
        targets, numbers = source.targets(targets.column), source.numbers
    if targets is not None and (targets.kind == "text" or targets.missing.any()):
        found += facts_of_targets(setup, targets, split.origin, numbers)[:1]
    return found


def rows_in_traceback(error: BaseException) -> list[Any]:
    """The rows that torch's data loader was collating when it raised. Workers keep theirs to themselves."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__") == "torch.utils.data._utils.fetch":
            rows = frame.f_locals.get("data")
            return rows if isinstance(rows, list) else []
    return []


def _targets_of(rows: Sequence[Any], task: Task) -> Targets | None:
    column = target_name(rows[0], task) if rows and hasattr(rows[0], "keys") else None
    return Targets.of_values(column, [row.get(column) for row in rows]) if column else None


def _same_targets(probe: Probe) -> bool:
    stored, real = probe.stored_targets, probe.batch.targets
    if stored is None or real is None:
        return stored is real
    if real.choices:
        return False
    same_form = stored.kind == real.kind != "text" and stored.values.shape == real.values.shape
    return same_form and bool(np.allclose(stored.values, real.values, equal_nan=True))
