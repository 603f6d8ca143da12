"""The stored form of a report. A change of meaning needs a new version and a migration from each older one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from trainguard.findings import Chart, Excerpt, Finding, Report, Severity, Skipped, Span

SCHEMA_VERSION = 1


def report_to_dict(report: Report) -> dict[str, Any]:
    return {"schema_version": SCHEMA_VERSION, "ok": report.ok, **_as_json(asdict(report))}


def report_from_dict(saved: Mapping[str, Any]) -> Report:
    version = saved.get("schema_version") if isinstance(saved, Mapping) else None
    if version != SCHEMA_VERSION:
        raise ValueError(f"this trainguard reads reports with schema_version {SCHEMA_VERSION}, not {version!r}")
    try:
        return Report(
            findings=tuple(map(_finding, saved["findings"])),
            passed=tuple(saved["passed"]),
            skipped=tuple(Skipped(**entry) for entry in saved["skipped"]),
            summary=tuple(saved["summary"]),
            figures=dict(saved["figures"]),
            charts=tuple(Chart(**_with_tuples(chart)) for chart in saved["charts"]),
            preview=tuple(map(_excerpt, saved["preview"])),
        )
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"this is not a whole trainguard report: {error!r}") from error


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_as_json(item) for item in value]
    return value.value if isinstance(value, Severity) else value


def _with_tuples(saved: Mapping[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in saved.items()}


def _excerpt(saved: Mapping[str, Any]) -> Excerpt:
    return Excerpt(saved["label"], tuple(Span(**span) for span in saved["spans"]), saved["note"])


def _finding(saved: Mapping[str, Any]) -> Finding:
    typed = {"severity": Severity(saved["severity"]), "excerpts": tuple(map(_excerpt, saved["excerpts"]))}
    return Finding(**{**_with_tuples(saved), **typed})
