"""Find the layer that gives a model's logits, and the table that its input goes through."""

from __future__ import annotations

from typing import Any

import torch

from trainguard.core.facts.base import Task
from trainguard.hf.model.parts import base_model, input_embeddings, is_encoder_decoder, part_from
from trainguard.hf.protocols import Model

PREDICT_TOKENS = (Task.CAUSAL, Task.MASKED, Task.SEQ2SEQ)


def heads_of(model: Model, task: Task) -> list[Any]:
    """The layers that may be the head. PEFT keeps a frozen and a trained copy of it, and calls one of them."""
    base = base_model(model)
    if task not in (Task.CLASSES, Task.TAGS) and (head := part_from(base, "get_output_embeddings")) is not None:
        return [head] if isinstance(head, torch.nn.Module) else []
    if task in PREDICT_TOKENS:
        return []
    layers = [one for name, one in base.named_modules() if isinstance(one, torch.nn.Linear) and "lora_" not in name]
    if not layers:
        return []
    outputs = getattr(base, "num_labels", None)
    if not any(layer.out_features == outputs for layer in layers):
        outputs = layers[-1].out_features
    return [layer for layer in layers if layer.out_features == outputs]


def table_before_head(model: Model) -> Any | None:
    """In a model with two stacks, that is the decoder's."""
    base = base_model(model)
    if is_encoder_decoder(base):
        table = part_from(part_from(base, "get_decoder"), "get_input_embeddings")
    else:
        table = input_embeddings(base)
    return table if isinstance(table, torch.nn.Module) else None
