"""After the last step: whether load_best_model_at_end brought the best checkpoint's weights back."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from trainguard.adapters.model.run_folder import CheckpointFolder
from trainguard.adapters.paths import UnreadableInput
from trainguard.adapters.trainer.resumed_weights import read_resumed_weights
from trainguard.adapters.trainer.save_plan import SHARDED, is_sharded
from trainguard.facts.base import Facts, Origin
from trainguard.facts.resuming import BestModelFacts
from trainguard.runtime.run import CannotLook
from trainguard.runtime.watchers.base import Phase, Watcher


class BestModel(Watcher):
    phase = Phase.END
    gives = (BestModelFacts,)
    why_missing = "no checkpoint was chosen as the best"

    def applies(self) -> bool:
        return bool(self.run.trainer.args.load_best_model_at_end)

    def look(self) -> Iterable[Facts]:
        trainer = self.run.trainer
        if (best := trainer.state.best_model_checkpoint) is None:
            return []
        if is_sharded(trainer):
            raise CannotLook(SHARDED)
        try:
            loaded = read_resumed_weights(trainer, CheckpointFolder(Path(best)))
        except UnreadableInput:
            raise CannotLook("the best checkpoint has no weights that can be read") from None
        return [BestModelFacts(task=self.run.task, origin=Origin(detail="after the last step"), loaded=loaded)]
