"""Find a model inside its wrappers, and its parts inside it."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch

from trainguard.adapters.protocols import Model

TOKEN_TABLE_NAMES = ("embed_tokens", "wte", "word_embeddings", "tokens_embed")


def base_model(model: Any) -> Any:
    """The model inside DDP, torch.compile and PEFT."""
    while True:
        if type(model).__name__ in (
            "DistributedDataParallel",
            "DataParallel",
            "DeepSpeedEngine",
            "FullyShardedDataParallel",
        ):
            model = model.module
        elif "_orig_mod" in getattr(model, "_modules", ()):
            model = model._orig_mod
        elif hasattr(type(model), "get_base_model") and model.get_base_model() is not model:
            model = model.get_base_model()
        else:
            return model


def peft_configs(model: Model) -> list[Any]:
    configs = getattr(model, "peft_config", None)
    return list(configs.values()) if isinstance(configs, dict) else []


def inner_layer(module: Any) -> Any:
    """The layer inside PEFT's wrappers."""
    for name in ("original_module", "token_adapter", "base_layer"):
        if getattr(module, "_modules", {}).get(name) is not None:
            return inner_layer(module._modules[name])
    return module


def part_from(model: Model, getter: str) -> Any:
    """What a method such as `get_encoder` returns, or None where the model does not implement it."""
    with suppress(AttributeError, NotImplementedError):
        return getattr(model, getter)()
    return None


def name_of(part: Any, model: Model) -> str:
    return next((name.rpartition(".")[2] for name, module in model.named_modules() if module is part), "")


def token_table(model: Model) -> Any:
    """The model's own; or in a plain module, that of its one pretrained model, or its only embedding."""
    # CSM offers the table of its audio codes as its input embeddings.
    if (text_table := getattr(model, "embed_text_tokens", None)) is not None:
        return text_table
    # A value head's wrapper does not look inside an adapter for it.
    if (under_value_head := getattr(model, "_modules", {}).get("pretrained_model")) is not None:
        return token_table(under_value_head)
    if hasattr(model, "get_input_embeddings"):
        return part_from(model, "get_input_embeddings")
    pretrained = [child for child in model.children() if hasattr(child, "get_input_embeddings")]
    if len(pretrained) == 1:
        return token_table(pretrained[0])
    tables = {name: module for name, module in model.named_modules() if isinstance(module, torch.nn.Embedding)}
    named = [module for name, module in tables.items() if name.rpartition(".")[2] in TOKEN_TABLE_NAMES]
    return next(iter(named or tables.values())) if len(named or tables) == 1 else None


def text_stack(model: Any) -> Any:
    """The innermost pretrained model that holds the token table: no head, and no vision or audio tower."""
    table = token_table(model)
    for name, module in model.named_modules():
        if module is table:
            path = name.split(".")
            parents = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
            return next((one for one in reversed(parents) if hasattr(one, "get_input_embeddings")), model)
    return model


def setting(model: Model, name: str, default: Any = None) -> Any:
    """A field of the model's config. A plain module has no config."""
    return getattr(getattr(model, "config", None), name, default)


def has_two_stacks(model: Model) -> bool:
    return bool(setting(model, "is_encoder_decoder"))
