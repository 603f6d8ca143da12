"""Find out whether a run writes checkpoints, and whether the user's own code takes part in its saves."""

from __future__ import annotations

import copy

from transformers import DefaultFlowCallback, TrainerControl

from trainguard.adapters.frameworks import definitions_of, is_library_code, overrides_of
from trainguard.adapters.model.parts import base_model
from trainguard.adapters.protocols import Trainer
from trainguard.adapters.trainer.checkpoint import saves_checkpoints
from trainguard.facts.saving import Saves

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
