"""Take the settings of `audit_tokens` from an OLMo training config."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from trainguard.adapters.paths import PathLike, UnreadableInput

_LARGEST_CONFIG = 1 << 24
_MOST_REFERENCES = 8


def read_olmo_config(path: PathLike) -> dict[str, Any]:
    """Keyword arguments for `audit_tokens`, with OLMo's defaults. Settings that the file lacks are left out."""
    try:
        if Path(path).stat().st_size > _LARGEST_CONFIG:
            raise UnreadableInput(f"{path}: larger than any training config")
        config = yaml.safe_load(Path(path).read_bytes())
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise UnreadableInput(f"{path}: {' '.join(str(error).split())}") from None
    if not isinstance(config, Mapping):
        raise UnreadableInput(f"{path}: not an OLMo config, which is a YAML mapping")

    def get(key: str, references: int = 0) -> Any:
        value: Any = config
        for part in key.split("."):
            value = value.get(part) if isinstance(value, Mapping) else None
        reference = re.fullmatch(r"\$\{([\w.]+)\}", value) if isinstance(value, str) else None
        return get(reference[1], references + 1) if reference and references < _MOST_REFERENCES else value

    def number(key: str, value: Any = None) -> int | None:
        value = get(key) if value is None else value
        try:
            return None if value is None else int(float(value))
        except (TypeError, ValueError, OverflowError):
            raise UnreadableInput(f"{path}: {key} is {str(get(key))[:40]!r}, which is not a number") from None

    paths, duration = get("data.paths"), str(get("max_duration") or "").strip()
    settings = {
        "paths": [
            re.sub(r"^\$\{path\.glob:(.*)\}$", r"\1", str(one))
            for one in ([paths] if isinstance(paths, str) else paths)
        ]
        if isinstance(paths, str | list)
        else None,
        "sequence_length": number("model.max_sequence_length"),
        "global_batch_size": number("global_train_batch_size"),
        "vocab_size": number("model.vocab_size"),
        "eos_token_id": number("model.eos_token_id"),
        "dtype": str(get("data.memmap_dtype") or "uint16"),
        "drop_last": bool(get("data.drop_last")),
        "maps_raw": True,
    }
    if duration:
        name = "token_budget" if duration.endswith("T") else "epochs" if duration.endswith("ep") else "max_steps"
        settings[name] = number("max_duration", duration.removesuffix("T").removesuffix("ep"))
    return {name: value for name, value in settings.items() if value is not None}
