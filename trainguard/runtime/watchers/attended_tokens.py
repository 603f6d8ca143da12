"""The first step: which tokens the attention mask lets the model see."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from trainguard.adapters.model.forward import has_own_forward
from trainguard.adapters.model.parts import base_model
from trainguard.facts.base import Facts
from trainguard.facts.teaching import AttendedTokenFacts
from trainguard.runtime.watchers.base import Phase, Watcher


class AttendedTokens(Watcher):
    phase = Phase.STEP
    gives = (AttendedTokenFacts,)
    # Many batches have no mask.
    is_occasional = True

    def applies(self) -> bool:
        """The user's own code may read a mask either way round, as torch's own layers do."""
        return not self.run.setup.model.unknown_loss and not has_own_forward(base_model(self.run.trainer.model))

    def look(self) -> Iterable[Facts]:
        self.is_done, run = True, self.run
        sides = [side for batch in run.micro_batches for side in batch.collated.sides]
        if masked := [(side.ids.values, side.attended.values) for side in sides if side.attended is not None]:
            ids, is_attended = map(np.concatenate, zip(*masked, strict=True))
            yield AttendedTokenFacts(
                task=run.task,
                origin=run.at_step("step {}, before the optimizer step"),
                attended=len(np.unique(ids[is_attended])),
                hidden=len(np.unique(ids[~is_attended])),
            )
