"""Explain a crash in a trainer's constructor by the raw rows that cause it."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from jinja2 import TemplateError

from trainguard.adapters.protocols import Trainer
from trainguard.adapters.trainer.construction import Arguments
from trainguard.adapters.trainer.refused_rows import read_refused_rows
from trainguard.findings import TrainGuardError
from trainguard.runtime.judge import Judge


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
