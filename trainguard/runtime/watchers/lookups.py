"""The indices that reach the model's embedding tables, on each batch that could be the first to overrun one."""

from __future__ import annotations

from contextlib import ExitStack

import torch

from trainguard.adapters.model.lookups import watching_lookups
from trainguard.adapters.rows.batch import Extent
from trainguard.adapters.trainer.splits import TRAIN
from trainguard.facts.base import Origin, Scope
from trainguard.facts.batches import LookupFacts
from trainguard.runtime.lookups import LookupJudge, suspects_among
from trainguard.runtime.run import MicroBatch, Run
from trainguard.runtime.watchers.base import Phase, Watcher


class Lookups(Watcher):
    """A batch within the extents of earlier ones goes unwatched, so all but a few steps cost nothing."""

    phase = Phase.BATCH
    gives = (LookupFacts,)
    is_occasional = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._seen: dict[str, Extent] = {}

    def applies(self) -> bool:
        return any(isinstance(module, torch.nn.Embedding) for module in self.run.trainer.model.modules())

    def watch_pass(self, batch: MicroBatch, hooks: ExitStack) -> None:
        run, extents, suspects = self.run, batch.collated.extents, suspects_among(batch.hits)
        if not self._widen(extents) and not suspects:
            return
        run.require_hooks()
        origin = Origin(TRAIN, f"a batch of step {run.step:,}", Scope.UNSCANNED_BATCH)
        numbers = () if batch.numbers is None else batch.numbers
        judge = LookupJudge(run.judge, self.examine, origin, suspects, extents, numbers, run.skippable_step)
        hooks.enter_context(watching_lookups(run.trainer.model, judge))
        hooks.push(self._forget_if_abandoned)

    def _forget_if_abandoned(self, kind: type[BaseException] | None, *_: object) -> None:
        """The extents of a batch that overran a table vouch for nothing."""
        if kind is not None:
            self._seen = {}

    def _widen(self, extents: dict[str, Extent]) -> bool:
        """Add a batch's extents to those seen, and return whether any grew."""
        grown = {
            name: one for name, one in extents.items() if name not in self._seen or not self._seen[name].holds(one)
        }
        for name, extent in grown.items():
            self._seen[name] = self._seen.get(name, extent).widened(extent)
        return bool(grown)
