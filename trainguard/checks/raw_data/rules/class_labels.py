"""Labels that are spelled in two ways, or that contradict each other."""

from __future__ import annotations

import difflib
from collections import defaultdict

import numpy as np

from trainguard.core.excerpts import row_excerpt
from trainguard.core.facts.base import Array
from trainguard.core.facts.batches import LabeledFacts, plain_spelling
from trainguard.core.privacy import private
from trainguard.core.registry import NotApplicable, Problem, check
from trainguard.core.wording import listed, of_all, warning_by_share
from trainguard.findings import Severity

# A typo is rare beside the class that was meant, and nearly all of its letters agree.
_MAX_TYPOS = 0.05
_MIN_LIKENESS = 0.85
_MAX_CLASSES_COMPARED = 500


def _sizes(facts: LabeledFacts) -> Array:
    if not facts.names:
        raise NotApplicable
    return np.bincount(facts.classes[facts.classes >= 0], minlength=len(facts.names))


def _misspelled(facts: LabeledFacts, meant: dict[int, int], cause: str, severity: Severity | None = None) -> Problem:
    found = np.flatnonzero(np.isin(facts.classes, list(meant)))
    renames = {facts.names[wrong]: facts.names[right] for wrong, right in meant.items()}
    fix = f"before the labels are numbered, replace them by this mapping: {private(renames)}"
    if severity is Severity.INFO:
        fix = "read these rows, and correct the label where it is a typo; a rare class can have a similar name"
    return Problem(
        f"one class is spelled in two ways, and {of_all(len(found), len(facts.rows))} would be a class of their own",
        cause,
        fix,
        evidence=private(listed(f"{wrong!r} beside {right!r}" for wrong, right in renames.items())),
        rows=facts.rows.numbers[found],
        severity=severity,
    )


@check("class-spelt-twice", Severity.WARNING, explains=["text-under-two-labels"], eval_sets=True)
def class_spelt_twice(facts: LabeledFacts) -> Problem | None:
    """Labels differ only by case or spaces, so that one class becomes two.

    The names come from the data, its `ClassLabel` or the model's `id2label`. Names of one letter may differ by case on
    purpose, and are left alone. A name that is nearly another's, and has under 5% as many rows, gives info.
    """
    sizes = _sizes(facts)
    by_spelling: dict[str, list[int]] = defaultdict(list)
    for number in np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)].tolist():
        if facts.names[number].strip():
            by_spelling[plain_spelling(facts.names[number])].append(number)
    if meant := {other: group[0] for group in by_spelling.values() for other in group[1:]}:
        return _misspelled(facts, meant, "the labels differ only by case or spaces")
    names = list(by_spelling)[:_MAX_CLASSES_COMPARED]
    for name in (name for name in names if name.isalpha()):
        (rare,) = by_spelling[name]
        common = [other for other in names if sizes[rare] <= _MAX_TYPOS * sizes[by_spelling[other][0]]]
        for near in difflib.get_close_matches(name, common, 1, _MIN_LIKENESS):
            meant[rare] = by_spelling[near][0]
    return _misspelled(facts, meant, "the rarer one looks like a typo", Severity.INFO) if meant else None


@check("class-blank", Severity.WARNING, eval_sets=True)
def class_blank(facts: LabeledFacts) -> Problem | None:
    """A blank label was numbered as a class of its own."""
    blank = [number for number in np.flatnonzero(_sizes(facts)) if not facts.names[number].strip()]
    if not len(found := np.flatnonzero(np.isin(facts.classes, blank))):
        return None
    return Problem(
        f"the label is blank in {of_all(len(found), len(facts.rows))}",
        "these rows were never labeled, and the model would learn that as a class",
        "label these rows, or drop them before the labels are numbered",
        rows=facts.rows.numbers[found],
    )


@check("eval-class-not-in-train", Severity.WARNING, eval_sets=True)
def eval_class_not_in_train(facts: LabeledFacts) -> Problem | None:
    """An eval file has labels that the train file lacks, so the model can never predict them.

    A warning from 25% of the eval rows and at least 4, or all; info below that, since rare classes fall on one side.
    """
    if not facts.names or not facts.train_names:
        raise NotApplicable
    trained = set(facts.train_names)
    unseen = [number for number, name in enumerate(facts.names) if name not in trained]
    if not len(found := np.flatnonzero(np.isin(facts.classes, unseen))):
        return None
    return Problem(
        f"{of_all(len(found), len(facts.rows))} have a label that is not in the train set",
        "the two files name their classes differently, or were split while sorted by class",
        "give each class one name in both files, and shuffle the rows before they are split",
        evidence=private(
            f"{listed(repr(facts.names[number]) for number in unseen)}; "
            f"the train set has {listed(map(repr, facts.train_names))}"
        ),
        rows=facts.rows.numbers[found],
        severity=warning_by_share(len(found), len(facts.rows), 0.25),
    )


@check("text-under-two-labels", Severity.WARNING)
def text_under_two_labels(facts: LabeledFacts) -> Problem | None:
    """The same text has different labels in different rows.

    Texts are compared by their tokens. A warning from 25% of the rows and at least 4; info below that, since raters
    disagree. It is info too for a model with its own code, which may read more than the tokens.
    """
    rows, labeled = facts.rows, np.flatnonzero(facts.classes >= 0)
    order = labeled[np.argsort(rows.detail.row_hash[labeled])]
    hashes, classes = rows.detail.row_hash[order], facts.classes[order]
    disputed = hashes[1:][(hashes[1:] == hashes[:-1]) & (classes[1:] != classes[:-1])]
    if not len(found := np.sort(order[np.isin(hashes, disputed)])):
        return None
    cause = "the text was labeled twice in different ways, or a row for each of its labels was written"
    if len(set(rows.counts.length[found].tolist())) == 1 < len(set(rows.counts.length.tolist())) and len(found) > 2:
        cause = f"these rows are all {rows.counts.length[found[0]]:,} tokens long, and may differ past a truncation"
    has_own_code = rows.model.custom_inputs or rows.model.custom_loss
    return Problem(
        f"{of_all(len(found), len(rows))} have a text that also has another label",
        cause,
        "keep one label for each text; if a text may have several, train with multi-label targets",
        rows=rows.numbers[found],
        excerpts=[row_excerpt(rows, found[0])],
        severity=Severity.INFO if has_own_code else warning_by_share(len(found), len(rows), 0.25),
    )
