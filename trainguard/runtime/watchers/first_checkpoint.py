"""After the first save: whether the checkpoint holds the weights that were trained."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from trainguard.adapters import compat
from trainguard.adapters.model.run_folder import CheckpointFolder
from trainguard.adapters.paths import UnreadableInput
from trainguard.adapters.trainer.parameters import trainable_weights
from trainguard.adapters.trainer.save_plan import SHARDED, SavePlan, is_sharded, memory_of
from trainguard.adapters.trainer.saved_weights import modules_to_save
from trainguard.adapters.trainer.saves import read_saves
from trainguard.adapters.trainer.stored_weights import StoredWeights, sample_of, sampled_names
from trainguard.facts.base import Facts, Origin
from trainguard.facts.saving import WrittenCheckpointFacts
from trainguard.runtime.run import CannotLook, Run
from trainguard.runtime.watchers.base import Phase, Watcher
from trainguard.runtime.wraps import Wraps


class FirstCheckpoint(Watcher):
    phase = Phase.SAVE
    gives = (WrittenCheckpointFacts,)

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._at_start: dict[str, Any] = {}

    def applies(self) -> bool:
        """The other ranks do not wait for the files, and may not share the disk."""
        return bool(getattr(self.run.trainer.args, "should_save", False))

    def attach(self, wraps: Wraps) -> None:
        if not is_sharded(self.run.trainer):
            model = self.run.trainer.model
            weights = {name: one for name, one in trainable_weights(model).items() if memory_of(one) is not None}
            self._at_start = {name: sample_of(weights[name]) for name in sampled_names(weights)}
            self._at_start.update({name: sample_of(one) for name, one in self._running_means().items()})

    def look(self) -> Iterable[Facts]:
        self.is_done, trainer = True, self.run.trainer
        if is_sharded(trainer):
            raise CannotLook(SHARDED)
        run_folder = compat.run_folder(trainer)
        folder = CheckpointFolder(run_folder / f"checkpoint-{trainer.state.global_step}")
        try:
            with folder.tensors() as tensors:
                plan = SavePlan(trainer)
                facts = self._read(plan, StoredWeights(plan, folder, tensors))
        except UnreadableInput as error:
            raise CannotLook(error.public_text.replace("…", "the checkpoint", 1)) from error
        if (facts.weights.absent or facts.lost_statistics) and folder.other_tensor_files():
            raise CannotLook("some weights may be in a file of the checkpoint that is not read")
        if not (facts.weights.sampled or facts.weights.absent or facts.weights.misnamed):
            raise CannotLook("the checkpoint stores the weights in another form")
        yield facts

    def _read(self, plan: SavePlan, stored: StoredWeights) -> WrittenCheckpointFacts:
        weights = stored.compare()
        changed = {
            name: one
            for name, one in self._running_means().items()
            if name in self._at_start and not torch.equal(sample_of(one), self._at_start[name])
        }
        lost = {name: one for name, one in changed.items() if not stored.key_of(name, one)}
        return WrittenCheckpointFacts(
            task=self.run.task,
            origin=Origin(detail="the first checkpoint"),
            saves=read_saves(self.run.trainer),
            weights=weights,
            is_stale=bool(weights.differing) and all(self._is_stale(name, stored) for name in weights.differing),
            lost_statistics=tuple(lost),
            modules_to_save=modules_to_save(plan, list(lost.values())) if lost else (),
        )

    def _is_stale(self, name: str, stored: StoredWeights) -> bool:
        early, written = self._at_start.get(name), stored.stored_sample(name)
        return early is not None and written is not None and torch.equal(early.to(written.dtype), written)

    def _running_means(self) -> dict[str, Any]:
        """Those of batch norm, which learns without a gradient. Only an adapter is saved without its buffers."""
        model = self.run.trainer.model
        if not hasattr(model, "peft_config"):
            return {}
        norms = ((name, one) for name, one in model.named_modules() if getattr(one, "track_running_stats", False))
        return {f"{name}.running_mean": one.running_mean for name, one in norms if memory_of(one.running_mean)}
