"""The account of one run: what was found, what passed, and what could not look."""

from __future__ import annotations

import copy
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path

from trainguard.core.facts.base import Facts, Origin, Task, Unavailable
from trainguard.core.hits import Hit, choose, hit_of, with_chosen_values, without_symptoms
from trainguard.core.overview import Overview
from trainguard.core.privacy import hidden, private, revealed
from trainguard.core.registry import Check, NotApplicable, Problem, Skip, all_checks
from trainguard.core.settings.options import Options
from trainguard.findings import IGNORED, Finding, Report, Severity, Skipped

# A check's code and the split that it looked at, or did not.
_Look = tuple[str, str]


class Ledger:
    """Runs checks on facts, and remembers the outcome of each. It keeps one finding for each root cause."""

    def __init__(self, options: Options | None = None) -> None:
        self.options = options or Options()
        self.overview = Overview()
        self._hits: list[Hit] = []
        # The hits that ask for the largest minimums. Theirs count even if another finding covers them.
        self._minimums: list[Hit] = []
        self._looked: set[_Look] = set()
        self._not_applicable: set[_Look] = set()
        self._failed: set[str] = set()
        self._skipped: dict[_Look, Skipped] = {}
        # These count as skipped only while the check has not had a look at the same split.
        self._unmet_needs: dict[_Look, Skipped] = {}
        self._libraries_are_known = True
        # The codes of checks that do not exist for this kind of run. Set it before any check has run.
        self.lacks_checks: frozenset[str] = frozenset()
        self._plans: dict[tuple[object, ...], list[Check]] = {}

    @property
    def ignore(self) -> frozenset[str]:
        return self.options.ignore

    def continued(self, options: Options) -> Ledger:
        """A ledger that starts with all that this one holds, and leaves this one as it is."""
        later = copy.deepcopy(self, {id(self._plans): {}})
        later.options = options
        return later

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

    def with_set_severity(self, hit: Hit) -> Hit:
        """The same hit, with the severity that the settings give its code, if they give one."""
        severity = dict(self.options.severity).get(hit.finding.code)
        return hit if severity is None else hit.with_severity_set_to(severity)

    def is_new(self, hit: Hit) -> bool:
        return not any(known.covers(hit) for known in self._hits)

    def root_causes(self, hits: Sequence[Hit]) -> list[Hit]:
        """Those of these hits that are neither ignored, nor a symptom of another or of an accepted finding.

        An earlier finding is accepted if it is ignored, or if the settings have lowered its severity.
        """
        codes = {hit.finding.code for hit in hits}
        ignored = [known for known in self._hits if known.finding.code in self.ignore]
        lowered = [known for known in self._hits if known.lowered_from and known.finding.code not in codes]
        roots = [
            hit for hit in without_symptoms([*ignored, *lowered, *hits]) if hit.finding.code in codes - self.ignore
        ]
        return self._in_agreement(roots, self._largest_minimums(hits))

    def record(self, hits: Sequence[Hit]) -> list[Finding]:
        """Add the hits to the report. Returns the findings that it did not hold yet."""
        self._failed.update(hit.finding.code for hit in hits)  # another rank may have found them
        before, self._hits = self._hits, without_symptoms([*self._hits, *hits])
        self._minimums = self._largest_minimums(hits)
        new = [hit for hit in self._reported() if hit not in before]
        return [hit.finding for hit in self._in_agreement(new, self._minimums)]

    def withdraw(self, origin: Origin, hits: Sequence[Hit], reason: str) -> None:
        """What was read of this split is not to be trusted. Its checks count as skipped until they look again."""
        self._failed -= {hit.finding.code for hit in hits}
        for look in [look for look in self._looked if look[1] == origin.split]:
            self._looked.remove(look)
            self._unmet_needs[look] = _skipped(look[0], reason)
        self.overview.forget(origin)

    def add_rows(self, repeats: Sequence[Hit]) -> None:
        """Let the recorded finding of each of these codes name their rows too."""
        for repeat in repeats:
            self._hits = [
                known.with_rows_of(repeat) if known.finding.code == repeat.finding.code else known
                for known in self._hits
            ]

    def culprits(self, error: BaseException, hits: Sequence[Hit]) -> list[Hit]:
        """Those hits that account for a crash, as errors."""
        return [
            hit.with_finding(severity=Severity.ERROR)
            for hit in hits
            if not hit.is_eval and any(crash.matches(error) for crash in all_checks()[hit.finding.code].crashes)
        ]

    def report(self) -> Report:
        agreed = self._in_agreement(self._reported(), self._minimums)
        findings = sorted((hit.finding for hit in agreed), key=lambda found: -found.severity.weight)
        answered = self._looked | self._not_applicable
        unmet = {look: entry for look, entry in self._unmet_needs.items() if look not in answered}
        # A crash is listed even where the same check found something elsewhere.
        skipped = [
            entry
            for entry in dict.fromkeys({**unmet, **self._skipped}.values())
            if entry.code not in self.ignore and (entry.crashed or entry.code not in self._failed)
        ]
        passed = {code for code, _ in self._looked} - self._failed - self.ignore - {entry.code for entry in skipped}
        ignored = [Skipped(code, IGNORED) for code in sorted(self.ignore)]
        report = Report(tuple(findings), tuple(sorted(passed)), (*skipped, *ignored))
        report = self.overview.fill(report, self.options.settings_file)
        return report if self.options.excerpts else report.without_excerpts()

    def note_libraries(self, untested: Sequence[str], missing_names: Sequence[str]) -> None:
        """With a library that is newer or other than those tested, what the guard knows of it may be wrong."""
        self._libraries_are_known = not untested and not missing_names
        if untested:
            self.overview.lines["libraries"] = (
                f"not tested with {', '.join(untested)}: what rests on knowledge of that code is at most a warning"
            )
        if missing_names:
            self.note_gap("known-libraries", f"the installed libraries have no {', '.join(missing_names)}")

    def note_gap(self, name: str, reason: str) -> None:
        """Record that a part of the guard that is no check could not do its work."""
        self._skip((name, ""), _skipped(name, reason))

    def note_crash(self, name: str, error: Exception) -> None:
        """Record a crash in a part of the guard that is no check."""
        self._skip((name, ""), _skipped(name, crash_reason(error), crashed=True))

    def _reported(self) -> list[Hit]:
        # An ignored hit is kept, so that its symptoms stay quiet too.
        return [hit for hit in self._hits if hit.finding.code not in self.ignore]

    def _largest_minimums(self, hits: Sequence[Hit]) -> list[Hit]:
        """Of these hits and the earlier ones, those that ask for the largest minimum of a setting."""
        asking = [
            hit
            for hit in (*self._minimums, *hits)
            if hit.finding.code not in self.ignore and any(edit.is_minimum for edit in hit.finding.edits)
        ]
        return [choice.hit for choice in choose(asking).values()]

    def _in_agreement(self, hits: Sequence[Hit], minimums: Sequence[Hit]) -> list[Hit]:
        """These hits, with the one value for each setting that the whole report gives."""
        chosen = choose([*self._reported(), *hits, *minimums])
        return [with_chosen_values(hit, chosen) for hit in hits]

    def _plan(self, kind: type[Facts], task: Task, origin: Origin) -> list[Check]:
        key = (kind, task, origin.scope.is_batch, origin.is_eval)
        if key not in self._plans:
            self._plans[key] = [
                check
                for check in all_checks().values()
                if check.reads is kind and check.applies(task, origin) and check.code not in self.lacks_checks
            ]
        return self._plans[key]

    def _skip(self, look: _Look, entry: Skipped) -> None:
        """A later reason replaces an earlier one, but never hides a crash."""
        if entry.crashed or look not in self._skipped or not self._skipped[look].crashed:
            self._skipped[look] = entry

    def _skip_all(self, missing: Unavailable) -> None:
        for kind in missing.kinds:
            for check in self._plan(kind, missing.task, missing.origin):
                is_generic = missing.except_for is not None and check.applies(missing.except_for, missing.origin)
                if is_generic:
                    continue
                look = (check.code, missing.origin.split)
                entry = _skipped(check.code, missing.reason, crashed=missing.crashed)
                if check.batches and missing.batches_are_checked:
                    self._unmet_needs[look] = entry
                else:
                    self._skip(look, entry)

    def _run_one(self, check: Check, facts: Facts) -> Hit | None:
        look = (check.code, facts.origin.split)
        try:
            if reason := check.unmet_need(facts):
                self._unmet_needs[look] = _skipped(check.code, reason)
                return None
            problem = check.function(facts)
            hit = None if problem is None else self._hit_of(check, problem, facts.origin)
        except NotApplicable:
            self._not_applicable.add(look)
            return None
        except Skip as reason:
            self._skip(look, _skipped(check.code, str(reason)))
            return None
        except Exception as error:
            self._skip(look, _skipped(check.code, _crash_reason_of(check, error), crashed=True))
            return None
        self._looked.add(look)
        if hit is not None:
            self._failed.add(check.code)
        elif check.is_provisional:
            self._failed.discard(check.code)
            self._hits = [known for known in self._hits if known.finding.code != check.code]
        return hit

    def _hit_of(self, check: Check, problem: Problem, origin: Origin) -> Hit:
        hit = hit_of(check, problem, origin)
        is_in_doubt = check.assumes_library and not self._libraries_are_known
        return self.with_set_severity(hit.at_most_a_warning() if is_in_doubt else hit)


def crash_reason(error: Exception) -> str:
    return f"trainguard crashed here ({type(error).__name__}: {private(error)})"


def _crash_reason_of(check: Check, error: Exception) -> str:
    """A team's own check is theirs to fix, so they are told where it crashed."""
    if check.is_built_in:
        return crash_reason(error)
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if Path(__file__).parents[1] not in Path(frame.filename).parents]
    place = f" at {Path(theirs[0].filename).name}:{theirs[0].lineno}" if theirs else ""
    return f"your check crashed{place} ({type(error).__name__}: {private(error)})"


def _skipped(code: str, reason: str, *, crashed: bool = False) -> Skipped:
    public = hidden(reason)
    return Skipped(code, revealed(reason), crashed, "" if public == reason else public)
