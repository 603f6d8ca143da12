"""Ask PEFT which tensors it would save, with no request to the Hub and no forward pass."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainguard.adapters import compat
from trainguard.adapters.model.checkpoint_files import checkpoint_folder
from trainguard.adapters.model.parts import base_model


def adapter_tensors(model: Any, state: Mapping[str, Any]) -> dict[str, Any]:
    """By their keys in a checkpoint. PEFT puts each adapter but "default" in a subfolder, so those are "NAME/KEY"."""
    if not hasattr(type(model), "get_base_model"):  # transformers' own add_adapter, which saves the active one alone
        tensors = _of_one_adapter(model, state, model.active_adapters()[0])
        return {f"base_model.model.{key}": tensor for key, tensor in tensors.items()}
    return {
        key if name == "default" else f"{name}/{key}": tensor
        for name in model.peft_config
        for key, tensor in _of_one_adapter(model, state, name).items()
    }


def _of_one_adapter(model: Any, state: Mapping[str, Any], name: str) -> dict[str, Any]:
    from peft import get_peft_model_state_dict

    config = model.peft_config[name]
    if config.is_prompt_learning:  # PEFT would run the prompt's encoder, and save its output
        return {}
    base_name = config.base_model_name_or_path
    embeddings = True if _saves_resized_embeddings(model, base_name) else "auto"
    # Given a name, "auto" asks the Hub whether the vocabulary was resized.
    config.base_model_name_or_path = None
    try:
        return dict(get_peft_model_state_dict(model, dict(state), name, save_embedding_layers=embeddings))
    finally:
        config.base_model_name_or_path = base_name


def _saves_resized_embeddings(model: Any, base_name: str | None) -> bool:
    """PEFT adds the embeddings if it can find the base's config, and that has another vocabulary size."""
    base = base_model(model)
    size = getattr(getattr(base, "config", None), "vocab_size", None)
    if not base_name or not size:
        return False
    if (Path(base_name) / "config.json").is_file():
        folder = Path(base_name)
        return compat.peft_reads_local_config() and _vocabulary_size(folder) != size
    if os.environ.get("HF_HUB_OFFLINE", "0").lower() in ("1", "true", "yes", "on"):
        return False
    # What the Hub would answer is not known, so the embeddings get the benefit of the doubt.
    cached = checkpoint_folder(base)
    return cached is None or _vocabulary_size(cached) != size


def _vocabulary_size(folder: Path) -> int | None:
    size: int | None = json.loads((folder / "config.json").read_bytes()).get("vocab_size")
    return size
