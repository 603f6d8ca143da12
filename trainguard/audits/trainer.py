"""Audit a trainer before step 1, and show one of its rows."""

from __future__ import annotations

from collections.abc import Iterable

from trainguard.adapters.protocols import Trainer
from trainguard.adapters.trainer.row_view import view_of_trainer
from trainguard.checks.support.excerpts import row_excerpt
from trainguard.findings import Excerpt, Report
from trainguard.runtime.callback import account_of_construction, guard_of
from trainguard.runtime.judge import Judge
from trainguard.runtime.run import Run
from trainguard.runtime.watch import set_up
from trainguard.settings import load_options


def audit(trainer: Trainer, *, ignore: Iterable[str] = ()) -> Report:
    """All that can be known before step 1. It trains nothing, and a later `train()` is unchanged by it.

    The options of a `TrainGuard` on the trainer apply, or else those of the settings file.
    Each process that calls it reads all the data by itself.
    """
    _require_trainer(trainer, "audit")
    guard = guard_of(trainer)
    options = (guard.options if guard else load_options()).overridden_by({"ignore": ignore})
    judge = Judge(options, account_of_construction(trainer), prints=trainer.args.process_index == 0)
    judge.ledger.record(set_up(Run(trainer, judge)))
    return judge.report


def show(trainer: Trainer, row: int = 0) -> Excerpt:
    """A row of `trainer.train_dataset` as the loss sees it, after the collator. Print it, or show it in a cell."""
    _require_trainer(trainer, "show")
    rows, cut_off = view_of_trainer(trainer, row)
    return row_excerpt(rows, 0, run_tokens=None, cut_off=cut_off)


def _require_trainer(trainer: Trainer, function: str) -> None:
    if not hasattr(trainer, "callback_handler"):
        raise TypeError(f"{function} needs a transformers or TRL trainer, not {type(trainer).__name__}")
