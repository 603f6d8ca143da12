"""Before step 1: whether a save will work, and will hold all that is trained."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from trainguard.adapters.dataset.random_state import RandomState
from trainguard.adapters.model.fresh_model import build_fresh, compare_with_fresh, why_not_buildable
from trainguard.adapters.model.merging import read_merge
from trainguard.adapters.model.parts import peft_configs
from trainguard.adapters.trainer.save_plan import SHARDED, SavePlan, is_sharded
from trainguard.adapters.trainer.saved_configs import refused_configs
from trainguard.adapters.trainer.saved_weights import read_saved_weights
from trainguard.adapters.trainer.saves import read_saves
from trainguard.facts.base import Facts, Origin, Unavailable
from trainguard.facts.saving import FreshModelFacts, MergeFacts, SavedConfigFacts, SavedWeightFacts, Saves
from trainguard.runtime.run import CannotLook
from trainguard.runtime.watchers.base import Phase, Watcher


class Saving(Watcher):
    phase = Phase.SETUP
    gives = (SavedConfigFacts, SavedWeightFacts, FreshModelFacts, MergeFacts)
    # Only an adapter is merged, and only a whole model is built anew from its config.
    is_occasional = True

    def look(self) -> Iterable[Facts]:
        if self.run.trainer.accelerator is None:
            raise CannotLook("the trainer was not found")
        origin = Origin(detail="saving, before step 1")
        return [replace(facts, task=self.run.task, origin=origin) for facts in self._read()]

    def _read(self) -> Iterator[Facts]:
        trainer = self.run.trainer
        saves = read_saves(trainer)
        try:
            yield SavedConfigFacts(saves=saves, refusals=refused_configs(trainer, writes_checkpoints=saves.checkpoints))
        except OSError:
            yield Unavailable(kinds=(SavedConfigFacts,), reason="no scratch folder could be written")
        if peft_configs(trainer.model):
            yield read_merge(trainer.model)
        if is_sharded(trainer):
            yield Unavailable(kinds=(SavedWeightFacts, FreshModelFacts), reason=SHARDED)
            return
        plan = SavePlan(trainer)
        weights = read_saved_weights(trainer, plan, saves)
        yield weights
        if saves.checkpoints and plan.saver is not None and not plan.is_adapter and weights.wrapper is None:
            yield _beside_a_fresh_model(plan, saves)


def _beside_a_fresh_model(plan: SavePlan, saves: Saves) -> Facts:
    if reason := why_not_buildable(plan.saver):
        return Unavailable(kinds=(FreshModelFacts,), reason=reason)
    random_state = RandomState()
    try:
        fresh = build_fresh(plan.saver)
    finally:
        random_state.restore()
    if fresh is None:
        return Unavailable(kinds=(FreshModelFacts,), reason="the model cannot be built from its config alone")
    return compare_with_fresh(plan.saver, fresh, plan.trained, saves)
