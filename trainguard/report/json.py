"""The stored form of a report, key by key.

A key that is added later is optional: it is written only where it holds something, and read with a default. Any other
change needs a new version, and a migration from each older one.
"""

from collections.abc import Mapping
from typing import Any

from trainguard.findings import Chart, Edit, Excerpt, Finding, Report, RunRecord, Severity, Skipped, Span
from trainguard.scorecard import Measure, Outcome, Scorecard

SCHEMA_VERSION = 1
_MAX_ROWS_SAVED = 100
_MEASURE_KEYS = ("name", "start", "end", "baseline", "baseline_name", "noise", "is_share", "is_decisive", "is_private")

Saved = Mapping[str, Any]


def report_to_dict(report: Report) -> dict[str, Any]:
    saved = {
        "schema_version": SCHEMA_VERSION,
        "ok": report.ok,
        "findings": [_write_finding(finding) for finding in report.findings],
        "passed": list(report.passed),
        "skipped": [_write_skipped(entry) for entry in report.skipped],
        "summary": list(report.summary),
        "figures": dict(report.figures),
        "charts": [_write_chart(chart) for chart in report.charts],
        "preview": [_write_excerpt(excerpt) for excerpt in report.preview],
    }
    if report.public_summary:
        saved["public_summary"] = list(report.public_summary)
    if report.keep:
        saved["keep"] = report.keep
    if report.run is not None:
        saved["run"] = _write_run(report.run)
    if report.scorecard is not None:
        saved["scorecard"] = _write_scorecard(report.scorecard)
    if report.verify_command:
        saved["verify_command"] = report.verify_command
    return saved


def report_from_dict(saved: Saved) -> Report:
    version = saved.get("schema_version") if isinstance(saved, Mapping) else None
    if version != SCHEMA_VERSION:
        raise ValueError(f"this trainguard reads reports with schema_version {SCHEMA_VERSION}, not {version!r}")
    try:
        return Report(
            findings=tuple(map(_read_finding, saved["findings"])),
            passed=tuple(saved["passed"]),
            skipped=tuple(map(_read_skipped, saved["skipped"])),
            summary=tuple(saved["summary"]),
            figures=dict(saved["figures"]),
            charts=tuple(map(_read_chart, saved["charts"])),
            preview=tuple(map(_read_excerpt, saved["preview"])),
            public_summary=tuple(saved.get("public_summary", ())),
            keep=saved.get("keep", ""),
            run=_read_run(saved["run"]) if "run" in saved else None,
            scorecard=_read_scorecard(saved["scorecard"]) if "scorecard" in saved else None,
            verify_command=saved.get("verify_command", ""),
        )
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"this is not a whole trainguard report: {error!r}") from error


def _write_scorecard(card: Scorecard) -> dict[str, Any]:
    measures = [{key: getattr(measure, key) for key in _MEASURE_KEYS} for measure in card.measures]
    return {"outcome": str(card.outcome), "step": card.step, "measures": measures}


def _read_scorecard(saved: Saved) -> Scorecard:
    measures = (Measure(**{key: measure[key] for key in _MEASURE_KEYS}) for measure in saved["measures"])
    return Scorecard(Outcome(saved["outcome"]), saved["step"], tuple(measures))


def _write_run(run: RunRecord) -> dict[str, Any]:
    return {
        "started": run.started,
        "updated": run.updated,
        "outcome": run.outcome,
        "error": run.error,
        "step": run.step,
        "trainer": run.trainer,
        "model": run.model,
        "versions": dict(run.versions),
        "settings": dict(run.settings),
        "options": dict(run.options),
        "data": dict(run.data),
    }


def _read_run(saved: Saved) -> RunRecord:
    return RunRecord(
        started=saved["started"],
        updated=saved["updated"],
        outcome=saved["outcome"],
        error=saved["error"],
        step=saved["step"],
        trainer=saved["trainer"],
        model=saved["model"],
        versions=dict(saved["versions"]),
        settings=dict(saved["settings"]),
        options=dict(saved["options"]),
        data=dict(saved["data"]),
    )


def _write_finding(finding: Finding) -> dict[str, Any]:
    saved: dict[str, Any] = {
        "code": finding.code,
        "severity": str(finding.severity),
        "message": finding.message,
        "evidence": finding.evidence,
        "cause": finding.cause,
        "fix": finding.fix,
        "rows": list(finding.rows[:_MAX_ROWS_SAVED]),
        "where": finding.where,
        "places": list(finding.places[:_MAX_ROWS_SAVED]),
        "excerpts": [_write_excerpt(excerpt) for excerpt in finding.excerpts],
        "can_be_ignored": finding.can_be_ignored,
    }
    if finding.edits:
        saved["edits"] = [{"setting": edit.setting, "value": edit.value} for edit in finding.edits]
    if finding.in_own_loop:
        saved["in_own_loop"] = True
    if finding.public_texts:
        saved["public_texts"] = dict(finding.public_texts)
    return saved


def _read_finding(saved: Saved) -> Finding:
    return Finding(
        code=saved["code"],
        severity=Severity(saved["severity"]),
        message=saved["message"],
        evidence=saved["evidence"],
        cause=saved["cause"],
        fix=saved["fix"],
        rows=tuple(saved["rows"]),
        where=saved["where"],
        places=tuple(saved["places"]),
        excerpts=tuple(map(_read_excerpt, saved["excerpts"])),
        can_be_ignored=saved["can_be_ignored"],
        edits=tuple(Edit(edit["setting"], edit["value"]) for edit in saved.get("edits", ())),
        public_texts=tuple(saved.get("public_texts", {}).items()),
        in_own_loop=saved.get("in_own_loop", False),
    )


def _write_skipped(entry: Skipped) -> dict[str, Any]:
    saved = {"code": entry.code, "reason": entry.reason, "crashed": entry.crashed}
    if entry.public_reason:
        saved["public_reason"] = entry.public_reason
    return saved


def _read_skipped(saved: Saved) -> Skipped:
    return Skipped(saved["code"], saved["reason"], saved["crashed"], saved.get("public_reason", ""))


def _write_excerpt(excerpt: Excerpt) -> dict[str, Any]:
    spans = [{"text": span.text, "role": span.role} for span in excerpt.spans]
    return {"label": excerpt.label, "spans": spans, "note": excerpt.note}


def _read_excerpt(saved: Saved) -> Excerpt:
    spans = tuple(Span(span["text"], span["role"]) for span in saved["spans"])
    return Excerpt(saved["label"], spans, saved["note"])


def _write_chart(chart: Chart) -> dict[str, Any]:
    labels = {"x_label": chart.x_label, "y_label": chart.y_label}
    return {
        "title": chart.title,
        "kind": chart.kind,
        "x": list(chart.x),
        "y": list(chart.y),
        "x_names": list(chart.x_names),
        "mark": chart.mark,
        "mark_name": chart.mark_name,
        **{key: label for key, label in labels.items() if label},
    }


def _read_chart(saved: Saved) -> Chart:
    return Chart(
        title=saved["title"],
        kind=saved["kind"],
        x=tuple(saved["x"]),
        y=tuple(saved["y"]),
        x_names=tuple(saved["x_names"]),
        mark=saved["mark"],
        mark_name=saved["mark_name"],
        x_label=saved.get("x_label", ""),
        y_label=saved.get("y_label", ""),
    )
