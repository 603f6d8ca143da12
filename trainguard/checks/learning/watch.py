"""The true loss of every step, the eval loss beside it, and the spread of a classifier's predictions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from transformers import EarlyStoppingCallback

from trainguard.checks.learning.facts import CurveFacts, EvalCurveFacts, SpreadFacts
from trainguard.checks.learning.read import HeadInputs, LossCurve, given_rate, loss_of_guessing, maximizes
from trainguard.core.facts.base import Facts, Origin, Task
from trainguard.core.facts.training import Evaluation
from trainguard.hf.model.parts import peft_configs
from trainguard.hf.trainer.log import read_evaluations
from trainguard.hf.trainer.parameters import peak_learning_rate
from trainguard.hf.trainer.rates import rate_setting
from trainguard.runtime.run import MicroBatch, Run
from trainguard.runtime.watcher import Phase, Watcher
from trainguard.scan.splits import shuffles_rows, train_batch_size

_ROWS_IN_A_LARGE_STEP = 8
_EVALUATIONS_KEPT = 64
_ROWS_IN_A_WATCH = 4
_MIN_INTERVAL, _MAX_INTERVAL = 6, 512
_WATCHES_KEPT = 3


class TrainingCurve(Watcher):
    phase = Phase.STEP
    gives = (CurveFacts,)
    why_missing = "the run took too few steps to tell"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._curve = LossCurve()

    def applies(self) -> bool:
        """A preference or RL loss is relative to the policy itself, and has checks of its own."""
        return self.run.task not in (Task.PAIRS, Task.KTO, Task.ONLINE)

    def look(self) -> Iterable[Facts]:
        loss = self.run.step_loss
        if loss is None:
            return []
        return [self._facts()] if self._curve.add(self.run.step, loss) else []

    def finish(self) -> Iterable[Facts]:
        return [self._facts()] if self._curve.close() else []

    def _facts(self) -> CurveFacts:
        run, trainer, curve = self.run, self.run.trainer, self._curve
        assert curve.start is not None
        accumulation = trainer.args.gradient_accumulation_steps
        latest = curve.stretches["latest"]
        return CurveFacts(
            task=run.task,
            origin=Origin(detail=f"steps {latest.first_step:,} to {latest.last_step:,}"),
            start=curve.start,
            guessing=self._guessing(accumulation),
            is_shuffled=shuffles_rows(trainer),
            has_large_steps=train_batch_size(trainer) * accumulation >= _ROWS_IN_A_LARGE_STEP,
            learning_rate=peak_learning_rate(trainer),
            has_adapter=bool(peft_configs(trainer.model)),
            is_from_a_log=False,
            given_rate=given_rate(trainer),
            maximizes=maximizes(trainer),
            rate_setting=rate_setting(trainer),
            **curve.stretches,
        )

    def _guessing(self, accumulation: int) -> float | None:
        """On the scale of this run's loss, where that is known or was measured."""
        model, weight, guessing = self.run.setup.model, self.run.weight_of_loss, loss_of_guessing(self.run.setup)
        if guessing is None or weight is None:
            return None if model.unknown_loss else guessing
        for expected in (1, accumulation):
            if math.isclose(weight, expected, rel_tol=0.25):
                return expected * guessing
        return None if model.custom_loss else guessing


class EvalCurve(Watcher):
    """It reads each entry of the trainer's log once, so an evaluation costs the same however long the run is."""

    phase = Phase.EVALUATION
    gives = (EvalCurveFacts,)
    is_occasional = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._curves: dict[str, tuple[Evaluation, ...]] = {}
        self._logs_read = 0
        self._train_losses: dict[int, float] = {}
        self._earlier = (0.0, 0)

    def look(self) -> Iterable[Facts]:
        run, trainer, step = self.run, self.run.trainer, self.run.trainer.state.global_step
        total, count = run.loss_total - self._earlier[0], run.losses_counted - self._earlier[1]
        if count:
            self._train_losses[step] = total / count
            self._earlier = run.loss_total, run.losses_counted
        logs, self._logs_read = trainer.state.log_history[self._logs_read :], len(trainer.state.log_history)
        stops_early = any(isinstance(one, EarlyStoppingCallback) for one in trainer.callback_handler.callbacks)
        for name, new in read_evaluations(logs, self._train_losses).items():
            evaluations = self._curves[name] = _extended(self._curves.get(name, ()), new)
            best = _best_of(evaluations).step
            yield EvalCurveFacts(
                task=run.task,
                origin=Origin(detail=f"the evaluations up to step {step:,}"),
                name=name,
                evaluations=evaluations,
                keeps_best=stops_early or bool(trainer.args.load_best_model_at_end),
                saved_steps=(best,) if Path(trainer.args.output_dir, f"checkpoint-{best}").is_dir() else (),
                others_at_their_best=tuple(
                    other for other, curve in self._curves.items() if other != name and _best_of(curve) is curve[-1]
                ),
            )


def _best_of(evaluations: Iterable[Evaluation]) -> Evaluation:
    return min(evaluations, key=lambda evaluation: evaluation.loss)


def _extended(earlier: Iterable[Evaluation], new: Iterable[Evaluation]) -> tuple[Evaluation, ...]:
    """The latest evaluations, and the best however old. A second one at the same step replaces the first."""
    evaluations = list({evaluation.step: evaluation for evaluation in (*earlier, *new)}.values())
    best, latest = _best_of(evaluations), evaluations[-_EVALUATIONS_KEPT:]
    return tuple(latest) if best in latest else (best, *latest)


class VariedPredictions(Watcher):
    phase = Phase.STEP
    gives = (SpreadFacts,)
    why_missing = "the run took too few steps to tell, or the model's head was not found"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.is_occasional = run.task is Task.OTHER
        self._steps_seen = self._next_watch = 0
        self._inputs: HeadInputs | None = None
        self._spreads: list[float] = []
        self._loss_at_start: float | None = None
        # The run's sum and count of losses at each of the latest watches.
        self._totals: list[tuple[float, int]] = []

    def applies(self) -> bool:
        return self.run.task in (Task.CLASSES, Task.TAGS, Task.REWARD, Task.OTHER)

    def watch_pass(self, batch: MicroBatch, hooks: ExitStack) -> None:
        if self._steps_seen < self._next_watch:
            return
        rows = None
        if self.run.task is Task.OTHER:
            # A model of no known kind counts as a classifier if it has one label, and one input to its head, a row.
            labels = batch.inputs.get("labels") if isinstance(batch.inputs, Mapping) else None
            if labels is None or getattr(labels, "ndim", None) != 1:
                return
            rows = len(labels)
        self.run.require_hooks()
        self._inputs = self._inputs or HeadInputs(self.run.trainer.model, self.run.task)
        self._inputs.attach(hooks, rows)

    def look(self) -> Iterable[Facts]:
        run = self.run
        self._steps_seen += 1
        if self._loss_at_start is None:
            self._loss_at_start = run.step_loss
        if self._inputs is None or self._steps_seen <= self._next_watch or 0 < self._inputs.rows < _ROWS_IN_A_WATCH:
            return []
        self._next_watch = self._steps_seen + int(np.clip(self._steps_seen // 4, _MIN_INTERVAL, _MAX_INTERVAL))
        if (spread := self._inputs.take_spread()) is None or self._loss_at_start is None:
            return []
        self._spreads.append(spread)
        self._totals = [*self._totals, (run.loss_total, run.losses_counted)][-_WATCHES_KEPT:]
        (total_before, count_before), (total, count) = self._totals[0], self._totals[-1]
        facts = SpreadFacts(
            task=run.task,
            origin=Origin(detail=f"watched steps up to step {run.step:,}"),
            at_start=self._spreads[0],
            latest=tuple(self._spreads[-_WATCHES_KEPT:]),
            loss_at_start=self._loss_at_start,
            loss=(total - total_before) / (count - count_before) if count > count_before else self._loss_at_start,
            learning_rate=peak_learning_rate(run.trainer),
            has_adapter=bool(peft_configs(run.trainer.model)),
            rate_setting=rate_setting(run.trainer),
        )
        return [facts]
