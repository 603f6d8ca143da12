"""Texts that each have one class."""

from __future__ import annotations

from dataclasses import dataclass

from trainguard.facts.base import Array, Facts
from trainguard.facts.rows import RowFacts


@dataclass(frozen=True, kw_only=True, eq=False)
class LabelledFacts(Facts):
    """`classes` has a number for each row, which is negative for no class. `names` may be empty."""

    rows: RowFacts
    classes: Array
    names: tuple[str, ...]
    # For an eval file, whose classes are numbered apart from those of the train file.
    train_names: tuple[str, ...] = ()


def plain_spelling(name: str) -> str:
    """What the spellings of one class have in common. Single letters may differ by case on purpose."""
    name = " ".join(name.split())
    # Not casefold(), which also joins different words, such as "Maße" and "Masse".
    return name.lower() if len(name) > 1 else name
