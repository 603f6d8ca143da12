"""Reports as lines of styled text, which `plain` flattens and the terminal colors."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from trainguard.findings import (
    IGNORED,
    Coverage,
    Excerpt,
    Finding,
    Report,
    RunRecord,
    Severity,
    Skipped,
    TrainGuardError,
)
from trainguard.scorecard import Outcome

Piece = tuple[str, str]  # (text, style)
Line = list[Piece]

# Control codes move the cursor, and the direction overrides reorder the text around them.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_BRACKETS = {"trained": ("⟦", "⟧"), "padded": ("⟨padding: ", "⟩"), "truncated": ("⟨cut off: ", "⟩")}
_PLACES_SHOWN = 8
_NAMES_SHOWN = 8
LEGEND = "⟦trained⟧  masked  ⟨padding: …⟩  ⟨cut off: …⟩"


def printable(text: str, keep_lines: bool = False) -> str:
    def escape(match: re.Match[str]) -> str:
        shown = match.group().encode("unicode_escape").decode()
        return shown + "\n" if keep_lines and match.group() == "\n" else shown

    return _UNSAFE.sub(escape, text)


def plain(lines: Iterable[Line]) -> str:
    return "\n".join("".join(text for text, _ in line) for line in lines)


def excerpt_line(excerpt: Excerpt, keep_lines: bool = False) -> Line:
    line: Line = []
    for span in excerpt.spans:
        before, after = _BRACKETS.get(span.role, ("", ""))
        line.append((before + printable(span.text, keep_lines=keep_lines) + after, span.role))
    return [*line, (f"  ({printable(excerpt.note)})", "note")] if excerpt.note else line


def excerpt_text(excerpt: Excerpt, keep_lines: bool = False) -> str:
    return plain([excerpt_line(excerpt, keep_lines=keep_lines)])


def places_text(finding: Finding) -> str:
    more = ", …" if len(finding.places) > _PLACES_SHOWN else ""
    return ", ".join(finding.places[:_PLACES_SHOWN]) + more


def _headline(finding: Finding) -> Line:
    severity = str(finding.severity)
    return [(f"{severity}[{finding.code}]", severity), (f": {printable(finding.message)}", "headline")]


def finding_lines(finding: Finding, opt_out: str = "") -> list[Line]:
    def field(name: str, value: str) -> list[Line]:
        return [[(f"  {name:<9} ", "label"), (printable(value), "plain")]] if value else []

    lines = [_headline(finding)]
    lines += field("where", finding.where) + field("evidence", finding.evidence) + field("at", places_text(finding))
    lines += [[(f"  {printable(shown.label):<9} ", "label"), *excerpt_line(shown)] for shown in finding.excerpts]
    lines += field("cause", finding.cause) + field("fix", finding.fix)
    if finding.can_be_ignored and finding.severity is not Severity.INFO:
        lines += field("intended?", opt_out.format(finding.code) or f'{guard_call(finding)}ignore=["{finding.code}"])')
    return lines


def verdict(report: Report) -> str:
    return "; ".join(verdict_parts(report))


def verdict_parts(report: Report) -> list[str]:
    """What the run learned, what was found, and what was not looked at. Errors come first."""
    counts = [(len(report.errors), "error"), (len(report.warnings), "warning")]
    found = " and ".join(_counted(count, name) for count, name in counts if count)
    ignored = {entry.code for entry in report.skipped if entry.reason == IGNORED}
    skipped = {entry.code for entry in report.skipped if entry.is_gap} - set(report.crashed)
    tally = [f"{_counted(len(report.passed), 'check')} passed"]
    if skipped:
        tally.append(f"{len(skipped)} skipped")
    if ignored:
        tally.append(f"{len(ignored)} ignored")

    card = report.scorecard
    parts = [f"{found} found"] if found else []
    if card is not None and not (report.errors and card.outcome is Outcome.TOO_SHORT):
        parts.insert(1 if report.errors else 0, str(card))
    if report.coverage is Coverage.NOTHING:
        parts.append("nothing was checked")
    elif report.coverage is Coverage.PARTIAL:
        parts.append(f"partly checked: {', '.join(tally)}")
    elif verdict_style(report) == "ok":
        parts += ["no problem found", ", ".join(tally)]
    else:
        parts.append(", ".join(tally))
    if report.crashed:
        parts.append(f"crashed: {some_of(report.crashed)}")
    return parts


def some_of(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def verdict_style(report: Report) -> str:
    if report.errors:
        return "error"
    outcome = Outcome.LEARNED if report.scorecard is None else report.scorecard.outcome
    has_failed = outcome in (Outcome.NOTHING, Outcome.WORSE)
    if has_failed or report.warnings or report.crashed or report.coverage is Coverage.NOTHING:
        return "warning"
    return "ok" if report.coverage is Coverage.FULL and outcome is Outcome.LEARNED else "info"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def skipped_by_reason(skipped: Sequence[Skipped]) -> dict[str, list[str]]:
    grouped: dict[str, list[str]] = {}
    for entry in skipped:
        grouped.setdefault(entry.reason, []).append(entry.code)
    return grouped


def run_line(run: RunRecord) -> str:
    """How the run ended, or how far it had got."""
    when = f"after step {run.step:,}" if run.step else "before the end of step 1"
    outcome = {"running": "still running, or killed,", "stopped": "stopped by the guard"}.get(run.outcome, run.outcome)
    return f"{outcome} {when}" + (f" ({run.error})" if run.error else "")


def summary_lines(report: Report) -> list[Line]:
    return [
        [("trainguard: ", "headline"), (printable(verdict(report)), verdict_style(report))],
        *([(f"  {printable(line)}", "plain")] for line in report.summary),
    ]


def brief_lines(report: Report) -> list[Line]:
    """The summary, with a line for each note and each reason to skip."""
    notes = [f"info[{found.code}]: {found.message}" for found in report.findings if found.severity is Severity.INFO]
    notes += [f"{len(codes)} skipped: {reason}" for reason, codes in skipped_by_reason(report.skipped).items()]
    return summary_lines(report) + [[(f"  {printable(note)}", "note")] for note in notes]


def reminder_lines(report: Report) -> list[Line]:
    """One line for each error and warning."""
    return [_headline(finding) for finding in (*report.errors, *report.warnings)]


def crash_lines(report: Report) -> list[Line]:
    crashes = skipped_by_reason([entry for entry in report.skipped if entry.crashed])
    return [
        [(printable(f"trainguard: skipped {some_of(codes)}: {reason}"), "note")] for reason, codes in crashes.items()
    ]


def closing_line(report: Report, step: int) -> Line:
    """The verdict, and the commonest reason that something was not looked at."""
    gaps = Counter(entry.reason for entry in report.skipped if entry.is_gap and not entry.crashed)
    why = "".join(f", {count} because {printable(reason)}" for reason, count in gaps.most_common(1))
    return [*summary_lines(report)[0], (f"{why} (after step {step:,})", "note")]


def report_lines(report: Report, opt_out: str = "") -> list[Line]:
    lines = summary_lines(report)
    if report.scorecard is not None and report.scorecard.measures:
        lines += [[], [(f"scorecard after step {report.scorecard.step:,}", "headline")]]
        lines += [[(f"  {printable(str(measure))}", "plain")] for measure in report.scorecard.measures]
    for finding in report.findings:
        lines += [[], *finding_lines(finding, opt_out)]
    if report.skipped:
        lines += [[], [("skipped", "headline")]]
    for reason, codes in skipped_by_reason(report.skipped).items():
        lines.append([(f"  {printable(reason)}: ", "plain"), (", ".join(codes), "note")])
    return lines


def guard_call(finding: Finding) -> str:
    """The start of the call that takes the options of its run."""
    return "guard_loop(..., " if finding.in_own_loop else "TrainGuard("


def error_lines(error: TrainGuardError, opt_out: str = "") -> list[Line]:
    shown = {(found.code, found.severity) for found in error.findings}
    others = [
        found for found in error.report.findings if found.severity.weight and (found.code, found.severity) not in shown
    ]
    lines: list[Line] = [[(f"{_counted(len(error.findings), 'problem')} found", "headline")]]
    for finding in (*error.findings, *others):
        lines += [[], *finding_lines(finding, opt_out)]
    if error.notes:
        lines += [[], *([(printable(note), "plain")] for note in error.notes)]
    return lines
