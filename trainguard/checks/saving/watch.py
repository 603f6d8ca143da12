"""Before step 1, whether a save will work; and after the first, whether it holds the weights that were trained."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from transformers import DefaultFlowCallback, TrainerControl

from trainguard.checks.saving.facts import (
    FreshModelFacts,
    MergeFacts,
    SavedConfigFacts,
    SavedWeightFacts,
    Saves,
    WrittenCheckpointFacts,
)
from trainguard.checks.saving.read.configs import refused_configs
from trainguard.checks.saving.read.weights import (
    build_fresh,
    compare_with_fresh,
    modules_to_save,
    read_merge,
    read_saved_weights,
    why_not_buildable,
)
from trainguard.core.facts.base import Facts, Origin, Unavailable
from trainguard.core.paths import UnreadableInput
from trainguard.hf import compat
from trainguard.hf.frameworks import definitions_of, is_library_code, overrides_of
from trainguard.hf.model.parts import base_model, peft_configs
from trainguard.hf.protocols import Trainer
from trainguard.hf.random_state import RandomState
from trainguard.hf.trainer.parameters import trainable_weights
from trainguard.runtime.last_good_step import saves_checkpoints
from trainguard.runtime.run import CannotLook, Run
from trainguard.runtime.watcher import Phase, Watcher
from trainguard.runtime.wraps import Wraps
from trainguard.weights.comparison import StoredWeights, sampled_names
from trainguard.weights.run_folder import CheckpointFolder
from trainguard.weights.samples import sample_of
from trainguard.weights.save_plan import SHARDED, SavePlan, is_sharded, memory_of

_SAVE_METHODS = ("_save", "save_model", "_save_checkpoint")


def read_saves(trainer: Trainer) -> Saves:
    callbacks = trainer.callback_handler.callbacks
    return Saves(
        checkpoints=_will_write_checkpoint(trainer),
        override=_override(trainer),
        saving_callback=next((type(one).__name__ for one in callbacks if overrides_of(one, "on_save")), ""),
    )


def _will_write_checkpoint(trainer: Trainer) -> bool:
    if not saves_checkpoints(trainer):
        return False
    state = copy.copy(trainer.state)
    if trainer.args.save_strategy != "steps" or not state.max_steps or 0 < state.save_steps <= state.max_steps:
        return True
    # Only some versions save after the last step, so the library is asked.
    state.global_step = state.max_steps
    return bool(DefaultFlowCallback().on_step_end(trainer.args, state, TrainerControl()).should_save)


def _override(trainer: Trainer) -> str:
    # Of the frameworks, only transformers is known to save as the guard expects. TRL's _save_checkpoint adds a card.
    for method in _SAVE_METHODS:
        replaces_stock_save = method != "_save_checkpoint" and len(definitions_of(trainer, method)) > 1
        if replaces_stock_save or overrides_of(trainer, method):
            return f"{type(trainer).__name__}.{method}"
    for model in (trainer.model, base_model(trainer.model)):
        first = next(iter(definitions_of(model, "save_pretrained")), None)
        if first and not is_library_code(first) and not getattr(first, "__module__", "").startswith("peft."):
            return f"{type(model).__name__}.save_pretrained"
    return ""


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
            plan = SavePlan(trainer)
            facts = self._read(plan, StoredWeights(plan, folder))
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
