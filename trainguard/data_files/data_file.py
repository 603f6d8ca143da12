"""Facts about raw data, read through the same scan as a trainer's dataset."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

import datasets
import numpy as np

from trainguard.checks.fidelity.read.rows import read_fidelity, read_labeled
from trainguard.core.facts.base import Facts, Origin, Task, Unavailable
from trainguard.core.facts.batches import TargetFacts
from trainguard.core.facts.ragged import Sequences
from trainguard.core.facts.raw import Column, FileFacts, RawFacts
from trainguard.core.facts.rows import CollatorFacts, DroppedFacts, FullLengths, RowFacts
from trainguard.core.privacy import private
from trainguard.data_files.cells import MissingCell
from trainguard.data_files.labels import Labels, read_labels
from trainguard.data_files.layouts import TASKS, columns_to_suggest
from trainguard.data_files.output import Spool
from trainguard.data_files.records import Record, paths_in
from trainguard.data_files.settings import DataSettings
from trainguard.data_files.tokenize import RowTokenizer
from trainguard.hf.progress import progress
from trainguard.scan.collator_rule import stored_rule
from trainguard.scan.rows.row_facts import facts_of_sides
from trainguard.scan.sources import ArrowSource
from trainguard.scan.table_scan import TableScan

_REASONS_SHOWN = 3


@contextmanager
def read_data(
    settings: DataSettings, data: Any, *, is_eval: bool = False, only_row: int | None = None
) -> Iterator[DataFile]:
    """Scan paths, a dataset or a list of rows. A row that cannot be parsed raises UnreadableInput."""
    records = settings.records()
    rows = records.read(data) if only_row is None else islice(records.read(data), only_row, only_row + 1)
    with DataFile(settings, name_of(data, is_eval=is_eval), records.quirks, is_eval=is_eval).scan(rows) as file:
        yield file


def name_of(data: Any, *, is_eval: bool = False) -> str:
    paths = paths_in(data)
    name = os.fspath(paths[0]) if paths else "data"
    if len(paths) > 1:
        name += f" and {len(paths) - 1} more"
    return f"eval {name}" if is_eval else name


class DataFile:
    """Tokenizes raw rows into a scratch file, and scans it into `facts`."""

    def __init__(
        self,
        settings: DataSettings,
        name: str,
        quirks: dict[str, str],
        spool: Spool | None = None,
        is_eval: bool = False,
    ) -> None:
        self.name, self.is_eval, self.setup, self._show_progress = name, is_eval, settings.setup, settings.show_progress
        self.row_tokenizer = RowTokenizer(settings, quirks, spool)
        self.examples, self.intake = self.row_tokenizer.examples, self.row_tokenizer.intake
        self.facts: list[Facts] = []
        # Of a classification file, once it has been read.
        self.labels: Labels | None = None

    @contextmanager
    def scan(self, records: Iterable[Record]) -> Iterator[DataFile]:
        """The facts can fetch their rows only inside this context, which keeps the scratch file."""
        with tempfile.TemporaryDirectory(prefix="trainguard-", ignore_cleanup_errors=True) as folder:
            self._scratch = os.path.join(folder, "rows.arrow")
            self.facts = self._read(records)
            yield self

    @property
    def rows(self) -> RowFacts | None:
        return next((facts for facts in self.facts if isinstance(facts, RowFacts)), None)

    def _read(self, records: Iterable[Record]) -> list[Facts]:
        with progress(None, self.name, show=self._show_progress) as bar:
            has_rows = self.row_tokenizer.write(records, self._scratch, bar.update)
        examples, intake, finder = self.examples, self.intake, self.row_tokenizer.finder
        self.setup = replace(self.setup, task=TASKS[examples.task or "sft"])
        task, layout = self.setup.task, examples.layout
        if has_rows and task is Task.CLASSES:
            has_rows = self._read_labels()
        detail = f"all {len(intake.lines):,} rows" if has_rows else ""
        origin = Origin(self.name, detail, is_eval=self.is_eval, name_row=intake.name_row, is_raw_data=True)
        broken = {number: str(reason) for number, reason in intake.refused.items() if reason.code == "line-broken"}
        file = FileFacts(
            task=task,
            origin=origin,
            quirks=tuple(examples.quirks.items()),
            layout=layout.name if layout else "",
            conversions=examples.conversions,
            broken_lines=broken,
        )
        facts: list[Facts] = [self._raw(origin), file]
        if has_rows and layout is not None and "input_ids" not in layout.columns:
            facts.append(replace(self.row_tokenizer.flaw_finder.facts(origin, len(intake.lines)), task=task))
        if finder is not None:
            facts.append(finder.facts(origin))
        if not has_rows or (finder is not None and not finder.facts(origin).rows_with_response and task is Task.CAUSAL):
            reason = "no answer was found in any row" if has_rows else "no row could be tokenized"
            kinds = self.setup.data_kinds or (RowFacts,)
            return [*facts, Unavailable(task=task, origin=origin, kinds=kinds, reason=reason)]
        return facts + self._rows(origin)

    def cut_off(self, index: int, rows: RowFacts) -> list[int]:
        """The tokens that the length limit takes from a sequence, where the file holds one row."""
        source = ArrowSource(datasets.Dataset.from_file(self._scratch))
        stored = stored_rule(source.columns, self.setup.task)
        whole = Sequences.stack(stored.apply(source.getter(range(len(source)))) if stored else [])
        return list(whole.ids.row(index)[len(rows.fetch(index).ids.values) :].tolist())

    def _read_labels(self) -> bool:
        """Refuse the rows whose label turns out to be none. Return whether any row is left."""
        cells, intake = datasets.Dataset.from_file(self._scratch).data.column("label"), self.intake
        self.labels = read_labels(cells, self.examples.quirks)
        for index in np.flatnonzero(self.labels.is_missing).tolist():
            what = f"{private(cells[index].as_py())}, which is no class or score like the others"
            intake.refused[intake.numbers[index]] = MissingCell("label", stands_for_none=what)
        return not self.labels.is_missing.all()

    def _rows(self, origin: Origin) -> list[Facts]:
        table, numbers = datasets.Dataset.from_file(self._scratch), np.asarray(self.intake.numbers)
        if self.labels is not None and self.labels.is_missing.any():
            labeled = np.flatnonzero(~self.labels.is_missing)
            table, numbers = table.select(labeled, keep_in_memory=True), numbers[labeled]
        setup, source = self.setup, ArrowSource(table)
        source.numbers = numbers
        stored, limit = stored_rule(source.columns, setup.task), setup.truncation.max_length
        assert stored is not None
        # RewardTrainer drops long pairs, and GRPO leaves prompts whole.
        rule = stored if setup.task in (Task.REWARD, Task.ONLINE) else replace(stored, max_length=limit)
        table_scan = TableScan(setup, source, origin, stored, self._show_progress)
        sides, targets = table_scan.sides(rule), source.targets("label") if setup.task is Task.KTO else None
        if self.labels is not None:
            targets = self.labels.targets
            setup = replace(setup, model=replace(setup.model, num_labels=self.labels.outputs, problem_type=None))
        provenance = table_scan.provenance(rule, np.arange(len(source)), CollatorFacts())
        facts = facts_of_sides(setup, sides, targets, origin, source.numbers, provenance)
        if starts := self.intake.answer_starts:
            facts = [
                replace(rows, answer_starts=np.asarray(starts)) if isinstance(rows, RowFacts) else rows
                for rows in facts
            ]
        facts += self._against_the_raw_rows(facts)
        if setup.task is Task.REWARD and limit:
            lengths = np.maximum(sides[0].counts.length, sides[1].counts.length)
            too_long = source.numbers[lengths > limit]
            facts.append(
                DroppedFacts(
                    task=setup.task,
                    origin=origin,
                    given=len(source),
                    dropped=len(too_long),
                    truncation=setup.truncation,
                    model=setup.model,
                    numbers=tuple(too_long.tolist()),
                    read_full_lengths=lambda: FullLengths(int(lengths.max())),
                )
            )
        return facts

    def _against_the_raw_rows(self, scanned: list[Facts]) -> Sequence[Facts]:
        rows = next(facts for facts in scanned if isinstance(facts, RowFacts))
        if self.labels is not None:
            all_targets = (facts for facts in scanned if isinstance(facts, TargetFacts))
            return [labeled for targets in all_targets for labeled in read_labeled(rows, targets, self.labels.names)]
        examples, known = len(self.intake.numbers), {**self.intake.sample, **self.intake.marked}
        return [] if self.is_eval else read_fidelity(self.setup, rows, lambda at: known[at % examples], list(known))

    def _raw(self, origin: Origin) -> RawFacts:
        examples, intake = self.examples, self.intake
        gaps = {row: why for row, why in intake.refused.items() if isinstance(why, MissingCell)}

        def column(name: str) -> Column:
            cells = np.array([row for row, gap in gaps.items() if gap.column == name and not gap.in_message], int)
            in_messages = np.array([row for row, gap in gaps.items() if gap.column == name and gap.in_message], int)
            is_chat = name in ("messages", "conversations") or intake.lacks_template
            return Column("messages" if is_chat else "text", cells, ("role", "content"), in_messages)

        names = examples.layout.columns if examples.layout else ()
        rejected = {
            row: str(why) for row, why in intake.refused.items() if row not in gaps and why.code != "line-broken"
        }
        return RawFacts(
            task=self.setup.task,
            origin=origin,
            rows=len(intake.lines),
            columns=dict.fromkeys(examples.columns, ""),
            layouts=columns_to_suggest(examples.task),
            used={name: column(name) for name in names},
            has_chat_template=not intake.lacks_template,
            rejected_rows=tuple(rejected),
            rejection="; ".join(list(dict.fromkeys(rejected.values()))[:_REASONS_SHOWN]),
            is_file=True,
        )
