"""Each pass over an eval set: its predictions, its call of compute_metrics, and what it gives."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from trainguard.adapters.trainer.evaluation_pass import EvaluationPass
from trainguard.adapters.trainer.evaluation_plan import eval_set_names, has_stock_prediction_step
from trainguard.adapters.trainer.metrics import (
    has_own_code,
    read_choice,
    read_metric_crash,
    read_metric_result,
    read_metrics,
)
from trainguard.adapters.trainer.splits import named_eval_sets
from trainguard.adapters.trainer.steps import find_non_finite
from trainguard.facts.base import Facts, Origin
from trainguard.facts.evaluation import (
    EvalCoverageFacts,
    EvalLabelFacts,
    GenerationRoomFacts,
    MetricCallFacts,
    MetricFacts,
    PredictionFacts,
)
from trainguard.ledger.hits import Hit
from trainguard.runtime.watchers.base import Phase, Watcher
from trainguard.runtime.wraps import Call, Wraps

_LOOP_ARGUMENTS = ("dataloader", "description", "prediction_loss_only", "ignore_keys", "metric_key_prefix")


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
