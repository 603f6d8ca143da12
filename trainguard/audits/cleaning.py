"""Convert raw data to the layout that the trainer takes, and leave out the rows that cannot be trained on."""

from __future__ import annotations

import copy
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import datasets
import numpy as np

from trainguard.adapters.data_files.csv_rows import plain_name
from trainguard.adapters.data_files.intake import Intake
from trainguard.adapters.data_files.labels import as_number
from trainguard.adapters.data_files.layouts import KNOWN_COLUMNS
from trainguard.adapters.data_files.output import Row, Spool, as_dataset, write_lines
from trainguard.adapters.data_files.records import Record
from trainguard.adapters.data_files.rejections import find_rejections
from trainguard.adapters.progress import no_dataset_bars_in_a_log
from trainguard.audits.data_files import DataSettings, judge_data, name_of
from trainguard.checks.support.registry import CHECKS, Problem
from trainguard.checks.support.wording import listed, of_all, severity_by_share
from trainguard.facts.base import Facts, Origin
from trainguard.facts.labelled import LabelledFacts, plain_spelling
from trainguard.findings import Finding, Report, TrainGuardError
from trainguard.ledger.account import Ledger
from trainguard.ledger.hits import Hit, hit_of
from trainguard.privacy import hidden, revealed
from trainguard.settings import load_options

# With one of these, no row can be converted.
_FATAL = ("columns-missing", "chat-template-missing", "marker-never-matches", "dataset-empty")
_SUFFIXES = (".jsonl", ".parquet")


@dataclass(frozen=True)
class Rejection:
    """A row that was left out. `row` counts from 0 over all input, and `place` names its file and line."""

    row: int
    place: str
    code: str
    reason: str
    # The reason without the user's data.
    public_reason: str = field(default="", repr=False)


@dataclass(frozen=True, eq=False)
class Cleaned:
    """`report` has a finding for each kind of row that was left out, and judges the rows that were kept."""

    dataset: Any
    rejections: tuple[Rejection, ...] = field(repr=False)
    report: Report = field(repr=False)
    _inputs: tuple[Path, ...] = field(repr=False)
    # The rows as they were converted: classes by name, and numbers that no JSON column has rounded.
    _read_rows: Callable[[], Iterator[Row]] = field(repr=False)

    @property
    def rejected(self) -> dict[int, str]:
        """The code of each rejected row, by its number."""
        return {one.row: one.code for one in self.rejections}

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the dataset as JSON Lines or Parquet, whole or not at all. An input is never overwritten."""
        target = require_free(path, self._inputs, overwrite=overwrite)
        with tempfile.TemporaryDirectory(prefix=".trainguard-", dir=target.parent) as folder:
            draft = Path(folder, target.name)
            if target.suffix == ".parquet":
                with no_dataset_bars_in_a_log():
                    self.dataset.to_parquet(str(draft))
            else:
                write_lines(self._read_rows(), draft)
            draft.replace(target)


def require_free(path: str | os.PathLike[str], inputs: Iterable[Path], *, overwrite: bool) -> Path:
    target = Path(path).expanduser()
    if target.exists() and any(target.samefile(one) for one in inputs):
        raise ValueError(f"{target} is an input, and is never overwritten; choose another name")
    if target.suffix not in _SUFFIXES:
        raise ValueError(f"{target}: the output's name must end in {' or '.join(_SUFFIXES)}")
    if target.exists() and not overwrite:
        raise ValueError(f"{target} exists; choose another name, or ask to overwrite it")
    if not target.parent.is_dir():
        raise ValueError(f"{target.parent}: no such folder")
    return target


def clean(data: Any, tokenizer: Any, *, eval_data: Any = None, ignore: Iterable[str] = (), **options: Any) -> Cleaned:
    """Give the data in the layout that TRL's trainer takes, without the rows that it cannot learn from.

    It takes the arguments of `audit_data`. The input is read once, as a stream, and is not changed. Rows whose only
    fault is in `ignore` are kept, where they can be tokenised. `eval_data` is only compared with the result.

    Raises TrainGuardError for unknown columns or a missing chat template, and ValueError for unreadable data. If every
    row is rejected, the dataset is empty and the report has an error.
    """
    ledger, settings = Ledger(load_options(ignore=ignore)), DataSettings(tokenizer, **options)
    records, name = settings.records(keeps_going=True), name_of(data)
    tokeniser = settings.tokeniser(records.quirks, mends=True)
    intake, examples = tokeniser.intake, tokeniser.examples
    spool = Spool()
    tokeniser.on_example = lambda number, record, row: spool.add(number, row, examples.other_cells(record, row))
    with closing(spool), settings.scan(records.read(data), tokeniser, name) as (_, facts):
        hits = Ledger().run(facts)
        _require_convertible(hits, ledger)
        found = find_rejections(intake, facts, ledger.ignore)
        kept = _Kept(spool, found, examples.task, _spellings(facts))
    report = _judge_kept(ledger, settings, kept, intake, name, eval_data)
    dataset = as_dataset(kept.rows, spool.folder, {**_other_features(data, examples.task), **kept.features})
    rejected = _left_out(found, hits, Origin(name, name_row=intake.name_row), len(intake.lines))
    left_out = [ledger.with_set_severity(hit).finding for hit in rejected]
    layout = f"read as {examples.layout.name}, for {examples.task}" if examples.layout else "no row could be read"
    heading = (layout, f"kept {len(intake.lines) - len(found):,} of {len(intake.lines):,} rows")
    report = replace(
        report,
        findings=tuple(sorted([*left_out, *report.findings], key=lambda one: -one.severity.weight)),
        passed=tuple(code for code in report.passed if code not in {one.code for one in left_out}),
        summary=(*heading, *report.summary),
        public_summary=(*heading, *report.public_summary) if report.public_summary else (),
    )
    shown = revealed if ledger.options.excerpts else hidden
    report = report if ledger.options.excerpts else report.without_excerpts()
    rejections = (
        Rejection(number, intake.name_row(number), code, shown(reason), hidden(reason))
        for number, (code, reason) in found.items()
    )
    return Cleaned(dataset, tuple(rejections), report, (*records.paths, *records.local_paths(eval_data)), kept.rows)


@dataclass(eq=False)
class _Kept:
    """The rows that are kept. `spellings` gives the commonest spelling of each label, where the labels are names."""

    spool: Spool
    rejected: Mapping[int, object]
    task: str | None
    spellings: Mapping[str, str]

    @property
    def features(self) -> dict[str, Any]:
        return {"label": datasets.ClassLabel(names=sorted(set(self.spellings.values())))} if self.spellings else {}

    def __iter__(self) -> Iterator[tuple[int, Row, Row]]:
        for number, example, others in self.spool:
            if number not in self.rejected:
                yield (
                    number,
                    {**example, "label": self._label(example["label"])} if "label" in example else example,
                    others,
                )

    def rows(self) -> Iterator[Row]:
        return ({**example, **others} for _, example, others in self)

    def _label(self, label: Any) -> Any:
        if self.task == "kto":
            return bool(label)
        if self.spellings:
            return self.spellings[str(label)]
        return label if (number := as_number(label)) is None else number


def _require_convertible(hits: Sequence[Hit], ledger: Ledger) -> None:
    if fatal := [hit.finding for hit in hits if hit.finding.code in _FATAL]:
        error = TrainGuardError(fatal[:1])
        raise error if ledger.options.excerpts else error.without_excerpts()


def _other_features(data: Any, task: str | None) -> dict[str, Any]:
    """A dataset's other columns keep their types, such as images and class labels."""
    features = data.features if isinstance(data, datasets.Dataset) else {}
    others = {name: feature for name, feature in features.items() if plain_name(name) not in KNOWN_COLUMNS}
    has_class_names = task == "classification" and isinstance(features.get("label"), datasets.ClassLabel)
    return {**others, "label": features["label"]} if has_class_names else others


def _spellings(scanned: Iterable[Facts]) -> dict[str, str]:
    labelled = next((one for one in scanned if isinstance(one, LabelledFacts)), None)
    if labelled is None or not labelled.names:
        return {}
    names = [labelled.names[index] for index in np.argsort(-np.bincount(labelled.classes), kind="stable")]
    commonest: dict[str, str] = {}
    return {name: commonest.setdefault(plain_spelling(name), name.strip()) for name in names}


def _judge_kept(
    ledger: Ledger, settings: DataSettings, kept: _Kept, intake: Intake, name: str, eval_data: Any
) -> Report:
    """What `check` would say of the result, with its rows named as in the input."""
    numbers = np.array([number for number in intake.numbers if number not in kept.rejected], np.int64)
    if not len(numbers):
        return ledger.report()
    records = (Record(intake.place_of(number), intake.lines[number], example) for number, example, _ in kept)
    converted = copy.copy(settings)
    converted.task, converted.columns = kept.task, None
    with converted.scan(records, converted.tokeniser({}), name) as (file, facts):
        judge_data(ledger, settings, file, facts, eval_data)
    ledger.overview.lines.pop("layout")
    report = ledger.report()

    def renumbered(finding: Finding) -> Finding:
        is_about_input = finding.where.startswith(name)
        return replace(finding, rows=tuple(numbers[list(finding.rows)].tolist())) if is_about_input else finding

    return replace(report, findings=tuple(map(renumbered, report.findings)))


def _left_out(found: Mapping[int, tuple[str, str]], hits: Sequence[Hit], origin: Origin, total: int) -> list[Hit]:
    """One hit for each code. Where a setting would bring the rows back, it is that of the code's own check."""
    by_code: dict[str, dict[int, str]] = defaultdict(dict)
    for number, (code, reason) in found.items():
        by_code[code][number] = reason
    left_out = []
    for code, reasons in by_code.items():
        known = next((hit.finding for hit in hits if hit.finding.code == code and hit.finding.edits), None)
        problem = Problem(
            f"left out {of_all(len(reasons), total)}",
            cause=listed(dict.fromkeys(reasons.values())),
            fix=known.fix if known else "to keep them, mend them in the input and clean it again",
            rows=list(reasons),
            severity=severity_by_share(total if len(found) == total else len(reasons), total),
            edits=known.edits if known else (),
        )
        left_out.append(hit_of(CHECKS[code], problem, origin))
    return left_out
