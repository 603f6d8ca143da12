"""Read where a resumed run stands and which settings it has, beside those of its checkpoint."""

from __future__ import annotations

import inspect
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments

from trainguard.checks.resume.facts import Change, ResumeFacts, RowFingerprint
from trainguard.checks.resume.read.data import recorded_data
from trainguard.checks.resume.read.files import checkpoints_before, read_restart
from trainguard.core.paths import UnreadableInput
from trainguard.hf.model.checkpoint_files import read_json
from trainguard.hf.model.parts import peft_configs
from trainguard.hf.protocols import Trainer
from trainguard.hf.trainer.parameters import inner_optimizer
from trainguard.hf.trainer.rates import parameter_groups
from trainguard.hf.trainer.saved_arguments import saved_arguments
from trainguard.scan.splits import length_of, train_batch_size
from trainguard.weights.run_folder import STATE, CheckpointFolder, checkpoints_of

_BATCH_SIZE, _ACCUMULATION = "per_device_train_batch_size", "gradient_accumulation_steps"
_SAVED = (_BATCH_SIZE, _ACCUMULATION, "num_processes", "_n_gpu", "seed", "data_seed", "save_only_model")
_OF_OPTIMIZER = ("weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")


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


def overridden_settings(trainer: Trainer, folder: CheckpointFolder) -> tuple[Change, ...]:
    saved = saved_arguments(folder.path, ("learning_rate", *_OF_OPTIMIZER))
    changes = [*_intervals(trainer), *_batch_size(trainer)]
    if folder.has_optimizer_state and (groups := parameter_groups(trainer)):
        changes[:0] = [*_learning_rate(trainer, groups, saved), *_optimizer_settings(trainer.args, groups, saved)]
    return tuple(changes)


def _learning_rate(trainer: Trainer, groups: Sequence[Any], saved: Mapping[str, Any]) -> Iterator[Change]:
    """Loading a state replaces an optimizer's groups, and leaves its defaults as its constructor was given them."""
    optimizer = inner_optimizer(trainer.optimizer)
    scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
    asked = getattr(optimizer, "defaults", {}).get("lr")
    rates = getattr(scheduler, "base_lrs", None) or [group.get("lr") for group in groups]
    if not all(isinstance(rate, float) for rate in (asked, *rates)) or asked in rates:
        return
    earlier = saved.get("learning_rate")
    is_from_arguments = asked == trainer.args.learning_rate
    if is_from_arguments and earlier not in (None, asked) and (earlier in rates or not hasattr(scheduler, "base_lrs")):
        yield Change("learning_rate", earlier, asked)
    # A rate that is the class's own default may never have been asked for. Other schedulers choose their own base.
    elif type(scheduler) is torch.optim.lr_scheduler.LambdaLR and len(set(rates)) == 1:
        default = inspect.signature(type(optimizer)).parameters.get("lr")
        if default is not None and asked != default.default:
            yield Change("learning_rate" if is_from_arguments else "lr", rates[0], asked)


def _optimizer_settings(args: Any, groups: Sequence[Any], saved: Mapping[str, Any]) -> Iterator[Change]:
    betas = [group["betas"] for group in groups if len(group.get("betas") or ()) > 1]
    in_force = {
        # Norms and biases are in a group that never decays.
        "weight_decay": [max(group.get("weight_decay") or 0.0 for group in groups)],
        "adam_beta1": [pair[0] for pair in betas],
        "adam_beta2": [pair[1] for pair in betas],
        "adam_epsilon": [group.get("eps") for group in groups],
    }
    for name, values in in_force.items():
        if name in saved and saved[name] in values and getattr(args, name) not in values:
            yield Change(name, saved[name], getattr(args, name))


def _intervals(trainer: Trainer) -> Iterator[Change]:
    """An interval left at its default was not asked for, and one that is a share moves with the run's length."""
    for kind in ("save", "eval", "logging"):
        name = f"{kind}_steps"
        asked, in_force = getattr(trainer.args, name), getattr(trainer.state, name, None)
        is_used = getattr(trainer.args, f"{kind}_strategy", None) == "steps"
        if is_used and asked and asked >= 1 and asked not in (in_force, getattr(TrainingArguments, name)) and in_force:
            yield Change(name, in_force, asked)


def _batch_size(trainer: Trainer) -> Iterator[Change]:
    """transformers 4 goes on with the checkpoint's."""
    args, in_force = trainer.args, train_batch_size(trainer)
    if (
        in_force != args.train_batch_size
        and in_force == trainer.state.train_batch_size
        and not args.auto_find_batch_size
    ):
        yield Change("per_device_train_batch_size", in_force // max(1, args.n_gpu), args.per_device_train_batch_size)
