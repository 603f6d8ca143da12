"""Read a model's tables, head and loss conventions, with no forward pass and no sweep of its weights."""

from __future__ import annotations

import inspect
import re
import sys
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from trainguard.adapters.frameworks import is_library_code
from trainguard.adapters.protocols import Model
from trainguard.edits import Edit
from trainguard.facts.base import Task
from trainguard.facts.model import ModelFacts, TokenizerFacts

_TASK_BY_NAME = (
    (r"^(XLNet|XLMWith|Flaubert|TransfoXL)", Task.OTHER),
    (r"ForCausalLM$|LMHeadModel$", Task.CAUSAL),
    (r"ForMaskedLM$", Task.MASKED),
    (r"For(Sequence|Image|Audio|Video)Classification$|ForMultipleChoice$", Task.CLASSES),
    (r"ForTokenClassification$", Task.TAGS),
    (r"ForConditionalGeneration$|MTModel$|EncoderDecoderModel$", Task.SEQ2SEQ),
)
_TOKEN_TABLES = ("embed_tokens", "wte", "word_embeddings", "tokens_embed")
_POSITION_TABLES = ("embed_positions", "wpe", "position_embeddings", "positions_embed")
_OTHER_MODALITIES = ("vision_config", "audio_config", "mm_vision_tower", "visual")
CACHE_OFF = Edit("use_cache", False)
_TABLE_SAMPLE = 256
_MOST_ADDED_TOKENS = 4096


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


def read_model(model: Model, tokenizer: TokenizerFacts | None = None) -> ModelFacts:
    base = base_model(model)
    config = getattr(base, "config", None)
    text_config = getattr(config, "text_config", None) or config
    task, embedding = _task(base), _token_table(base)
    has_choices = any(cls.__name__.endswith("ForMultipleChoice") for cls in type(base).__mro__)
    two_stacks = bool(getattr(config, "is_encoder_decoder", False))
    virtual = max((getattr(one, "num_virtual_tokens", 0) or 0 for one in peft_configs(model)), default=0)
    limit = _position_limit(_call(base, "get_encoder") if two_stacks else base, config)
    sharded_size = getattr(text_config, "vocab_size", None) if getattr(base, "_tp_size", None) else None
    input_size = _rows_of(embedding, "num_embeddings")
    causal_edit = _causal_edit(text_config) if task is Task.CAUSAL else None
    ignores_packing, packing_edit = _ignores_packing(base, text_config) if task is Task.CAUSAL else ("", None)
    return ModelFacts(
        name=type(base).__name__,
        task=task,
        input_size=input_size and max(input_size, sharded_size or 0),
        output_size=sharded_size or _rows_of(_call(base, "get_output_embeddings"), "out_features"),
        position_limit=limit and limit - virtual,
        virtual_tokens=virtual,
        decoder_position_limit=_position_limit(_call(base, "get_decoder"), config) if two_stacks else None,
        positions_skip_padding=bool(re.match("opt$|biogpt", getattr(config, "model_type", None) or "")),
        num_labels=None if has_choices else getattr(base, "num_labels", None) or getattr(config, "num_labels", None),
        problem_type="single_label_classification" if has_choices else getattr(config, "problem_type", None),
        has_label_names="LABEL_0" not in (getattr(config, "label2id", None) or ["LABEL_0"]),
        stop_ids=_stop_ids(base, text_config),
        placeholder_ids=frozenset(
            value
            for name, value in (vars(config) if hasattr(config, "__dict__") else {}).items()
            if re.fullmatch(r"(image|video|audio|boi|eoi|boa|eoa)_token_(id|index)", name) and isinstance(value, int)
        ),
        is_multimodal=any(getattr(config, name, None) for name in _OTHER_MODALITIES)
        or getattr(base, "main_input_name", "input_ids") != "input_ids",
        untrained_ids=_untrained_ids(base, embedding, tokenizer) if tokenizer and input_size else {},
        embedding_name=next((name.rpartition(".")[2] for name, part in base.named_modules() if part is embedding), ""),
        custom_loss="" if is_library_code(_forward_owner(base)) else f"{type(base).__name__} computes its own loss",
        unshifted_loss=_unshifted_loss(base) if task is Task.CAUSAL else "",
        sees_ahead=f"{causal_edit.setting}={not causal_edit.value}" if causal_edit else "",
        causal_edit=causal_edit,
        ignores_packing=ignores_packing,
        packing_edit=packing_edit,
        uses_flash_attention="flash" in str(getattr(text_config, "_attn_implementation", "")),
    )


def _call(model: Model, getter: str) -> Any:
    with suppress(AttributeError, NotImplementedError):
        return getattr(model, getter)()
    return None


def _token_table(model: Model) -> Any:
    """The model's own; or in a plain module, that of its one pretrained model, or its only embedding."""
    if hasattr(model, "get_input_embeddings"):
        return _call(model, "get_input_embeddings")
    pretrained = [child for child in model.children() if hasattr(child, "get_input_embeddings")]
    if len(pretrained) == 1:
        return _token_table(pretrained[0])
    tables = {name: module for name, module in model.named_modules() if isinstance(module, torch.nn.Embedding)}
    named = [module for name, module in tables.items() if name.rpartition(".")[2] in _TOKEN_TABLES]
    return next(iter(named or tables.values())) if len(named or tables) == 1 else None


def _forward_owner(model: Model) -> type:
    return next((cls for cls in type(model).__mro__ if "forward" in vars(cls)), type(model))


def _task(model: Model) -> Task:
    for cls in type(model).__mro__:
        for pattern, task in _TASK_BY_NAME:
            if re.search(pattern, cls.__name__):
                two_stacks = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
                return Task.CAUSAL if task is Task.SEQ2SEQ and not two_stacks else task
    return Task.OTHER


def _inner_layer(module: Any) -> Any:
    """The layer inside PEFT's wrappers."""
    for name in ("original_module", "token_adapter", "base_layer"):
        if name in getattr(module, "_modules", ()):
            return _inner_layer(module._modules[name])
    return module


def _rows_of(module: Any, attribute: str) -> int | None:
    """The declared size comes first, because sharded and quantised weights have other shapes."""
    layer = _inner_layer(module)
    declared, weight = getattr(layer, attribute, None), getattr(layer, "weight", None)
    if not isinstance(declared, int):
        return None
    width = getattr(layer, "embedding_dim", None) or getattr(layer, "in_features", None)
    is_whole = isinstance(weight, torch.Tensor) and weight.ndim == 2 and weight.shape[1] == width
    return max(declared, weight.shape[0]) if weight is not None and is_whole else declared


def _position_limit(stack: Any, config: Any) -> int | None:
    """The size of the position table that stands beside the token table. Vision towers have their own."""
    if stack is None or getattr(config, "position_embedding_type", None) not in (None, "absolute", "learned"):
        return None
    for module in stack.modules():
        # GPT-J and CodeGen keep their rotary angles in a fixed buffer, which is indexed in the same way.
        if isinstance(
            buffer := vars(module).get("embed_positions", module._buffers.get("embed_positions")), torch.Tensor
        ):
            return len(buffer)
        if not any(name in module._modules for name in _TOKEN_TABLES):
            continue
        for name in _POSITION_TABLES:
            table = _inner_layer(module._modules.get(name))
            grows = hasattr(table, "make_weight") or hasattr(table, "make_weights")
            if (size := _rows_of(table, "num_embeddings")) and not grows:
                is_sinusoid = "Sinusoidal" in type(table).__name__
                reserved = 0 if table.padding_idx is None or is_sinusoid else table.padding_idx + 1
                return size - int(getattr(table, "offset", reserved))
    return None


def _stop_ids(model: Model, config: Any) -> frozenset[int]:
    ids = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    ids = getattr(config, "eos_token_id", None) if ids is None else ids
    return frozenset(int(token) for token in np.ravel([] if ids is None else ids) if token is not None)


def _unshifted_loss(model: Model) -> str:
    """The decoder halves of BART and its kin take labels that are shifted already."""
    owner: Any = _forward_owner(model)
    forward = inspect.unwrap(owner.forward)
    code = getattr(forward, "__code__", None) if is_library_code(owner) and is_library_code(forward) else None
    if code is None or "CrossEntropyLoss" not in code.co_names or "loss_function" in code.co_names:
        return ""
    if any("shift" in name for name in (*code.co_names, *code.co_varnames)):
        return ""
    return f"{owner.__name__} does not shift the labels, unlike most causal models"


def _causal_edit(config: Any) -> Edit | None:
    """The setting that would stop the model from attending to later tokens, if it does."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES as ENCODERS

    if getattr(config, "is_causal", True) is False:
        return Edit("is_causal", True)
    if getattr(config, "use_bidirectional_attention", False) is True:
        return Edit("use_bidirectional_attention", False)
    is_encoder = getattr(config, "model_type", None) in ENCODERS and getattr(config, "is_decoder", None) is False
    return Edit("is_decoder", True) if is_encoder else None


def _ignores_packing(model: Model, config: Any) -> tuple[str, Edit | None]:
    """Why examples that share a row would attend to each other, and the setting that separates them."""
    owner = _forward_owner(model)
    if not is_library_code(owner):
        return "", None
    mask_builders = ("create_causal_mask", "create_masks_for_generate")
    if not any(hasattr(sys.modules[owner.__module__], name) for name in mask_builders) and not hasattr(
        getattr(model, "config", None), "text_config"
    ):
        reason = f"in this transformers version, {owner.__name__} separates packed examples only with flash attention"
        return reason, Edit("attn_implementation", "flash_attention_2")
    # Gradient checkpointing turns the cache off.
    is_checkpointed = any(getattr(module, "gradient_checkpointing", False) for module in model.modules())
    if getattr(config, "use_cache", False) and not is_checkpointed:
        return "with use_cache=True the model builds no mask between examples", CACHE_OFF
    return "", None


def _untrained_ids(model: Model, embedding: Any, tokenizer: TokenizerFacts) -> dict[int, str]:
    """Added tokens whose embedding is frozen and untrained. Only their rows and a small sample are read."""
    by_index = {
        int(token)
        for module in embedding.modules()
        if isinstance(indices := vars(module).get("token_indices"), dict)
        for tokens in indices.values()
        for token in tokens
    }
    if not by_index and any(parameter.requires_grad for parameter in embedding.parameters()):
        return {}
    table = _inner_layer(embedding)
    frozen = sorted(token for token in tokenizer.special_ids - by_index if token < table.num_embeddings)
    # A checkpoint from elsewhere than the tokenizer may have been trained with these tokens.
    same_source = getattr(model, "name_or_path", "") in ("", tokenizer.name)
    untrained = {
        token: "they were added to the tokenizer" for token in frozen if token in tokenizer.new_ids and same_source
    }
    weight, frozen = table.weight, [token for token in frozen if token != table.padding_idx][:_MOST_ADDED_TOKENS]
    is_plain = type(weight) is torch.nn.Parameter and weight.is_floating_point() and not weight.is_meta
    if not frozen or not is_plain or tuple(weight.shape) != (table.num_embeddings, table.embedding_dim):
        return untrained
    spread = np.linspace(0, min(tokenizer.base_size, len(weight)) - 1, _TABLE_SAMPLE).astype(int).tolist()
    rows = weight.detach()[frozen + spread].float().cpu().numpy()
    added, ordinary = rows[: len(frozen)], rows[len(frozen) :]
    scale = np.median(np.linalg.norm(ordinary - ordinary.mean(axis=0), axis=1))
    is_zero = np.linalg.norm(added, axis=1) < 0.01 * scale
    # The sample's own mean is off by about scale / 16.
    is_mean = np.linalg.norm(added - ordinary.mean(axis=0), axis=1) < 0.15 * scale
    _, group, copies = np.unique(added, axis=0, return_inverse=True, return_counts=True)
    for flags, how in (
        (copies[group.ravel()] > 1, "copies of each other"),
        (is_mean, "the table's mean"),
        (is_zero, "zero"),
    ):
        untrained.update({frozen[index]: f"their rows are {how}" for index in np.flatnonzero(flags)})
    return untrained
