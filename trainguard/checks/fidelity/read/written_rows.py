"""Find what the user wrote in the columns that a train set still has, or had in the trainer's constructor."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trainguard.checks.fidelity.facts import FidelityFacts
from trainguard.checks.fidelity.read.sample import SAMPLE_ROWS, read_fidelity, read_text_pairs
from trainguard.core.facts.base import Array, Facts, Origin, Task
from trainguard.core.facts.batches import LabeledFacts, TargetFacts
from trainguard.core.facts.ragged import Ragged, Sequences
from trainguard.core.facts.raw import Flaw, FlawFacts
from trainguard.core.facts.rows import RowFacts, Truncation
from trainguard.hf.tokenizer.chat_template import USUAL_ROLE
from trainguard.hf.tokenizer.row_text import render_row
from trainguard.hf.tokenizer.vocabulary import encode
from trainguard.scan.collator_probe import Split
from trainguard.scan.flaws import FlawFinder, Turns, columns_to_judge
from trainguard.scan.raw_columns import formatted_rows, is_arrow_dataset, read_flaws
from trainguard.scan.rows.row_facts import row_facts, scan_side
from trainguard.scan.rows.setup import Setup
from trainguard.scan.sources import ArrowSource, spread

_HEADERS_READ = 8
_TOKENS_READ = 2048

# As in [CLS] [SEP], or <s> </s> </s> </s> for a pair.
_MAX_SPECIAL_TOKENS = 4


def read_written_rows(setup: Setup, split: Split, scanned: Sequence[Facts]) -> list[Facts]:
    """`scanned` is all that was read before step 1."""
    own = [one for one in scanned if one.origin.split == split.origin.split and not one.origin.scope.is_batch]
    all_rows = [one for one in own if isinstance(one, RowFacts)]
    if not all_rows:
        return []
    rows = next((one for one in all_rows if one.has_labels), all_rows[0])
    if setup.task is Task.CLASSES:
        targets = next((one for one in own if isinstance(one, TargetFacts)), None)
        return [] if targets is None else _read_classes(setup, split, rows, targets)
    found = read_fidelity(setup, rows, rows.read_cells)
    compared = next((one for one in found if isinstance(one, FidelityFacts)), None)
    return found if compared is None else [*found, _read_flaws(setup, split, compared)]


def read_before_packing(
    setup: Setup, dataset: Any, origin: Origin, formatter: Callable[..., Any] | None
) -> list[Facts]:
    """Packing removes the raw columns, so some rows are rendered here as the trainer renders them."""
    source, tokenizer = ArrowSource(dataset), setup.live_tokenizer
    if tokenizer is None or "input_ids" in source.columns:
        return []
    positions = spread(len(source), SAMPLE_ROWS)
    cells = [source.cells(position) for position in positions.tolist()]
    if formatter is not None:
        formatted = formatted_rows(source, formatter, SAMPLE_ROWS)
        cells = [{**row, "text": formatted.get(at)} for at, row in zip(positions.tolist(), cells, strict=True)]
    texts = [text for row in cells for text in render_row(tokenizer, row, setup.text_field)]
    if len(texts) != len(cells) or not texts:
        return []
    ids = Ragged.of(encode(tokenizer, [text.whole for text in texts], add_special_tokens=not texts[0].is_chat))
    whole = replace(setup, truncation=Truncation())
    rows = row_facts(whole, scan_side(whole, Sequences(ids, ids)), origin, positions)
    found = read_fidelity(whole, rows, cells.__getitem__)
    return [*found, read_flaws(source, source.columns, setup, origin)]


def _read_classes(setup: Setup, split: Split, rows: RowFacts, targets: TargetFacts) -> list[Facts]:
    if setup.model.is_multimodal or not np.array_equal(rows.numbers, targets.numbers):
        return []
    feature = (getattr(split.dataset, "features", None) or {}).get(targets.column)
    finder = FlawFinder(setup)
    finder.flaws[Flaw.EMPTY] = dict.fromkeys(blank_texts(rows).tolist(), "the input")
    names = getattr(feature, "names", None) or setup.model.class_names
    return [finder.facts(rows.origin, len(rows)), *read_labeled(rows, targets, names), *read_text_pairs(setup, rows)]


def _read_flaws(setup: Setup, split: Split, compared: FidelityFacts) -> FlawFacts:
    """Only of the columns that the text was made from. Others may be left over from an earlier step."""
    rows, columns = compared.rows, compared.columns
    if not columns_to_judge(columns, lambda _: False) or not is_arrow_dataset(split.dataset):
        return _flaws_in_headers(setup, rows)
    source = ArrowSource(split.dataset)
    if split.is_indexed_by_trainer and source.order is not None:
        source.numbers = source.order
    facts = read_flaws(source, columns, setup, rows.origin)
    if len(columns - {"tools", "system", "input", "context"}) > 1 and "messages" in columns:
        # The answers come from another column.
        facts = replace(facts, flaws={**facts.flaws, Flaw.NO_ANSWER: {}})
    unknown = np.flatnonzero(np.isin(rows.numbers, list(facts.flaws[Flaw.ROLE_UNKNOWN])))
    # The user's own code may have renamed the roles on their way to the text.
    if len(unknown) and facts.usual_roles.keys().isdisjoint(_roles_in_headers(rows, int(unknown[0]))):
        return replace(facts, flaws={**facts.flaws, Flaw.ROLE_UNKNOWN: {}})
    return facts


def _flaws_in_headers(setup: Setup, rows: RowFacts) -> FlawFacts:
    """Where no messages are left, the headers of some rows still show their roles."""
    finder, positions = FlawFinder(setup), spread(len(rows), _HEADERS_READ)
    # Only other names for the usual roles count, since a collator that adds noise may garble a header.
    names = {*USUAL_ROLE, *USUAL_ROLE.values(), "system"}
    chats = [
        [{"role": role} for role in _roles_in_headers(rows, position) if role.lower() in names]
        for position in positions.tolist()
    ]
    if any(chats):
        # As a prompt, since a row that was cut or packed need not show its answer.
        finder.read_turns("prompt", Turns.of_lists(chats), rows.numbers[positions])
        finder.flaws[Flaw.ROLE_SKIPPED].clear()
    origin = replace(rows.origin, detail=f"the headers of {len(positions)} rows")
    return replace(finder.facts(origin, len(positions)), has_messages=False)


def _roles_in_headers(rows: RowFacts, position: int) -> Iterable[str]:
    """Nothing where the template's header does not spell out a role."""
    chat = rows.tokenizer.chat if rows.tokenizer else None
    before, role, after = chat.response_marker.partition("assistant") if chat else ("", "", "")
    if rows.tokenizer is None or not (role and before.strip() and after):
        return []
    text = rows.tokenizer.decode(rows.fetch(position).without_padding().ids.values[:_TOKENS_READ].tolist())
    # Where "<|" is all that opens a header, other special tokens look like headers too.
    if before.count("<") > before.count(">"):
        return [name for name in re.findall(r"<\|(\w+)\|>", text) if name in USUAL_ROLE]
    return re.findall(f"{re.escape(before)}([\\w-]+){re.escape(after[0])}", text)


def read_labeled(rows: RowFacts, targets: TargetFacts, names: Sequence[str]) -> list[LabeledFacts]:
    """Nothing for regression, or for several labels a row."""
    classes = targets.values
    if classes.ndim != 1 or targets.kind not in ("int", "text") or targets.model.num_labels == 1:
        return []
    if targets.kind == "text":
        spellings, classes = np.unique(classes, return_inverse=True)
        names = spellings.tolist()
    classes = np.where(targets.missing, -1, classes)
    known = tuple(names) if classes.max(initial=0) < len(names) else ()
    return [LabeledFacts(task=rows.task, origin=rows.origin, rows=rows, classes=classes, names=known)]


def blank_texts(rows: RowFacts) -> Array:
    """The numbers of the rows that have special tokens alone. One row is read for each short sequence."""
    short = np.flatnonzero(rows.counts.length <= _MAX_SPECIAL_TOKENS)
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
