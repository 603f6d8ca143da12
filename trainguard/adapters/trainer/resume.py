"""Read where a resumed run stands, beside where its checkpoint stood."""

from __future__ import annotations

import inspect
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainguard.adapters.model.parts import peft_configs
from trainguard.adapters.model.run_folder import STATE, CheckpointFolder, checkpoints_of, read_json
from trainguard.adapters.model.saved_arguments import saved_arguments
from trainguard.adapters.paths import UnreadableInput
from trainguard.adapters.protocols import Trainer
from trainguard.adapters.trainer.data_record import recorded_data
from trainguard.adapters.trainer.drift import has_reference
from trainguard.adapters.trainer.parameters import inner_optimizer
from trainguard.adapters.trainer.resumed_files import checkpoints_before
from trainguard.adapters.trainer.schedule import length_of
from trainguard.adapters.trainer.splits import train_batch_size
from trainguard.facts.resuming import Change, Restart, ResumeFacts, RowFingerprint

_BATCH_SIZE, _ACCUMULATION = "per_device_train_batch_size", "gradient_accumulation_steps"
_SAVED = (_BATCH_SIZE, _ACCUMULATION, "num_processes", "_n_gpu", "seed", "data_seed", "save_only_model")


def resumed_from(trainer: Trainer) -> CheckpointFolder | None:
    """Callbacks are not told, but it is an argument of train() and of the training loop that calls them."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if "resume_from_checkpoint" in frame.f_code.co_varnames and frame.f_locals.get("self") is trainer:
            path = frame.f_locals.get("resume_from_checkpoint")
            if path is True:  # train() has not looked it up yet
                return next(reversed(checkpoints_of(Path(trainer.args.output_dir))), None)
            return CheckpointFolder(Path(path)) if isinstance(path, str | os.PathLike) else None
    return None


def read_resume(trainer: Trainer, loader: Any, folder: CheckpointFolder, rows: RowFingerprint | None) -> ResumeFacts:
    args, state = trainer.args, trainer.state
    saved = saved_arguments(folder.path, _SAVED)
    batches, accumulation = length_of(loader), args.gradient_accumulation_steps
    epochs_assumed, tolerance = _epochs_in(state.global_step, batches, accumulation) if batches else (None, 0.0)
    seed = "seed" if args.data_seed is None and saved.get("data_seed") is None else "data_seed"
    seed_changes = _changes(saved, {seed: getattr(args, seed)})
    saved_rows = rows and recorded_data(folder)
    earlier = () if folder.has_optimizer_state else checkpoints_before(folder)
    return ResumeFacts(
        checkpoint=str(folder.path),
        restart=read_restart(trainer, folder),
        steps_done=state.global_step,
        steps_planned=state.max_steps,
        max_steps=args.max_steps,
        epochs=args.num_train_epochs,
        steps_per_epoch=math.ceil(batches / accumulation) if batches else None,
        epochs_done=state.epoch,
        epochs_assumed=epochs_assumed,
        epochs_tolerance=tolerance,
        ignores_data_skip=args.ignore_data_skip,
        batch_changes=_batch_changes(trainer, saved) if saved else None,
        seed_change=seed_changes[0] if seed_changes else None,
        data=(saved_rows, rows) if rows and saved_rows and rows.is_comparable_with(saved_rows) else None,
        starts_optimizer_anew=_starts_optimizer_anew(trainer, folder),
        last_with_optimizer=next((str(one.path) for one in earlier if one.has_optimizer_state), None),
        was_saved_without_optimizer=bool(saved.get("save_only_model")),
        adapter_changes=_adapter_changes(trainer, folder),
    )


def read_restart(trainer: Trainer, folder: CheckpointFolder) -> Restart:
    adapter = getattr(trainer.model, "active_adapter", None) if peft_configs(trainer.model) else ""
    return Restart(
        checkpoint=str(folder.path),
        holds_adapter=folder.holds_adapter,
        adapter=adapter if isinstance(adapter, str) else "default",
        has_reference=has_reference(trainer),
    )


def checkpoint_named_in(args: Any) -> str:
    """The one that `resume_from_checkpoint` among the training arguments stands for, if it exists."""
    asked = args.resume_from_checkpoint
    if str(asked).lower() == "true":
        return next((str(one.path) for one in reversed(checkpoints_of(Path(args.output_dir)))), "")
    is_checkpoint = isinstance(asked, str | os.PathLike) and (Path(asked) / STATE).is_file()
    return str(asked) if is_checkpoint else ""


def _adapter_changes(trainer: Trainer, folder: CheckpointFolder) -> tuple[Change, ...]:
    configs = peft_configs(trainer.model)
    if len(configs) != 1:
        return ()
    now = {name: getattr(configs[0], name) for name in ("lora_alpha", "use_rslora") if hasattr(configs[0], name)}
    try:
        return _changes(read_json(folder.path / "adapter_config.json"), now)
    except UnreadableInput:
        return ()


def _epochs_in(steps: int, batches: int, accumulation: int) -> tuple[float, float]:
    """And a tolerance: versions differ in what they do with an epoch's last batches, if those make no full step."""
    whole, rest = divmod(steps, math.ceil(batches / accumulation))
    spare_batches = (whole + 1) * accumulation if batches % accumulation else 0.5
    return whole + rest * accumulation / batches, spare_batches / batches


def _batch_changes(trainer: Trainer, saved: Mapping[str, Any]) -> tuple[Change, ...]:
    args = trainer.args
    devices_a_process = max(1, args.n_gpu)
    before = dict(saved)
    if "num_processes" in saved:
        before["devices"] = saved["num_processes"] * max(1, saved.get("_n_gpu") or 1)
    now = {
        _BATCH_SIZE: train_batch_size(trainer) // devices_a_process,
        _ACCUMULATION: args.gradient_accumulation_steps,
        "devices": args.world_size * devices_a_process,
    }
    if args.auto_find_batch_size:  # the saved arguments have the size that the search began with
        del now[_BATCH_SIZE]
    return _changes(before, now)


def _changes(saved: Mapping[str, Any], now: Mapping[str, Any]) -> tuple[Change, ...]:
    return tuple(Change(name, saved[name], value) for name, value in now.items() if saved.get(name, value) != value)


def _starts_optimizer_anew(trainer: Trainer, folder: CheckpointFolder) -> bool | None:
    if getattr(trainer, "is_deepspeed_enabled", False):
        return None
    return not folder.has_optimizer_state and not getattr(inner_optimizer(trainer.optimizer), "state", None)
