"""Audit raw data with only a tokenizer and a config."""

from __future__ import annotations

import copy
import operator
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from trainguard.checks.fidelity.rules import only_prompts_are_left
from trainguard.core.excerpts import row_excerpt
from trainguard.core.facts.base import Facts, Task
from trainguard.core.facts.batches import LabeledFacts
from trainguard.core.facts.raw import CutAnswerFacts
from trainguard.core.facts.rows import OverlapFacts, Truncation
from trainguard.core.hits import Hit, hit_of
from trainguard.core.ledger import Ledger
from trainguard.core.paths import UnreadableInput
from trainguard.core.registry import all_checks
from trainguard.core.settings import load_options
from trainguard.data_files.csv_rows import plain_name
from trainguard.data_files.data_file import DataFile, main_rows
from trainguard.data_files.examples import Examples
from trainguard.data_files.layouts import KNOWN_COLUMNS, TASKS
from trainguard.data_files.records import Record, Records
from trainguard.data_files.tokenize import RowTokenizer
from trainguard.findings import Excerpt, Finding, Report
from trainguard.hf.model.pretrained import load_model_facts, load_tokenizer
from trainguard.hf.tokenizer.vocabulary import encode, read_tokenizer
from trainguard.scan.flaws import FlawFinder
from trainguard.scan.rows.setup import Setup

_OF_CUT_ANSWERS = ("answers-identical", "no-stop-token", "end-of-turn-not-a-stop")
# The row is not trained as it is shown, or not as it asks to be.
_SAID_BY_SHOW = ("layout-needs-converting", "marked-turns-trained")


@dataclass(eq=False)
class DataSettings:
    """The arguments of `audit_data` that say how rows become tokens."""

    tokenizer: Any
    task: str | None = None
    max_length: int | None = None
    model: Any = None
    columns: Mapping[str, str] | None = None
    response_marker: str | None = None
    instruction_marker: str | None = None
    assistant_only_loss: bool = False
    completion_only_loss: bool | None = None
    chat_template: str | None = None
    split: str | None = None
    encoding: str | None = None
    trust_remote_code: bool = False
    show_progress: bool = True

    def __post_init__(self) -> None:
        if self.task is not None and self.task not in TASKS:
            raise ValueError(f"task is one of {', '.join(TASKS)}, not {self.task!r}")
        if self.max_length is not None and operator.index(self.max_length) < 1:
            raise ValueError(f"max_length must be 1 or more, not {self.max_length}")
        if unknown := set(self.columns or ()) - KNOWN_COLUMNS:
            raise ValueError(f"a column can be mapped to {', '.join(sorted(KNOWN_COLUMNS))}; not to {min(unknown)!r}")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f'there is no text encoding {self.encoding!r}; Windows-1252 is "cp1252"') from None
        live = load_tokenizer(self.tokenizer, trust_remote_code=self.trust_remote_code)
        if self.chat_template is not None:
            live = copy.copy(live)
            live.chat_template = self.chat_template
        self.live_tokenizer = live
        words = read_tokenizer(live)
        named = self.tokenizer if self.model is None and isinstance(self.tokenizer, str | os.PathLike) else self.model
        model = load_model_facts(named, words, trust_remote_code=self.trust_remote_code)
        self.setup = Setup(Task.CAUSAL, model, words, live, Truncation(self.max_length))

    def _is_encoder(self) -> bool:
        """As BERT is. Where the config does not say, such a model's tokenizer opens each text with its [CLS] token."""
        model = self.setup.model
        if model.input_size is not None:
            return model.task in (Task.CLASSES, Task.MASKED) or bool(model.sees_ahead)
        first = encode(self.live_tokenizer, ["a"], add_special_tokens=True)[0][:1]
        return first == [getattr(self.live_tokenizer, "cls_token_id", None)]

    def records(self, *, keeps_going: bool = False) -> Records:
        known = KNOWN_COLUMNS | set(map(plain_name, (self.columns or {}).values()))
        return Records(known, self.trust_remote_code, self.split, keeps_going, self.encoding)

    def row_tokenizer(self, quirks: dict[str, str], *, mends: bool = False) -> RowTokenizer:
        examples = Examples(
            self.live_tokenizer, self.task, self.columns or {}, quirks, mends=mends, is_encoder=self._is_encoder()
        )
        return RowTokenizer(
            self.live_tokenizer,
            examples,
            FlawFinder(self.setup),
            self.response_marker,
            self.instruction_marker,
            self.assistant_only_loss,
            self.completion_only_loss,
            finds_answers=self.max_length is not None,
        )

    @contextmanager
    def read(
        self, data: Any, *, is_eval: bool = False, only_row: int | None = None
    ) -> Iterator[tuple[DataFile, list[Facts]]]:
        records = self.records()
        rows = records.read(data) if only_row is None else islice(records.read(data), only_row, only_row + 1)
        with self.scan(
            rows, self.row_tokenizer(records.quirks), name_of(data, is_eval=is_eval), is_eval=is_eval
        ) as read:
            yield read

    @contextmanager
    def scan(
        self, rows: Iterable[Record], row_tokenizer: RowTokenizer, name: str, *, is_eval: bool = False
    ) -> Iterator[tuple[DataFile, list[Facts]]]:
        with tempfile.TemporaryDirectory(prefix="trainguard-", ignore_cleanup_errors=True) as folder:
            file = DataFile(name, is_eval, self.setup, row_tokenizer, Path(folder, "rows.arrow"), self.show_progress)
            yield file, file.read(rows)


def audit_data(
    data: Any,
    tokenizer: Any,
    *,
    task: str | None = None,
    max_length: int | None = None,
    eval_data: Any = None,
    model: Any = None,
    columns: Mapping[str, str] | None = None,
    response_marker: str | None = None,
    instruction_marker: str | None = None,
    assistant_only_loss: bool = False,
    completion_only_loss: bool | None = None,
    chat_template: str | None = None,
    split: str | None = None,
    encoding: str | None = None,
    trust_remote_code: bool = False,
    ignore: Iterable[str] = (),
    show_progress: bool = True,
) -> Report:
    """Run the checks of the data on raw rows, tokenized as TRL would, with no weights.

    Args:
        data: Paths, a hub name, a `Dataset` or a list of rows. It is read once, as a stream.
        tokenizer: A tokenizer, or a model's name, which also gives the config.
        task: "sft", "kto", "dpo", "reward", "grpo" or "classification". By default the columns and model decide.
        max_length: The trainer's length limit. By default there is none.
        eval_data: An eval set, in any form that `data` takes.
        model: A model, a config or a name, for the sizes of its tables.
        columns: The data's name for a column that TRL reads, as in `{"prompt": "question"}`.
        response_marker: As for `mask_responses`, and so is `instruction_marker`.
        assistant_only_loss: As in `SFTConfig`. By default every turn of a chat is trained, the user's too.
        completion_only_loss: As in `SFTConfig`. By default a prompt is masked where the rows have a completion.
        chat_template: Jinja source to use in place of the tokenizer's, which is not changed.
        split: The split to read from a saved or hub dataset; "train" by default.
        encoding: That of the text files, such as "cp1252". By default they are UTF-8, UTF-16 or UTF-32.

    Raises ValueError, naming the file and line, for data that cannot be read.
    """
    ledger = Ledger(load_options(ignore=ignore))
    settings = DataSettings(
        tokenizer=tokenizer,
        task=task,
        max_length=max_length,
        model=model,
        columns=columns,
        response_marker=response_marker,
        instruction_marker=instruction_marker,
        assistant_only_loss=assistant_only_loss,
        completion_only_loss=completion_only_loss,
        chat_template=chat_template,
        split=split,
        encoding=encoding,
        trust_remote_code=trust_remote_code,
        show_progress=show_progress,
    )
    with settings.read(data) as (file, facts):
        judge_data(ledger, settings, file, facts, eval_data)
    return ledger.report()


def judge_data(ledger: Ledger, settings: DataSettings, file: DataFile, facts: list[Facts], eval_data: Any) -> None:
    """Run the checks on the facts of a train set, and on an eval set if there is one."""
    if layout := file.row_tokenizer.examples.layout:
        ledger.overview.lines["layout"] = f"read as {layout.name}, for {file.row_tokenizer.examples.task}"
    ledger.record(run_checks(ledger, facts))
    ledger.overview.read(facts)
    if eval_data is None:
        return
    settings.task = file.row_tokenizer.examples.task
    with settings.read(eval_data, is_eval=True) as (_, more):
        if (train := main_rows(facts)) and (held_out := main_rows(more)):
            more.append(OverlapFacts(task=train.task, origin=held_out.origin, train=train, held_out=held_out))
        names = next((one.names for one in facts if isinstance(one, LabeledFacts)), ())
        more = [replace(one, train_names=names) if isinstance(one, LabeledFacts) else one for one in more]
        ledger.record(run_checks(ledger, more))
        ledger.overview.read(more)


def run_checks(ledger: Ledger, facts: list[Facts]) -> list[Hit]:
    """The checks' hits, and one for rows that keep labels but no answer, which no check of labels can see."""
    hits = ledger.run(facts)
    if (cut := next((one for one in facts if isinstance(one, CutAnswerFacts)), None)) is None:
        return hits
    cause = hit_of(all_checks()["answers-truncated-away"], only_prompts_are_left(cut), cut.origin)
    symptoms = _OF_CUT_ANSWERS if cause.finding.severity.weight else ()
    return [ledger.with_set_severity(cause), *(hit for hit in hits if hit.finding.code not in symptoms)]


def show_data(data: Any, settings: DataSettings, row: int) -> tuple[list[Excerpt], list[Finding]]:
    """Each sequence of one raw row, with what the length limit cuts from it; and what its reader has to know."""
    with settings.read(data, only_row=row) as (file, facts):
        if not file.row_tokenizer.intake.lines:
            raise UnreadableInput(f"the data has no row {row}; rows count from 0")
        if (rows := main_rows(facts)) is None:
            ledger = Ledger()
            raise UnreadableInput(
                "; ".join(
                    f"{found.message}: {found.fix}" for found in ledger.examine(facts) if found.severity == "error"
                )
            )
        names = ("chosen", "rejected") if len(rows) == 2 else ("",)
        shown = [row_excerpt(rows, side, None, file.cut_off(side, rows)) for side in range(len(rows))]
        notes = [hit.finding for hit in Ledger().run(facts) if hit.finding.code in _SAID_BY_SHOW]
    return [replace(one, label=f"{one.label} {name}".strip()) for one, name in zip(shown, names, strict=True)], notes


def name_of(data: Any, *, is_eval: bool = False) -> str:
    paths = [data] if isinstance(data, str | os.PathLike) else data if isinstance(data, list | tuple) else []
    if not paths or not isinstance(paths[0], str | os.PathLike):
        return "eval data" if is_eval else "data"
    name = os.fspath(paths[0])
    if len(paths) > 1:
        name += f" and {len(paths) - 1} more"
    return f"eval {name}" if is_eval else name
