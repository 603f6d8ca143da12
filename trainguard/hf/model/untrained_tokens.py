"""Find the added tokens that a frozen embedding table never learned."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from trainguard.core.facts.model import TokenizerFacts
from trainguard.hf.model.parts import inner_layer
from trainguard.hf.protocols import Model

_TABLE_SAMPLE = 256
_MAX_ADDED_TOKENS = 4096


def untrained_ids(model: Model, embedding: Any, tokenizer: TokenizerFacts) -> dict[int, str]:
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
    table = inner_layer(embedding)
    if not hasattr(table, "num_embeddings"):
        return {}
    # Nothing is learned from padding, unless the same token also starts or ends a text.
    padding = {tokenizer.pad_id} - {tokenizer.bos_id, tokenizer.eos_id}
    frozen = sorted(token for token in tokenizer.special_ids - by_index - padding if token < table.num_embeddings)
    # A checkpoint from elsewhere than the tokenizer may have been trained with these tokens.
    same_source = getattr(model, "name_or_path", "") in ("", tokenizer.name)
    untrained = {
        token: "they were added to the tokenizer" for token in frozen if token in tokenizer.new_ids and same_source
    }
    weight, frozen = table.weight, [token for token in frozen if token != table.padding_idx][:_MAX_ADDED_TOKENS]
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
