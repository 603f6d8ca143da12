"""Runs checks on facts and keeps the account of one run: found, passed and skipped."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from trainguard.checks.support.registry import CHECKS, Check, NotApplicable, Problem, Skip, known_codes
from trainguard.facts.base import Facts, Origin, Task, Unavailable
from trainguard.findings import Finding, Report, Severity, Skipped
from trainguard.ledger.overview import Overview

MAX_ROWS_LISTED = 100


@dataclass(frozen=True)
class Hit:
    """A finding, and the split that it is about."""

    finding: Finding
    split: str = ""
    is_eval: bool = False

    def covers(self, other: Hit) -> bool:
        """Whether `other` would only repeat this finding, or name one of its symptoms."""
        mine, theirs = self.finding, other.finding
        if mine.severity.weight < theirs.severity.weight:
            return False
        # A fault of the train set is not reported again for the eval sets.
        same_data = self.split == other.split or not self.is_eval
        return same_data and (mine.code == theirs.code or theirs.code in CHECKS[mine.code].explains)


class Ledger:
    def __init__(self, ignore: Iterable[str] = ()) -> None:
        self.ignore = known_codes(ignore)
        self.overview = Overview()
        self._hits: list[Hit] = []
        self._ran: set[str] = set()
        self._failed: set[str] = set()
        self._skipped: dict[tuple[str, str], Skipped] = {}
        self._plans: dict[tuple[object, ...], list[Check]] = {}

    def examine(self, facts: Iterable[Facts]) -> list[Finding]:
        """Run the checks and record what they find. Returns the findings that are new."""
        return self.record(self.run(facts))

    def run(self, all_facts: Iterable[Facts]) -> list[Hit]:
        """Run the checks. Nothing is found until `record`, so that ranks can pool their hits first."""
        hits = []
        for facts in all_facts:
            if isinstance(facts, Unavailable):
                self._skip_all(facts)
                continue
            for check in self._plan(type(facts), facts.task, facts.origin):
                if hit := self._run_one(check, facts):
                    hits.append(hit)
        return hits

    def hits(self) -> list[Hit]:
        return list(self._hits)

    def is_new(self, hit: Hit) -> bool:
        return not any(known.covers(hit) for known in self._hits)

    def record(self, hits: Iterable[Hit]) -> list[Finding]:
        added = []
        for hit in hits:
            self._failed.add(hit.finding.code)  # another rank may have found it
            if self.is_new(hit):
                self._hits = [known for known in self._hits if not hit.covers(known)]
                self._hits.append(hit)
                added.append(hit)
        return [hit.finding for hit in self._reported() if any(hit is new for new in added)]

    def culprits(self, error: BaseException, hits: Sequence[Hit]) -> list[Hit]:
        """Those hits that account for a crash, as errors."""
        text = f"{type(error).__name__}: {error}"
        return [
            replace(hit, finding=replace(hit.finding, severity=Severity.ERROR))
            for hit in hits
            if (pattern := CHECKS[hit.finding.code].crashes) and pattern.search(text) and not hit.is_eval
        ]

    def explain(self, error: BaseException, hits: Sequence[Hit]) -> list[Finding]:
        """Record what accounts for a crash, and return it or its root cause."""
        self.record(culprits := self.culprits(error, hits))
        return [hit.finding for hit in self._reported() if any(hit.covers(culprit) for culprit in culprits)]

    def report(self) -> Report:
        findings = sorted((hit.finding for hit in self._reported()), key=lambda found: -found.severity.weight)
        ignored = [Skipped(code, "ignored on request") for code in sorted(self.ignore)]
        skipped = [entry for entry in self._skipped.values() if entry.code not in self.ignore | self._failed]
        passed = self._ran - self._failed - self.ignore - {entry.code for entry in skipped}
        return self.overview.fill(Report(tuple(findings), tuple(sorted(passed)), (*skipped, *ignored)))

    def note_crash(self, name: str, error: Exception) -> None:
        """Record a crash in a part of the guard that is no check."""
        self._skipped[name, ""] = Skipped(name, crash_reason(error), crashed=True)

    def _reported(self) -> list[Hit]:
        # An ignored hit is kept, so that its symptoms stay quiet too.
        return [hit for hit in self._hits if hit.finding.code not in self.ignore]

    def _plan(self, kind: type[Facts], task: Task, origin: Origin) -> list[Check]:
        key = (kind, task, origin.scope.is_batch, origin.is_eval)
        if key not in self._plans:
            self._plans[key] = [one for one in CHECKS.values() if one.reads is kind and one.applies(task, origin)]
        return self._plans[key]

    def _skip_all(self, missing: Unavailable) -> None:
        for kind in missing.kinds:
            for check in self._plan(kind, missing.task, missing.origin):
                is_generic = missing.except_for is not None and check.applies(missing.except_for, missing.origin)
                if is_generic or (check.batches and missing.batches_are_checked):
                    continue
                self._skipped[check.code, missing.origin.split] = Skipped(check.code, missing.reason, missing.crashed)

    def _run_one(self, check: Check, facts: Facts) -> Hit | None:
        try:
            problem = check.function(facts)
            hit = None if problem is None else _hit(check, problem, facts.origin)
        except NotApplicable:
            return None
        except Exception as error:
            crashed = not isinstance(error, Skip)
            reason = crash_reason(error) if crashed else str(error)
            self._skipped[check.code, facts.origin.split] = Skipped(check.code, reason, crashed)
            return None
        (self._ran if hit is None else self._failed).add(check.code)
        return hit


def crash_reason(error: Exception) -> str:
    return f"trainguard crashed here ({type(error).__name__}: {error})"


def _hit(check: Check, problem: Problem, origin: Origin) -> Hit:
    severity = Severity(problem.severity or check.severity)
    if severity is Severity.ERROR and not origin.is_used:
        severity = Severity.WARNING
    rows = tuple(dict.fromkeys(int(row) for row in problem.rows[:MAX_ROWS_LISTED]))
    finding = Finding(
        code=check.code,
        severity=severity,
        message=problem.message,
        evidence=problem.evidence,
        cause=problem.cause,
        fix=problem.fix,
        rows=rows,
        where=str(origin),
        places=tuple(map(origin.name_row, rows)),
        excerpts=tuple(problem.excerpts),
        edits=tuple(problem.edits),
    )
    return Hit(finding, origin.split, origin.is_eval)
