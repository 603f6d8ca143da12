"""Read which weights a backward pass reached, and which learning rate each step applies or will apply."""

from __future__ import annotations

from bisect import bisect_left
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from trainguard.checks.optimizer.facts import RateFacts
from trainguard.core.facts.base import Origin, Task
from trainguard.core.facts.training import GradientFacts
from trainguard.hf.compat import is_compiling
from trainguard.hf.frameworks import is_library_code
from trainguard.hf.model.hooks import hooked
from trainguard.hf.model.parts import peft_configs
from trainguard.hf.protocols import Model, Trainer
from trainguard.hf.trainer.parameters import inner_optimizer, peak_learning_rate, trainable_weights
from trainguard.hf.trainer.rates import highest_rate, rate_of, scaler_skipped_last_step

# A rate under this share of the highest so far counts as 0. An exponential decay never reaches 0 itself.
_NEXT_TO_ZERO = 1e-5
_POINTS_FORESEEN = 64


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


class ModuleCalls:
    """Notes which modules with trainable weights are called, and whether with gradients on."""

    def __init__(self) -> None:
        self.with_gradients: set[str] = set()
        self.at_all: set[str] = set()

    def attach(self, model: Model, hooks: ExitStack) -> None:
        for name, module in model.named_modules():
            if any(weight.requires_grad for weight in module.parameters(recurse=False)):
                hooks.enter_context(hooked(module.register_forward_pre_hook, partial(self._note, name)))

    def _note(self, name: str, *_: Any) -> None:
        if not is_compiling():
            self.at_all.add(name)
            if torch.is_grad_enabled():
                self.with_gradients.add(name)


def keeps_gradients(trainer: Trainer) -> bool:
    """False under DeepSpeed, FSDP1 and optimizers that use up each gradient inside the backward pass."""
    is_sharded = getattr(trainer, "is_fsdp_enabled", False)
    return not is_sharded and any(weight.grad is not None for weight in trainer.model.parameters())


def read_gradients(model: Model, calls: ModuleCalls, task: Task, origin: Origin) -> GradientFacts:
    trainable = trainable_weights(model)
    checkpointing = (getattr(module, "_gradient_checkpointing_func", None) for module in model.modules())
    is_reentrant = any(getattr(function, "keywords", {}).get("use_reentrant") for function in checkpointing)
    # A part under no_grad is a teacher or a frozen encoder, unless it was given an adapter or is checkpointed.
    adapter = [weight for name, weight in trainable.items() if "lora_" in name]
    has_idle_adapter = bool(adapter) and all(weight.grad is None for weight in adapter)
    meant_to_learn = calls.at_all if is_reentrant or peft_configs(model) or has_idle_adapter else calls.with_gradients
    missing = [name for name, weight in trainable.items() if weight.grad is None]
    return GradientFacts(
        task=task,
        origin=origin,
        trainable=tuple(trainable),
        cut_off=tuple(name for name in missing if name.rpartition(".")[0] in meant_to_learn),
        reentrant_checkpointing=is_reentrant,
    )
