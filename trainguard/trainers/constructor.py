"""Check the data around a trainer's constructor, and explain its crash, for guarded trainers and `trainguard run`."""

import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow.compute
from jinja2 import TemplateError

from trainguard.checks.fidelity.read.rows import read_as_rendered
from trainguard.core.facts.base import Facts, Origin, Task
from trainguard.core.facts.model import ModelFacts
from trainguard.core.facts.preference import KtoClassFacts
from trainguard.core.facts.raw import RawFacts
from trainguard.core.facts.rows import DroppedFacts
from trainguard.findings import TrainGuardError
from trainguard.hf import compat
from trainguard.hf.frameworks import is_library_code, kind_of, overrides_of
from trainguard.hf.protocols import Tokenizer, Trainer
from trainguard.hf.tokenizer.row_text import NO_SHARED_TURN, render_row, template_raised
from trainguard.hf.trainer.parameters import read_meta_weights
from trainguard.runtime.callback import TrainGuard
from trainguard.runtime.construction import Arguments, Construction, read_given_data
from trainguard.runtime.judge import Judge
from trainguard.scan.raw_columns import has_images, is_arrow_dataset, lost_its_text
from trainguard.scan.rows.row_facts import facts_of_targets
from trainguard.scan.rows.setup import Setup
from trainguard.scan.setup import read_setup
from trainguard.scan.sources import ArrowSource
from trainguard.scan.splits import TRAIN, is_indexed_by_trainer, named_eval_sets
from trainguard.scan.table_scan import text_lengths

# Takes the class sizes of a KTO train set and the objects that hold its weights, and may change those weights.
Balance = Callable[..., KtoClassFacts]
_EXTRA_SECONDS = 5.0
# TRL looks at the first row by itself, and then maps them all.
_READERS_OF_ROWS = ("trl.data_utils", "datasets.arrow_dataset")
_TEMPLATE_OPTIONS = ("tools", "chat_template_kwargs")


class GuardedConstructor:
    """One call of a constructor. It is the trainer's `_trainguard_constructor` for as long as that call lasts."""

    def __init__(self, trainer: Any, given: Arguments, guard: TrainGuard, balance: Balance | None = None) -> None:
        self.given, self.judge = given, guard.new_judge(given.get("args"))
        # The classes of a KTO train set, as it was given.
        self.classes: KtoClassFacts | None = None
        self._trainer, self._guard, self._balance = trainer, guard, balance
        self._raw = given.datasets()
        self._raw_train_set: Any = None

    def run(self, construct: Callable[[], None]) -> None:
        trainer, given, judge = self._trainer, self.given, self.judge
        trainer._trainguard_constructor = self
        try:
            with self._guard.publishing_a_stop(judge, trainer, given), _naming_refused_rows(judge, trainer, given):
                judge.decide(judge.look("reading-the-raw-data", self._read_raw))
                try:
                    construct()
                except (NotImplementedError, RuntimeError) as error:
                    judge.explain(error, judge.look("reading-the-model", lambda: read_meta_weights(given.get("model"))))
                    raise
                judge.decide(judge.look("counting-dropped-rows", self._read_prepared))
        finally:
            del trainer._trainguard_constructor
        trainer._trainguard_construction = Construction(judge.ledger, trainer.train_dataset, self._raw_train_set)

    def _read_raw(self) -> Iterable[Facts]:
        yield from read_given_data(self._trainer, self.given)
        args = self.given.get("args")
        for origin, dataset in self._raw:
            for facts in self._read_kto_labels(dataset, origin, args):
                if isinstance(facts, KtoClassFacts) and not origin.is_eval:
                    # With no config yet, the weights can be set only after preparation.
                    facts = self.classes = self._balance(facts, args) if self._balance else facts
                yield facts

    def _read_prepared(self) -> Iterable[Facts]:
        trainer = self._trainer
        yield from self._compare_with_raw()
        for facts in self._read_kto_labels(trainer.train_dataset, Origin(TRAIN, "after preparation"), trainer):
            if isinstance(facts, KtoClassFacts):
                before = (self.classes.desirable, self.classes.undesirable) if self.classes else None
                facts = replace(facts, given=before, max_length=trainer.args.max_length)
                yield self._balance(facts, trainer, trainer.args) if self._balance else facts

    def _read_kto_labels(self, dataset: Any, origin: Origin, settings: Any) -> list[Facts]:
        if not (self._balance or kind_of(self._trainer).task is Task.KTO) or not is_arrow_dataset(dataset):
            return []
        source = ArrowSource(dataset)
        if "label" not in source.columns or not len(source) or (targets := source.targets("label")) is None:
            return []
        weights = (getattr(settings, "desirable_weight", 1.0), getattr(settings, "undesirable_weight", 1.0))
        setup = Setup(Task.KTO, ModelFacts(), kto_weights=weights, kto_needs_bool=compat.kto_needs_bool(self._trainer))
        return facts_of_targets(setup, targets, origin, source.numbers)

    def _compare_with_raw(self) -> Iterable[Facts]:
        """What the constructor dropped or lost."""
        trainer, kind = self._trainer, kind_of(self._trainer)
        # The user's own code may leave out rows for any reason.
        has_own_code = overrides_of(trainer, kind.methods.prepare_dataset) or not all(
            map(is_library_code, self.given.constructors)
        )
        if not kind.settings.max_length or not self._raw or has_own_code:
            return
        setup = read_setup(trainer)
        is_packed = setup.truncation.packing or bool(self.given.setting(kind.settings.packing))
        prepared = {TRAIN: trainer.train_dataset, **named_eval_sets(getattr(trainer, "eval_dataset", None))}
        for origin, raw in self._raw:
            after: Any = prepared.get(origin.split)
            is_table = is_arrow_dataset(after) and not is_packed
            if not origin.is_eval and not has_images(raw) and (is_packed or (is_table and lost_its_text(raw, after))):
                if is_table and kind.drops_rows_by_index and len(after.data) == len(raw):
                    self._raw_train_set = raw
                elif setup.truncation.packing or setup.task is Task.KTO:
                    yield from read_as_rendered(setup, raw, origin, self.given.get("formatting_func"))
            # Where the table still holds the dropped rows, the scan before step 1 can name them too.
            if is_table and not (is_indexed_by_trainer(trainer) and len(after) < len(after.data)):
                yield _count_dropped(setup, origin, raw, len(after))
            elif is_packed and is_arrow_dataset(after) and "seq_lengths" in after.column_names:
                examples = ArrowSource(after).column("seq_lengths")
                yield _count_dropped(setup, origin, raw, len(pyarrow.compute.list_flatten(examples)))


def _count_dropped(setup: Setup, origin: Origin, raw: Any, kept: int) -> DroppedFacts:
    rows = len(raw) * (2 if setup.task is Task.KTO and "label" not in raw.column_names else 1)
    return DroppedFacts(
        task=setup.task,
        origin=replace(origin, detail="after preparation"),
        given=rows,
        dropped=max(rows - kept, 0),
        truncation=setup.truncation,
        model=setup.model,
        read_full_lengths=lambda: text_lengths(setup, ArrowSource(raw).cells, np.arange(len(raw))),
    )


def _read_refused_rows(
    trainer: Trainer, given: Arguments, crash: Exception, seconds_taken: float
) -> Iterable[RawFacts]:
    """Rendering is only a part of the constructor's work, so in as much time this reaches the row that crashed it."""
    if not _is_raised_on_a_row(crash):
        return
    deadline = time.monotonic() + seconds_taken + _EXTRA_SECONDS
    tokenizer = compat.processing_class_among(given.get)
    datasets = {origin.split: dataset for origin, dataset in given.datasets()}
    for raw in read_given_data(trainer, given):
        if tokenizer is None or not any(column.kind == "messages" for column in raw.used.values()):
            continue
        reasons, rows_read = {}, 0
        for row in datasets[raw.origin.split]:
            cells = {name: cell for name, cell in row.items() if name in raw.used or name in _TEMPLATE_OPTIONS}
            if reason := _why_refused(tokenizer, cells, raw.task, crash, given):
                reasons[rows_read] = reason
            rows_read += 1
            if time.monotonic() > deadline:
                break
        if reasons:
            origin = raw.origin if rows_read == raw.rows else replace(raw.origin, detail="its first rows")
            rejection = reasons[min(reasons)]
            yield replace(raw, origin=origin, rows=rows_read, rejected_rows=tuple(reasons), rejection=rejection)


def _is_raised_on_a_row(crash: Exception) -> bool:
    frames = traceback.walk_tb(crash.__traceback__)
    return any(frame.f_globals.get("__name__") in _READERS_OF_ROWS for frame, _ in frames)


def _why_refused(tokenizer: Tokenizer, row: Mapping[str, Any], task: Task, crash: Exception, given: Arguments) -> str:
    """Empty unless the row accounts for this very crash."""
    extract_prompt = compat.prompt_extractor()
    if extract_prompt and task is not Task.REWARD and "prompt" not in row and row.get("chosen") and row.get("rejected"):
        if row["chosen"][0] != row["rejected"][0]:
            # TRL or the tokenizer trips over the empty prompt first, by the order of a set.
            is_that_crash = isinstance(crash, IndexError | ValueError)
            # The user's own constructor may add the prompt.
            return NO_SHARED_TURN if is_that_crash and all(map(is_library_code, given.constructors)) else ""
        row = {**row, **extract_prompt(row)}
    try:
        render_row(tokenizer, row)
    except Exception as error:  # a template can raise anything
        if type(error) is type(crash) and str(error) == str(crash):
            return template_raised(error)
    return ""


class RefusedChats(TrainGuardError, TemplateError):
    """Still the template's error, since scripts catch that to try again, for example without the system turn."""

    @property
    def message(self) -> str:
        return str(self)


@contextmanager
def _naming_refused_rows(judge: Judge, trainer: Trainer, given: Arguments) -> Iterator[None]:
    """Any other crash passes as it is."""
    started = time.monotonic()
    try:
        yield
    except TrainGuardError:
        raise
    except Exception as error:
        read = partial(_read_refused_rows, trainer, given, error, time.monotonic() - started)
        hits = judge.look("reading-a-crash", read)
        try:
            judge.decide_alone([hit for hit in hits if hit.finding.code == "rows-rejected"], error)
        except TrainGuardError as stop:
            if isinstance(error, TemplateError):
                raise RefusedChats(stop.findings, stop.report, stop.checkpoint, stop.notes) from error
            raise
        raise
