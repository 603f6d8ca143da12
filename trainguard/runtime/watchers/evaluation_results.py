"""The metrics of each evaluation that the trainer schedules, as it is about to use and to store them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from trainguard.adapters.trainer.checkpoint import saves_checkpoints
from trainguard.adapters.trainer.evaluation_plan import eval_set_names, will_evaluate
from trainguard.adapters.trainer.metrics import has_own_code, read_best_metric, read_choice, unstorable_types
from trainguard.facts.base import Facts, Origin
from trainguard.facts.evaluation import BestMetricFacts, MetricChoice, MetricFacts, MetricTrendFacts
from trainguard.ledger.hits import Hit
from trainguard.runtime.run import Run
from trainguard.runtime.watchers.base import Phase, Watcher
from trainguard.runtime.wraps import Wraps

# A direction is read from the first evaluations alone.
_LONGEST_TREND = 32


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
        if is_finite and len(self._trend) < _LONGEST_TREND:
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
