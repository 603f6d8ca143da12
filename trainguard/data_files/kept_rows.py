"""Decide which rows `clean` rejects, and give the others the labels and column names that the whole data decides."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import datasets
import numpy as np

from trainguard.core.facts.base import Facts, Task
from trainguard.core.facts.batches import TargetFacts, plain_spelling
from trainguard.core.facts.preference import PairFacts
from trainguard.core.facts.raw import Flaw, FlawFacts
from trainguard.core.facts.rows import DroppedFacts, RowFacts
from trainguard.core.privacy import private
from trainguard.data_files.data_file import DataFile
from trainguard.data_files.labels import Labels, kto_scale, label_key
from trainguard.data_files.layouts import TOKEN_COLUMNS
from trainguard.data_files.output import Row, Spool

# A row's number, the code of a check, and the reason.
_Rejected = tuple[int, str, str]

_REASONS = {
    Flaw.ROLE_SKIPPED: "the chat template leaves out the role {}",
    Flaw.ROLE_UNKNOWN: "a turn has the unknown role {}",
    Flaw.NO_ANSWER: "there is no assistant turn in {}",
    Flaw.EMPTY: "a text in {} is blank",
    Flaw.MARKUP: "a message holds the chat markup {}",
}
# Columns that change how a trainer reads a row, by being there.
_READ_BY_TRAINERS = frozenset(
    {"prompt", "completion", "messages", "conversations", "chosen", "rejected", "text", "label", *TOKEN_COLUMNS}
)


def find_rejections(file: DataFile, ignore: Collection[str]) -> dict[int, tuple[str, str]]:
    """By row: the code and the reason. What is wrong with a row as it was written comes before what follows from it."""
    found = {number: (reason.code, str(reason)) for number, reason in file.intake.refused.items()}
    for facts in file.facts:
        for number, code, reason in _rejected_by(facts):
            if code not in ignore:
                found.setdefault(int(number), (code, reason))
    return dict(sorted(found.items()))


def _rejected_by(facts: Facts) -> Iterator[_Rejected]:
    if isinstance(facts, FlawFacts):
        for flaw, rows in facts.flaws.items():
            for number, detail in rows.items():
                yield number, flaw.value, _REASONS[flaw].format(private(repr(detail)))
    elif isinstance(facts, RowFacts) and facts.has_labels:
        yield from _without_targets(facts)
    elif isinstance(facts, PairFacts):
        yield from _without_a_preference(facts)
    elif isinstance(facts, DroppedFacts):
        for number in facts.numbers:
            yield number, "rows-dropped", f"the pair is longer than max_length={facts.truncation.max_length}"
    elif isinstance(facts, TargetFacts) and facts.task is Task.KTO:
        for number in facts.numbers[~np.isin(facts.values, kto_scale(facts.values))]:
            yield number, "kto-labels-not-boolean", "the label is neither true nor false"


def _without_targets(rows: RowFacts) -> Iterator[_Rejected]:
    limit = rows.truncation.max_length
    for index in np.flatnonzero(~rows.has_answer):
        if rows.counts.length[index] == limit:
            yield rows.numbers[index], "answers-truncated-away", f"no answer token is left within max_length={limit}"
        else:
            yield rows.numbers[index], "no-supervised-tokens", "it has no token to learn from"


def _without_a_preference(pairs: PairFacts) -> Iterator[_Rejected]:
    same = np.flatnonzero(pairs.chosen.detail.row_hash == pairs.rejected.detail.row_hash)
    differs = pairs.read_differs_in_full(same) if len(same) else None
    for place, number in enumerate(pairs.chosen.numbers[same]):
        if differs is not None and differs[place]:
            yield number, "pairs-identical-after-truncation", "chosen and rejected differ only past max_length"
        else:
            yield number, "pairs-identical", "chosen and rejected are the same"


class KeptRows:
    """The spooled rows that are not rejected. They can be read any number of times."""

    def __init__(self, spool: Spool, rejected: Collection[int], file: DataFile) -> None:
        self.rejected, self._spool = rejected, spool
        self._labels, self._label_column = file.labels, file.examples.given_name("label")
        self._spellings = _spellings(file.labels)
        self._names = _free_names(spool.other_columns, spool.columns)
        self._kto_labels = _kto_labels(file.facts, rejected) if file.examples.task == "kto" else {}

    def __iter__(self) -> Iterator[tuple[int, Row, Row]]:
        """Each example, with the number of its row and the other cells."""
        for number, example, others in self._spool:
            if number not in self.rejected:
                label = {"label": self._label(example["label"])} if "label" in example else {}
                yield number, {**example, **label}, {self._names[name]: cell for name, cell in others.items()}

    def rows(self) -> Iterator[Row]:
        return ({**example, **others} for _, example, others in self)

    def features(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The known features. The columns of a dataset keep their `given` ones, such as images and class names."""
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
    targets = next((facts for facts in scanned if isinstance(facts, TargetFacts)), None)
    if targets is None:
        return {}
    false, true = kto_scale(targets.values)
    kept = targets.values[~np.isin(targets.numbers, list(rejected))]
    return {false: False, true: True} if np.isin(kept, (false, true)).all() else {}
