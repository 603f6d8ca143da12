"""The evaluations to come, each pass over an eval set, and the metrics that the trainer is about to use."""

import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers.trainer_pt_utils import find_batch_size

from trainguard.checks.evaluation.facts import (
    BestMetricFacts,
    EvalCoverageFacts,
    EvalLabelFacts,
    GenerationRoomFacts,
    LossCallFacts,
    MetricCallFacts,
    MetricChoice,
    MetricFacts,
    MetricTrendFacts,
    PredictionFacts,
)
from trainguard.checks.evaluation.read import (
    eval_set_names,
    has_stock_prediction_step,
    read_best_metric,
    read_choice,
    read_evaluation_plan,
    read_label_settings,
    read_metric_crash,
    read_metric_result,
    read_metrics,
    read_room,
    shapes_of,
)
from trainguard.core.facts.base import Facts, Origin
from trainguard.core.hits import Hit
from trainguard.hf import compat
from trainguard.hf.model.parts import is_encoder_decoder
from trainguard.hf.protocols import Trainer
from trainguard.hf.trainer.log import unstorable_types, will_evaluate
from trainguard.hf.trainer.own_code import has_own_code
from trainguard.runtime.last_good_step import saves_checkpoints
from trainguard.runtime.run import Run
from trainguard.runtime.watcher import Phase, Watcher
from trainguard.runtime.watchers.steps import find_non_finite
from trainguard.runtime.wraps import Call, Wraps
from trainguard.scan.setup import tokenizer_of
from trainguard.scan.splits import named_eval_sets

_LOOP_ARGUMENTS = ("dataloader", "description", "prediction_loss_only", "ignore_keys", "metric_key_prefix")

# A direction is read from the first evaluations alone.
_MAX_TREND = 32


class EvaluationPass:
    """One call of the trainer's evaluation loop. Only shapes and counts are kept, and no output of the model."""

    def __init__(self, trainer: Trainer, loader: Any, origin: Origin, *, is_prediction: bool) -> None:
        self._trainer, self._loader = trainer, loader
        self.origin, self.is_prediction = origin, is_prediction
        self.batches = 0
        self.has_called_metrics = False
        self._keys: tuple[str, ...] = ()
        self._rows_seen = self._rows_of_batch = 0
        self._gives_loss = False
        self._outputs_of_loss: Any = None
        # What the joined predictions would look like if each batch's were reduced over its rows.
        self._shape_without_rows: tuple[int, ...] | None = None
        self._mismatch: PredictionFacts | None = None
        self._room: GenerationRoomFacts | None = None
        self._target_lengths: list[Any] = []

    def start_batch(self, inputs: Any) -> None:
        """Before the prediction step, which may take the labels out."""
        self.batches += 1
        self._rows_of_batch = find_batch_size(inputs) or 0
        self._rows_seen += self._rows_of_batch
        if not isinstance(inputs, Mapping):
            return
        self._keys = tuple(name for name, value in inputs.items() if value is not None)
        labels = inputs.get("labels")
        if isinstance(labels, torch.Tensor) and labels.ndim:
            # The first tensor of a batch may count something else, such as image patches.
            self._rows_of_batch = len(labels)
            if getattr(self._trainer.args, "predict_with_generate", False) and labels.ndim == 2:
                self._add_targets(labels, inputs.get("input_ids"))

    def read_loss_call(self, result: Any) -> LossCallFacts:
        """`result` is what compute_loss returned when it was asked for the outputs."""
        is_sized = isinstance(result, tuple | list) or (isinstance(result, torch.Tensor) and result.ndim > 0)
        is_pair = is_sized and len(result) == 2
        self._outputs_of_loss = result[1] if is_pair else None
        return LossCallFacts(origin=self.origin, returns_pair=is_pair)

    def end_batch(self, result: Any) -> list[Facts]:
        """Return the facts of the first batch, and of the first whose predictions do not match its rows."""
        loss, predictions, _ = result
        outputs, self._outputs_of_loss = self._outputs_of_loss, None
        self._gives_loss |= loss is not None
        if predictions is None or not self._rows_of_batch or self._mismatch is not None:
            return []
        shapes = shapes_of(predictions)
        if len(shapes) == 1 and len(shapes[0]) > 1:
            self._shape_without_rows = (self.batches * shapes[0][1], *shapes[0][2:])
        # Seen in the result too, since code that replaces prediction_step may take the outputs as they are.
        is_cut = shapes != shapes_of(outputs)
        facts = PredictionFacts(
            origin=self.origin,
            rows=self._rows_of_batch,
            shapes=shapes,
            source="the model or prediction_step",
            cut_tensor=tuple(outputs.shape) if is_cut and isinstance(outputs, torch.Tensor) else None,
            cut_only_item=is_cut and isinstance(outputs, tuple | list) and len(outputs) == 1,
        )
        if not facts.matches_rows:
            self._mismatch = facts
        return [facts] if self.batches == 1 or self._mismatch is not None else []

    def add_generation(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], generated: Any) -> None:
        model = self._trainer.model
        ids = kwargs.get("decoder_input_ids") if is_encoder_decoder(model) else (*args, kwargs.get("input_ids"))[0]
        prompt = ids.shape[-1] if isinstance(ids, torch.Tensor) else 1
        room = read_room(getattr(model, "generation_config", None), kwargs, prompt)
        if room.setting == "generation_max_length" and self._is_limited_by_the_call(kwargs):
            room = replace(room, setting="max_length", is_an_argument=True)
        # A model's own generate(), such as Whisper's, may count in another way. Its output then shows more room.
        if isinstance(generated, torch.Tensor) and generated.shape[-1] - prompt > (room.room or 0):
            room = replace(room, room=generated.shape[-1] - prompt, is_default=False)
        # Where prompts differ in length, the batch with the most room is judged, and the fix fits the longest prompt.
        if self._room is not None:
            beside = max(room.counted_beside, self._room.counted_beside)
            room = replace(max(self._room, room, key=lambda facts: facts.room or 0), counted_beside=beside)
        self._room = room

    def _is_limited_by_the_call(self, passed: Mapping[str, Any]) -> bool:
        """An argument of evaluate() or predict() wins over the trainer's setting."""
        return passed.get("max_length") not in (None, self._trainer.args.generation_max_length)

    def read_given_to_metrics(self, given: Any) -> list[Facts]:
        """`given` is the EvalPrediction. The batches were right so far, so a mismatch here is of the code between."""
        labels: Any = getattr(given, "label_ids", None)
        predictions = getattr(given, "predictions", None)
        is_joined = all(getattr(array, "ndim", 0) for array in (labels, predictions))
        if not is_joined or self._mismatch is not None:
            return []
        preprocesses = getattr(self._trainer, "preprocess_logits_for_metrics", None) is not None
        source = "preprocess_logits_for_metrics" if preprocesses else "the model or prediction_step"
        shapes = shapes_of(predictions)
        is_reduced_over_rows = shapes == (self._shape_without_rows,) and "int" in str(getattr(predictions, "dtype", ""))
        return [
            PredictionFacts(
                origin=self.origin,
                rows=len(labels),
                shapes=shapes,
                source=source,
                lost_in_preprocessing=preprocesses and is_reduced_over_rows,
            )
        ]

    def finish(self) -> Iterator[Facts]:
        """The facts of the pass as a whole."""
        if self.batches:
            yield replace(
                read_label_settings(self._trainer, self.origin),
                keys=self._keys,
                gives_loss=self._gives_loss,
                reaches_metrics=self.has_called_metrics,
                is_prediction=self.is_prediction,
            )
        if (coverage := self._coverage()) is not None:
            yield coverage
        if self._room is not None and self._target_lengths:
            yield replace(self._room, origin=self.origin, target_lengths=torch.cat(self._target_lengths).cpu().numpy())

    def _add_targets(self, labels: Any, input_ids: Any) -> None:
        is_whole_text = isinstance(input_ids, torch.Tensor) and input_ids.shape == labels.shape
        if is_whole_text and not is_encoder_decoder(self._trainer.model):
            return  # these labels are for the loss, and may cover the prompt
        is_target = labels >= 0
        pad_id = getattr(tokenizer_of(self._trainer), "pad_token_id", None)
        if pad_id is None:
            pad_id = getattr(getattr(self._trainer.model, "config", None), "pad_token_id", None)
        if pad_id is not None:
            is_target &= labels != pad_id
        self._target_lengths.append(is_target.sum(dim=1))

    def _coverage(self) -> EvalCoverageFacts | None:
        args, dataset = self._trainer.args, getattr(self._loader, "dataset", None)
        if not hasattr(dataset, "__len__") or isinstance(dataset, torch.utils.data.IterableDataset):
            return None
        rows = evaluated = len(dataset)  # type: ignore[arg-type]
        # A collator may join or split rows, so they are counted as the loader's batches of a fixed size.
        if args.dataloader_drop_last and self._rows_seen == self.batches * args.eval_batch_size:
            evaluated = self._rows_seen * args.world_size
        if rows - evaluated >= args.eval_batch_size * args.world_size:
            return None  # more than a last batch, so the loader leaves rows out by its own design
        return EvalCoverageFacts(origin=self.origin, rows=rows, evaluated=evaluated, is_prediction=self.is_prediction)


class EvaluationPlan(Watcher):
    """What the settings and the scan of the eval sets already tell about the evaluations to come."""

    phase = Phase.SETUP
    gives = (EvalLabelFacts, GenerationRoomFacts, BestMetricFacts, MetricTrendFacts)
    is_occasional = True

    def applies(self) -> bool:
        return compat.evaluates_during_training(self.run.trainer.args) and hasattr(self.run.trainer, "label_names")

    def look(self) -> Iterable[Facts]:
        scanned = [facts for facts in self.run.setup_facts if facts.origin.is_eval]
        return read_evaluation_plan(self.run.trainer, scanned)


class EvaluationPasses(Watcher):
    """A user's callback may evaluate on one rank alone, so nothing here votes."""

    phase = Phase.EVALUATION
    in_lone_evaluation = in_rehearsal = True
    gives = (EvalLabelFacts, EvalCoverageFacts, PredictionFacts, GenerationRoomFacts, MetricCallFacts, MetricFacts)
    is_occasional = True

    def attach(self, wraps: Wraps) -> None:
        wraps.add(self.run.trainer, self.run.methods.evaluation_loop, self.follow_evaluation)

    def follow_evaluation(self, loop: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the trainer's evaluation loop, with wraps that last as long as it does."""
        run, wraps = self.run, Wraps()
        given = {**dict(zip(_LOOP_ARGUMENTS, args, strict=False)), **kwargs}
        is_prediction = given.get("description") == "Prediction"
        origin = Origin(detail=run.name_evaluation(is_prediction=is_prediction))
        record = EvaluationPass(run.trainer, given.get("dataloader"), origin, is_prediction=is_prediction)
        run.eval_suspects = []
        with run.judge.safely(type(self).__name__):
            self._wrap_parts(record, wraps)
        try:
            output = loop(*args, **kwargs)
        finally:
            wraps.remove()
        # What was only suspected has caused no crash in the pass, and must not be blamed for a later one.
        run.eval_suspects = []
        self._judge(lambda: self._read_end(record, output, given.get("metric_key_prefix", "eval")))
        return output

    def _wrap_parts(self, record: EvaluationPass, wraps: Wraps) -> None:
        trainer = self.run.trainer
        if has_own_code(trainer, "compute_loss") and has_stock_prediction_step(trainer):
            wraps.add(trainer, "compute_loss", partial(self._compute_loss, record))
        if getattr(trainer.args, "predict_with_generate", False):
            wraps.add(trainer.model, "generate", partial(self._generate, record))
        if trainer.compute_metrics is not None:
            wraps.add(trainer, "compute_metrics", partial(self._compute_metrics, record))
        wraps.add(trainer, self.run.methods.prediction_step, partial(self._prediction_step, record))

    def _prediction_step(
        self, record: EvaluationPass, original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        with self.run.judge.safely(type(self).__name__):
            record.start_batch(Call(original, args, kwargs).argument(1, "inputs"))
        result = original(*args, **kwargs)
        # A loop of the user's own may pass on anything.
        if isinstance(result, tuple | list) and len(result) == 3:
            self._judge(lambda: record.end_batch(result))
        return result

    def _compute_loss(self, record: EvaluationPass, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if kwargs.get("return_outputs") and record.batches == 1:
            self._suspect(lambda: [record.read_loss_call(result)])
        return result

    def _generate(self, record: EvaluationPass, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        generated = original(*args, **kwargs)
        # compute_metrics may generate too, for its own ends.
        if not record.has_called_metrics:
            with self.run.judge.safely(type(self).__name__):
                record.add_generation(args, kwargs, generated)
        return generated

    def _compute_metrics(
        self, record: EvaluationPass, original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        given = Call(original, args, kwargs).argument(0, "eval_pred")
        record.has_called_metrics = True
        self._judge(lambda: record.read_given_to_metrics(given))
        try:
            result = original(*args, **kwargs)
        except Exception as error:
            crash = error
            self._suspect(lambda: [read_metric_crash(self.run.trainer, given, crash, record.origin)])
            del crash  # it holds this frame, and so the predictions
            raise
        # Under batch_eval_metrics only the last call's result counts.
        if kwargs.get("compute_result", True):
            self._suspect(lambda: [read_metric_result(result, record.origin)])
        return result

    def _read_end(self, record: EvaluationPass, output: Any, prefix: str) -> Iterable[Facts]:
        yield from record.finish()
        if metrics := getattr(output, "metrics", None):
            facts = read_metrics(metrics, prefix, self._with_split(record.origin, prefix))
            choice = read_choice(self.run.trainer) if self.run.is_live else None
            # Outside training, step 0 is any model that was loaded.
            is_untrained = self.run.is_live and not self.run.trainer.state.global_step
            if not math.isfinite(facts.numbers.get(facts.loss_key, 0)):
                facts = replace(facts, weights_not_finite=find_non_finite(self.run.trainer.model, ())["weights"])
            yield replace(facts, is_prediction=record.is_prediction, choice=choice, is_untrained=is_untrained)

    def _with_split(self, origin: Origin, prefix: str) -> Origin:
        """Name the scanned eval set that has this prefix, so that a finding about its rows can explain a NaN."""
        trainer = self.run.trainer
        prefixes = [f"eval_{name}" for name in eval_set_names(trainer)] or ["eval"]
        splits = dict(zip(prefixes, named_eval_sets(trainer.eval_dataset), strict=False))
        return replace(origin, split=splits[prefix], is_eval=True) if self.run.is_live and prefix in splits else origin

    def _suspect(self, read: Callable[[], Iterable[Facts]]) -> list[Hit]:
        """Keep the hits in case of a crash. They are reported only if they explain one."""
        hits = self.examine(read)
        self.run.eval_suspects += hits
        return hits

    def _judge(self, read: Callable[[], Iterable[Facts]]) -> None:
        if hits := self._suspect(read):
            self.run.judge.defer(hits)


class EvaluationResults(Watcher):
    """It reads what evaluate() returns, since overrides and callbacks may add to the metrics until then."""

    phase = Phase.EVALUATION
    in_rehearsal = True
    gives = (BestMetricFacts, MetricTrendFacts)
    is_occasional = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._trend: list[tuple[float, float]] = []
        self._logs_read = len(run.trainer.state.log_history)

    def attach(self, wraps: Wraps) -> None:
        wraps.add(self.run.trainer, "evaluate", self._evaluate)

    def _evaluate(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        run = self.run
        is_due = bool(run.trainer.control.should_evaluate)
        metrics = original(*args, **kwargs)
        # A call with other arguments is for one of several eval sets, or is a callback's own.
        is_plain = not args and set(kwargs) <= {"ignore_keys"}
        if is_plain and (is_due or not run.batches_seen) and isinstance(metrics, Mapping):
            hits = self.examine(lambda: self._read(metrics, picks_a_model=is_due))
            hits = [_root_of(hit, run.eval_suspects) for hit in hits]
            run.eval_suspects += hits
            if hits:
                run.judge.defer(hits)
        return metrics

    def _read(self, metrics: Mapping[str, Any], *, picks_a_model: bool) -> Iterable[Facts]:
        trainer, origin = self.run.trainer, Origin(detail=self.run.name_evaluation())
        logs, self._logs_read = trainer.state.log_history[self._logs_read :], len(trainer.state.log_history)
        if unstorable := {name: kind for entry in logs for name, kind in unstorable_types(entry).items()}:
            will_be_stored = saves_checkpoints(trainer) and not has_own_code(trainer, "_save_checkpoint")
            yield MetricFacts(origin=origin, numbers={}, unstorable=unstorable, will_be_stored=will_be_stored)
        if (choice := read_choice(trainer, will_evaluate=picks_a_model or will_evaluate(trainer))) is not None:
            yield read_best_metric(trainer, metrics, choice, origin)
            yield self._add_to_trend(metrics, choice, origin)

    def _add_to_trend(self, metrics: Mapping[str, Any], choice: MetricChoice, origin: Origin) -> MetricTrendFacts:
        sets = eval_set_names(self.run.trainer)
        prefix = max((f"eval_{name}" for name in sets if choice.key.startswith(f"eval_{name}_")), default="eval")
        point: Any = (metrics.get(choice.key), metrics.get(f"{prefix}_loss"))
        is_finite = all(isinstance(value, numbers.Real) and math.isfinite(value) for value in point)
        if is_finite and len(self._trend) < _MAX_TREND:
            self._trend.append(point)
        values = tuple(value for value, _ in self._trend)
        losses = tuple(loss for _, loss in self._trend)
        return MetricTrendFacts(origin=origin, choice=choice, eval_sets=sets, values=values, losses=losses)


def _root_of(hit: Hit, earlier: Sequence[Hit]) -> Hit:
    """A metric that is missing because the evaluation scored nothing is reported as that, with its own severity."""
    if hit.finding.code == "best-metric-missing":
        for cause in earlier:
            if cause.finding.code == "evaluation-scores-nothing":
                return cause.with_finding(severity=hit.finding.severity)
    return hit
