"""Audit a trainer before step 1, and show one of its rows as the loss sees it."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from trainguard.core.excerpts import row_excerpt
from trainguard.core.facts.base import Array
from trainguard.core.facts.ragged import Sequences
from trainguard.core.facts.rows import RowFacts
from trainguard.core.settings import load_options
from trainguard.findings import Excerpt, Report
from trainguard.hf.protocols import Trainer
from trainguard.hf.tokenizer.row_text import render_row
from trainguard.hf.tokenizer.vocabulary import encode
from trainguard.runtime.callback import guard_of
from trainguard.runtime.construction import account_of_construction
from trainguard.runtime.judge import Judge
from trainguard.runtime.run import Run
from trainguard.runtime.watch import set_up
from trainguard.scan.collator_probe import CollatorCrashed, collate
from trainguard.scan.collator_rule import stored_rule
from trainguard.scan.isolation.forked import TimeBudget, Unsafe
from trainguard.scan.python_sources import open_source
from trainguard.scan.rows.row_facts import row_facts, scan_side
from trainguard.scan.setup import read_setup
from trainguard.scan.splits import train_split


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
    rows, cut_off = _collate_row(trainer, row)
    return row_excerpt(rows, 0, run_tokens=None, cut_off=cut_off)


def _require_trainer(trainer: Trainer, function: str) -> None:
    if not hasattr(trainer, "callback_handler"):
        raise TypeError(f"{function} needs a transformers or TRL trainer, not {type(trainer).__name__}")


def _collate_row(trainer: Trainer, row: int) -> tuple[RowFacts, list[int]]:
    """The row is collated with those after it, so that its padding is the real one. Of a pair, the chosen side."""
    setup, split = read_setup(trainer), train_split(trainer, None)
    budget = TimeBudget(math.inf)

    def batch_numbers(total: int) -> Array:
        return (row + np.arange(min(split.batch_size, total))) % max(total, 1)

    try:
        source = open_source(split.dataset, budget, batch_numbers)
        if not 0 <= row < source.total:
            raise IndexError(f"the train set has rows 0 to {source.total - 1}, not {row}")
        positions = source.numbers.searchsorted(batch_numbers(source.total))
        (probe,) = collate(setup, split, source, [positions], budget)
    except Unsafe as reason:
        raise ValueError(f"this row cannot be shown without changing the run: {reason}") from None
    except CollatorCrashed as crash:
        raise crash.error from None
    if not probe.batch.sides:
        raise ValueError("this trainer's batches hold no token ids to show")
    shown: Sequences = probe.batch.sides[0].take(np.array([0]))
    kept, candidates = shown.without_padding().ids.values.tolist(), []
    # The columns that are left need not hold the row's tokens or text.
    with suppress(Exception):
        rule = stored_rule(source.columns, setup.task)
        candidates.append(rule.apply(probe.get)[0].without_padding().ids.row(0).tolist() if rule else [])
    with suppress(Exception):
        if (tokenizer := setup.live_tokenizer) is not None:
            text = render_row(tokenizer, source.cells(int(positions[0])), setup.text_field)[0]
            candidates += encode(tokenizer, [text.whole], add_special_tokens=not text.is_chat)
    is_cut = len(kept) == setup.truncation.max_length or setup.truncation.max_length is None
    cut_off = max(
        (whole[len(kept) :] for whole in candidates if is_cut and whole[: len(kept)] == kept), key=len, default=[]
    )
    return row_facts(setup, scan_side(setup, shown), replace(split.origin, detail=""), np.array([row])), cut_off
