"""Read a classification file's labels as class numbers, scores or names."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import pyarrow.compute as pc

from trainguard.adapters.rows.targets import Targets


def as_number(label: Any) -> int | float | None:
    """A CSV file holds its numbers as text."""
    try:
        number = json.loads(label) if isinstance(label, str) else label
    except ValueError:
        return None
    return number if isinstance(number, int | float) and abs(number) < 2**31 else None


def read_labels(cells: Any) -> tuple[Targets | None, tuple[str, ...], int]:
    """From each row's label as JSON: the targets, the names of the classes, and the outputs that a model needs.

    There are no targets where a row has several labels.
    """
    encoded = pc.dictionary_encode(cells.combine_chunks())
    labels, codes = [json.loads(text) for text in encoded.dictionary.to_pylist()], encoded.indices.to_numpy()
    if any(isinstance(label, list | dict) for label in labels):
        return None, (), 0
    numbers = [as_number(label) for label in labels]
    if None in numbers:
        return Targets.of_array("label", codes.astype(np.int64)), tuple(map(str, labels)), max(len(labels), 2)
    values = np.array(numbers, np.float64)
    if (values % 1).any():
        return Targets.of_array("label", values[codes]), (), 1
    return Targets.of_array("label", values.astype(np.int64)[codes]), (), max(int(values.max()) + 1, 2)
