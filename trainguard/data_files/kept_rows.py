"""Finish the rows that `clean` keeps, with the labels and column names that only the whole data can decide."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import datasets
import numpy as np

from trainguard.core.facts.base import Facts
from trainguard.core.facts.batches import TargetFacts, plain_spelling
from trainguard.core.privacy import private
from trainguard.data_files.examples import Examples
from trainguard.data_files.labels import Labels, kto_scale, label_key
from trainguard.data_files.layouts import TOKEN_COLUMNS
from trainguard.data_files.output import Row, Spool

# Columns that change how a trainer reads a row, by being there.
_READ_BY_TRAINERS = frozenset(
    {"prompt", "completion", "messages", "conversations", "chosen", "rejected", "text", "label", *TOKEN_COLUMNS}
)


class KeptRows:
    """The spooled rows that are not rejected. They can be read any number of times."""

    def __init__(
        self,
        spool: Spool,
        rejected: Collection[int],
        examples: Examples,
        labels: Labels | None,
        scanned: Sequence[Facts],
    ) -> None:
        self.rejected, self.task = rejected, examples.task
        self._spool, self._labels, self._label_column = spool, labels, examples.given_name("label")
        self._spellings = _spellings(labels)
        self._names = _free_names(spool.other_columns, spool.columns)
        self._kto_labels = _kto_labels(scanned, rejected) if self.task == "kto" else {}

    def __iter__(self) -> Iterator[tuple[int, Row, Row]]:
        """Each example, with the number of its row and the other cells."""
        for number, example, others in self._spool:
            if number not in self.rejected:
                label = {"label": self._label(example["label"])} if "label" in example else {}
                yield number, {**example, **label}, {self._names[name]: cell for name, cell in others.items()}

    def rows(self) -> Iterator[Row]:
        return ({**example, **others} for _, example, others in self)

    def features(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Those that are known. The columns of a dataset keep their `given` ones, such as images and class names."""
        known = {self._names[name]: feature for name, feature in given.items() if name in self._names}
        if self._spellings:
            known["label"] = datasets.ClassLabel(names=sorted(set(self._spellings.values())))
        elif self._labels and isinstance(classes := given.get(self._label_column or ""), datasets.ClassLabel):
            known["label"] = classes
        return known

    @property
    def changes(self) -> list[str]:
        """A line for each thing that is written differently than it was read."""
        changes = [f"the column {private(old)} is now {private(new)}" for old, new in self._names.items() if old != new]
        if respelled := {old: new for old, new in self._spellings.items() if old != new}:
            changes.append(f"labels that differ by case or spaces are joined: {private(respelled)}")
        return [*changes, "the label -1 is read as false"] if -1 in self._kto_labels else changes

    def _label(self, label: Any) -> Any:
        if self._labels is None:
            return self._kto_labels.get(label, label)
        value = self._labels.values[label_key(label)]
        return self._spellings[value] if self._spellings else value


def _free_names(others: Collection[str], own: Collection[str]) -> dict[str, str]:
    """A name for each other column that no trainer reads, and that no column has already."""
    # Beside token ids, these two only tell SFTTrainer to apply completion_mask.
    harmless = {"prompt", "completion"} if "input_ids" in own else set()
    reserved, taken = {*_READ_BY_TRAINERS, *own} - harmless, {*others, *own}
    names = {}
    for name in others:
        new = name
        while new in reserved or (new != name and new in taken):
            new = f"original_{new}"
        names[name] = new
        taken.add(new)
    return names


def _spellings(labels: Labels | None) -> dict[str, str]:
    """The commonest spelling of each class name."""
    if labels is None or labels.targets is None or not labels.names:
        return {}
    names = [labels.names[index] for index in np.argsort(-np.bincount(labels.targets.values), kind="stable")]
    commonest: dict[str, str] = {}
    return {name: commonest.setdefault(plain_spelling(name), name.strip()) for name in names}


def _kto_labels(scanned: Sequence[Facts], rejected: Collection[int]) -> dict[float, bool]:
    """What each number means. Where the user keeps rows with other numbers, all stay as they are."""
    targets = next((one for one in scanned if isinstance(one, TargetFacts)), None)
    if targets is None:
        return {}
    false, true = kto_scale(targets.values)
    kept = targets.values[~np.isin(targets.numbers, list(rejected))]
    return {false: False, true: True} if np.isin(kept, (false, true)).all() else {}
