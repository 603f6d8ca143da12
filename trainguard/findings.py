"""What was found: findings with their fixes, the report that holds them, and the error that carries it."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path
from typing import Any

from trainguard.scorecard import Scorecard

# The reason that a report gives for a check that the user left out.
IGNORED = "ignored on request"
# The reasons for which there was nothing to look at yet. Like that one, they are no gap in what was checked.
TOO_FEW_STEPS = "the run took too few steps to tell"
TOO_FEW_ROWS = "there are too few rows to tell"
TOO_FEW_EVALUATIONS = "there were too few evaluations to tell"
NO_EVALUATION_YET = "it needs an evaluation, and there has been none"


@dataclass(frozen=True)
class Edit:
    """Set `setting` to `value`, as in `Edit("max_length", 212)`. The value is plain data that JSON can hold."""

    setting: str
    value: Any = field(hash=False)
    # Whether a larger value would do as well.
    is_minimum: bool = field(default=False, compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.setting}={self.value!r}"


class Coverage(str, Enum):
    """How much of what applies to a run was looked at."""

    NOTHING = "nothing checked"
    PARTIAL = "partly checked"
    FULL = "fully checked"

    def __str__(self) -> str:
        return self.value


class Severity(str, Enum):
    """Error: certainly broken or useless. Warning: very probably unintended. Info: normal in real data."""

    ERROR = "error"
    WARNING = "warning"
    INFO = "info"

    def __str__(self) -> str:
        return self.value

    @property
    def weight(self) -> int:
        return ("info", "warning", "error").index(self.value)


@dataclass(frozen=True)
class Span:
    """A run of text with one role: "trained", "masked", "padded", "truncated" or "plain"."""

    text: str
    role: str = "plain"


@dataclass(frozen=True)
class Excerpt:
    """A piece of the user's data. Rows appear nowhere else in a report, so that they can be left out."""

    label: str
    spans: tuple[Span, ...]
    note: str = ""

    def __str__(self) -> str:
        from trainguard.report.text import excerpt_text

        return f"{self.label}  {excerpt_text(self, keep_lines=True)}"

    def _repr_html_(self) -> str:
        from trainguard.report.html import excerpt_html

        return excerpt_html(self)


@dataclass(frozen=True)
class Finding:
    """One root cause, with its evidence and the way out."""

    code: str
    severity: Severity
    message: str
    evidence: str = ""
    cause: str = ""
    fix: str = ""
    # Every row that it is about, and the first 100,000 of them by name. Printed and saved reports show fewer.
    rows: tuple[int, ...] = ()
    where: str = ""
    places: tuple[str, ...] = ()
    excerpts: tuple[Excerpt, ...] = ()
    # False for a checked computation, which has no result to give however the finding is meant.
    can_be_ignored: bool = True
    # The fix as data, where new values for some settings are all that it takes.
    edits: tuple[Edit, ...] = ()
    # For each of the texts above that names some of the user's data: the field, and its text without that.
    public_texts: tuple[tuple[str, str], ...] = ()
    # Whether `guard_loop` found it, whose user has no callback to pass `ignore` to.
    in_own_loop: bool = False

    def without_excerpts(self) -> Finding:
        """The same finding with none of the user's data in it."""
        texts: dict[str, Any] = dict(self.public_texts)
        return replace(self, excerpts=(), public_texts=(), **texts)

    def __str__(self) -> str:
        from trainguard.report.text import finding_lines, plain

        return plain(finding_lines(self))


@dataclass(frozen=True)
class Skipped:
    """A check that could not run, could not see everything, or crashed."""

    code: str
    reason: str
    crashed: bool = False
    # The reason without the user's data, if it names any.
    public_reason: str = ""

    @property
    def is_gap(self) -> bool:
        """Whether there was something to look at that the user wants checked."""
        return self.reason not in (IGNORED, TOO_FEW_STEPS, TOO_FEW_ROWS, TOO_FEW_EVALUATIONS, NO_EVALUATION_YET)

    def without_excerpts(self) -> Skipped:
        return Skipped(self.code, self.public_reason or self.reason, self.crashed)

    def __str__(self) -> str:
        return f"{self.code}: {self.reason}"


@dataclass(frozen=True)
class Chart:
    """Figures to draw as "bars" or a "line". `mark` is an x value to point out, such as a limit or a stop."""

    title: str
    kind: str
    x: tuple[float, ...]
    y: tuple[float, ...]
    x_names: tuple[str, ...] = ()
    mark: float | None = None
    mark_name: str = ""
    x_label: str = ""
    y_label: str = ""


@dataclass(frozen=True)
class RunRecord:
    """Which run a report is about, and how far it got. Times are in ISO 8601, with their zone."""

    started: str
    updated: str
    # "running", "finished", "stopped" (by the guard), "crashed" or "interrupted". A killed run stays "running".
    outcome: str = "running"
    # The type of the exception, after a crash or an interruption.
    error: str = ""
    # The last step that was completed.
    step: int = 0
    trainer: str = ""
    model: str = ""
    versions: Mapping[str, str] = field(default_factory=dict)
    # The trainer's main settings; and the guard's options, under their names in a settings file.
    settings: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    # A fingerprint for each dataset.
    data: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, repr=False)
class Report:
    """Everything that was checked, most severe finding first."""

    findings: tuple[Finding, ...] = ()
    passed: tuple[str, ...] = ()
    skipped: tuple[Skipped, ...] = ()
    summary: tuple[str, ...] = ()
    figures: Mapping[str, float] = field(default_factory=dict)
    charts: tuple[Chart, ...] = ()
    preview: tuple[Excerpt, ...] = ()
    # The summary without the user's data, if it names any.
    public_summary: tuple[str, ...] = ()
    # None unless it is the report of a training run.
    run: RunRecord | None = None
    # None until a run has taken a step.
    scorecard: Scorecard | None = None
    # The line of the summary that says which checkpoint to keep.
    keep: str = ""
    # The command that compares a saved model with this run, once the run has left a fingerprint.
    verify_command: str = ""

    @property
    def errors(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.severity is Severity.ERROR)

    @property
    def warnings(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.severity is Severity.WARNING)

    @property
    def ok(self) -> bool:
        """Whether no error was found. `coverage` says how much that means."""
        return not self.errors

    @property
    def crashed(self) -> tuple[str, ...]:
        """The names of the checks, and of the other parts of the guard, that crashed."""
        return tuple(dict.fromkeys(entry.code for entry in self.skipped if entry.crashed))

    @property
    def coverage(self) -> Coverage:
        """A check that could not look, or crashed, leaves a gap. One that is ignored, or needs more steps, does not."""
        if not self.passed and not self.findings:
            return Coverage.NOTHING
        return Coverage.PARTIAL if any(entry.is_gap for entry in self.skipped) else Coverage.FULL

    def raise_for_errors(self) -> None:
        if self.errors:
            raise TrainGuardError(self.errors, self)

    def without_excerpts(self) -> Report:
        """The same report with none of the user's data in it."""
        findings = tuple(finding.without_excerpts() for finding in self.findings)
        skipped = tuple(dict.fromkeys(entry.without_excerpts() for entry in self.skipped))
        summary = self.public_summary or self.summary
        card = self.scorecard and self.scorecard.without_excerpts()
        return replace(
            self, findings=findings, skipped=skipped, preview=(), summary=summary, public_summary=(), scorecard=card
        )

    def to_dict(self) -> dict[str, Any]:
        from trainguard.report.json import report_to_dict

        return report_to_dict(self)

    def to_html(self) -> str:
        """One self-contained page."""
        from trainguard.report.html import report_html

        return report_html(self, whole_page=True)

    @staticmethod
    def from_dict(saved: Mapping[str, Any]) -> Report:
        from trainguard.report.json import report_from_dict

        return report_from_dict(saved)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Report:
        """Open a report that a run, a stop or `--json` saved."""
        return Report.from_dict(json.loads(Path(path).read_bytes()))

    def __str__(self) -> str:
        from trainguard.report.text import plain, report_lines

        return plain(report_lines(self))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from trainguard.report.html import report_html

        return report_html(self, whole_page=False)


class TrainGuardError(Exception):
    """The run cannot go on. `findings` stopped it; `report` holds all else that was checked.

    It is not a RuntimeError or a ValueError, which retry loops such as `auto_find_batch_size` catch.
    """

    def __init__(
        self,
        findings: Iterable[Finding] | str,
        report: Report | None = None,
        checkpoint: str | None = None,
        notes: Iterable[str] = (),
    ) -> None:
        if isinstance(findings, str):
            # DataParallel and a loader's workers raise an exception again as type(error)(its traceback).
            headlines = re.findall(r"^(error|warning)\[(\S+)\]: (.*)", findings, re.MULTILINE)
            notes = (*findings.splitlines(), *notes)
            findings = [Finding(code, Severity(level), text, can_be_ignored=False) for level, code, text in headlines]
        self.findings = tuple(findings)
        self.report = Report(self.findings) if report is None else report
        self.checkpoint = checkpoint
        self.notes = tuple(notes)
        # Pickle calls the class with these. super().__init__ would reach TemplateError's in RefusedChats.
        self.args = (self.findings, self.report, checkpoint, self.notes)

    def with_note(self, note: str) -> TrainGuardError:
        return TrainGuardError(self.findings, self.report, self.checkpoint, (*self.notes, note))

    def without_excerpts(self) -> TrainGuardError:
        findings = (finding.without_excerpts() for finding in self.findings)
        return TrainGuardError(findings, self.report.without_excerpts(), self.checkpoint, self.notes)

    def __str__(self) -> str:
        from trainguard.report.text import error_lines, plain

        return plain(error_lines(self))

    def _render_traceback_(self) -> list[str]:
        """What IPython shows in place of its traceback, whose frames would push the finding out of the cell."""
        from trainguard.report.notebook import stop_lines

        return stop_lines(self)
