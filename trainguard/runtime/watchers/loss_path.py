"""Whether a trainer with its own code hands the labels to the model's own loss all the same."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from trainguard.core.facts.base import Facts
from trainguard.core.facts.batches import BatchFacts, TargetFacts
from trainguard.core.facts.rows import RowFacts
from trainguard.hf.model.hooks import hooked
from trainguard.hf.protocols import Model
from trainguard.hf.trainer.loss import has_stock_model_loss
from trainguard.runtime.run import MicroBatch
from trainguard.runtime.watcher import Order, Phase, Watcher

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
        if "labels" not in self._given or not all(
            _equal(kwargs.get(name), tensor) for name, tensor in self._given.items()
        ):
            return
        for name, sign in _SIGN_OF_DESCENT.items():
            value = output.get(name) if isinstance(output, Mapping) else None
            if isinstance(value, torch.Tensor) and value.requires_grad:
                value.register_hook(partial(self._note_descent, sign))

    def _note_descent(self, sign: int, gradient: Any) -> None:
        # DDP gives None to an output that the loss does not use.
        if gradient is not None:
            self._descents.append(sign * gradient.sum())


def _equal(passed: Any, given: Any) -> bool:
    return (
        isinstance(passed, torch.Tensor) and passed.dtype == given.dtype and torch.equal(passed.to(given.device), given)
    )


class OwnLoss(Watcher):
    """Re-run the label checks once step 1 shows that the labels reach the loss unchanged."""

    phase = Phase.STEP
    in_own_loop = True
    order = Order.LOSS_PATH
    # The scan has listed these checks as skipped already, with its own reason.
    gives = ()
    _path: LossPath | None = None

    def applies(self) -> bool:
        return bool(self.run.setup.model.custom_loss)

    def watch_pass(self, batch: MicroBatch, hooks: ExitStack) -> None:
        # A loop of the user's own may evaluate first, and its compiled model takes a hook from outside.
        is_due = self._path is None or (self.run.is_own_loop and not self._path.reaches_models_loss)
        if is_due and (self.run.can_hook or self.run.is_own_loop) and isinstance(batch.inputs, Mapping):
            self._path = LossPath(batch.inputs)
            self._path.attach(self.run.trainer.model, hooks)

    def look(self) -> Iterable[Facts]:
        self.is_done, run = True, self.run
        scanned, run.scanned = run.scanned, []
        if self._path is None or not self._path.reaches_models_loss:
            return []
        if not has_stock_model_loss(run.trainer):
            return []
        run.setup = replace(run.setup, model=replace(run.setup.model, labels_reach_own_loss=True))
        return [
            replace(facts, model=replace(facts.model, labels_reach_own_loss=True))
            for facts in scanned
            if isinstance(facts, RowFacts | TargetFacts | BatchFacts) and not facts.origin.is_eval
        ]
