"""Read the checkpoints that a run left in its folder. It needs no trainer, unpickles nothing and changes nothing."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from trainguard.adapters.paths import UnreadableInput
from trainguard.privacy import private

STATE = "trainer_state.json"
_MODEL, _ADAPTER = "model.safetensors", "adapter_model.safetensors"
_VALUES_AT_A_TIME = 2**24
_TENSOR_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pkl", ".npy", ".npz", ".distcp")
_NOT_WEIGHTS = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state(_\d+)?)\.\w+")


class StoredTensors:
    """The tensors of some open files. Those of an adapter in a subfolder have keys such as "NAME/KEY"."""

    def __init__(self) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._places: dict[str, tuple[Any, str]] = {}

    def add(self, file: Any, prefix: str) -> None:
        for key in file.keys():  # noqa: SIM118 (it is no mapping)
            self._places[prefix + key] = (file, key)
            self.shapes[prefix + key] = tuple(file.get_slice(key).get_shape())

    def rows(self, key: str, which: slice) -> Any:
        """Only these rows are read. A scalar counts as one row."""
        file, stored_key = self._places[key]
        return file.get_slice(stored_key)[which] if self.shapes[key] else file.get_tensor(stored_key).reshape(1)

    def chunks(self, key: str) -> Iterator[Any]:
        """All of a tensor, a few rows at a time."""
        shape = self.shapes[key] or (1,)
        if not math.prod(shape):
            return
        size = max(1, _VALUES_AT_A_TIME // math.prod(shape[1:]))
        for start in range(0, shape[0], size):
            yield self.rows(key, slice(start, min(start + size, shape[0])))

    def is_finite(self, key: str) -> bool:
        # torch has no isfinite for most 8-bit floats.
        return all(
            (chunk.float() if chunk.element_size() == 1 else chunk).isfinite().all()
            for chunk in self.chunks(key)
            if chunk.is_floating_point()
        )


@dataclass(frozen=True)
class CheckpointFolder:
    """A folder that Trainer or save_pretrained wrote. Reading a missing or cut file raises `UnreadableInput`."""

    path: Path

    @property
    def step(self) -> int | None:
        """The number in a name such as checkpoint-500."""
        match = re.fullmatch(r"checkpoint-(\d+)", self.path.name)
        return int(match[1]) if match else None

    def state(self) -> dict[str, Any]:
        """The contents of trainer_state.json."""
        return read_json(self.path / STATE)

    @property
    def has_optimizer_state(self) -> bool:
        """Trainer loads the optimizer's state only if the scheduler's is there too. DeepSpeed has its own folder."""
        has_both = any(self.path.glob("*optimizer*")) and (self.path / "scheduler.pt").is_file()
        return has_both or any(self.path.glob("global_step*"))

    def weight_files(self) -> list[Path]:
        """The safetensors files of the model and of its adapters. Empty if it was saved in another format."""
        if (self.path / _MODEL).is_file():
            return [self.path / _MODEL]
        if (index := self.path / f"{_MODEL}.index.json").is_file():
            shards = read_json(index).get("weight_map")
            if not isinstance(shards, dict):
                raise UnreadableInput(f"{private(index)}: it has no weight_map")
            return [self.path / name for name in sorted(set(map(str, shards.values())))]
        # A further adapter is in a subfolder of its name. A run's checkpoints are no part of its final model.
        further = sorted(path for path in self.path.glob(f"*/{_ADAPTER}") if "checkpoint" not in path.parent.name)
        return [*self.path.glob(_ADAPTER), *further]

    def other_tensor_files(self) -> list[Path]:
        """Files that may hold weights too, and are not read: pickles, shards, and those of the user's own code."""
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
            raise UnreadableInput(f"{private(self.path)}: it has no weights in safetensors format")
        stored = StoredTensors()
        with ExitStack() as files:
            for path in paths:
                prefix = "" if path.parent == self.path else f"{path.parent.name}/"
                stored.add(files.enter_context(_open_safetensors(path)), prefix)
            yield stored

    def first_non_finite(self, except_for: Collection[str] = ()) -> str | None:
        """The key of a tensor that holds a NaN or an infinity. None is known only once every value has been read."""
        with self.tensors() as stored:
            return next((key for key in stored.shapes if key not in except_for and not stored.is_finite(key)), None)

    def is_good(self, except_for: Collection[str] = ()) -> bool:
        """Whether it can be resumed from, and its weights are finite. One that cannot be read is not called good."""
        try:
            self.state()
            return self.first_non_finite(except_for) is None
        except UnreadableInput:
            return False


def checkpoints_of(run: Path) -> list[CheckpointFolder]:
    """The checkpoint-N folders of a run, the earliest first."""
    folders = [CheckpointFolder(path) for path in run.glob("checkpoint-*") if path.is_dir()]
    return sorted((one for one in folders if one.step is not None), key=lambda one: one.step or 0)


def last_good_checkpoint(
    run: Path, *, up_to_step: float = math.inf, except_for: Collection[str] = ()
) -> CheckpointFolder | None:
    """`except_for` names the tensors that may be infinite by design, such as a stored attention mask."""
    candidates = [one for one in checkpoints_of(run) if (one.step or 0) <= up_to_step]
    return next((one for one in reversed(candidates) if one.is_good(except_for)), None)


def _open_safetensors(path: Path) -> Any:
    if not path.is_file():
        raise UnreadableInput(f"{private(path)}: no such file")
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise UnreadableInput(f"{private(path)}: the file is cut or damaged ({private(error)})") from error


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UnreadableInput(f"{private(path)}: no such file")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, OSError, RecursionError) as error:
        raise UnreadableInput(f"{private(path)}: the file is cut or damaged ({private(error)})") from error
    if not isinstance(content, dict):
        raise UnreadableInput(f"{private(path)}: it holds no JSON object")
    return content
