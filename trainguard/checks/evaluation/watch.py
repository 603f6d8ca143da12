"""The evaluations to come, each pass over an eval set, and the metrics that the trainer is about to use."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from trainguard.checks.evaluation.facts import (
    BestMetricFacts,
    EvalCoverageFacts,
    EvalLabelFacts,
    GenerationRoomFacts,
    MetricCallFacts,
    MetricChoice,
    MetricFacts,
    MetricTrendFacts,
    PredictionFacts,
)
from trainguard.checks.evaluation.read.metrics import (
    read_best_metric,
    read_choice,
    read_metric_crash,
    read_metric_result,
    read_metrics,
)
from trainguard.checks.evaluation.read.passes import EvaluationPass
from trainguard.checks.evaluation.read.plan import eval_set_names, has_stock_prediction_step, read_evaluation_plan
from trainguard.core.facts.base import Facts, Origin
from trainguard.core.hits import Hit
from trainguard.hf import compat
from trainguard.hf.trainer.log import unstorable_types, will_evaluate
from trainguard.hf.trainer.own_code import has_own_code
from trainguard.runtime.last_good_step import saves_checkpoints
from trainguard.runtime.run import Run
from trainguard.runtime.watcher import Phase, Watcher
from trainguard.runtime.watchers.steps import find_non_finite
from trainguard.runtime.wraps import Call, Wraps
from trainguard.scan.splits import named_eval_sets

_LOOP_ARGUMENTS = ("dataloader", "description", "prediction_loss_only", "ignore_keys", "metric_key_prefix")

# A direction is read from the first evaluations alone.
_MAX_TREND = 32


class EvaluationPlan(Watcher):
    """Watchers look in the order of their modules' names, so the datasets have been scanned by now."""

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
            facts = read_metrics(self.run.trainer, metrics, prefix, self._with_split(record.origin, prefix))
            choice = read_choice(self.run.trainer) if self.run.is_live else None
            # Outside training, step 0 is any model that was loaded.
            is_untrained = facts.is_untrained and self.run.is_live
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
        is_finite = all(isinstance(one, numbers.Real) and math.isfinite(one) for one in point)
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
