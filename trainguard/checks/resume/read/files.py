"""Read whether the checkpoint that a run resumes from is whole, and which earlier one is."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from trainguard.checks.resume.facts import Restart, ResumedFileFacts
from trainguard.core.facts.base import Origin
from trainguard.core.paths import DamagedFile, UnreadableInput
from trainguard.hf.frameworks import definitions_of, overrides_of
from trainguard.hf.model.parts import peft_configs
from trainguard.hf.protocols import Trainer
from trainguard.runtime.other_models import has_reference
from trainguard.weights.run_folder import STATE, CheckpointFolder, whole_checkpoints

# Trainer goes on without these. A missing optimizer has a check of its own.
_OPTIONAL = ("*config.json", "*token*", "chat_template.*", "training_args.bin", "rng_state.pth", "scaler.pt")


def read_restart(trainer: Trainer, folder: CheckpointFolder) -> Restart:
    adapter = getattr(trainer.model, "active_adapter", None) if peft_configs(trainer.model) else ""
    return Restart(
        checkpoint=str(folder.path),
        holds_adapter=folder.holds_adapter,
        adapter=adapter if isinstance(adapter, str) else "default",
        has_reference=has_reference(trainer),
    )


def checkpoints_before(folder: CheckpointFolder) -> Iterator[CheckpointFolder]:
    """The whole ones, the latest first. A folder that is no checkpoint may be that of the run itself."""
    if folder.step is None:
        return whole_checkpoints(folder.path)
    return whole_checkpoints(folder.path.parent, up_to_step=folder.step - 1)


def read_resumed_files(trainer: Trainer, folder: CheckpointFolder) -> ResumedFileFacts:
    damage = {one.path: one.reason for one in folder.damage()}
    if not (folder.path / STATE).exists():
        damage[folder.path / STATE] = "no such file"
    fatal = {path: reason for path, reason in damage.items() if _is_loaded(trainer, folder, path)}
    if _loads_weight_files(trainer):
        fatal |= _damage_to_weights(folder)
    earlier = next(checkpoints_before(folder), None)
    names = {path.name for name in _OPTIONAL for path in earlier.path.glob(name)} if earlier else set()
    return ResumedFileFacts(
        origin=Origin(detail="the resume"),
        checkpoint=str(folder.path),
        damage={path.name: reason for path, reason in (fatal or damage).items()},
        stops_the_resume=bool(fatal),
        missing=tuple(sorted(name for name in names if not (folder.path / name).exists())),
        last_whole=str(earlier.path) if earlier else None,
    )


def _loads_weight_files(trainer: Trainer) -> bool:
    """DeepSpeed and FSDP load files of their own, and an override may load anything."""
    has_engine = getattr(trainer, "is_deepspeed_enabled", False) or getattr(trainer, "is_fsdp_enabled", False)
    return not has_engine and len(definitions_of(trainer, "_load_from_checkpoint")) == 1


def _damage_to_weights(folder: CheckpointFolder) -> dict[Path, str]:
    try:
        folder.tensors()
    except DamagedFile as error:
        return {error.path: error.reason}
    except UnreadableInput:
        return {} if folder.weight_files() else {folder.path: "it has no weights, or no index of their shards"}
    return {}


def _is_loaded(trainer: Trainer, folder: CheckpointFolder, path: Path) -> bool:
    """Whether Trainer is certain to read this file, and so to crash on it."""
    if path.name == "config.json":
        return _loads_weight_files(trainer)
    if path.name.startswith("rng_state"):
        ranks = trainer.args.world_size
        names = [f"rng_state_{rank}.pth" for rank in range(ranks)] if ranks > 1 else ["rng_state.pth"]
        return path.name in names and not overrides_of(trainer, "_load_rng_state")
    if getattr(trainer, "is_deepspeed_enabled", False) and path.name != STATE:
        return path.parent != folder.path and path != folder.path
    if path.stem in ("optimizer", "scheduler"):
        return folder.has_optimizer_state and not overrides_of(trainer, "_load_optimizer_and_scheduler")
    if path.name == "scaler.pt":
        return getattr(trainer.accelerator, "scaler", None) is not None
    return path.name == STATE or ("fsdp" in path.name and getattr(trainer, "is_fsdp_enabled", False))
