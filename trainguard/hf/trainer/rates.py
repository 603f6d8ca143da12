"""Read the learning rate that an optimizer applies."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from trainguard.hf.protocols import Trainer
from trainguard.hf.trainer.engines import engine_of, inner_optimizer


def parameter_groups(trainer: Trainer) -> list[dict[str, Any]]:
    return engine_of(trainer).parameter_groups()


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


def rate_setting(trainer: Trainer) -> str:
    """An optimizer that the user has built ignores `learning_rate`, and has an `lr` of its own."""
    rates = [group.get("initial_lr", group.get("lr")) for group in parameter_groups(trainer)]
    asked = getattr(inner_optimizer(trainer.optimizer), "defaults", {}).get("lr")
    return "learning_rate" if not rates or trainer.args.learning_rate in (asked, *rates) else "lr"
