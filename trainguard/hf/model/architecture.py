"""Read a model's tables, head and loss conventions, with no forward pass and no sweep of its weights."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

import numpy as np

from trainguard.core.facts.base import Task
from trainguard.core.facts.model import ModelFacts, TokenizerFacts
from trainguard.core.paths import UnreadableInput
from trainguard.hf.model import conventions, parts, positions
from trainguard.hf.model.checkpoint_files import checkpoint_folder, read_json
from trainguard.hf.model.media_plan import read_media_plan
from trainguard.hf.model.packing import Packing, read_packing
from trainguard.hf.model.parts import base_model, has_own_forward, input_embeddings, name_of, part_from, setting
from trainguard.hf.model.task import task_of
from trainguard.hf.model.untrained_tokens import untrained_ids
from trainguard.hf.protocols import Model

_OTHER_MODALITIES = ("vision_config", "audio_config", "mm_vision_tower", "visual")


def read_model(model: Model, tokenizer: TokenizerFacts | None = None) -> ModelFacts:
    base = base_model(model)
    config = getattr(base, "config", None)
    text_config = getattr(config, "text_config", None) or config
    task, embedding = task_of(base), input_embeddings(base)
    has_choices = any(cls.__name__.endswith("ForMultipleChoice") for cls in type(base).__mro__)
    input_size = parts.input_size(base)
    limits = positions.read_limits(model)
    sees_ahead, causal_edit = conventions.sees_ahead(base, task)
    packing = read_packing(model) if task is Task.CAUSAL else Packing()
    return ModelFacts(
        name=type(base).__name__,
        task=task,
        input_size=input_size,
        output_size=parts.output_size(base),
        position_limit=limits.inputs,
        context_length=getattr(text_config, "max_position_embeddings", None) if limits.inputs is None else None,
        virtual_tokens=limits.virtual_tokens,
        decoder_position_limit=limits.decoder,
        positions_skip_padding=positions.skip_padding(base),
        num_labels=None if has_choices else getattr(base, "num_labels", None) or setting(base, "num_labels"),
        has_choices=has_choices,
        is_headless=conventions.is_headless(base),
        has_own_forward=has_own_forward(base),
        problem_type="single_label_classification" if has_choices else setting(base, "problem_type"),
        has_label_names="LABEL_0" not in (setting(base, "label2id") or ["LABEL_0"]),
        class_names=_class_names(base),
        stop_ids=_stop_ids(base, text_config),
        base_stop_ids=_base_stop_ids(base, text_config) if hasattr(model, "get_base_model") else None,
        placeholder_ids=_placeholder_ids(config),
        is_multimodal=any(setting(base, name) for name in _OTHER_MODALITIES)
        or getattr(base, "main_input_name", "input_ids") != "input_ids",
        media=read_media_plan(base, tokenizer),
        untrained_ids=untrained_ids(base, embedding, tokenizer) if tokenizer and input_size else {},
        embedding_name=name_of(embedding, base),
        head_name=name_of(part_from(base, "get_output_embeddings"), base),
        custom_loss=conventions.custom_loss(base),
        custom_inputs=conventions.custom_inputs(base, task),
        unshifted_loss=conventions.unshifted_loss(base) if task is Task.CAUSAL else "",
        sees_ahead=sees_ahead,
        causal_edit=causal_edit,
        ignores_packing=packing.leak,
        packing_edit=packing.edit,
        state_crosses_examples=packing.state_crosses_examples,
        packing_keys=packing.keys,
        uses_flash_attention="flash" in str(getattr(text_config, "_attn_implementation", "")),
    )


def _class_names(model: Model) -> tuple[str, ...]:
    names = tuple(str(name) for name in (setting(model, "id2label") or {}).values())
    is_in_order = list(setting(model, "id2label") or ()) == list(range(len(names)))
    return names if is_in_order and "LABEL_0" not in names else ()


def _stop_ids(model: Model, config: Any) -> frozenset[int]:
    ids = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    ids = getattr(config, "eos_token_id", None) if ids is None else ids
    if setting(model, "model_type") == "blip":  # its generate() passes this one, whatever the configs say
        ids = config.sep_token_id
    return _id_set(ids)


def _base_stop_ids(model: Model, config: Any) -> frozenset[int]:
    """From its checkpoint, since the script, TRL and Trainer all change those in memory."""
    folder = checkpoint_folder(model) if hasattr(model, "name_or_path") else None
    for name in ("generation_config.json", "config.json"):
        with suppress(UnreadableInput):
            if folder and (ids := read_json(folder / name).get("eos_token_id")) is not None:
                return _id_set(ids)
    return _stop_ids(model, config)


def _id_set(ids: Any) -> frozenset[int]:
    return frozenset(int(token) for token in np.ravel([] if ids is None else ids) if token is not None)


def _placeholder_ids(config: Any) -> frozenset[int]:
    return frozenset(
        value
        for name, value in getattr(config, "__dict__", {}).items()
        if re.fullmatch(r"(image|video|audio|boi|eoi|boa|eoa)_token_(id|index)", name) and isinstance(value, int)
    )
