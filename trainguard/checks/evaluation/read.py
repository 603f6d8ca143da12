"""Read the settings of an evaluation, its metrics, the choice of the best one, and a crash of `compute_metrics`."""

import inspect
import numbers
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers import EarlyStoppingCallback

from trainguard.checks.evaluation.facts import (
    BestMetricFacts,
    EvalCoverageFacts,
    EvalLabelFacts,
    GenerationRoomFacts,
    KeptLogitFacts,
    LossCallFacts,
    MetricCallFacts,
    MetricChoice,
    MetricFacts,
    MetricTrendFacts,
    Shape,
)
from trainguard.core.facts.base import IGNORE_INDEX, Facts, Origin, Scope, Task
from trainguard.core.facts.batches import BatchFacts
from trainguard.core.facts.rows import RowFacts
from trainguard.hf import compat
from trainguard.hf.frameworks import definitions_of, framework_of, is_defined_in, is_library_code, kind_of
from trainguard.hf.model.parts import base_model, class_of, is_encoder_decoder
from trainguard.hf.protocols import Trainer
from trainguard.hf.trainer.log import unstorable_types, will_evaluate
from trainguard.hf.trainer.own_code import callbacks_of, has_own_callback, has_own_code
from trainguard.runtime.last_good_step import saves_checkpoints
from trainguard.scan.splits import named_eval_sets

_TIMINGS = ("_runtime", "_per_second", "_preparation_time", "_compilation_time")
_PROGRESS = ("epoch", "step", "num_input_tokens_seen")
# Between an evaluation's result and Trainer's use of it.
_METHODS_THAT_READ_METRICS = ("_evaluate", "_maybe_log_save_evaluate", "_determine_best_metric", "_save_checkpoint")
# What generate() adds to its prompt when nothing sets a limit. Older versions keep it as the config's max_length.
_DEFAULT_LENGTH = 20
_METHODS = ("evaluate", "evaluation_loop", "prediction_step", "compute_loss")
_BEFORE_TRAINING = Origin(detail="before step 1")


def read_choice(trainer: Trainer, *, will_evaluate: bool = True) -> MetricChoice | None:
    args = trainer.args
    if not getattr(args, "metric_for_best_model", None):
        return None
    followers = ["the choice of the best checkpoint"] if saves_checkpoints(trainer) else []
    if any(isinstance(callback, EarlyStoppingCallback) for callback in callbacks_of(trainer)):
        followers.append("early stopping")
    mode = _plateau_mode(trainer)
    is_read = compat.compares_metrics_after_each_evaluation(trainer) or args.load_best_model_at_end or bool(mode)
    is_required = will_evaluate and is_read and not has_own_code(trainer, *_METHODS_THAT_READ_METRICS)
    is_from_args = args.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy")
    return MetricChoice(
        name=args.metric_for_best_model,
        greater_is_better=bool(args.greater_is_better),
        followers=tuple(followers),
        plateau_mode=mode,
        is_required=bool(is_required),
        plateau_options=dict(args.lr_scheduler_kwargs or {}) if is_from_args else None,
    )


def _plateau_mode(trainer: Trainer) -> str | None:
    if trainer.lr_scheduler is not None:
        mode = getattr(trainer.lr_scheduler, "mode", None)
        return mode if mode in ("min", "max") else None
    if trainer.args.lr_scheduler_type == "reduce_lr_on_plateau":
        return str((trainer.args.lr_scheduler_kwargs or {}).get("mode", "min"))
    return None


def read_metrics(metrics: Mapping[str, Any], prefix: str, origin: Origin) -> MetricFacts:
    scores = _without_timings(metrics)
    return MetricFacts(
        origin=origin,
        numbers={name: float(value) for name, value in scores.items() if isinstance(value, numbers.Real)},
        unstorable=unstorable_types(scores),
        loss_key=f"{prefix}_loss",
    )


def read_best_metric(
    trainer: Trainer, metrics: Mapping[str, Any], choice: MetricChoice, origin: Origin
) -> BestMetricFacts:
    # A timing is no help as a suggestion, but it can be chosen.
    names = tuple(name for name in metrics if name == choice.key or name in _without_timings(metrics))
    return BestMetricFacts(
        origin=origin,
        choice=choice,
        names=names,
        has_compute_metrics=trainer.compute_metrics is not None,
        not_numbers={name: type(metrics[name]).__name__ for name in names if not _is_one_number(metrics[name])},
    )


def _without_timings(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in metrics.items() if not name.endswith(_TIMINGS) and name not in _PROGRESS}


def _is_one_number(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return len(value) == 1
    return not (value is None or isinstance(value, Mapping | str) or (isinstance(value, np.ndarray) and value.size > 1))


def shapes_of(value: Any) -> tuple[Shape, ...]:
    """The shape of each array in a nest of tuples, lists and dicts."""
    return tuple(tuple(array.shape) for array in _arrays_in(value))


def _arrays_in(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray | torch.Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    return [array for item in value for array in _arrays_in(item)] if isinstance(value, list | tuple) else []


def read_metric_result(result: Any, origin: Origin) -> MetricCallFacts:
    if not isinstance(result, Mapping):
        wrong = "None" if result is None else f"a value of type {type(result).__name__}"
    else:
        wrong = "" if all(isinstance(key, str) for key in result) else "a dict whose keys are not all text"
    return MetricCallFacts(origin=origin, wrong_result=wrong)


def read_metric_crash(trainer: Trainer, given: Any, error: Exception, origin: Origin) -> MetricCallFacts:
    """`given` is the EvalPrediction that `compute_metrics` crashed on."""
    arrays = {name: _arrays_in(getattr(given, name, None)) for name in ("predictions", "label_ids")}
    predictions = getattr(given, "predictions", None)
    return MetricCallFacts(
        origin=origin,
        error=f"{type(error).__name__}: {error}",
        padded=tuple(name for name, found in arrays.items() if any((array == IGNORE_INDEX).any() for array in found)),
        has_scores=any("float" in str(array.dtype) for array in arrays["predictions"]),
        can_generate=getattr(trainer.args, "predict_with_generate", None) is False,
        parts=shapes_of(predictions) if isinstance(predictions, tuple) else (),
    )


def read_room(config: Any, passed: Mapping[str, Any], prompt: int) -> GenerationRoomFacts:
    """How many tokens generate() may add to a prompt of this length. `passed` are its keyword arguments."""
    config = passed.get("generation_config") or config
    if new := passed.get("max_new_tokens"):
        return GenerationRoomFacts(room=new, setting="max_new_tokens", counted_beside=0)
    if new := getattr(config, "max_new_tokens", None):  # it wins over any max_length
        setting = "model.generation_config.max_new_tokens"
        return GenerationRoomFacts(room=new, setting=setting, counted_beside=0)
    total = passed.get("max_length") or getattr(config, "max_length", None) or _DEFAULT_LENGTH
    is_default = not passed.get("max_length") and total == _DEFAULT_LENGTH
    room = _DEFAULT_LENGTH if is_default else max(total - prompt, 0)
    return GenerationRoomFacts(room=room, counted_beside=prompt, is_default=is_default)


def _kept_logits(trainer: Trainer, scanned: Sequence[Facts]) -> Iterator[KeptLogitFacts]:
    if not _keeps_all_logits(trainer) or not (memory := _memory(trainer)):
        return
    item_size = next((weight.element_size() for weight in trainer.model.parameters() if weight.is_floating_point()), 2)
    if getattr(trainer.accelerator, "native_amp", False):  # Accelerate returns the outputs of autocast as float32
        item_size = 4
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
    is_own = has_own_code(trainer, *_METHODS) or not is_library_code(class_of(base_model(trainer.model)))
    return trainer.compute_metrics is not None and not is_reduced and not is_own


def _memory(trainer: Trainer) -> int | None:
    args = trainer.args
    if args.device.type == "cuda" and args.eval_accumulation_steps is None:
        return int(torch.cuda.get_device_properties(args.device).total_memory)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else None


def read_evaluation_plan(trainer: Trainer, scanned: Sequence[Facts]) -> Iterator[Facts]:
    """Predict the evaluations to come from the settings. `scanned` is what the scan read of the eval sets."""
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
        yield from _kept_logits(trainer, scanned)
    if choice is not None:
        yield _best_metric(trainer, choice)
        yield MetricTrendFacts(origin=_BEFORE_TRAINING, choice=choice, eval_sets=eval_set_names(trainer))


def eval_set_names(trainer: Trainer) -> tuple[str, ...]:
    return tuple(map(str, trainer.eval_dataset)) if isinstance(trainer.eval_dataset, dict) else ()


def has_stock_prediction_step(trainer: Trainer) -> bool:
    """Whether it is that of transformers. TRL's trainers have their own, which find the labels in other ways."""
    method = kind_of(trainer).methods.prediction_step
    return all(is_defined_in(code, "transformers", "trainguard") for code in definitions_of(trainer, method))


def _has_own_scoring(trainer: Trainer) -> bool:
    """Whether the user's code may make or change the metrics, outside `compute_metrics`."""
    return _has_own_evaluation(trainer) or has_own_callback(trainer, "on_evaluate", "on_log")


def _has_own_evaluation(trainer: Trainer) -> bool:
    return has_own_code(trainer, "evaluate", "_evaluate", "log", kind_of(trainer).methods.evaluation_loop)


def _generates(trainer: Trainer) -> bool:
    args = trainer.args
    uses_predictions = trainer.compute_metrics is not None and not args.prediction_loss_only
    return bool(getattr(args, "predict_with_generate", False) and uses_predictions)


def read_label_settings(trainer: Trainer, origin: Origin) -> EvalLabelFacts:
    """What is known of the eval labels before any batch is seen."""
    return EvalLabelFacts(
        origin=origin,
        label_names=tuple(trainer.label_names),
        has_compute_metrics=trainer.compute_metrics is not None,
        is_loss_only=trainer.args.prediction_loss_only,
        has_own_evaluation=_has_own_evaluation(trainer),
        has_own_scoring=_has_own_scoring(trainer),
    )


def _labels(trainer: Trainer, scanned: Sequence[Facts], choice: MetricChoice | None) -> EvalLabelFacts:
    batches = list({facts.origin.split: facts.keys for facts in scanned if isinstance(facts, BatchFacts)}.values())
    unknown = replace(read_label_settings(trainer, _BEFORE_TRAINING), choice=choice)
    has_every_set = len(batches) == len(named_eval_sets(trainer.eval_dataset)) > 0
    if not has_every_set or _has_own_evaluation(trainer) or not has_stock_prediction_step(trainer):
        return unknown
    # One set may be there for its predictions alone, so the best of them is judged here.
    keys = next((keys for keys in batches if _finds_labels(trainer, keys)), batches[0])
    is_found = _finds_labels(trainer, keys)
    return replace(unknown, keys=keys, gives_loss=is_found, reaches_metrics=is_found and not unknown.is_loss_only)


def _finds_labels(trainer: Trainer, keys: Sequence[str]) -> bool:
    """Whether prediction_step would compute a loss for a batch with these keys."""
    if _generates(trainer):
        return "labels" in keys
    if trainer.label_names:
        return all(name in keys for name in trainer.label_names)
    return bool(getattr(trainer, "can_return_loss", False)) or "return_loss" in keys


def _takes_outputs(trainer: Trainer) -> bool:
    called = next(code for code in definitions_of(trainer, "compute_loss") if not is_defined_in(code, "trainguard"))
    parameters = inspect.signature(called, follow_wrapped=False).parameters.values()
    return any(
        parameter.name == "return_outputs" or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters
    )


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
                choice=choice if len(sets) == 1 and not _has_own_scoring(trainer) else None,
            )


def _generation_room(trainer: Trainer, scanned: Sequence[Facts]) -> Iterator[GenerationRoomFacts]:
    model = trainer.model
    # Only an encoder-decoder starts every row from the same single token.
    is_known = is_encoder_decoder(model) and has_stock_prediction_step(trainer) and not _has_own_evaluation(trainer)
    of_sets = [facts for facts in scanned if isinstance(facts, RowFacts) and not facts.origin.scope.is_batch]
    all_rows = [rows for rows in of_sets if rows.has_labels and len(rows)]
    if not is_known or not all_rows or has_own_code(base_model(model), "generate"):
        yield GenerationRoomFacts(origin=_BEFORE_TRAINING)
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
    names = losses if is_known and not is_timing and not _has_own_scoring(trainer) else None
    return BestMetricFacts(origin=_BEFORE_TRAINING, choice=choice, names=names, has_compute_metrics=has_metrics)
