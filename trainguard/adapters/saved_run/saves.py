"""One saved state of a run: a checkpoint, or the final model. Each fact is read when it is first asked for."""

from __future__ import annotations

import math
import re
import zipfile
from functools import cached_property
from pathlib import Path

import numpy as np

from trainguard.adapters.model.run_folder import STATE, CheckpointFolder, StoredTensors, read_json
from trainguard.adapters.paths import UnreadableInput
from trainguard.adapters.saved_run.log import SavedLog, read_log
from trainguard.privacy import private

_STARTS_AT_ZERO = re.compile(r"\.lora_(B|E|embedding_A)(\.|$)")
_IS_LEARNT = re.compile(r"(^|\.)(weight|prompt_embeddings)$|lora_")
_ARCHIVES = ("*model*.bin", "optimizer.pt", "scheduler.pt", "rng_state*.pth")
_CONFIGS = ("config.json", "adapter_config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")
_BYTES_AT_A_TIME = 2**20
_ZIP_START = b"PK\x03\x04"


class Save:
    def __init__(self, path: Path, state: Path | None = None) -> None:
        self.folder = CheckpointFolder(path)
        self.state = state or path / STATE
        self.is_checkpoint = self.folder.step is not None
        self.name = path.name if self.is_checkpoint else "the final model"
        self.log: SavedLog | None = None
        self.why_no_log = ""
        if self.is_checkpoint or self.state.exists():
            try:
                self.log = read_log(self.state)
            except UnreadableInput as error:
                self.why_no_log = str(error)

    @property
    def step(self) -> int | None:
        return self.log.step if self.log else self.folder.step

    @cached_property
    def has_weights(self) -> bool:
        """In any format. A folder that holds only the log has none."""
        names = ("*.safetensors", "*.safetensors.index.json", "*model*.bin", "*.distcp", "global_step*", "*fsdp*")
        return any(any(self.folder.path.glob(name)) for name in names) or bool(self.folder.weight_files())

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Empty if there are no weights that can be read."""
        try:
            with self.folder.tensors() as stored:
                return stored.shapes
        except UnreadableInput:
            return {}

    @cached_property
    def damage(self) -> str:
        """Why it cannot be loaded, or "". The weights' values are not read."""
        return self._damage_to_weights() or self._damage_to_other_files() or self.why_no_log

    @cached_property
    def first_bad_key(self) -> str:
        """The key of a tensor that is not finite, or ""."""
        with self.folder.tensors() as stored:
            return next((key for key in stored.shapes if _is_broken(stored, key)), "")

    @property
    def has_lora(self) -> bool:
        return any(map(_STARTS_AT_ZERO.search, self.shapes))

    @cached_property
    def adapter_is_zero(self) -> bool:
        keys = [key for key, shape in self.shapes.items() if _STARTS_AT_ZERO.search(key) and math.prod(shape)]
        # TRL keeps a frozen copy of the adapter as the reference.
        keys = [key for key in keys if not key.startswith("ref/")]
        # AdaLoRA's B matrices start at random values, and only its E at 0.
        keys = [key for key in keys if ".lora_E" in key] or keys
        with self.folder.tensors() as stored:
            return bool(keys) and not any(chunk.any() for key in keys for chunk in stored.chunks(key))

    def has_same_weights(self, other: Save) -> bool:
        if self.shapes != other.shapes:
            return False
        with self.folder.tensors() as mine, other.folder.tensors() as theirs:
            return all(
                first.double().equal(second.double())
                for key in sorted(self.shapes, key=lambda key: math.prod(self.shapes[key]))
                for first, second in zip(mine.chunks(key), theirs.chunks(key), strict=True)
            )

    def _damage_to_weights(self) -> str:
        path = self.folder.path
        try:
            if not (files := self.folder.weight_files()):
                shard = next(path.glob("model-*-of-*.safetensors"), None)
                # People delete the weights of old checkpoints to free the disk, and share a log without them.
                return "" if shard is None else f"{private(path)}: it has shards, and no model.safetensors.index.json"
            with self.folder.tensors() as stored:
                shapes = stored.shapes
        except UnreadableInput as error:
            return str(error)
        if not shapes:
            return f"{private(files[0])}: it holds no tensor"
        # ZeRO-3 leaves a tensor of shape (0,) where a weight was not gathered.
        if empty := [key for key, shape in shapes.items() if shape == (0,) and key.endswith("weight")]:
            return f"{private(path)}: {empty[0]} is empty"
        for file in files:
            if not file.name.startswith("adapter"):
                if _ends_in_zeros(file):
                    return f"{private(file)}: its last quarter is all zeros, as in a copy that did not finish"
            elif not (config := file.with_name("adapter_config.json")).is_file():
                return f"{private(config)}: no such file"
        return ""

    def _damage_to_other_files(self) -> str:
        for path in sorted(path for pattern in _ARCHIVES for path in self.folder.path.glob(pattern)):
            if reason := _why_archive_is_unreadable(path):
                return f"{private(path)}: {reason}"
        try:
            for name in _CONFIGS:
                if (self.folder.path / name).is_file():
                    read_json(self.folder.path / name)
        except UnreadableInput as error:
            return str(error)
        return ""


def _why_archive_is_unreadable(path: Path) -> str:
    """torch.save writes a zip archive, whose index is at its end. Nothing in it is unpickled."""
    try:
        with path.open("rb") as file:
            return "the file is cut" if _ZIP_START.startswith(file.read(4)) and not zipfile.is_zipfile(file) else ""
    except OSError as error:
        return str(error.strerror)


def _ends_in_zeros(path: Path) -> bool:
    content = np.memmap(path, np.uint8, mode="r")
    starts = range(len(content) - len(content) // 4, len(content), _BYTES_AT_A_TIME)
    return not any(content[start : start + _BYTES_AT_A_TIME].any() for start in starts)


def _is_broken(stored: StoredTensors, key: str) -> bool:
    if stored.is_finite(key):
        return False
    return bool(_IS_LEARNT.search(key)) or any(chunk.float().isnan().any() for chunk in stored.chunks(key))
