"""Read a file's labels as class numbers, scores, names or KTO's true and false. The whole column decides."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc

from trainguard.core.facts.base import Array
from trainguard.core.paths import UnreadableInput
from trainguard.core.privacy import private
from trainguard.data_files.csv_rows import READ_AS_MISSING
from trainguard.scan.rows.targets import Targets

# Without zeros in front, as in the code "007".
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*|(?=\.[0-9]))(\.[0-9]+)?([eE][-+][0-9]+)?")
_DECIMAL_COMMA = re.compile(r"-?[0-9]+,[0-9]+")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|(DIV/0|NULL|NUM|REF|VALUE)!|NAME\?)")
_NO_NUMBER = {word.lower() for word in READ_AS_MISSING} | {"?", "-"}
# More different values than this, in fewer than two rows each, are no classes.
_MAX_CLASSES_OF_ONE_ROW = 20
_MAX_STRAYS = 0.1


@dataclass(frozen=True, eq=False)
class Labels:
    """`values` gives for each label, by its `label_key`, the name or number that it is read as. None is no label."""

    values: Mapping[str, Any]
    # For each row.
    is_missing: Array
    # For each row that has a label. None where rows have several labels.
    targets: Targets | None = None
    names: tuple[str, ...] = ()
    # That a model needs.
    outputs: int = 0


def label_key(label: Any) -> str:
    return json.dumps(label, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))


def read_labels(cells: Any, quirks: dict[str, str]) -> Labels:
    """Read a column that holds the `label_key` of each row."""
    encoded = pc.dictionary_encode(cells.combine_chunks())
    keys, codes = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
    labels = list(map(json.loads, keys))
    if any(isinstance(label, list | dict) for label in labels):
        return Labels(dict(zip(keys, labels, strict=True)), np.zeros(len(codes), bool))
    texts = [label if isinstance(label, str) else key for key, label in zip(keys, labels, strict=True)]
    rows_with: Counter[str] = Counter()
    for text, count in zip(texts, np.bincount(codes).tolist(), strict=True):
        rows_with[text] += count
    meanings = _meanings(rows_with, quirks)
    read = [meanings[text] for text in texts]
    values, is_missing = dict(zip(keys, read, strict=True)), np.array([value is None for value in read])[codes]
    if names := tuple(dict.fromkeys(value for value in read if isinstance(value, str))):
        places = {name: place for place, name in enumerate(names)}
        classes = np.array([places.get(value, -1) for value in read])[codes[~is_missing]]
        return Labels(values, is_missing, Targets.of_array("label", classes), names, max(len(names), 2))
    numbers = np.array([value or 0 for value in read], np.float64)[codes[~is_missing]]
    if (numbers % 1).any():
        return Labels(values, is_missing, Targets.of_array("label", numbers), (), 1)
    outputs = max(int(numbers.max(initial=0)) + 1, 2)
    return Labels(values, is_missing, Targets.of_array("label", numbers.astype(np.int64)), (), outputs)


def kto_scale(labels: Array) -> tuple[int, int]:
    """The numbers that stand for false and true. Thumbs down is -1 only where no label is 0."""
    return (-1, 1) if (labels == -1).any() and not (labels == 0).any() else (0, 1)


def _meanings(rows_with: Counter[str], quirks: dict[str, str]) -> Mapping[str, Any]:
    """Each text as a number, or else each as a name. One that is neither means None."""
    names = {text: None if _SPREADSHEET_ERROR.fullmatch(text.strip()) else text for text in rows_with}
    numbers = {text: _as_number(unicodedata.normalize("NFKC", text).strip()) for text in rows_with}
    words = (text for text, number in numbers.items() if number is None and names[text])
    strays = [text for text in words if text.strip().lower() not in _NO_NUMBER]
    if strays and all(_DECIMAL_COMMA.fullmatch(text.strip()) for text in strays):
        raise UnreadableInput(
            f"the label {private(repr(strays[0]))} may be a score with a decimal comma, or several classes; "
            "write scores with a point, and several classes as a list in JSON Lines"
        )
    count = sum(number is not None for number in numbers.values())
    is_continuous = count > max(_MAX_CLASSES_OF_ONE_ROW, rows_with.total() / 2)
    fractions = [text.strip() for text, number in numbers.items() if number is not None and number % 1]
    are_few = sum(rows_with[text] for text in strays) <= max(1, _MAX_STRAYS * rows_with.total())
    if not count or (strays and not (fractions and (are_few or is_continuous))):
        return names
    if not is_continuous and (code := _code_among(fractions)):
        quirk = f"the label {private(repr(code))} was read as the name of a class, and not as a number"
        quirks[quirk] = "keep the labels as strings; if they are scores, write them all with as many decimals"
        return names if strays else {text: None if number is None else text for text, number in numbers.items()}
    return numbers


def _as_number(text: str) -> int | float | None:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if not _NUMBER.fullmatch(text) or not abs(number := float(text)) < 2**31:
        return None
    return int(text) if text.lstrip("-").isdigit() else number


def _code_among(fractions: list[str]) -> str | None:
    """A label such as "1.10" beside "1.2". A program writes scores with no last zero, or all with as many decimals."""
    decimals = {text: text.partition(".")[2] for text in fractions if "e" not in text.lower()}
    if len(set(map(len, decimals.values()))) < 2:
        return None
    return next((text for text, digits in decimals.items() if digits.endswith("0")), None)
