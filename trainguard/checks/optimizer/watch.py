"""The trainable weights and the schedule before step 1; then the gradients, the rate and the updates of the steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from trainguard.checks.optimizer.facts import FiniteWeightFacts, RateFacts, ReplicaFacts, UpdateFacts
from trainguard.checks.optimizer.read.samples import (
    Checksums,
    ReplicaHistory,
    TrainableSet,
    WeightSample,
    sample_weights,
)
from trainguard.checks.optimizer.read.steps import (
    ModuleCalls,
    RateHistory,
    forecast_rate,
    keeps_gradients,
    read_gradients,
)
from trainguard.checks.optimizer.read.updates import UpdateHistory
from trainguard.core.facts.base import Facts, Origin, Unavailable
from trainguard.core.facts.training import GradientFacts, ParameterFacts, ScheduleFacts
from trainguard.hf.trainer.parallelism import ranks_hold_replicas
from trainguard.hf.trainer.parameters import read_parameters, trainable_weights
from trainguard.hf.trainer.rates import scaler_skipped_last_step
from trainguard.hf.transfers import read_numbers, to_host
from trainguard.runtime.run import CannotLook, MicroBatch, Run
from trainguard.runtime.schedule import read_schedule
from trainguard.runtime.watcher import Phase, Watcher
from trainguard.runtime.wraps import Wraps
from trainguard.weights.samples import local_values, spread_values

# Four samples enclose three optimizer steps, which is the streak that the checks ask for. Two enclose one.
_SAMPLES_IN_DOUBT, _SAMPLES_WHEN_WELL = 4, 2
_MIN_INTERVAL, _MAX_INTERVAL = 8, 512
_VALUES_TESTED_FOR_NAN = 4096


class Parameters(Watcher):
    phase = Phase.SETUP
    gives = (ParameterFacts,)

    def look(self) -> Iterable[Facts]:
        yield read_parameters(self.run.trainer, self.run.task, is_prepared=self.run.loader is not None)


class Schedule(Watcher):
    phase = Phase.SETUP
    gives = (ScheduleFacts,)

    def look(self) -> Iterable[Facts]:
        yield read_schedule(self.run.trainer, self.run.loader, self.run.task)


class PlannedRate(Watcher):
    phase = Phase.SETUP
    gives = (RateFacts,)
    # A schedule that cannot be foreseen is measured as the run goes.
    is_occasional = True

    def look(self) -> Iterable[Facts]:
        run = self.run
        planned_steps = read_schedule(run.trainer, run.loader, run.task).total_steps
        if planned_steps and (forecast := forecast_rate(run.trainer, planned_steps, run.task)):
            yield forecast


class AppliedRate(Watcher):
    phase = Phase.STEP
    gives = (RateFacts,)
    why_missing = "the optimizer sets its own learning rate, or keeps it on the device"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._history = RateHistory(run.trainer, run.task)
        self._is_known = False

    def look(self) -> Iterable[Facts]:
        was_known, self._is_known = self._is_known, self._history.add(self.run.step)
        # One step at a rate above 0 says the same as the one before it.
        is_news = self._is_known and (self._history.idle_steps or not was_known)
        return [self._history.facts(self.run.at_step())] if is_news else []

    def finish(self) -> Iterable[Facts]:
        if self._is_known:
            yield replace(self._history.facts(Origin(detail="the whole run")), is_last=True)


class Gradients(Watcher):
    phase = Phase.STEP
    gives = (GradientFacts,)

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._calls = ModuleCalls()

    def watch_pass(self, batch: MicroBatch, hooks: ExitStack) -> None:
        if self.run.can_hook:
            self._calls.attach(self.run.trainer.model, hooks)

    def look(self) -> Iterable[Facts]:
        self.is_done, run = True, self.run
        if not keeps_gradients(run.trainer):
            raise CannotLook("the gradients are not kept on the parameters")
        origin = run.at_step("step {}, before the optimizer step")
        reached = read_gradients(run.trainer.model, self._calls, run.task, origin)
        if not self._calls.at_all:
            reason = "the model is compiled, or its forward pass cannot be seen"
            return [Unavailable(kinds=self.gives, reason=reason), *self._suspects_reached(origin)]
        return [reached, *self._suspects_reached(origin)]

    def _suspects_reached(self, origin: Origin) -> list[Facts]:
        """Weights that are float16, or outside the optimizer, do harm only if they get a gradient."""
        weights = trainable_weights(self.run.trainer.model)
        facts = read_parameters(self.run.trainer, self.run.task, is_prepared=True)
        float16, outside = (
            tuple(name for name in names or () if weights[name].grad is not None)
            for names in (facts.float16, facts.outside_optimizer)
        )
        if not float16 and not outside:
            return []
        reached = replace(facts, origin=origin, float16=float16, outside_optimizer=outside)
        return [replace(reached, float16_is_updated=True, outside_gets_gradient=True)]


def is_watched(step: int, *, in_doubt: bool = True) -> bool:
    """Steps 1 to 4, and two from each of 8, 16, 24, 32, 48, 64, 96 and so on, at most 512 apart.

    In doubt it is four from each of those, and every step up to 19.
    """
    power_of_two = 1 << (step.bit_length() - 1)
    interval = min(max(power_of_two // 2, _MIN_INTERVAL), _MAX_INTERVAL)
    if step <= (2 * _MIN_INTERVAL if in_doubt else _SAMPLES_IN_DOUBT):
        return True
    return step % interval < (_SAMPLES_IN_DOUBT if in_doubt else _SAMPLES_WHEN_WELL)


class Updates(Watcher):
    """A step is measured from just before it to just before the next.

    That also holds the update of an optimizer that steps inside the backward pass, or that writes copies back later.
    """

    phase = Phase.STEP
    why_missing = "no optimizer step was seen from both sides, on weights that can be read"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.gives = (UpdateFacts,) if run.judge.ranks.is_whole_run else (UpdateFacts, ReplicaFacts)
        self._replicas = ReplicaHistory(run.trainer, run.task)
        self._history: UpdateHistory | None = None
        # The previous step's sample and loss, if that step was watched and has something to show.
        self._previous: tuple[WeightSample, float] | None = None
        self._steps_seen = 0
        self._trainable = TrainableSet(run.trainer.model)

    def look(self) -> Iterable[Facts]:
        run, previous, self._previous = self.run, self._previous, None
        self._steps_seen += 1
        if not self._is_due():
            return []
        checksums = None
        try:
            sample = sample_weights(run.trainer, run.step, run.grad_norm)
            if run.judge.ranks.size > 1 and ranks_hold_replicas(run.trainer):
                checksums = self._replicas.checksums(sample)
        finally:
            # The other ranks wait here, whatever has crashed on this one.
            gathered = run.judge.ranks.gather(checksums)
        return [*self._updates(previous, sample), *self._agreement(gathered)]

    def _is_due(self) -> bool:
        """The doubt is looked into last, because that goes through every weight."""
        if not is_watched(self._steps_seen, in_doubt=True):
            return False
        return is_watched(self._steps_seen, in_doubt=False) or self._is_in_doubt()

    def _is_in_doubt(self) -> bool:
        """Several ranks compare their samples, so there no rank may choose by what it has seen itself."""
        run = self.run
        if run.judge.ranks.size > 1 or self._history is None or self._history.is_in_doubt:
            return True
        return not run.step_grad_norm or self._trainable.has_changed()

    def _updates(self, previous: tuple[WeightSample, float] | None, sample: WeightSample) -> list[Facts]:
        run = self.run
        if self._history is None:
            self._history = UpdateHistory(run.trainer, run.task, sample)
        losses, _ = read_numbers([batch.loss for batch in run.micro_batches])
        loss = sum(one or 0.0 for one in losses)
        has_targets = any(batch.has_targets is not False for batch in run.micro_batches)
        if has_targets and math.isfinite(loss) and sample.is_finite:
            self._previous = sample, loss
        if previous is None:
            return []
        before, loss_before = previous
        if (
            before.step + 1 != sample.step
            or run.judge.has_skipped(before.step)
            or scaler_skipped_last_step(run.trainer)
        ):
            return []
        self._history.add(before, sample, loss_before, Origin(detail=f"watched steps up to step {before.step:,}"))
        return [self._history.facts] if self._history.facts.steps_measured else []

    def _agreement(self, gathered: list[Checksums | None]) -> list[Facts]:
        ranks = self.run.judge.ranks
        if ranks.is_whole_run:
            return []
        read = [one for one in gathered if one is not None]
        if len(read) == len(gathered):
            return [self._replicas.compare(read, self.run.at_step("step {}, before the optimizer step"))]
        if ranks.is_apart:
            reason = ranks.why_apart
        elif read:
            reason = "the weights could not be read on every rank"
        else:
            reason = "the model is sharded, or kept in step by DeepSpeed"
        return [Unavailable(kinds=(ReplicaFacts,), reason=reason)]


class FiniteWeights(Watcher):
    """After any other step the next loss shows it. Here that would come too late, or never."""

    phase = Phase.END
    gives = (FiniteWeightFacts,)

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        # An unused weight may never have been initialized. A used one shows in the first loss.
        self._nan_at_start = set(self._mostly_nan())

    def attach(self, wraps: Wraps) -> None:
        wraps.add(self.run.trainer, "save_model", self._before_save)

    def _before_save(self, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # The save would rotate the last good checkpoint away.
        self.run.judge.decide_alone(self.examine(self.look))
        return save(*args, **kwargs)

    def look(self) -> Iterable[Facts]:
        origin = Origin(detail=f"after step {self.run.step - 1:,}")
        ruined = tuple(name for name in self._mostly_nan() if name not in self._nan_at_start)
        yield FiniteWeightFacts(task=self.run.task, origin=origin, ruined=ruined)

    def _mostly_nan(self) -> list[str]:
        """Name the trainable weights that are mostly NaN. A few rows that are never looked up do no harm."""
        shares = {
            name: spread_values(values, _VALUES_TESTED_FOR_NAN).isnan().float().mean()
            for name, weight in trainable_weights(self.run.trainer.model).items()
            if (values := local_values(weight)) is not None
        }
        return [name for name, share in to_host(shares).items() if share > 0.5]
