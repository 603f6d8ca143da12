"""Read what the settings and the scan of the eval sets already tell about the evaluations to come."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from trainguard.checks.evaluation.facts import (
    BestMetricFacts,
    EvalCoverageFacts,
    EvalLabelFacts,
    GenerationRoomFacts,
    KeptLogitFacts,
    LossCallFacts,
    MetricChoice,
    MetricTrendFacts,
)
from trainguard.checks.evaluation.read.metrics import read_choice
from trainguard.core.facts.base import Facts, Origin, Scope, Task
from trainguard.core.facts.batches import BatchFacts
from trainguard.core.facts.rows import RowFacts
from trainguard.hf.frameworks import definitions_of, framework_of, is_defined_in, is_library_code, kind_of
from trainguard.hf.model.parts import base_model, is_encoder_decoder
from trainguard.hf.protocols import Trainer
from trainguard.hf.trainer.log import will_evaluate
from trainguard.hf.trainer.own_code import has_own_callback, has_own_code
from trainguard.scan.splits import named_eval_sets

# What generate() adds to its prompt when nothing sets a limit. Older versions keep it as the config's max_length.
_DEFAULT_LENGTH = 20
_METHODS = ("evaluate", "evaluation_loop", "prediction_step", "compute_loss")
_BEFORE_TRAINING = Origin(detail="before step 1")


def read_room(config: Any, passed: Mapping[str, Any], prompt: int) -> GenerationRoomFacts:
    """`passed` are the keyword arguments of generate(), and `prompt` is the number of tokens that it starts from."""
    config = passed.get("generation_config") or config
    if new := passed.get("max_new_tokens"):
        return GenerationRoomFacts(room=new, target_lengths=None, setting="max_new_tokens", counted_beside=0)
    if new := getattr(config, "max_new_tokens", None):  # it wins over any max_length
        setting = "model.generation_config.max_new_tokens"
        return GenerationRoomFacts(room=new, target_lengths=None, setting=setting, counted_beside=0)
    total = passed.get("max_length") or getattr(config, "max_length", None) or _DEFAULT_LENGTH
    is_default = not passed.get("max_length") and total == _DEFAULT_LENGTH
    room = _DEFAULT_LENGTH if is_default else max(total - prompt, 0)
    return GenerationRoomFacts(room=room, target_lengths=None, counted_beside=prompt, is_default=is_default)


def read_kept_logits(trainer: Trainer, scanned: Sequence[Facts]) -> Iterator[KeptLogitFacts]:
    """`scanned` is what the scan read of the eval sets."""
    if not _keeps_all_logits(trainer) or not (memory := _memory(trainer)):
        return
    item_size = next((one.element_size() for one in trainer.model.parameters() if one.is_floating_point()), 2)
    for rows in scanned:
        if not isinstance(rows, RowFacts) or rows.origin.scope is not Scope.WHOLE or not len(rows):
            continue
        if rows.task in (Task.CAUSAL, Task.MASKED, Task.SEQ2SEQ) and rows.model.output_size:
            lengths = rows.counts.supervised if rows.task is Task.SEQ2SEQ else rows.counts.length
            shape = (len(rows), int(lengths.max()), rows.model.output_size)
            origin = Origin(detail=str(rows.origin))
            yield KeptLogitFacts(origin=origin, shape=shape, item_size=item_size, memory=memory)


def _keeps_all_logits(trainer: Trainer) -> bool:
    args = trainer.args
    is_reduced = (
        args.prediction_loss_only
        or args.batch_eval_metrics
        or not args.eval_do_concat_batches
        or getattr(trainer, "preprocess_logits_for_metrics", None) is not None
    )
    is_own = has_own_code(trainer, *_METHODS) or not is_library_code(base_model(trainer.model))
    return trainer.compute_metrics is not None and not is_reduced and not is_own


def _memory(trainer: Trainer) -> int | None:
    args = trainer.args
    if args.device.type == "cuda" and args.eval_accumulation_steps is None:
        return int(torch.cuda.get_device_properties(args.device).total_memory)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else None


def read_evaluation_plan(trainer: Trainer, scanned: Sequence[Facts]) -> Iterator[Facts]:
    """`scanned` is what the scan read of the eval sets."""
    choice = read_choice(trainer, will_evaluate=will_evaluate(trainer))
    labels = _labels(trainer, scanned, choice)
    yield labels
    if has_own_code(trainer, "compute_loss") and has_stock_prediction_step(trainer):
        is_asked = bool(labels.gives_loss) and will_evaluate(trainer) and not _generates(trainer)
        yield LossCallFacts(origin=_BEFORE_TRAINING, takes_return_outputs=not is_asked or _takes_outputs(trainer))
    yield from _coverage(trainer, choice)
    if _generates(trainer):
        yield from _generation_room(trainer, scanned)
    else:
        yield from read_kept_logits(trainer, scanned)
    if choice is not None:
        yield _best_metric(trainer, choice)
        yield MetricTrendFacts(origin=_BEFORE_TRAINING, choice=choice, eval_sets=eval_set_names(trainer))


def eval_set_names(trainer: Trainer) -> tuple[str, ...]:
    return tuple(map(str, trainer.eval_dataset)) if isinstance(trainer.eval_dataset, dict) else ()


def has_stock_prediction_step(trainer: Trainer) -> bool:
    """Whether it is that of transformers. TRL's trainers have their own, which find the labels in other ways."""
    method = kind_of(trainer).methods.prediction_step
    return all(is_defined_in(code, "transformers", "trainguard") for code in definitions_of(trainer, method))


def has_own_scoring(trainer: Trainer) -> bool:
    """Whether the user's code may make or change the metrics, outside `compute_metrics`."""
    return has_own_evaluation(trainer) or has_own_callback(trainer, "on_evaluate", "on_log")


def has_own_evaluation(trainer: Trainer) -> bool:
    return has_own_code(trainer, "evaluate", "_evaluate", "log", kind_of(trainer).methods.evaluation_loop)


def _generates(trainer: Trainer) -> bool:
    args = trainer.args
    uses_predictions = trainer.compute_metrics is not None and not args.prediction_loss_only
    return bool(getattr(args, "predict_with_generate", False) and uses_predictions)


def _labels(trainer: Trainer, scanned: Sequence[Facts], choice: MetricChoice | None) -> EvalLabelFacts:
    names = tuple(trainer.label_names)
    batches = list({facts.origin.split: facts.keys for facts in scanned if isinstance(facts, BatchFacts)}.values())
    unknown = EvalLabelFacts(
        origin=_BEFORE_TRAINING,
        keys=None,
        label_names=names,
        gives_loss=None,
        reaches_metrics=None,
        has_compute_metrics=trainer.compute_metrics is not None,
        is_loss_only=trainer.args.prediction_loss_only,
        has_own_evaluation=has_own_evaluation(trainer),
        has_own_scoring=has_own_scoring(trainer),
        choice=choice,
    )
    has_every_set = len(batches) == len(named_eval_sets(trainer.eval_dataset)) > 0
    if not has_every_set or has_own_evaluation(trainer) or not has_stock_prediction_step(trainer):
        return unknown
    # One set may be there for its predictions alone, so the best of them is judged here.
    keys = next((keys for keys in batches if _finds_labels(trainer, keys)), batches[0])
    is_found = _finds_labels(trainer, keys)
    return replace(unknown, keys=keys, gives_loss=is_found, reaches_metrics=is_found and not unknown.is_loss_only)


def _finds_labels(trainer: Trainer, keys: Sequence[str]) -> bool:
    """The rule of prediction_step."""
    if _generates(trainer):
        return "labels" in keys
    if trainer.label_names:
        return all(name in keys for name in trainer.label_names)
    return bool(getattr(trainer, "can_return_loss", False)) or "return_loss" in keys


def _takes_outputs(trainer: Trainer) -> bool:
    called = next(code for code in definitions_of(trainer, "compute_loss") if not is_defined_in(code, "trainguard"))
    parameters = inspect.signature(called, follow_wrapped=False).parameters.values()
    return any(one.name == "return_outputs" or one.kind is one.VAR_KEYWORD for one in parameters)


def _coverage(trainer: Trainer, choice: MetricChoice | None) -> Iterator[EvalCoverageFacts]:
    args, sets = trainer.args, named_eval_sets(trainer.eval_dataset)
    # How several ranks share the last rows is left to the evaluation itself.
    has_own_loader = has_own_code(trainer, kind_of(trainer).methods.eval_loader, "_get_eval_sampler", "evaluate")
    if has_own_loader or args.world_size > 1 or not has_stock_prediction_step(trainer):
        return
    for name, dataset in sets.items():
        if hasattr(dataset, "__len__") and not isinstance(dataset, torch.utils.data.IterableDataset):
            rows = len(dataset)
            yield EvalCoverageFacts(
                origin=Origin(detail=f"{name}, before step 1"),
                rows=rows,
                evaluated=rows - (rows % args.eval_batch_size if args.dataloader_drop_last else 0),
                choice=choice if len(sets) == 1 and not has_own_scoring(trainer) else None,
            )


def _generation_room(trainer: Trainer, scanned: Sequence[Facts]) -> Iterator[GenerationRoomFacts]:
    model = trainer.model
    # Only an encoder-decoder starts every row from the same single token.
    is_known = is_encoder_decoder(model) and has_stock_prediction_step(trainer) and not has_own_evaluation(trainer)
    of_sets = [facts for facts in scanned if isinstance(facts, RowFacts) and not facts.origin.scope.is_batch]
    all_rows = [rows for rows in of_sets if rows.has_labels and len(rows)]
    if not is_known or not all_rows or has_own_code(base_model(model), "generate"):
        yield GenerationRoomFacts(origin=_BEFORE_TRAINING, room=None, target_lengths=None)
        return
    room = read_room(getattr(model, "generation_config", None), {"max_length": trainer.args.generation_max_length}, 1)
    # The set with the longest target comes first, so that the fix which is shown serves them all.
    for rows in sorted(all_rows, key=lambda rows: -rows.counts.supervised.max()):
        lengths = rows.counts.supervised - rows.detail.pad_targets
        yield replace(room, origin=Origin(detail=str(rows.origin)), target_lengths=lengths)


def _best_metric(trainer: Trainer, choice: MetricChoice) -> BestMetricFacts:
    has_metrics, sets = trainer.compute_metrics is not None, eval_set_names(trainer)
    losses = tuple(f"eval_{name}_loss" for name in sets) or ("eval_loss",)
    framework = next(filter(None, map(framework_of, type(trainer).__mro__)), None)
    # Other frameworks log figures of their own, but none of them under the name of a loss.
    has_only_losses = not has_metrics and framework is not None and framework.name == "transformers"
    is_known = choice.key in losses or choice.key == "eval_loss" or has_only_losses
    is_timing = choice.key.endswith(("_runtime", "_per_second", "_time"))
    names = losses if is_known and not is_timing and not has_own_scoring(trainer) else None
    return BestMetricFacts(origin=_BEFORE_TRAINING, choice=choice, names=names, has_compute_metrics=has_metrics)
