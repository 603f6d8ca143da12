"""Audit one batch, in a loop that is not a Trainer."""

import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from trainguard.core.facts.base import Facts, Origin, Scope, Task, Unavailable
from trainguard.core.facts.rows import RowFacts
from trainguard.core.ledger import Ledger
from trainguard.core.settings import load_options
from trainguard.findings import Report
from trainguard.hf.model.architecture import read_model
from trainguard.hf.model.media_plan import with_processor
from trainguard.hf.model.parts import base_model, has_own_forward
from trainguard.hf.tokenizer.vocabulary import read_tokenizer, text_tokenizer
from trainguard.report import terminal, text
from trainguard.scan.rows.layout import preference_layout
from trainguard.scan.rows.row_facts import facts_of_batch, structure_facts
from trainguard.scan.rows.setup import Setup

# Reading a model and a chat template takes far longer than checking a batch.
_setups: WeakKeyDictionary[Any, tuple[tuple[Any, ...], Setup]] = WeakKeyDictionary()
_printed: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()


def audit_batch(batch: Mapping[str, Any], model: Any, tokenizer: Any = None, *, ignore: Iterable[str] = ()) -> Report:
    """Check one batch before its forward pass, in a loop that is not a Trainer. It is cheap enough for every step.

    Labels are judged as the model's own loss would read them. A batch with no labels gets the checks of its inputs.
    Each kind of warning is printed the first time that it is found for this model, since `raise_for_errors` shows none.
    """
    report = report_on_batch(batch, model, tokenizer, ignore=ignore)
    printed = _printed.setdefault(model, set())
    for warning in report.warnings:
        if warning.code not in printed:
            printed.add(warning.code)
            # A closed or full log must not end the run.
            with suppress(Exception):
                terminal.write([[], *text.finding_lines(warning, 'audit_batch(..., ignore=["{}"])')], sys.stderr)
    return report


def report_on_batch(batch: Mapping[str, Any], model: Any, tokenizer: Any, *, ignore: Iterable[str]) -> Report:
    if not isinstance(batch, Mapping):
        raise TypeError(f"audit_batch needs a mapping such as {{'input_ids': ...}}, not {type(batch).__name__}")
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"audit_batch needs a torch model as its second argument, not {type(model).__name__}")
    ledger, origin = Ledger(load_options(ignore=ignore)), Origin("the batch", scope=Scope.LONE_BATCH)
    try:
        setup = _setup(model, tokenizer)
        if layout := preference_layout(batch):
            setup = replace(setup, task=layout[0])
        elif setup.task is Task.OTHER and "labels" in batch:
            setup = replace(setup, task=_task_of_labels(batch))
        collated = setup.read_batch({name: _as_array(value) for name, value in batch.items()})
        facts: list[Facts] = facts_of_batch(setup, collated, origin)
        if "labels" in batch:
            facts.append(structure_facts(setup, collated, origin))
        if not collated.sides and RowFacts in setup.data_kinds:
            reason = "the batch has no input_ids matrix"
            facts.append(Unavailable(task=setup.task, origin=origin, kinds=(RowFacts,), reason=reason))
        ledger.examine(facts)
    except Exception as error:
        ledger.note_crash("reading-a-batch", error)
    return ledger.report()


def _setup(model: Any, processing_class: Any) -> Setup:
    base, live = base_model(model), text_tokenizer(processing_class)
    key = (
        id(processing_class),
        live and len(live),
        getattr(live, "pad_token_id", None),
        getattr(getattr(base, "config", None), "vocab_size", None),
    )
    if _setups.get(model, (None,))[0] != key:
        tokenizer = None if live is None else read_tokenizer(live)
        facts = read_model(model, tokenizer)
        if has_own_forward(base):
            # The caller vouches that this is the model's input, and no later lookup could confirm a bad id.
            facts = replace(facts, custom_inputs="")
        facts = replace(facts, media=with_processor(facts.media, processing_class))
        _setups[model] = (key, Setup(facts.task, facts, tokenizer, live))
    return _setups[model][1]


def _task_of_labels(batch: Mapping[str, Any]) -> Task:
    """For a model of no known class: labels that copy the inputs where they are not masked are a causal model's."""
    given = [_as_array(batch.get(name)) for name in ("input_ids", "labels")]
    if not all(isinstance(value, torch.Tensor | np.ndarray) for value in given):
        return Task.OTHER
    ids, labels = map(torch.as_tensor, given)
    return Task.CAUSAL if ids.shape == labels.shape and bool(((labels == ids) | (labels < 0)).all()) else Task.OTHER


def _as_array(value: Any) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], list) and len(set(map(len, value))) == 1:
        return torch.tensor(value)
    return value
