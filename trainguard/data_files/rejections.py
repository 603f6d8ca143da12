"""Decide which raw rows cannot be trained on, each for one reason."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from trainguard.core.facts.base import Facts, Task
from trainguard.core.facts.batches import TargetFacts
from trainguard.core.facts.preference import PairFacts
from trainguard.core.facts.raw import CutAnswerFacts, Flaw, FlawFacts
from trainguard.core.facts.rows import DroppedFacts, RowFacts
from trainguard.core.privacy import private
from trainguard.data_files.intake import Intake
from trainguard.data_files.labels import kto_scale

# A row's number, the code of a check, and the reason.
_Rejected = tuple[int, str, str]

_NO_ANSWER_LEFT = "no answer token is left within max_length={}"
_REASONS = {
    Flaw.ROLE_SKIPPED: "the chat template leaves out the role {}",
    Flaw.ROLE_UNKNOWN: "a turn has the unknown role {}",
    Flaw.NO_ANSWER: "there is no assistant turn in {}",
    Flaw.EMPTY: "a text in {} is blank",
    Flaw.MARKUP: "a message holds the chat markup {}",
}


def find_rejections(intake: Intake, scanned: Sequence[Facts], ignore: Collection[str]) -> dict[int, tuple[str, str]]:
    """By row: the code and the reason. What is wrong with a row as it was written comes before what follows from it."""
    found = {number: (reason.code, str(reason)) for number, reason in intake.refused.items()}
    for facts in scanned:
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
    elif isinstance(facts, CutAnswerFacts):
        for number in facts.rows.numbers[facts.cut]:
            yield number, "answers-truncated-away", _NO_ANSWER_LEFT.format(facts.rows.truncation.max_length)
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
    for index in np.flatnonzero(rows.counts.supervised == 0):
        if rows.counts.length[index] == limit:
            yield rows.numbers[index], "answers-truncated-away", _NO_ANSWER_LEFT.format(limit)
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
