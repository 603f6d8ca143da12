"""Read the learning rate that each step applies, and foresee it where the schedule is library code."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping
from typing import Any

import torch

from trainguard.adapters.frameworks import is_library_code
from trainguard.adapters.protocols import Trainer
from trainguard.adapters.trainer.parameters import inner_optimizer, peak_learning_rate
from trainguard.facts.base import Origin, Task
from trainguard.facts.updates import RateFacts

# A rate under this share of the highest so far counts as 0. An exponential decay never reaches 0 itself.
_NEXT_TO_ZERO = 1e-5
_POINTS_FORESEEN = 64


def parameter_groups(trainer: Trainer) -> list[dict[str, Any]]:
    return list(getattr(inner_optimizer(trainer.optimizer), "param_groups", None) or ())


def rate_of(group: Mapping[str, Any]) -> float | None:
    """The rate that the scheduler has set. None where the optimizer finds its own, or keeps it on the device."""
    rate = group.get("lr")
    if rate is None or group.get("relative_step") or (isinstance(rate, torch.Tensor) and not rate.is_cpu):
        return None
    return float(rate)


def effective_rate_of(group: Mapping[str, Any]) -> float | None:
    """A schedule-free optimizer warms up by itself, from 0, and notes the rate of its latest step."""
    return float(group["scheduled_lr"]) if "scheduled_lr" in group else rate_of(group)


def highest_rate(trainer: Trainer, read_rate: Callable[[Mapping[str, Any]], float | None]) -> float | None:
    """Among the groups that hold a weight."""
    rates = [read_rate(group) for group in parameter_groups(trainer) if len(group["params"])]
    known = [rate for rate in rates if rate is not None]
    return max(known) if known and len(known) == len(rates) else None


def scaler_skipped_last_step(trainer: Trainer) -> bool:
    return bool(getattr(trainer.optimizer, "step_was_skipped", False))


class RateHistory:
    """Counts the steps in a row whose rate is 0. It reads nothing from the device."""

    def __init__(self, trainer: Trainer, task: Task) -> None:
        self._trainer, self._task = trainer, task
        self._highest = 0.0
        self.idle_steps = self._idle_from = 0
        # This one lowers the rate because learning has ended, and not the other way round.
        follows_metric = isinstance(_scheduler(trainer), torch.optim.lr_scheduler.ReduceLROnPlateau)
        self._idle_share = 0 if follows_metric else _NEXT_TO_ZERO

    def add(self, step: int) -> bool:
        """Call it before each optimizer step. False if the rate is not known."""
        if (rate := highest_rate(self._trainer, rate_of)) is None:
            return False
        self._highest = max(self._highest, rate)
        if rate > self._idle_share * self._highest:
            self.idle_steps = 0
        elif not self.idle_steps:
            self.idle_steps, self._idle_from = 1, step
        elif not scaler_skipped_last_step(self._trainer):  # the scheduler waits for such a step
            self.idle_steps += 1
        return True

    def facts(self, origin: Origin) -> RateFacts:
        scheduler = _scheduler(self._trainer)
        return RateFacts(
            task=self._task,
            origin=origin,
            planned_steps=self._trainer.state.max_steps,
            idle_steps=self.idle_steps,
            idle_from=self._idle_from,
            highest_rate=self._highest,
            scheduler=type(scheduler).__name__,
            scheduler_steps=_steps_made_for(scheduler),
        )


def forecast_rate(trainer: Trainer, planned_steps: int, task: Task) -> RateFacts | None:
    """The steps at a rate of 0 that will end the run. None for a schedule of the user's, which may not be pure."""
    scheduler = _scheduler(trainer)
    factors = getattr(scheduler, "lr_lambdas", ())
    if not factors or not all(is_library_code(getattr(factor, "func", factor)) for factor in factors):
        return None
    # A subclass may step in another way, and a scheduler of another optimizer sets no rate here.
    is_plain = type(scheduler) is torch.optim.lr_scheduler.LambdaLR
    if not is_plain or inner_optimizer(scheduler.optimizer) is not inner_optimizer(trainer.optimizer):
        return None

    def stays_zero_from(first: int) -> bool:
        later = range(first, planned_steps, max(1, (planned_steps - first) // _POINTS_FORESEEN))
        return not any(factor(step) for step in later for factor in factors)

    useful_steps = bisect_left(range(planned_steps), True, key=stays_zero_from)
    return RateFacts(
        task=task,
        origin=Origin(detail="the scheduler, before step 1"),
        planned_steps=planned_steps,
        idle_steps=planned_steps - useful_steps,
        idle_from=useful_steps + 1,
        highest_rate=(peak_learning_rate(trainer) or 0.0) if useful_steps else 0.0,
        scheduler=type(scheduler).__name__,
        scheduler_steps=_steps_made_for(scheduler),
        is_forecast=True,
    )


def _scheduler(trainer: Trainer) -> Any:
    return getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)


def _steps_made_for(scheduler: Any) -> int | None:
    factor = next(iter(getattr(scheduler, "lr_lambdas", ())), None)
    steps: int | None = getattr(factor, "keywords", {}).get("num_training_steps")
    return steps
