"""Measure whether a trainer's own code hands the batch to the model unchanged, and trains on the model's loss."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch

from trainguard.adapters.model.hooks import hooked
from trainguard.adapters.protocols import Model

_COMPARED = ("input_ids", "labels")
# TRL's fused head gives the targets' log-probabilities in place of a loss, so there the gradient has the other sign.
_SIGN_OF_DESCENT = {"loss": 1, "log_probs": -1}


class LossPath:
    """Follows one micro-batch from the trainer into the model, and the model's loss back into the backward pass."""

    def __init__(self, batch: Mapping[str, Any]) -> None:
        # Copies, since the trainer's code may edit the batch in place.
        self._given = {name: batch[name].clone() for name in _COMPARED if isinstance(batch.get(name), torch.Tensor)}
        self._descents: list[Any] = []

    @property
    def reaches_models_loss(self) -> bool:
        return any(bool(descent > 0) for descent in self._descents)

    def attach(self, model: Model, hooks: ExitStack) -> None:
        hooks.enter_context(hooked(model.register_forward_hook, self._after_forward, with_kwargs=True))

    def _after_forward(self, _: Any, __: Any, kwargs: Mapping[str, Any], output: Any) -> None:
        if "labels" not in self._given or not all(_equal(kwargs.get(name), one) for name, one in self._given.items()):
            return
        for name, sign in _SIGN_OF_DESCENT.items():
            value = output.get(name) if isinstance(output, Mapping) else None
            if isinstance(value, torch.Tensor) and value.requires_grad:
                value.register_hook(lambda gradient, sign=sign: self._descents.append(sign * gradient.sum()))


def _equal(passed: Any, given: Any) -> bool:
    return (
        isinstance(passed, torch.Tensor) and passed.dtype == given.dtype and torch.equal(passed.to(given.device), given)
    )
