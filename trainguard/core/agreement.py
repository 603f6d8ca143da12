"""Make the findings of one report give one value for each setting."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from trainguard.core.hits import Hit
from trainguard.findings import Edit


@dataclass(frozen=True)
class Choice:
    """The value that a report gives for a setting, and the hit that asked for it."""

    edit: Edit
    hit: Hit


def choose(hits: Iterable[Hit]) -> dict[str, Choice]:
    """Of minimums the largest is chosen, which meets them all. Otherwise the most severe finding decides."""
    chosen: dict[str, Choice] = {}
    for hit in sorted(hits, key=lambda hit: -hit.finding.severity.weight):
        for edit in hit.finding.edits:
            known = chosen.get(name := _full_name(hit, edit))
            if known is None or _exceeds(edit, known.edit):
                chosen[name] = Choice(edit, hit)
    return chosen


def with_chosen_values(hit: Hit, chosen: Mapping[str, Choice]) -> Hit:
    for edit in hit.finding.edits:
        choice = chosen.get(_full_name(hit, edit))
        if choice is not None and choice.edit != edit:
            hit = _with_value(hit, edit, choice)
    return hit


def _full_name(hit: Hit, edit: Edit) -> str:
    """The setting as the fix writes it, since model.generation_config.max_length is not the trainer's max_length."""
    written = re.search(rf"[\w.]*\b{re.escape(edit.setting)}(?==)", hit.finding.fix)
    return written[0] if written else edit.setting


def _exceeds(edit: Edit, other: Edit) -> bool:
    are_numbers = isinstance(edit.value, int) and isinstance(other.value, int)
    return (edit.is_minimum or other.is_minimum) and are_numbers and edit.value > other.value


def _with_value(hit: Hit, old: Edit, choice: Choice) -> Hit:
    mine, theirs = hit.finding, choice.hit.finding
    texts = dict(mine.public_texts)
    reason = f"{choice.hit.split} needs" if choice.hit.split not in ("", hit.split) else f"{theirs.code} asks for"
    note = f" ({reason} that value)"
    if old.is_minimum and choice.edit.is_minimum and len(mine.edits) == len(theirs.edits) == 1 and not texts:
        # The other fix says what comes with the larger value, such as passing the model's positions.
        fix, public_fix = theirs.fix + note, theirs.without_excerpts().fix + note
    elif str(old) in mine.fix:
        fix, public_fix = (
            text.replace(str(old), str(choice.edit)) + note for text in (mine.fix, mine.without_excerpts().fix)
        )
    else:
        others = [str(edit) for edit in mine.edits if edit != old]
        fix = public_fix = "set " + " and ".join([*others, str(choice.edit)]) + note
    texts["fix"] = public_fix
    if public_fix == fix:
        del texts["fix"]
    edits = tuple(choice.edit if edit == old else edit for edit in mine.edits)
    return hit.with_finding(fix=fix, edits=edits, public_texts=tuple(texts.items()))
