"""The figures, charts and sample rows that a report shows beside its findings."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from trainguard.core.excerpts import row_excerpt
from trainguard.core.facts.base import Array, Facts, Origin, Scope, Task
from trainguard.core.facts.batches import LabeledFacts, TargetFacts
from trainguard.core.facts.preference import KtoClassFacts
from trainguard.core.facts.rows import RowFacts
from trainguard.core.privacy import hidden, private, revealed
from trainguard.core.wording import counted, listed
from trainguard.findings import Chart, Excerpt, Report, RunRecord
from trainguard.scorecard import TRAIN_LOSS, Scorecard

_BARS = 32
_CLASSES_DRAWN = 12
_MAX_POINTS = 160


@dataclass
class _Curve:
    """A value by step. Each point is the mean of `stride` values, which doubles so that the curve does not grow."""

    points: list[tuple[int, float]] = field(default_factory=list)
    stride: int = 1
    # How many values the last point lacks.
    room: int = 0

    def add(self, step: int, value: float) -> None:
        if self.room:
            count = self.stride - self.room + 1
            self.points[-1] = step, self.points[-1][1] * (1 - 1 / count) + value / count
            self.room -= 1
            return
        if len(self.points) == _MAX_POINTS:
            pairs = zip(self.points[::2], self.points[1::2], strict=True)
            self.points = [(end, first / 2 + second / 2) for (_, first), (end, second) in pairs]
            self.stride *= 2
        self.points.append((step, value))
        self.room = self.stride - 1

    def chart(self, name: str) -> Chart:
        steps, values = zip(*self.points, strict=True)
        x_label = "step" if self.stride == 1 else f"step (each point is a mean of {self.stride:,})"
        return Chart(name, "line", steps, values, x_label=x_label)


@dataclass
class Overview:
    """Collects them from the same facts that the checks read. A later line replaces an earlier one of its key."""

    lines: dict[str, str] = field(default_factory=dict)
    figures: dict[str, float] = field(default_factory=dict)
    charts: dict[str, Chart] = field(default_factory=dict)
    preview: tuple[Excerpt, ...] = ()
    stopped_at: int | None = None
    run: RunRecord | None = None
    scorecard: Scorecard | None = None
    verify_command: str = ""
    # For each split that was read in full, a digest of each kind of its facts.
    _digests: dict[str, dict[str, bytes]] = field(default_factory=dict)
    _curves: dict[str, _Curve] = field(default_factory=lambda: defaultdict(_Curve))

    def read(self, all_facts: Iterable[Facts]) -> None:
        for facts in all_facts:
            if facts.origin.scope.is_batch:
                continue
            if facts.origin.scope is Scope.WHOLE and (content := _content_of(facts)):
                self._digests.setdefault(facts.origin.split, {})[type(facts).__name__] = _digest(content)
            if isinstance(facts, RowFacts) and len(facts):
                self._read_rows(facts)
            elif isinstance(facts, KtoClassFacts) and not facts.origin.is_eval:
                counts = (facts.desirable, facts.undesirable)
                self.lines["kto"] = f"KTO labels: {counts[0]:,} desirable, {counts[1]:,} undesirable"
                self.charts["classes"] = _class_chart(counts, ("desirable", "undesirable"))
            elif isinstance(facts, TargetFacts) and facts.task is Task.CLASSES and not facts.origin.is_eval:
                self._read_classes(facts)
            elif isinstance(facts, LabeledFacts) and not facts.origin.is_eval:
                self._count_classes(facts)

    def forget(self, origin: Origin) -> None:
        """Drop what was read of one split."""
        self._digests.pop(origin.split, None)
        self.lines = {key: line for key, line in self.lines.items() if not line.startswith(f"{origin.split}:")}
        if not origin.is_eval:
            self.figures, self.charts, self.preview = {}, {}, ()

    def plot(self, name: str, step: int, value: float) -> None:
        """Add to the curve of a measure, under its name in the scorecard. That name must hold no user's data."""
        if math.isfinite(value):
            self._curves[name].add(step, value)

    def fill(self, report: Report, settings_file: str) -> Report:
        charts = list(self.charts.values())
        for name, curve in self._curves.items():
            if name == TRAIN_LOSS and self.stopped_at is not None:
                mark_name = f"stopped at step {self.stopped_at:,}"
                charts.append(replace(curve.chart(name), mark=self.stopped_at, mark_name=mark_name))
            elif name == TRAIN_LOSS or len(curve.points) > 1:
                charts.append(curve.chart(name))
        lines = list(self.lines.values())
        if settings_file:
            lines.append(f"settings from {settings_file}")
        summary, public = tuple(map(revealed, lines)), tuple(map(hidden, lines))
        return replace(
            report,
            summary=summary,
            public_summary=() if public == summary else public,
            figures=dict(self.figures),
            charts=tuple(charts),
            preview=self.preview,
            scorecard=self.scorecard,
            keep=self.lines.get("keep", ""),
            verify_command=self.verify_command,
            run=self.run and replace(self.run, data={**self.run.data, **self._fingerprints()}),
        )

    def _fingerprints(self) -> dict[str, str]:
        return {
            split: "content:" + _digest(digests[kind] for kind in sorted(digests)).hex()
            for split, digests in self._digests.items()
        }

    def _read_rows(self, rows: RowFacts) -> None:
        counts, split = rows.counts, rows.origin.split
        tokens, trained = int(counts.length.sum()), int(counts.supervised.sum())
        size = len(rows) // rows.sides
        sampled = "a sample of " if rows.origin.scope is Scope.SAMPLE else ""
        line = f"{split}: {sampled}{counted(size, 'row')}, {counted(tokens, 'token')}"
        if rows.has_labels and rows.task is Task.SEQ2SEQ:
            line += f" in, {trained:,} trained"
        elif rows.has_labels and tokens:
            line += f", {trained / tokens:.0%} trained"
        line += f", longest {int(counts.length.max()):,}"
        if not tokens and trained:  # the inputs are images or sound
            line = f"{split}: {sampled}{counted(size, 'row')}, {counted(trained, 'token')} trained"
        self.lines[split + sampled] = line
        # A sample does not replace the figures of all rows.
        if rows.origin.is_eval or (sampled and split in self.lines):
            return
        self.figures.update(rows=size, tokens=tokens, trained_tokens=trained)
        limit = rows.truncation.max_length
        uncut = rows.stored if counts.length.max() == limit else None
        lengths = counts.length if uncut is None else uncut.counts.length
        self.charts["lengths"] = _histogram("Rows by length in tokens", lengths, limit, rows.truncation.setting)
        if rows.has_labels:
            self.charts["trained"] = _histogram("Rows by trained tokens", counts.supervised)
        if rows.tokenizer:
            shown = dict.fromkeys([0, len(rows) // 2, int(counts.length.argmax())])
            self.preview = tuple(row_excerpt(rows, index, run_tokens=120) for index in shown)

    def _read_classes(self, targets: TargetFacts) -> None:
        self.lines.setdefault(targets.origin.split, f"{targets.origin.split}: {counted(len(targets.values), 'row')}")
        if targets.kind != "int" or targets.values.ndim != 1:
            return
        classes, counts = np.unique(targets.values, return_counts=True)
        names = tuple(map(str, classes.tolist())) if len(classes) <= _CLASSES_DRAWN else ()
        if len(classes) <= 10 * _BARS:
            self.charts["classes"] = _class_chart(tuple(counts.tolist()), names)

    def _count_classes(self, labeled: LabeledFacts) -> None:
        classes, sizes = np.unique(labeled.classes[labeled.classes >= 0], return_counts=True)
        names = [private(repr(labeled.names[number])) if labeled.names else str(number) for number in classes]
        counts = (f"{names[index]}: {sizes[index]:,}" for index in np.argsort(-sizes, kind="stable"))
        self.lines["classes"] = f"rows per class: {listed(counts, _CLASSES_DRAWN)}"


def _content_of(facts: Facts) -> list[bytes]:
    """What the scan has worked out anyway of each row's tokens and targets, in the rows' order."""
    if isinstance(facts, TargetFacts):
        return [facts.values.astype(np.float64).tobytes()] if facts.kind != "text" else []
    # A masked language model's rows are masked anew, at random, each time that they are read.
    if not isinstance(facts, RowFacts) or not len(facts) or facts.task is Task.MASKED:
        return []
    columns = (facts.detail.row_hash, facts.detail.answer_hash, facts.counts.supervised)
    return [column.astype(np.int64).tobytes() for column in columns]


def _digest(parts: Iterable[bytes]) -> bytes:
    return hashlib.blake2b(b"".join(parts), digest_size=8).digest()


def _class_chart(counts: tuple[int, ...], names: tuple[str, ...]) -> Chart:
    x_label = "class" if names else "classes that have rows, in order"
    return Chart("Class balance", "bars", tuple(range(len(counts))), counts, names, x_label=x_label, y_label="rows")


def _histogram(title: str, values: Array, limit: int | None = None, setting: str = "") -> Chart:
    top = max(int(values.max()), limit or 0)
    width = top // _BARS + 1
    counts = np.bincount(values // width)
    starts = tuple(range(0, len(counts) * width, width))
    mark_name = f"{setting}={limit}" if limit else ""
    return Chart(
        title, "bars", starts, tuple(counts.tolist()), mark=limit, mark_name=mark_name, x_label="tokens", y_label="rows"
    )
