"""Reports as HTML with no script and nothing to fetch."""

from dataclasses import replace
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from trainguard.findings import Excerpt, Report
from trainguard.report.charts import drawing_of
from trainguard.report.text import (
    places_text,
    printable,
    run_line,
    skipped_by_reason,
    verdict,
    verdict_parts,
    verdict_style,
)
from trainguard.scorecard import Measure


def report_html(report: Report, *, whole_page: bool) -> str:
    card = report.scorecard
    drawings = [drawing_of(chart, card.get(chart.title) if card else None) for chart in report.charts if chart.y]
    drawings.sort(key=lambda drawing: _rank(drawing["measure"]))
    return _template().render(
        report=report,
        title=verdict(report),
        # The table has the evidence.
        verdict=verdict_parts(replace(report, scorecard=card and replace(card, measures=()))),
        verdict_style=verdict_style(report),
        skipped=skipped_by_reason(report.skipped),
        curves=[drawing for drawing in drawings if drawing["chart"].kind == "line"],
        histograms=[drawing for drawing in drawings if drawing["chart"].kind != "line"],
        whole_page=whole_page,
        lone_excerpt=None,
    )


def excerpt_html(excerpt: Excerpt) -> str:
    return _template().render(lone_excerpt=excerpt, whole_page=False)


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader("trainguard.report", "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters.update(printable=printable, places=places_text, outcome=run_line, moment=_moment)
    return environment.get_template("report.html.jinja")


def _rank(measure: Measure | None) -> int:
    """The losses come first, and then what the outcome rests on."""
    return 2 if measure is None else 0 if measure.name.endswith("loss") else 2 - measure.is_decisive


def _moment(iso: str) -> str:
    day, _, time = iso.partition("T")
    return f"{day} {time[:8]} UTC{time[8:].removeprefix('+00:00')}"
