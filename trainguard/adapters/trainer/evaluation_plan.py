"""Read what the settings and the scan of the eval sets already tell about the evaluations to come."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from trainguard.adapters import compat
from trainguard.adapters.frameworks import definitions_of, framework_of, kind_of
from trainguard.adapters.model.parts import base_model, has_two_stacks
from trainguard.adapters.protocols import Trainer
from trainguard.adapters.trainer.generation_room import read_room
from trainguard.adapters.trainer.kept_logits import read_kept_logits
from trainguard.adapters.trainer.metrics import has_own_callback, has_own_code, read_choice
from trainguard.adapters.trainer.splits import named_eval_sets
from trainguard.facts.base import Facts, Origin
from trainguard.facts.batches import BatchFacts
from trainguard.facts.evaluation import (
    BestMetricFacts,
    EvalCoverageFacts,
    EvalLabelFacts,
    GenerationRoomFacts,
    LossCallFacts,
    MetricChoice,
    MetricTrendFacts,
)
from trainguard.facts.rows import RowFacts

_BEFORE_TRAINING = Origin(detail="before step 1")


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
    frameworks = (framework_of(one) for one in definitions_of(trainer, method) if not _is_ours(one))
    return all(framework is not None and framework.name == "transformers" for framework in frameworks)


def has_own_scoring(trainer: Trainer) -> bool:
    """Whether the user's code may make or change the metrics, outside `compute_metrics`."""
    return has_own_evaluation(trainer) or has_own_callback(trainer, "on_evaluate", "on_log")


def has_own_evaluation(trainer: Trainer) -> bool:
    return has_own_code(trainer, "evaluate", "_evaluate", "log", kind_of(trainer).methods.evaluation_loop)


def _is_ours(definition: Any) -> bool:
    return (getattr(definition, "__module__", None) or "").startswith("trainguard.")


def will_evaluate(trainer: Trainer) -> bool:
    """Whether a step is certain to come at which the trainer evaluates."""
    args, strategy = trainer.args, compat.eval_strategy(trainer.args)
    if strategy == "no" or args.eval_delay:
        return False
    if strategy == "epoch" or args.eval_steps < 1 or compat.evaluates_after_the_last_step(args):
        return True
    return bool(trainer.state.global_step + args.eval_steps <= (trainer.state.max_steps or args.max_steps))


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
    called = next(one for one in definitions_of(trainer, "compute_loss") if not _is_ours(one))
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
    is_known = has_two_stacks(model) and has_stock_prediction_step(trainer) and not has_own_evaluation(trainer)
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
