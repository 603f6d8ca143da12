"""Open weight files, safetensors and .bin alike. They are mapped and not read, and no pickled code is run."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from trainguard.core.paths import DamagedFile, UnreadableInput
from trainguard.core.privacy import private
from trainguard.hf import compat

_VALUES_AT_A_TIME = 2**24
_ZIP_START = b"PK\x03\x04"


class StoredTensors:
    """The tensors of some open files. Those of an adapter in a subfolder have keys such as "NAME/KEY"."""

    def __init__(self) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._tensors: dict[str, Any] = {}

    def open(self, path: Path, prefix: str, files: ExitStack) -> None:
        """Add the tensors of a file, which stays open until `files` closes."""
        if path.suffix != ".safetensors":
            self._add_state(_load_archive(path), prefix)
            return
        file = files.enter_context(_open_safetensors(path))
        for key in file.keys():  # noqa: SIM118 (it is no mapping)
            tensor = file.get_slice(key)
            self.shapes[prefix + key] = shape = tuple(tensor.get_shape())
            self._tensors[prefix + key] = tensor if shape else file.get_tensor(key).reshape(1)

    def _add_state(self, state: Mapping[str, Any], prefix: str) -> None:
        """A home-made checkpoint may hold the weights in a dict of their own, beside other things."""
        for key, value in state.items():
            if isinstance(value, Mapping):
                self._add_state(value, f"{prefix}{key}.")
            elif type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided:
                self.shapes[f"{prefix}{key}"] = tuple(value.shape)
                self._tensors[f"{prefix}{key}"] = torch.atleast_1d(value.detach())

    def rows(self, key: str, which: slice) -> Any:
        """Only these rows are read. A scalar counts as one row."""
        return self._tensors[key][which]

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


def require_whole_archive(path: Path) -> None:
    """torch.save writes a zip archive, whose index is at its end. Its format before torch 1.6 cannot be judged."""
    if not path.is_file():
        raise DamagedFile(path, "no such file")
    try:
        with path.open("rb") as file:
            is_cut = _ZIP_START.startswith(file.read(4)) and not zipfile.is_zipfile(file)
    except OSError as error:
        raise DamagedFile(path, str(error.strerror)) from error
    if is_cut:
        raise DamagedFile(path, "the file is cut")


def _load_archive(path: Path) -> Mapping[str, Any]:
    require_whole_archive(path)
    if not compat.loads_pickles_safely():
        raise UnreadableInput(f"{private(path)}: it takes torch 2.6 to read a pickle without running it")
    try:
        return dict(torch.load(path, map_location="cpu", mmap=True, weights_only=True))
    except Exception as error:  # torch has no one type for a pickle that it refuses
        raise UnreadableInput(f"{private(path)}: it holds more than tensors, or is in an old format") from error


def _open_safetensors(path: Path) -> Any:
    if not path.is_file():
        raise DamagedFile(path, "no such file")
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise DamagedFile(path, f"the file is cut or damaged ({private(error)})") from error
