"""The healthy run and the faults that one architecture is put through."""

import copy
import functools
import math
from dataclasses import dataclass
from enum import Enum

import torch
import transformers as hf
from torch.nn.utils.rnn import pad_sequence

from tests import kit
from tests.architectures import measure, tiny
from tests.architectures.rows import IGNORED, LENGTH, Labels, make_rows, sentence, tokenizer
from trainguard import TrainGuard, audit

_LONG = 2 * tiny.POSITIONS
_REHEARSED = ("gradient-scaled", "gradient-differs", "logits-read-later-tokens", "training-differs-from-generation")


class Verdict(Enum):
    NOT_BUILT = "not built"
    QUIET = "quiet"
    CAUGHT = "caught"
    SKIPPED = "skipped"
    DIFFERS = "differs"
    FALSE_ALARM = "false alarm"
    MISSED = "missed"
    CRASHED = "crashed"
    CHANGED = "changed"

    @property
    def is_failure(self):
        return self not in (Verdict.NOT_BUILT, Verdict.QUIET, Verdict.CAUGHT, Verdict.SKIPPED, Verdict.DIFFERS)


@dataclass(frozen=True)
class Result:
    trial: str
    verdict: Verdict
    detail: str = ""


@dataclass(frozen=True)
class Subject:
    """A tiny model that trains, and its weights after a run with no guard."""

    model: torch.nn.Module
    labels: Labels
    weights: dict
    # The model as its default config builds it, where that attends both ways.
    both_ways: torch.nn.Module | None

    @property
    def rows(self):
        return make_rows(self.model, self.labels)


def run_trials(architecture, only=None):
    """The results of every trial that applies to the architecture, or `only` of that one of this module's trials."""
    try:
        subject = _prepare(architecture)
    except LookupError as error:
        return [Result("build", Verdict.NOT_BUILT, str(error))]
    trials = [only] if only else [healthy, long_rows, id_past_the_table, wrong_labels, packing]
    return [result for trial in trials for result in trial(subject)]


def _prepare(architecture):
    errors = []
    for shape in tiny.SHAPES:
        try:
            return _subject(architecture, shape)
        except Exception as error:
            errors.append(error)
    raise LookupError(" ".join(repr(errors[0]).split())[:160])


def _subject(architecture, shape):
    model, both_ways = tiny.build(architecture, shape), None
    if architecture.head in ("masked", "classes", "tags"):
        labels = Labels(architecture.head)
    elif architecture.head != "causal" and getattr(model.config, "is_encoder_decoder", False):
        labels = Labels.ANSWER
    else:
        if measure.sees_ahead(model):
            both_ways, model = model, tiny.build(architecture, shape, is_decoder=True, causal=True)
            if measure.sees_ahead(model):
                raise ValueError("no setting makes it causal")
        if (labels := measure.next_token_labels(model)) is None:
            raise ValueError("its loss is not the cross entropy of its logits")
    return Subject(model, labels, _train(model, make_rows(model, labels)), both_ways)


def _trainer(model, rows, guard=None, collator=hf.default_data_collator, **settings):
    settings |= {"learning_rate": 1e-4, "logging_strategy": "no", "logging_nan_inf_filter": False}
    return kit.trainer(guard, rows, tok=tokenizer(), model=model, collator=collator, as_table=False, **settings)


def _train(model, rows, guard=None, **options):
    model = copy.deepcopy(model)
    loss = _trainer(model, rows, guard, **options).train().training_loss
    if not 0 < loss < math.inf or not all(weight.isfinite().all() for weight in model.parameters()):
        raise ValueError(f"training gave a loss of {loss}, or weights that are not finite")
    return kit.weights(model)


def healthy(subject):
    guard = TrainGuard(fail_on="never")
    weights = _train(subject.model, subject.rows, guard)
    is_changed = not kit.same_weights(weights, subject.weights)
    if crashes := [entry.reason for entry in guard.report.skipped if entry.crashed]:
        yield Result("healthy", Verdict.CRASHED, crashes[0])
    # A model that differs between two plain runs says nothing of the guard.
    elif is_changed and kit.same_weights(_train(subject.model, subject.rows), subject.weights):
        yield Result("healthy", Verdict.CHANGED)
    elif codes := kit.codes(guard.report.findings):
        yield Result("healthy", Verdict.FALSE_ALARM, ", ".join(codes))
    else:
        yield Result("healthy", Verdict.QUIET)


def rehearsal(subject):
    """Padded rows, accumulation and checkpointing. A mismatch may be the model's own bug, so it is no failure."""
    rows = [row for length in (LENGTH, LENGTH - 5) for row in make_rows(subject.model, subject.labels, length)[:8]]
    settings = {
        "gradient_accumulation_steps": 2,
        "gradient_checkpointing": subject.model.supports_gradient_checkpointing,
    }
    train = functools.partial(_train, subject.model, rows, collator=_padded, max_steps=1, **settings)
    try:
        plain = train()
    except Exception as error:
        yield Result("rehearsal", Verdict.NOT_BUILT, repr(error)[:160])
        return
    guard = TrainGuard(fail_on="never", rehearse=True, ignore=["saving-crashes"])
    if not kit.same_weights(train(guard=guard), plain) and kit.same_weights(train(), plain):
        yield Result("rehearsal", Verdict.CHANGED)
    found = {finding.code: finding for finding in guard.report.findings}
    skipped = {entry.code: entry for entry in guard.report.skipped}
    for code in _REHEARSED:
        if code in found:
            yield Result(
                code, Verdict.DIFFERS, f"{found[code].severity.value}: {found[code].cause}; {found[code].evidence}"
            )
        elif code in skipped:
            yield Result(code, Verdict.CRASHED if skipped[code].crashed else Verdict.SKIPPED, skipped[code].reason)
        elif code in guard.report.passed:
            yield Result(code, Verdict.QUIET)


def _padded(rows):
    fillers = {"labels": IGNORED, "input_ids": tokenizer().pad_token_id}
    columns = {name: [torch.as_tensor(row[name]) for row in rows] for name in rows[0]}
    return {
        name: pad_sequence(cells, True, fillers.get(name, 0)) if cells[0].ndim == 1 else torch.stack(cells)
        for name, cells in columns.items()
    }


def _judge(trial, code, findings, *, is_fault):
    codes = kit.codes(findings)
    if is_fault:
        return Result(trial, Verdict.CAUGHT) if code in codes else Result(trial, Verdict.MISSED, ", ".join(codes))
    return Result(trial, Verdict.FALSE_ALARM, code) if code in codes else Result(trial, Verdict.QUIET)


def _errors(model, rows):
    return audit(_trainer(model, rows)).errors


def long_rows(subject):
    """The longest row that the model takes must pass, and one more token must not."""
    model, labels = subject.model, subject.labels
    longest = measure.longest_row(model, labels, up_to=_LONG)
    yield _judge("longest row", "position-overflow", _errors(model, make_rows(model, labels, longest)), is_fault=False)
    if longest < _LONG:
        errors = _errors(model, make_rows(model, labels, longest + 1))
        yield _judge("row too long", "position-overflow", errors, is_fault=True)


def id_past_the_table(subject):
    rows = subject.rows
    rows[0]["input_ids"][1] = tiny.VOCABULARY
    is_fault = not measure.accepts(subject.model, rows[0])
    yield _judge("id past the table", "token-id-out-of-range", _errors(subject.model, rows), is_fault=is_fault)


def wrong_labels(subject):
    if subject.labels not in (Labels.IN_PLACE, Labels.SHIFTED):
        return
    model = subject.model
    masked = [row | {"labels": [IGNORED] * LENGTH} for row in subject.rows]
    yield _judge("all labels masked", "no-supervised-tokens", _errors(model, masked), is_fault=True)
    if subject.labels is Labels.IN_PLACE:
        code, rows = "labels-shifted-twice", make_rows(model, Labels.SHIFTED)
    else:
        code, rows = "labels-never-shifted", make_rows(model, Labels.IN_PLACE)
    yield _judge("wrong shift", code, _errors(model, rows), is_fault=True)
    if subject.both_ways is not None:
        yield _judge("sees ahead", "model-sees-ahead", _errors(subject.both_ways, subject.rows), is_fault=True)


def packing(subject):
    # The flattening collator makes labels for a model that shifts them, and PaliGemma needs more than it gives.
    if subject.labels is not Labels.IN_PLACE or "token_type_ids" in subject.rows[0]:
        return
    yield from _packed_run("packing", subject.model)
    if subject.model.config.get_text_config() is not subject.model.config:
        # As a multimodal checkpoint is loaded, once Trainer has turned the outer config's cache off.
        model = copy.deepcopy(subject.model)
        model.config.use_cache = False
        model.config.get_text_config().use_cache = True
        yield from _packed_run("packing, text cache", model)


def _packed_run(trial, model):
    if (leaks := measure.packed_examples_leak(model)) is None:
        return
    guard = TrainGuard(fail_on="never")
    rows = [{"input_ids": sentence(number)} for number in range(16)]
    _train(model, rows, guard, collator=hf.DataCollatorWithFlattening())
    yield _judge(trial, "packed-examples-attend", guard.report.findings, is_fault=leaks)
