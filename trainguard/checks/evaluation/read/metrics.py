"""Read the metrics of an evaluation, the choice of the best one, and a crash of `compute_metrics`."""

from __future__ import annotations

import numbers
import traceback
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from transformers import EarlyStoppingCallback

from trainguard.checks.evaluation.facts import BestMetricFacts, MetricCallFacts, MetricChoice, MetricFacts, Shape
from trainguard.core.facts.base import IGNORE_INDEX, Origin
from trainguard.hf import compat
from trainguard.hf.protocols import Trainer
from trainguard.hf.trainer.log import unstorable_types
from trainguard.hf.trainer.own_code import callbacks_of, has_own_code
from trainguard.runtime.last_good_step import saves_checkpoints

_TIMINGS = ("_runtime", "_per_second", "_preparation_time", "_compilation_time")
_PROGRESS = ("epoch", "step", "num_input_tokens_seen")
# Between an evaluation's result and Trainer's use of it.
_METHODS_THAT_READ_METRICS = ("_evaluate", "_maybe_log_save_evaluate", "_determine_best_metric", "_save_checkpoint")
_DECODERS = ("decode", "batch_decode", "convert_ids_to_tokens")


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


def read_metrics(trainer: Trainer, metrics: Mapping[str, Any], prefix: str, origin: Origin) -> MetricFacts:
    scores = _without_timings(metrics)
    return MetricFacts(
        origin=origin,
        numbers={name: float(value) for name, value in scores.items() if isinstance(value, numbers.Real)},
        unstorable=unstorable_types(scores),
        loss_key=f"{prefix}_loss",
        is_untrained=not trainer.state.global_step,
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
    """Of each array in a nest of tuples, lists and dicts."""
    return tuple(tuple(array.shape) for array in arrays_in(value))


def arrays_in(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray | torch.Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    return [array for item in value for array in arrays_in(item)] if isinstance(value, list | tuple) else []


def read_metric_result(result: Any, origin: Origin) -> MetricCallFacts:
    if not isinstance(result, Mapping):
        wrong = "None" if result is None else f"a value of type {type(result).__name__}"
    else:
        wrong = "" if all(isinstance(key, str) for key in result) else "a dict whose keys are not all text"
    return MetricCallFacts(origin=origin, wrong_result=wrong)


def read_metric_crash(trainer: Trainer, given: Any, error: Exception, origin: Origin) -> MetricCallFacts:
    """`given` is the EvalPrediction that `compute_metrics` crashed on."""
    arrays = {name: arrays_in(getattr(given, name, None)) for name in ("predictions", "label_ids")}
    decoded = _numbers_being_decoded(error)
    predictions = getattr(given, "predictions", None)
    is_missing_key = isinstance(error, KeyError) and any(_is_padding(key) for key in error.args)
    return MetricCallFacts(
        origin=origin,
        has_crashed=True,
        padded=tuple(name for name, found in arrays.items() if any((one == IGNORE_INDEX).any() for one in found)),
        was_given_padding=is_missing_key or any((one == IGNORE_INDEX).any() for one in decoded),
        was_given_scores=any((one != one.round()).any() for one in decoded if _holds_floats(one)),
        can_generate=getattr(trainer.args, "predict_with_generate", None) is False,
        parts=shapes_of(predictions) if isinstance(predictions, tuple) else (),
    )


def _is_padding(key: Any) -> bool:
    return isinstance(key, numbers.Integral | str) and str(key) == str(IGNORE_INDEX)


def _holds_floats(array: Any) -> bool:
    return bool(array.is_floating_point() if isinstance(array, torch.Tensor) else array.dtype.kind == "f")


def _numbers_being_decoded(error: Exception) -> list[Any]:
    """The first argument of the innermost call of a tokenizer's decoder in the traceback, as arrays."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name in _DECODERS]
    if not frames or frames[-1].f_code.co_argcount < 2:
        return []
    ids = frames[-1].f_locals.get(frames[-1].f_code.co_varnames[1])
    return arrays_in(ids) or _lists_as_arrays(ids)


def _lists_as_arrays(value: Any) -> list[Any]:
    """The innermost lists, which may differ in length."""
    if isinstance(value, list) and value and isinstance(value[0], list):
        return [array for item in value for array in _lists_as_arrays(item)]
    return [np.asarray(value)] if isinstance(value, list | numbers.Real) else []
