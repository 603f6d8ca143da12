"""One row of a trainer's data after its collator, with the tokens that truncation cut from it."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from trainguard.adapters.dataset.collator_probe import CollatorCrashed, collate
from trainguard.adapters.dataset.collator_rule import stored_rule
from trainguard.adapters.dataset.forked import TimeBudget, Unsafe
from trainguard.adapters.dataset.python_sources import open_source
from trainguard.adapters.protocols import Trainer
from trainguard.adapters.rows.row_facts import (
    row_facts,
    scan_side,
)
from trainguard.adapters.tokenizer.row_text import render_row
from trainguard.adapters.tokenizer.vocabulary import encode
from trainguard.adapters.trainer.setup import read_setup
from trainguard.adapters.trainer.splits import train_split
from trainguard.facts.base import Array
from trainguard.facts.ragged import Sequences
from trainguard.facts.rows import RowFacts


def view_of_trainer(trainer: Trainer, row: int) -> tuple[RowFacts, list[int]]:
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
