"""Explain a crash in a trainer's constructor by the raw rows that cause it."""

from __future__ import annotations

import time
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from jinja2 import TemplateError

from trainguard.core.facts.base import Task
from trainguard.core.facts.raw import RawFacts
from trainguard.findings import TrainGuardError
from trainguard.hf import compat
from trainguard.hf.frameworks import is_library_code
from trainguard.hf.protocols import Tokenizer, Trainer
from trainguard.hf.tokenizer.row_text import NO_SHARED_TURN, render_row, template_raised
from trainguard.runtime.construction import Arguments, read_given_data
from trainguard.runtime.judge import Judge

_EXTRA_SECONDS = 5.0
# TRL looks at the first row by itself, and then maps them all.
_READERS_OF_ROWS = ("trl.data_utils", "datasets.arrow_dataset")
_TEMPLATE_OPTIONS = ("tools", "chat_template_kwargs")


def read_refused_rows(trainer: Trainer, given: Arguments, crash: Exception, seconds_taken: float) -> Iterable[RawFacts]:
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
def naming_refused_rows(judge: Judge, trainer: Trainer, given: Arguments) -> Iterator[None]:
    """Any other crash passes as it is."""
    started = time.monotonic()
    try:
        yield
    except TrainGuardError:
        raise
    except Exception as error:
        read = partial(read_refused_rows, trainer, given, error, time.monotonic() - started)
        hits = judge.look("reading-a-crash", read)
        try:
            judge.decide_alone([hit for hit in hits if hit.finding.code == "rows-rejected"], error)
        except TrainGuardError as stop:
            if isinstance(error, TemplateError):
                raise RefusedChats(stop.findings, stop.report, stop.checkpoint, stop.notes) from error
            raise
        raise
