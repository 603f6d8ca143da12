"""One saved state of a run: a checkpoint, or the final model. Each fact is read when it is first asked for."""

from __future__ import annotations

import math
import re
from functools import cached_property
from pathlib import Path

from trainguard.adapters.model.run_folder import STATE, CheckpointFolder
from trainguard.adapters.model.stored_tensors import StoredTensors
from trainguard.adapters.paths import UnreadableInput
from trainguard.adapters.saved_run.log import SavedLog, read_log

_STARTS_AT_ZERO = re.compile(r"\.lora_(B|E|embedding_A)(\.|$)")
_IS_LEARNT = re.compile(r"(^|\.)(weight|prompt_embeddings)$|lora_")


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
        return self.folder.has_weights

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
        return next(map(str, self.folder.damage()), self.why_no_log)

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


def _is_broken(stored: StoredTensors, key: str) -> bool:
    if stored.is_finite(key):
        return False
    return bool(_IS_LEARNT.search(key)) or any(chunk.float().isnan().any() for chunk in stored.chunks(key))
