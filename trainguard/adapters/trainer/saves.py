"""Find out which saves are in sight for a run, and whether the user's own code takes part in them."""

from __future__ import annotations

import copy
import dis
import inspect
import re
from collections.abc import Collection, Iterable
from itertools import pairwise
from types import FrameType, FunctionType

from transformers import DefaultFlowCallback, TrainerControl

from trainguard.adapters.frameworks import definitions_of, is_library_code, overrides_of
from trainguard.adapters.model.parts import base_model
from trainguard.adapters.protocols import Trainer
from trainguard.adapters.trainer.checkpoint import saves_checkpoints
from trainguard.facts.saving import Saves

_SAVE_METHODS = ("_save", "save_model", "_save_checkpoint")
_CALLS = {"save_model", "push_to_hub", "save_pretrained"}
_MERGES = {"merge_and_unload", "save_pretrained_merged"}
_UNWRAPS = {"_orig_mod", "unwrap_model"}
_WATCHED = _CALLS | _MERGES | _UNWRAPS
_WRITES_WEIGHTS = {"save", "save_file", "state_dict", *_CALLS, *_MERGES}
_NOT_A_MODEL = re.compile("tok|processor|config|data", re.IGNORECASE)


def read_saves(trainer: Trainer) -> Saves:
    frames = _calling_frames()
    uses = [use for frame in frames for use in _uses_ahead(frame)]
    names = {name for _, name in uses}
    callers = [owner for owner, name in uses if name in _CALLS]
    return Saves(
        checkpoints=_will_write_checkpoint(trainer),
        calls_save_model=any("trainer" in owner.lower() and name in _CALLS for owner, name in uses),
        calls_save_pretrained=any("trainer" not in one.lower() and not _NOT_A_MODEL.search(one) for one in callers),
        calls_merge=bool(names & _MERGES),
        unwraps=bool(names & _UNWRAPS),
        is_notebook=any(_module_of(frame).startswith(("IPython.", "marimo.")) for frame in frames),
        override=_override(trainer),
        saving_callback=_saving_callback(trainer),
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


def _saving_callback(trainer: Trainer) -> str:
    for callback in trainer.callback_handler.callbacks:
        own_classes = [cls for cls in type(callback).__mro__ if not is_library_code(cls)]
        methods = [one for cls in own_classes for one in vars(cls).values() if isinstance(one, FunctionType)]
        if any(_WRITES_WEIGHTS.intersection(method.__code__.co_names) for method in methods):
            return type(callback).__name__
    return ""


def _calling_frames() -> list[FrameType]:
    frames = []
    frame = inspect.currentframe()
    while frame is not None:
        if not _module_of(frame).startswith(("trainguard.", "transformers.")):
            frames.append(frame)
        frame = frame.f_back
    return frames


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _uses_ahead(frame: FrameType) -> list[tuple[str, str]]:
    """Each watched `owner.name` in the rest of this function, and in the functions that the rest of it names."""
    helpers = {
        name: function.__code__
        for name in frame.f_code.co_names
        if type(function := frame.f_globals.get(name)) is FunctionType
        and _WATCHED.intersection(function.__code__.co_names)
    }
    if not helpers and not _WATCHED.intersection(frame.f_code.co_names):
        return []
    instructions = list(dis.get_instructions(frame.f_code))
    ahead = [one for one in instructions if one.offset > frame.f_lasti]
    called = {one.argval for one in ahead if one.opcode in dis.hasname}.intersection(helpers)
    # Reading f_locals would leave a copy of them on the frame, and that would outlive a `del trainer`.
    behind = [one for one in instructions if one.offset <= frame.f_lasti]
    its_names = [owner for owner, _ in _uses_in(behind, {"train"})][-1:]
    uses = [("trainer" if owner in its_names else owner, name) for owner, name in _uses_in(ahead)]
    return uses + [use for name in called for use in _uses_in(dis.get_instructions(helpers[name]))]


def _uses_in(instructions: Iterable[dis.Instruction], names: Collection[str] = _WATCHED) -> list[tuple[str, str]]:
    """The instruction before one that loads an attribute has loaded its owner."""
    named = (one for one in instructions if one.opname != "EXTENDED_ARG")
    return [
        (str(before.argval), one.argval)
        for before, one in pairwise(named)
        if one.opname in ("LOAD_ATTR", "LOAD_METHOD") and one.argval in names
    ]
