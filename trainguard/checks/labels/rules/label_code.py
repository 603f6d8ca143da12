"""Code to paste that turns a column of labels into what the loss takes."""

from __future__ import annotations

import difflib
import re
from collections import Counter

from trainguard.core.facts.base import Scope, Task
from trainguard.core.facts.batches import TargetFacts, plain_spelling
from trainguard.core.privacy import private
from trainguard.core.wording import counted, listed, quoted
from trainguard.findings import Edit

_MAX_NAMES_WRITTEN = 40
_MAX_NAMES_COMPARED = 500
# A typo is at least this many times rarer than the name that it resembles.
_RARER = 5


def cell(targets: TargetFacts) -> str:
    return f"row[{quoted(targets.column)}]"


def mapped(targets: TargetFacts, expression: str) -> str:
    return f".map(lambda row: {{{quoted(targets.column)}: {expression}}})"


def cast(targets: TargetFacts, feature: str, *, is_list: bool = False) -> str:
    feature = f"datasets.{feature}"
    return f".cast_column({quoted(targets.column)}, {f'datasets.Sequence({feature})' if is_list else feature})"


def column_note(targets: TargetFacts) -> str:
    """Collators rename the column, so a batch does not show what the dataset calls it."""
    if targets.model.is_multimodal:
        return "; where a transform or a torch dataset makes the rows, change the label in that code instead"
    is_from_batches = targets.origin.scope is not Scope.WHOLE and targets.column == "labels"
    return '; write "label" if the dataset calls it that' if is_from_batches and targets.task is Task.CLASSES else ""


def number_the_names(targets: TargetFacts) -> tuple[str, list[Edit]]:
    """The fix for labels that are strings. It joins no two classes, and names what looks like a typo."""
    counts = Counter(targets.values.ravel().tolist())
    is_list = targets.task is Task.TAGS or targets.values.ndim > 1
    # As numbers, the codes "1.1" and "1.10" would be one class.
    if all(re.fullmatch(r"-?\d+(\.\d+)?", name) for name in counts) and len(set(map(float, counts))) == len(counts):
        dtype = "float32" if any("." in name for name in counts) else "int64"
        return f"convert them with dataset{cast(targets, f'Value({quoted(dtype)})', is_list=is_list)}", []
    code, notes = "dataset", []
    names = [name for name in counts if name.strip()]
    if not is_list and len(names) < len(counts):
        code += f'.filter(lambda row: ({cell(targets)} or "").strip() != "")'
        notes.append(f"that drops {counted(counts.total() - sum(map(counts.__getitem__, names)), 'blank label')}")
    if meant := {} if is_list else _other_spellings(Counter({name: counts[name] for name in names})):
        code += mapped(targets, f"{private(repr(meant))}.get({cell(targets)}, {cell(targets)})")
        notes.append("that joins the names that differ only by case or spaces")
        names = [name for name in names if name not in meant]
    if not is_list and (typos := _likely_typos(Counter({name: counts[name] for name in names}))):
        notes.append(f"if {private(listed(typos))}, correct that first, or it stays a class of its own")
    if targets.model.has_label_names:
        numbered = f"[model.config.label2id[tag] for tag in {cell(targets)}]"
        code += mapped(targets, numbered if is_list else f"model.config.label2id[{cell(targets)}]")
        return "; ".join([f"number them with {code}", *notes]), []
    if len(names) > _MAX_NAMES_WRITTEN and not is_list:
        code += f".class_encode_column({quoted(targets.column)})"
        notes.append("each spelling becomes a class, so check dataset.features, and split the data only afterwards")
    else:
        code += cast(targets, f"ClassLabel(names={private(sorted(names))})", is_list=is_list)
        notes.append("check that list, and use the same one for every split")
    edits = []
    if len(names) > max(targets.model.num_labels or 0, 1):
        edits = [Edit("num_labels", len(names), is_minimum=True)]
        code += f", and load the model with {edits[0]}"
    return "; ".join([f"number them with {code}", *notes]), edits


def _other_spellings(counts: Counter[str]) -> dict[str, str]:
    """Each name that differs from a more common one only by case or spaces."""
    commonest: dict[str, str] = {}
    meant = {name: commonest.setdefault(plain_spelling(name), name) for name, _ in counts.most_common()}
    return {name: usual for name, usual in meant.items() if name != usual}


def _likely_typos(counts: Counter[str]) -> list[str]:
    """A clause for each name that is rare, and one letter away from a common one."""
    names = counts.most_common(_MAX_NAMES_COMPARED)
    return [
        f"{name!r} is a typo for {other!r}"
        for name, count in names
        for other, other_count in names
        if other_count >= _RARER * count and _is_typo(plain_spelling(name), plain_spelling(other))
    ]


def _is_typo(name: str, other: str) -> bool:
    """Classes often differ by a prefix, a number or their last letter, and those are no typos."""
    if name[0] != other[0] or name[:-1] == other[:-1] or re.findall(r"\d+", name) != re.findall(r"\d+", other):
        return False
    shared = sum(block.size for block in difflib.SequenceMatcher(None, name, other).get_matching_blocks())
    return len(other) >= 4 and shared == max(len(name), len(other)) - 1
