"""Read which trainable weights a backward pass reached, and how the forward pass used the others."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from trainguard.adapters.compat import is_compiling
from trainguard.adapters.model.architecture import peft_configs
from trainguard.adapters.model.hooks import hooked
from trainguard.adapters.protocols import Model, Trainer
from trainguard.adapters.trainer.parameters import trainable_weights
from trainguard.facts.base import Origin, Task
from trainguard.facts.training import GradientFacts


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
