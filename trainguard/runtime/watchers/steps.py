"""Each optimizer step: its true loss and its gradient norm."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from trainguard.adapters.trainer.replay import first_overflow
from trainguard.adapters.trainer.steps import StepHistory
from trainguard.facts.base import Facts, Origin
from trainguard.facts.training import StepFacts
from trainguard.runtime.run import Run
from trainguard.runtime.watchers.base import Order, Phase, Watcher


class Steps(Watcher):
    phase = Phase.STEP
    order = Order.INPUTS
    gives = (StepFacts,)

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._history = StepHistory(run.trainer, run.task, run.transfer.read)

    def look(self) -> Iterable[Facts]:
        run = self.run
        done = [batch for batch in run.micro_batches if batch.loss is not None]
        step = self._history.read(
            losses=[batch.loss for batch in done],
            had_targets=[batch.has_targets for batch in done],
            norm=self._history.measure_norm() if run.grad_norm is None else run.grad_norm,
            batches=[batch.inputs for batch in done],
            origin=run.at_step("step {}, before the optimizer step"),
        )
        for batch, loss in zip(done, step.losses, strict=True):
            batch.loss = loss
        loss, run.step_grad_norm = sum(step.losses), step.grad_norm
        run.step_loss = loss if math.isfinite(loss) and any(had is not False for had in step.had_targets) else None
        if run.step_loss is not None:
            run.loss_total += run.step_loss
            run.losses_counted += 1
        bad = next((batch for batch in done if not math.isfinite(batch.loss) and batch.has_targets is not False), None)
        if bad is not None and run.judge.would_stop_at("non-finite-loss"):
            step = replace(step, replay=partial(first_overflow, run.trainer, bad.inputs))
        yield step

    def finish(self) -> Iterable[Facts]:
        if self._history.last.steps_seen:
            yield replace(self._history.last, origin=Origin(detail="the whole run"), is_last=True)
