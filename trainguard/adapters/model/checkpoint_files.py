"""Read a checkpoint that is in a folder or in the Hub's cache: its keys, a few values and its vocabulary."""

from __future__ import annotations

import json
import re
import zipfile
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import safe_open

# In the order in which from_pretrained prefers them.
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def checkpoint_folder(model: Any) -> Path | None:
    """The folder that the model's `name_or_path` stands for. Nothing is downloaded."""
    name = str(model.name_or_path)
    if not name:
        return None
    if Path(name).is_dir():
        return Path(name)
    # The name of a folder that is gone is no valid name on the Hub.
    with suppress(ValueError):
        config = try_to_load_from_cache(name, "config.json", revision=getattr(model.config, "_commit_hash", None))
        if isinstance(config, str):
            return Path(config).parent
    return None


class Checkpoint:
    """Its weight files are mapped and not read, and stay open until `files` closes."""

    def __init__(self, folder: Path, files: ExitStack) -> None:
        self.folder = folder
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._tensors: dict[str, Any] = {}
        for path in _weight_files(folder):
            if path.suffix == ".safetensors":
                self._add_safetensors(files.enter_context(safe_open(path, framework="pt")))
            elif zipfile.is_zipfile(path):  # torch's older format cannot be mapped
                self._add_state(torch.load(path, map_location="cpu", mmap=True, weights_only=True))

    def _add_safetensors(self, file: Any) -> None:
        for key in file.keys():  # noqa: SIM118 (it is no mapping)
            self._tensors[key] = file.get_slice(key)
            self.shapes[key] = tuple(self._tensors[key].get_shape())

    def _add_state(self, state: dict[str, Any], prefix: str = "") -> None:
        """A home-made checkpoint may hold the weights in a dict of their own, beside other things."""
        for key, value in state.items():
            if isinstance(value, dict):
                self._add_state(value, f"{prefix}{key}.")
            elif isinstance(value, torch.Tensor):
                self._tensors[f"{prefix}{key}"] = value
                self.shapes[f"{prefix}{key}"] = tuple(value.shape)

    def rows(self, key: str, which: slice) -> Any:
        return self._tensors[key][which]

    @cached_property
    def config(self) -> dict[str, Any]:
        path = self.folder / "config.json"
        return json.loads(path.read_bytes()) if path.is_file() else {}


def _weight_files(folder: Path) -> list[Path]:
    for name in _WEIGHT_FILES:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            shards = [folder / shard for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
            return shards if all(shard.is_file() for shard in shards) else []
    return []


def saved_vocabulary(folder: Path) -> dict[int, str]:
    """The token of each id, without added tokens. Empty if the folder has no tokenizer in a format that is read."""
    if (path := folder / "tokenizer.json").is_file():
        text = path.read_text(encoding="utf-8")
        # The merges that follow the vocabulary take several times as long to parse.
        start = re.search(r'"vocab"\s*:\s*(?=[\[{])', text)
        vocabulary = json.JSONDecoder().raw_decode(text, start.end())[0] if start else {}
    elif (path := folder / "vocab.json").is_file():
        vocabulary = json.loads(path.read_bytes())
    elif (path := folder / "vocab.txt").is_file():
        return dict(enumerate(path.read_text(encoding="utf-8").removesuffix("\n").split("\n")))
    else:
        return {}
    if isinstance(vocabulary, list):  # a Unigram model's tokens and scores
        return {number: token for number, (token, _) in enumerate(vocabulary)}
    return {number: token for token, number in vocabulary.items() if isinstance(number, int)}
