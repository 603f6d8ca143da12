"""After a trainer's constructor has crashed on a raw row, find the rows that crash in the same way."""

from __future__ import annotations

import time
import traceback
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from trainguard.adapters import compat
from trainguard.adapters.protocols import Tokenizer, Trainer
from trainguard.adapters.tokenizer.row_text import NO_SHARED_TURN, render_row, template_raised
from trainguard.adapters.trainer.construction import Arguments, read_given_data
from trainguard.facts.base import Task
from trainguard.facts.raw import RawFacts

_EXTRA_SECONDS = 5.0


def read_refused_rows(trainer: Trainer, given: Arguments, crash: Exception, seconds_taken: float) -> Iterable[RawFacts]:
    """Rendering is only a part of the constructor's work, so in as much time this reaches the row that crashed it."""
    if not _is_raised_in_a_map(crash):
        return
    deadline = time.monotonic() + seconds_taken + _EXTRA_SECONDS
    tokenizer = compat.processing_class_among(given.get)
    datasets = {origin.split: dataset for origin, dataset in given.datasets()}
    for raw in read_given_data(trainer, given):
        if tokenizer is None or not any(column.kind == "messages" for column in raw.used.values()):
            continue
        reasons, rows_read = {}, 0
        for row in datasets[raw.origin.split]:
            if reason := _why_refused(tokenizer, row, raw.task, crash):
                reasons[rows_read] = reason
            rows_read += 1
            if time.monotonic() > deadline:
                break
        if reasons:
            origin = raw.origin if rows_read == raw.rows else replace(raw.origin, detail="its first rows")
            rejection = reasons[min(reasons)]
            yield replace(raw, origin=origin, rows=rows_read, rejected_rows=tuple(reasons), rejection=rejection)


def _is_raised_in_a_map(crash: Exception) -> bool:
    frames = traceback.walk_tb(crash.__traceback__)
    return any(frame.f_globals.get("__name__") == "datasets.arrow_dataset" for frame, _ in frames)


def _why_refused(tokenizer: Tokenizer, row: Mapping[str, Any], task: Task, crash: Exception) -> str:
    """Empty unless the row accounts for this very crash."""
    extract_prompt = compat.prompt_extractor()
    if extract_prompt and task is not Task.REWARD and "prompt" not in row and row.get("chosen") and row.get("rejected"):
        # TRL or the tokenizer trips over the empty prompt first, by the order of a set.
        if row["chosen"][0] != row["rejected"][0]:
            return NO_SHARED_TURN if isinstance(crash, IndexError | ValueError) else ""
        row = {**row, **extract_prompt(row)}
    try:
        render_row(tokenizer, row)
    except Exception as error:  # a template can raise anything
        if type(error) is type(crash) and str(error) == str(crash):
            return template_raised(error)
    return ""
