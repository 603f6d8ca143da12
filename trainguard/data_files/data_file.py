"""Facts about raw data, read through the same scan as a trainer's dataset."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import datasets
import numpy as np

from trainguard.checks.fidelity.read.rows import read_fidelity, read_labeled
from trainguard.core.facts.base import Facts, Origin, Task, Unavailable
from trainguard.core.facts.batches import TargetFacts
from trainguard.core.facts.ragged import Sequences
from trainguard.core.facts.raw import Column, CutAnswerFacts, FileFacts, RawFacts
from trainguard.core.facts.rows import CollatorFacts, DroppedFacts, FullLengths, RowFacts
from trainguard.core.privacy import private
from trainguard.data_files.cells import MissingCell
from trainguard.data_files.labels import Labels, read_labels
from trainguard.data_files.layouts import TASKS, columns_to_suggest
from trainguard.data_files.records import Record
from trainguard.data_files.tokenize import RowTokenizer
from trainguard.hf.progress import progress
from trainguard.scan.collator_rule import stored_rule
from trainguard.scan.rows.row_facts import facts_of_sides
from trainguard.scan.rows.setup import Setup
from trainguard.scan.sources import ArrowSource
from trainguard.scan.table_scan import TableScan

_REASONS_SHOWN = 3


@dataclass(eq=False)
class DataFile:
    """Tokenizes raw rows into a scratch file and scans it. The facts are readable while that file exists."""

    name: str
    is_eval: bool
    setup: Setup
    row_tokenizer: RowTokenizer
    scratch: Path
    show_progress: bool = False
    # Of a classification file, once it has been read.
    labels: Labels | None = None

    def read(self, records: Iterable[Record]) -> list[Facts]:
        with progress(None, self.name, show=self.show_progress) as bar:
            has_rows = self.row_tokenizer.write(records, self.scratch, bar.update)
        examples, intake, finder = self.row_tokenizer.examples, self.row_tokenizer.intake, self.row_tokenizer.finder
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
            return [
                *facts,
                Unavailable(task=task, origin=origin, kinds=self.setup.data_kinds or (RowFacts,), reason=reason),
            ]
        return facts + self._rows(origin)

    def cut_off(self, index: int, rows: RowFacts) -> list[int]:
        """The tokens that the length limit takes from a sequence, where the file holds one row."""
        source = ArrowSource(datasets.Dataset.from_file(str(self.scratch)))
        stored = stored_rule(source.columns, self.setup.task)
        whole = Sequences.stack(stored.apply(source.getter(range(len(source)))) if stored else [])
        return list(whole.ids.row(index)[len(rows.fetch(index).ids.values) :].tolist())

    def _read_labels(self) -> bool:
        """Refuse the rows whose label turns out to be none. Return whether any row is left."""
        cells, intake = datasets.Dataset.from_file(str(self.scratch)).data.column("label"), self.row_tokenizer.intake
        self.labels = read_labels(cells, self.row_tokenizer.examples.quirks)
        for index in np.flatnonzero(self.labels.is_missing).tolist():
            what = f"{private(cells[index].as_py())}, which is no class or score like the others"
            intake.refused[intake.numbers[index]] = MissingCell("label", stands_for_none=what)
        return not self.labels.is_missing.all()

    def _rows(self, origin: Origin) -> list[Facts]:
        table, numbers = datasets.Dataset.from_file(str(self.scratch)), np.asarray(self.row_tokenizer.intake.numbers)
        if self.labels is not None and self.labels.is_missing.any():
            labeled = np.flatnonzero(~self.labels.is_missing)
            table, numbers = table.select(labeled, keep_in_memory=True), numbers[labeled]
        setup, source = self.setup, ArrowSource(table)
        source.numbers = numbers
        stored, limit = stored_rule(source.columns, setup.task), setup.truncation.max_length
        assert stored is not None
        # RewardTrainer drops long pairs, and GRPO leaves prompts whole.
        rule = stored if setup.task in (Task.REWARD, Task.ONLINE) else replace(stored, max_length=limit)
        table_scan = TableScan(setup, source, origin, stored, self.show_progress)
        sides, targets = table_scan.sides(rule), source.targets("label") if setup.task is Task.KTO else None
        if self.labels is not None:
            targets = self.labels.targets
            setup = replace(setup, model=replace(setup.model, num_labels=self.labels.outputs, problem_type=None))
        provenance = table_scan.provenance(rule, np.arange(len(source)), CollatorFacts())
        facts = facts_of_sides(setup, sides, targets, origin, source.numbers, provenance)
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

    def _against_the_raw_rows(self, scanned: list[Facts]) -> list[Facts]:
        rows, sample = main_rows(scanned), self.row_tokenizer.intake.sample
        assert rows is not None
        if self.labels is not None:
            targets = (one for one in scanned if isinstance(one, TargetFacts))
            return [labeled for one in targets for labeled in read_labeled(rows, one, self.labels.names)]
        examples = len(self.row_tokenizer.intake.numbers)
        known = {**sample, **self.row_tokenizer.intake.marked}
        found = [] if self.is_eval else read_fidelity(self.setup, rows, lambda at: known[at % examples], list(known))
        starts, limit = np.asarray(self.row_tokenizer.intake.answer_starts), rows.truncation.max_length
        if limit and len(cut := np.flatnonzero(starts >= limit)):
            found.append(CutAnswerFacts(task=rows.task, origin=rows.origin, rows=rows, cut=cut, starts=starts[cut]))
        return found

    def _raw(self, origin: Origin) -> RawFacts:
        examples, intake = self.row_tokenizer.examples, self.row_tokenizer.intake
        kind = "messages" if intake.lacks_template else "text"

        def column(name: str) -> Column:
            gaps = {
                row: gap for row, gap in intake.refused.items() if isinstance(gap, MissingCell) and gap.column == name
            }
            cells = np.array([row for row, gap in gaps.items() if not gap.in_message], int)
            in_messages = np.array([row for row, gap in gaps.items() if gap.in_message], int)
            is_chat = name in ("messages", "conversations") or kind == "messages"
            return Column("messages" if is_chat else "text", cells, ("role", "content"), in_messages)

        names = examples.layout.columns if examples.layout else ()
        rejected = {
            row: str(why) for row, why in intake.refused.items() if why.code not in ("null-cells", "line-broken")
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


def main_rows(facts: Iterable[Facts]) -> RowFacts | None:
    return next((one for one in facts if isinstance(one, RowFacts)), None)
