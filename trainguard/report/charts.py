"""Scale a chart to its drawing, and give its axes round numbers."""

import math
from dataclasses import dataclass
from typing import Any

from trainguard.findings import Chart
from trainguard.scorecard import Measure

WIDTH, HEIGHT = 260.0, 110.0
# A bar of one row beside one of thousands is often the one that matters.
_LOWEST_BAR = 1.5


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    ticks: tuple[float, ...]

    def share(self, value: float) -> float:
        # In halves, since the difference of two huge losses would overflow.
        return (value / 2 - self.low / 2) / ((self.high / 2 - self.low / 2) or 1)


def drawing_of(chart: Chart, measure: Measure | None = None) -> dict[str, Any]:
    """What the template draws. A bar starts at its x and is as wide as the gap to the next.

    The baseline of the chart's measure is drawn too, unless it lies so far above that it would flatten the curve.
    """
    baseline = measure.baseline if measure else None
    levels = [baseline] if baseline is not None and 0 <= baseline <= max(3 * max(chart.y), 1) else []
    gap = 0.0 if chart.kind == "line" else chart.x[1] - chart.x[0] if len(chart.x) > 1 else 1.0
    ends = [chart.x[0], chart.x[-1] + gap, *([] if chart.mark is None else [chart.mark])]
    # The curves of a run share their steps, unless one begins at a late resume.
    x_axis = _across(0 if chart.kind == "line" and 0 < min(ends) <= max(ends) / 2 else min(ends), max(ends))
    y_axis = _upward(min(*chart.y, 0.0), max(*chart.y, *levels, 0.0), is_whole=chart.kind == "bars")

    def across(x: float) -> float:
        return round(x_axis.share(x) * WIDTH, 1)

    def down(y: float) -> float:
        top = HEIGHT - y_axis.share(y) * HEIGHT
        return round(min(top, HEIGHT - _LOWEST_BAR) if chart.kind == "bars" and y else top, 1)

    def name_tick(y: float) -> str:
        return f"{100 * y:g}%" if measure and measure.is_share else _short(y)

    names = chart.x_names or [""] * len(chart.x)
    return {
        "chart": chart,
        "measure": measure,
        "baseline": down(levels[0]) if levels else None,
        "width": WIDTH,
        "height": HEIGHT,
        "points": [
            {"x": across(x), "y": down(y), "value": f"{y:,.10g}", "name": name, "at": _span(x, gap)}
            for x, y, name in zip(chart.x, chart.y, names, strict=True)
        ],
        "bar_width": max(across(x_axis.low + gap) - 1.5, 1.0),
        "mark": None if chart.mark is None else across(chart.mark),
        "x_ticks": [] if chart.x_names else [(across(x), _short(x)) for x in x_axis.ticks],
        "y_ticks": [(round(HEIGHT - y_axis.share(y) * HEIGHT, 1), name_tick(y)) for y in y_axis.ticks],
    }


def _across(low: float, high: float) -> _Axis:
    """Steps, lengths and classes are whole numbers."""
    step = max(_round_step((high - low) / 5), 1)
    return _Axis(low, high, _multiples(step, math.ceil(low / step), math.floor(high / step)))


def _upward(low: float, high: float, *, is_whole: bool) -> _Axis:
    """It ends at a tick, so that the tallest value can be read off."""
    step = max(_round_step(high / 4 - low / 4), 1 if is_whole else 0)
    ticks = _multiples(step, math.floor(low / step), math.ceil(high / step))
    return _Axis(min(low, *ticks), max(high, *ticks), ticks)


def _round_step(least: float) -> float:
    """The smallest of 1, 2, 5, 10, 20 and so on, or of their tenths, that is at least this large."""
    if least < 1e-300:
        return 1.0
    power = 10.0 ** math.floor(math.log10(least))
    return next((power * factor for factor in (1, 2, 5) if power * factor >= least), power * 10)


def _multiples(step: float, first: int, last: int) -> tuple[float, ...]:
    return tuple(filter(math.isfinite, (step * count for count in range(first, last + 1))))


def _short(value: float) -> str:
    if 1e6 <= abs(value) < 1e9:
        return f"{value / 1e6:g}M"
    return f"{value / 1e3:g}k" if 1e5 <= abs(value) < 1e6 else f"{value:,g}"


def _span(start: float, gap: float) -> str:
    return f"{start:,.0f} to {start + gap - 1:,.0f}" if gap > 1 else f"{start:,.0f}"
