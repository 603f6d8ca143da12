"""Read a folder that a trainer has just saved, without making a second model."""

from __future__ import annotations

import json
from pathlib import Path

from safetensors import safe_open

from trainguard.adapters import compat
from trainguard.adapters.model.parts import base_model
from trainguard.adapters.protocols import Trainer


def read_back(trainer: Trainer, folder: Path) -> None:
    """Raise what loading it would: its JSON files, its config, its tokenizer, and its weights, one at a time."""
    for path in folder.rglob("*.json"):
        json.loads(path.read_bytes())
    config = getattr(base_model(trainer.model), "config", None)
    if (folder / "config.json").exists() and hasattr(config, "from_pretrained"):
        type(config).from_pretrained(str(folder))  # type: ignore[union-attr]
    if (folder / "adapter_config.json").exists():
        from peft import PeftConfig

        PeftConfig.from_pretrained(str(folder))
    if (folder / "tokenizer_config.json").exists() and (tokenizer := compat.processing_class_of(trainer)) is not None:
        type(tokenizer).from_pretrained(str(folder))
    for path in folder.rglob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (it is no dict)
                file.get_tensor(name)
