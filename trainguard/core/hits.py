"""A hit is one finding of one check at one moment.

The report keeps one for each root cause, and its findings give one value for each setting.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trainguard.core.facts.base import Origin, Scope
from trainguard.core.privacy import hidden, revealed
from trainguard.core.registry import Check, Problem, all_checks
from trainguard.findings import Edit, Finding, Severity

# Naming a row takes ten times the time and memory that its number does.
_MAX_ROWS_NAMED = 100_000


@dataclass(frozen=True, eq=False)
class Hit:
    """A finding, and the data that it is about."""

    finding: Finding
    split: str = ""
    is_eval: bool = False
    scope: Scope = Scope.WHOLE
    # Whether it is at most a warning unless all ranks find it.
    needs_every_rank: bool = False
    outlasts_step: bool = False
    # The check's own severity, where the settings have set a lower one. Its symptoms are no news all the same.
    lowered_from: Severity | None = None

    def covers(self, other: Hit) -> bool:
        """Whether `other` would only repeat this finding, or name one of its symptoms."""
        mine, theirs = self.finding, other.finding
        if (self.lowered_from or mine.severity).weight < theirs.severity.weight:
            return False
        # A fault of the train set is not reported again for the eval sets.
        same_data = self.split == other.split or not self.is_eval
        checks = all_checks()
        if mine.code in checks[theirs.code].symptom_of:
            return True
        return same_data and (mine.code == theirs.code or theirs.code in checks[mine.code].explains)

    @property
    def spoils_only_this_step(self) -> bool:
        """Whether the run would be sound without the optimizer step in progress."""
        is_training_batch = self.scope.is_batch and not self.is_eval
        return not self.outlasts_step and (is_training_batch or all_checks()[self.finding.code].spoils_step)

    def with_finding(self, **changes: Any) -> Hit:
        return replace(self, finding=replace(self.finding, **changes))

    def at_most_a_warning(self) -> Hit:
        return self.with_finding(severity=Severity.WARNING) if self.finding.severity is Severity.ERROR else self

    def with_severity_set_to(self, severity: Severity) -> Hit:
        own = self.finding.severity
        return replace(self.with_finding(severity=severity), lowered_from=own if own.weight > severity.weight else None)

    def with_rows_of(self, other: Hit) -> Hit:
        """The same hit with the other's rows added. Places in a batch mean nothing outside it, and are not added."""
        mine, theirs = self.finding, other.finding
        added = [
            (row, place)
            for row, place in zip(theirs.rows, theirs.places, strict=False)
            if row not in mine.rows and not place.startswith("batch")
        ]
        return self.with_finding(
            rows=(*mine.rows, *(row for row, _ in added)), places=(*mine.places, *(place for _, place in added))
        )

    def located(self, place: str) -> Hit:
        """The same hit, with more said about where it is."""
        return self.with_finding(where=", ".join(part for part in (self.finding.where, place) if part))


def hit_of(check: Check, problem: Problem, origin: Origin) -> Hit:
    severity = Severity(problem.severity or check.severity)
    if severity is Severity.ERROR and not origin.is_used:
        severity = Severity.WARNING
    rows = tuple(dict.fromkeys(np.asarray(problem.rows, np.int64).tolist()))
    texts = {"message": problem.message, "evidence": problem.evidence, "cause": problem.cause, "fix": problem.fix}
    finding = Finding(
        code=check.code,
        severity=severity,
        message=revealed(problem.message),
        evidence=revealed(problem.evidence),
        cause=revealed(problem.cause),
        fix=revealed(problem.fix),
        rows=rows,
        where=_where(origin, len(rows)),
        places=tuple(map(origin.name_row, rows[:_MAX_ROWS_NAMED])),
        excerpts=tuple(problem.excerpts),
        can_be_ignored=not check.is_never_meant,
        edits=tuple(problem.edits),
        public_texts=tuple((name, hidden(text)) for name, text in texts.items() if hidden(text) != text),
    )
    return Hit(finding, origin.split, origin.is_eval, origin.scope, outlasts_step=problem.outlasts_step)


def _where(origin: Origin, rows_named: int) -> str:
    """An origin says that all rows were read. Beside a finding about a few, that would read as if all were at fault."""

    def reworded(read: re.Match[str]) -> str:
        return read[0] if read[1] == f"{rows_named:,}" else f"among {read[1]} rows"

    return str(replace(origin, detail=re.sub(r"^all ([\d,]+) rows", reworded, origin.detail)))


def without_symptoms(hits: Iterable[Hit]) -> list[Hit]:
    """The hits that no other covers. Of two that cover each other, the earlier stays."""
    kept: list[Hit] = []
    for hit in hits:
        if not any(known.covers(hit) for known in kept):
            kept = [known for known in kept if not hit.covers(known)]
            kept.append(hit)
    return kept


@dataclass(frozen=True)
class _Choice:
    """The value that a report gives for a setting, and the hit that asked for it."""

    edit: Edit
    hit: Hit


def choose(hits: Iterable[Hit]) -> dict[str, _Choice]:
    """Of minimums the largest is chosen, which meets them all. Otherwise the most severe finding decides."""
    chosen: dict[str, _Choice] = {}
    for hit in sorted(hits, key=lambda hit: -hit.finding.severity.weight):
        for edit in hit.finding.edits:
            known = chosen.get(name := _full_name(hit, edit))
            if known is None or _exceeds(edit, known.edit):
                chosen[name] = _Choice(edit, hit)
    return chosen


def with_chosen_values(hit: Hit, chosen: Mapping[str, _Choice]) -> Hit:
    for edit in hit.finding.edits:
        choice = chosen.get(_full_name(hit, edit))
        if choice is not None and choice.edit != edit:
            hit = _with_value(hit, edit, choice)
    return hit


def _full_name(hit: Hit, edit: Edit) -> str:
    """The setting as the fix writes it, since model.generation_config.max_length is not the trainer's max_length."""
    written = re.search(rf"[\w.]*\b{re.escape(edit.setting)}(?==)", hit.finding.fix)
    return written[0] if written else edit.setting


def _exceeds(edit: Edit, other: Edit) -> bool:
    are_numbers = isinstance(edit.value, int) and isinstance(other.value, int)
    return (edit.is_minimum or other.is_minimum) and are_numbers and edit.value > other.value


def _with_value(hit: Hit, old: Edit, choice: _Choice) -> Hit:
    mine, theirs = hit.finding, choice.hit.finding
    texts = dict(mine.public_texts)
    reason = f"{choice.hit.split} needs" if choice.hit.split not in ("", hit.split) else f"{theirs.code} asks for"
    note = f" ({reason} that value)"
    if old.is_minimum and choice.edit.is_minimum and len(mine.edits) == len(theirs.edits) == 1 and not texts:
        # The other fix says what comes with the larger value, such as passing the model's positions.
        fix, public_fix = theirs.fix + note, theirs.without_excerpts().fix + note
    elif str(old) in mine.fix:
        fix, public_fix = (
            text.replace(str(old), str(choice.edit)) + note for text in (mine.fix, mine.without_excerpts().fix)
        )
    else:
        others = [str(edit) for edit in mine.edits if edit != old]
        fix = public_fix = "set " + " and ".join([*others, str(choice.edit)]) + note
    texts["fix"] = public_fix
    if public_fix == fix:
        del texts["fix"]
    edits = tuple(choice.edit if edit == old else edit for edit in mine.edits)
    return hit.with_finding(fix=fix, edits=edits, public_texts=tuple(texts.items()))
