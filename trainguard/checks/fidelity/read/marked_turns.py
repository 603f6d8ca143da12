"""Find the turns that the data marks as not to be trained, as with `"weight": 0`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

# As OpenAI, Mistral, Axolotl, ms-swift, torchtune and others write it. 0 and False are equal.
MARKS: dict[str, Any] = {
    "weight": 0,
    "train": False,
    "training": False,
    "trainable": False,
    "loss": False,
    "loss_scale": 0,
    "loss_mask": 0,
    "masked": True,
}
MARKED_ROWS = 4
# A prompt is masked as a whole, or trained as a whole by choice.
_TRAINED_COLUMNS = ("messages", "conversations", "completion", "chosen", "rejected")


def mark_of(turn: Mapping[str, Any], column: str) -> str:
    """The key that says not to train this turn, or else ""."""
    keys = turn.keys() & MARKS.keys() if column in _TRAINED_COLUMNS else ()
    return min((key for key in keys if isinstance(turn[key], int | float) and turn[key] == MARKS[key]), default="")


def has_marked_turn(cells: Mapping[str, Any]) -> bool:
    return any(mark_of(turn, column) for turn, column in _turns(cells))


def may_have_marks(cells: Mapping[str, Any]) -> bool:
    """In a table, every turn has each key that any turn has."""
    return any(not MARKS.keys().isdisjoint(turn) for turn, _ in _turns(cells))


def marked_rows(raw_row: Callable[[int], Mapping[str, Any]], positions: Iterable[int]) -> list[int]:
    """The first few of these rows that have a marked turn."""
    return list(islice((position for position in positions if has_marked_turn(raw_row(position))), MARKED_ROWS))


def _turns(cells: Mapping[str, Any]) -> Iterator[tuple[Mapping[str, Any], str]]:
    for column in _TRAINED_COLUMNS:
        if isinstance(chat := cells.get(column), list):
            yield from ((turn, column) for turn in chat if isinstance(turn, Mapping))
