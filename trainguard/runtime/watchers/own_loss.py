"""The first step of a trainer with its own code: whether the labels reach the model's own loss all the same."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace

from trainguard.adapters.trainer.loss import has_stock_model_loss
from trainguard.adapters.trainer.own_loss import LossPath
from trainguard.facts.base import Facts
from trainguard.facts.batches import BatchFacts, TargetFacts
from trainguard.facts.rows import RowFacts
from trainguard.runtime.run import MicroBatch
from trainguard.runtime.watchers.base import Order, Phase, Watcher


class OwnLoss(Watcher):
    """Re-run the label checks once step 1 shows that the labels reach the loss unchanged."""

    phase = Phase.STEP
    order = Order.LOSS_PATH
    # The scan has listed these checks as skipped already, with its own reason.
    gives = ()
    _path: LossPath | None = None

    def applies(self) -> bool:
        return bool(self.run.setup.model.custom_loss)

    def watch_pass(self, batch: MicroBatch, hooks: ExitStack) -> None:
        if self._path is None and self.run.can_hook and isinstance(batch.inputs, Mapping):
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
