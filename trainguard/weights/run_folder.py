"""Read a folder that Trainer or save_pretrained wrote, and the checkpoints of a run. It needs no trainer."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainguard.core.paths import DamagedFile, UnreadableInput
from trainguard.core.privacy import private
from trainguard.hf.model.checkpoint_files import read_json
from trainguard.weights.stored_tensors import StoredTensors, require_whole_archive

STATE = "trainer_state.json"
# In the order in which the libraries prefer them.
_MODELS = ("model.safetensors", "pytorch_model.bin")
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
_ANY_WEIGHTS = ("*.safetensors", "*.index.json", "*model*.bin", "*.distcp", "global_step*", "*fsdp*")
_ARCHIVES = (
    "optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state*.pth", "training_args.bin",
    "optimizer.bin", "*model_fsdp*.bin", "global_step*/*.pt",
)  # fmt: skip
_CONFIGS = (STATE, "*config.json", "tokenizer.json", "special_tokens_map.json")
_BYTES_AT_A_TIME = 2**20
_TENSOR_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pkl", ".npy", ".npz", ".distcp")
_NOT_WEIGHTS = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state(_\d+)?)\.\w+")


@dataclass(frozen=True)
class CheckpointFolder:
    """Reading a missing or cut file raises `DamagedFile`, and a sound one in another format `UnreadableInput`."""

    path: Path

    @property
    def step(self) -> int | None:
        """The number in a name such as checkpoint-500."""
        match = re.fullmatch(r"checkpoint-(\d+)", self.path.name)
        return int(match[1]) if match else None

    def state(self) -> dict[str, Any]:
        """The contents of trainer_state.json."""
        return read_json(self.path / STATE)

    def config(self) -> dict[str, Any]:
        """The contents of config.json, if there is one."""
        return read_json(path) if (path := self.path / "config.json").is_file() else {}

    @property
    def has_weights(self) -> bool:
        """In any format, read or not."""
        return any(any(self.path.glob(name)) for name in _ANY_WEIGHTS) or bool(self.weight_files())

    @property
    def holds_adapter(self) -> bool:
        return any(path.name in _ADAPTERS for path in self.weight_files())

    @property
    def has_optimizer_state(self) -> bool:
        """Trainer loads the optimizer's state only if the scheduler's is there too. DeepSpeed has its own folder."""
        has_both = any(self.path.glob("*optimizer*")) and (self.path / "scheduler.pt").is_file()
        return has_both or any(self.path.glob("global_step*"))

    def weight_files(self) -> list[Path]:
        """The files of the model, or of its adapters. Empty if it was saved in another format."""
        for name in _MODELS:
            if (self.path / name).is_file():
                return [self.path / name]
            if (index := self.path / f"{name}.index.json").is_file():
                shards = read_json(index).get("weight_map")
                if not isinstance(shards, dict):
                    raise DamagedFile(index, "it has no weight_map")
                return [self.path / shard for shard in sorted(set(map(str, shards.values())))]
        for name in _ADAPTERS:
            # A further adapter is in a subfolder of its name. A run's checkpoints are no part of its final model.
            further = sorted(path for path in self.path.glob(f"*/{name}") if "checkpoint" not in path.parent.name)
            if files := [*self.path.glob(name), *further]:
                return files
        return []

    def other_tensor_files(self) -> list[Path]:
        """Files that may hold weights too, and are not read: an engine's shards, and those of the user's own code."""
        known = set(self.weight_files())
        return sorted(
            path
            for path in self.path.rglob("*")
            if path.suffix in _TENSOR_SUFFIXES and path not in known and not _NOT_WEIGHTS.fullmatch(path.name)
        )

    @contextmanager
    def tensors(self) -> Iterator[StoredTensors]:
        """The weights, mapped and not yet read."""
        paths = self.weight_files()
        if not paths:
            raise UnreadableInput(f"{private(self.path)}: it has no weights in safetensors or .bin files")
        stored = StoredTensors()
        with ExitStack() as files:
            for path in paths:
                prefix = "" if path.parent == self.path else f"{path.parent.name}/"
                stored.open(path, prefix, files)
            yield stored

    def first_non_finite(self, except_for: Collection[str] = ()) -> str | None:
        """The key of a tensor that holds a NaN or an infinity. None is known only once every value has been read."""
        with self.tensors() as stored:
            return next((key for key in stored.shapes if key not in except_for and not stored.is_finite(key)), None)

    def damage(self) -> list[DamagedFile]:
        """Its files that are cut, and those that its other files show to be missing. No weight's value is judged."""
        tests: list[tuple[Callable[[Path], object], Path]] = [(_require_whole_weights, self.path)]
        tests += [(require_whole_archive, path) for name in _ARCHIVES for path in sorted(self.path.glob(name))]
        tests += [(read_json, path) for name in _CONFIGS for path in sorted(self.path.glob(name))]
        if self.step is not None and not (self.path / STATE).exists():
            tests.append((read_json, self.path / STATE))
        found = []
        for test, path in tests:
            try:
                test(path)
            except DamagedFile as error:
                found.append(error)
            except UnreadableInput:
                continue
        return found

    @property
    def is_whole(self) -> bool:
        return not self.damage() and self.has_weights

    def is_finite(self, except_for: Collection[str] = ()) -> bool | None:
        """Whether every weight is. None if they cannot be read."""
        try:
            return self.first_non_finite(except_for) is None
        except UnreadableInput:
            return None


def _require_whole_weights(path: Path) -> None:
    folder = CheckpointFolder(path)
    files = folder.weight_files()
    # With no shard either, nothing is amiss: people delete the weights of old checkpoints to free the disk.
    if not files and any(path.glob("model-*-of-*.safetensors")):
        raise DamagedFile(path / "model.safetensors.index.json", "no such file, though there are shards")
    with folder.tensors() as stored:
        shapes = stored.shapes
    if not shapes and files[0].suffix == ".safetensors":
        raise DamagedFile(files[0], "it holds no tensor")
    # ZeRO-3 leaves a tensor of shape (0,) where a weight was not gathered.
    if empty := [key for key, shape in shapes.items() if shape == (0,) and key.endswith("weight")]:
        raise DamagedFile(path, f"{empty[0]} is empty")
    for file in files:
        if file.name in _ADAPTERS:
            read_json(file.with_name("adapter_config.json"))
        elif _ends_in_zeros(file):
            raise DamagedFile(file, "its last quarter is all zeros, as in a copy that did not finish")


def _ends_in_zeros(path: Path) -> bool:
    content = np.memmap(path, np.uint8, mode="r")
    starts = range(len(content) - len(content) // 4, len(content), _BYTES_AT_A_TIME)
    return not any(content[start : start + _BYTES_AT_A_TIME].any() for start in starts)


def checkpoints_of(run: Path) -> list[CheckpointFolder]:
    """The checkpoint-N folders of a run, the earliest first."""
    folders = [CheckpointFolder(path) for path in run.glob("checkpoint-*") if path.is_dir()]
    return sorted((one for one in folders if one.step is not None), key=lambda one: one.step or 0)


def whole_checkpoints(run: Path, *, up_to_step: float = math.inf) -> Iterator[CheckpointFolder]:
    """Those that can be resumed from, the latest first."""
    return (one for one in reversed(checkpoints_of(run)) if (one.step or 0) <= up_to_step and one.is_whole)


def last_good_checkpoint(
    run: Path, *, up_to_step: float = math.inf, except_for: Collection[str] = ()
) -> CheckpointFolder | None:
    """The latest whole one whose weights were read, and are finite.

    `except_for` names the tensors that may be infinite by design, such as a stored attention mask.
    """
    return next((one for one in whole_checkpoints(run, up_to_step=up_to_step) if one.is_finite(except_for)), None)
