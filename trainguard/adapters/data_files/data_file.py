"""Facts about raw data, read through the same scan as a trainer's dataset."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import datasets
import numpy as np

from trainguard.adapters.data_files.examples import LAYOUTS, TASKS
from trainguard.adapters.data_files.records import Record
from trainguard.adapters.data_files.tokenise import Tokeniser
from trainguard.adapters.dataset.collator_rule import stored_rule
from trainguard.adapters.dataset.sources import ArrowSource
from trainguard.adapters.dataset.table_scan import TableScan
from trainguard.adapters.progress import progress
from trainguard.adapters.rows.row_facts import (
    facts_of_sides,
)
from trainguard.adapters.rows.setup import Setup
from trainguard.facts.base import Facts, Origin, Task, Unavailable
from trainguard.facts.ragged import Sequences
from trainguard.facts.raw import Column, FileFacts, RawFacts
from trainguard.facts.rows import CollatorFacts, DroppedFacts, FullLengths, RoleFacts, RowFacts


@dataclass(eq=False)
class DataFile:
    """Tokenises raw rows into a scratch file and scans it. The facts are readable while that file exists."""

    name: str
    is_eval: bool
    setup: Setup
    tokeniser: Tokeniser
    scratch: Path
    show_progress: bool = False

    def read(self, records: Iterable[Record]) -> list[Facts]:
        with progress(None, self.name, show=self.show_progress) as bar:
            has_rows = self.tokeniser.write(records, self.scratch, bar.update)
        examples, intake, finder = self.tokeniser.examples, self.tokeniser.intake, self.tokeniser.finder
        self.setup = replace(self.setup, task=TASKS[examples.task or "sft"])
        task, layout = self.setup.task, examples.layout
        detail = f"all {len(intake.lines):,} rows" if has_rows else ""
        origin = Origin(self.name, detail, is_eval=self.is_eval, name_row=intake.name_row, is_raw_data=True)
        facts: list[Facts] = [self._raw(origin), FileFacts(origin=origin, quirks=tuple(examples.quirks.items()))]
        if finder is not None:
            facts.append(finder.facts(origin))
        if not has_rows or (finder is not None and not finder.facts(origin).rows_with_response and task is Task.CAUSAL):
            reason = "no answer was found in any row" if has_rows else "no row could be tokenised"
            return [
                *facts,
                Unavailable(task=task, origin=origin, kinds=self.setup.data_kinds or (RowFacts,), reason=reason),
            ]
        if layout is not None and "input_ids" not in layout.columns:
            skipped = {role: np.array(rows) for role, rows in intake.skipped_roles.items()}
            facts.append(RoleFacts(task=task, origin=origin, total=len(intake.lines), skipped_roles=skipped))
        return facts + self._rows(origin)

    def cut_off(self, index: int, rows: RowFacts) -> list[int]:
        """The tokens that the length limit takes from a sequence, where the file holds one row."""
        source = ArrowSource(datasets.Dataset.from_file(str(self.scratch)))
        stored = stored_rule(source.columns, self.setup.task)
        whole = Sequences.stack(stored.apply(source.getter(range(len(source)))) if stored else [])
        return list(whole.ids.row(index)[len(rows.fetch(index).ids.values) :].tolist())

    def _rows(self, origin: Origin) -> list[Facts]:
        setup, source = self.setup, ArrowSource(datasets.Dataset.from_file(str(self.scratch)))
        source.numbers = np.asarray(self.tokeniser.intake.numbers)
        stored, limit = stored_rule(source.columns, setup.task), setup.truncation.max_length
        assert stored is not None
        # RewardTrainer drops long pairs, and GRPO leaves prompts whole.
        rule = stored if setup.task in (Task.REWARD, Task.ONLINE) else replace(stored, max_length=limit)
        table_scan = TableScan(setup, source, origin, stored, self.show_progress)
        sides, targets = table_scan.sides(rule), source.targets("label") if setup.task is Task.KTO else None
        provenance = table_scan.provenance(rule, np.arange(len(source)), CollatorFacts())
        facts = facts_of_sides(setup, sides, targets, origin, source.numbers, provenance)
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
                    numbers=tuple(too_long.tolist()),
                    read_full_lengths=lambda: FullLengths(int(lengths.max())),
                )
            )
        return facts

    def _raw(self, origin: Origin) -> RawFacts:
        examples, intake = self.tokeniser.examples, self.tokeniser.intake
        kind = "messages" if intake.lacks_template else "text"

        def column(name: str) -> Column:
            cells = np.array(intake.missing_cells.get(name, ()), int)
            in_messages = np.array(intake.missing_in_messages.get(name, ()), int)
            is_chat = name in ("messages", "conversations") or kind == "messages"
            return Column("messages" if is_chat else "text", cells, ("role", "content"), in_messages)

        names = examples.layout.columns if examples.layout else ()
        layouts = (
            one.columns for one in LAYOUTS if (examples.task in one.tasks if examples.task else one.tasks != ("grpo",))
        )
        return RawFacts(
            task=self.setup.task,
            origin=origin,
            rows=len(intake.lines),
            columns=dict.fromkeys(examples.columns, ""),
            layouts=tuple(
                names for names in layouts if not {"instruction", "conversations"} & set(names) or len(names) < 3
            ),
            used={name: column(name) for name in names},
            has_chat_template=not intake.lacks_template,
            rejected_rows=tuple(intake.rejected),
            rejection=intake.rejection,
            is_file=True,
        )


def main_rows(facts: Iterable[Facts]) -> RowFacts | None:
    return next((one for one in facts if isinstance(one, RowFacts)), None)
