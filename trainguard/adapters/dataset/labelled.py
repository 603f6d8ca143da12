"""Read the texts and the classes of a classification dataset together."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from trainguard.facts.base import Array
from trainguard.facts.batches import TargetFacts
from trainguard.facts.labelled import LabelledFacts
from trainguard.facts.rows import RowFacts

# As in [CLS] [SEP], or <s> </s> </s> </s> for a pair.
_MOST_SPECIAL_TOKENS = 4


def read_labelled(rows: RowFacts, targets: TargetFacts, names: Sequence[str]) -> list[LabelledFacts]:
    """Nothing for regression, or for several labels a row."""
    classes = targets.values
    if classes.ndim != 1 or targets.kind not in ("int", "text") or targets.model.num_labels == 1:
        return []
    if targets.kind == "text":
        spellings, classes = np.unique(classes, return_inverse=True)
        names = spellings.tolist()
    classes = np.where(targets.missing, -1, classes)
    known = tuple(names) if classes.max(initial=0) < len(names) else ()
    return [LabelledFacts(task=rows.task, origin=rows.origin, rows=rows, classes=classes, names=known)]


def blank_texts(rows: RowFacts) -> Array:
    """The numbers of the rows that have special tokens alone. One row is read for each short sequence."""
    short = np.flatnonzero(rows.counts.length <= _MOST_SPECIAL_TOKENS)
    if rows.tokenizer is None or not len(short):
        return short[:0]
    special = rows.tokenizer.special_ids - {rows.tokenizer.unk_id}
    candidates = short[np.isin(rows.counts.id_max[short], [0, *special])]
    hashes, firsts = np.unique(rows.detail.row_hash[candidates], return_index=True)
    is_blank = [
        special.issuperset(rows.fetch(int(at)).without_padding().ids.values.tolist()) for at in candidates[firsts]
    ]
    numbers: Array = rows.numbers[
        candidates[np.isin(rows.detail.row_hash[candidates], hashes[np.array(is_blank, bool)])]
    ]
    return numbers
