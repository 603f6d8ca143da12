"""Reports as HTML with no script and nothing to fetch."""

from __future__ import annotations

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from trainguard.findings import Chart, Excerpt, Report
from trainguard.render.text import places_text, printable, run_line, skipped_by_reason, verdict, verdict_style

_WIDTH, _HEIGHT = 400.0, 110.0


def report_html(report: Report, *, whole_page: bool) -> str:
    return _template().render(
        report=report,
        verdict=verdict(report),
        verdict_style=verdict_style(report),
        skipped=skipped_by_reason(report.skipped),
        drawings=[_drawing(chart) for chart in report.charts if chart.y],
        whole_page=whole_page,
        lone_excerpt=None,
    )


def excerpt_html(excerpt: Excerpt) -> str:
    return _template().render(lone_excerpt=excerpt, whole_page=False)


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader("trainguard.render", "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters.update(printable=printable, places=places_text, outcome=run_line, moment=_moment)
    return environment.get_template("report.html.jinja")


def _moment(iso: str) -> str:
    day, _, time = iso.partition("T")
    return f"{day} {time[:8]} UTC{time[8:].removeprefix('+00:00')}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 or value == int(value) else f"{value:.3g}"


def _drawing(chart: Chart) -> dict[str, Any]:
    """Scale a chart to the drawing's box. A bar starts at its x and is as wide as the gap to the next."""
    gap = 0.0 if chart.kind == "line" else chart.x[1] - chart.x[0] if len(chart.x) > 1 else 1.0
    ends = [chart.x[0], chart.x[-1] + gap, *([] if chart.mark is None else [chart.mark])]
    left, right = min(ends), max(ends)
    bottom, top = min(*chart.y, 0.0), max(chart.y)

    def across(x: float) -> float:
        return round((x - left) / ((right - left) or 1) * _WIDTH, 1)

    def down(y: float) -> float:
        return round(_HEIGHT - (y - bottom) / ((top - bottom) or 1) * _HEIGHT, 1)

    names = chart.x_names or [""] * len(chart.x)
    return {
        "chart": chart,
        "points": [
            {"x": across(x), "y": down(y), "value": _number(y), "name": name, "at": _number(x)}
            for x, y, name in zip(chart.x, chart.y, names, strict=True)
        ],
        "bar_width": max(across(left + gap) - 1.5, 1.0),
        "mark": None if chart.mark is None else across(chart.mark),
        "labels": {"left": _number(left), "right": _number(right), "top": _number(top), "bottom": _number(bottom)},
    }
