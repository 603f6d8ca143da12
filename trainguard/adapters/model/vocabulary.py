"""The sizes of a model's token table and of its output layer."""

from __future__ import annotations

from typing import Any

import torch

from trainguard.adapters.model.parts import inner_layer, name_of, part_from, setting, token_table
from trainguard.adapters.protocols import Model


def input_size(model: Model) -> int | None:
    table = inner_layer(token_table(model))
    if not (size := rows_of(table)):
        return None
    # IDEFICS keeps its added tokens in a second table, which continues the first.
    return max(size + int(getattr(table, "num_additional_embeddings", 0)), _sharded_size(model) or 0)


def output_size(model: Model) -> int | None:
    if size := _sharded_size(model):
        return size
    head = part_from(model, "get_output_embeddings")
    # DeBERTa with legacy=False offers the layer before its head. The head itself multiplies by the token table.
    if head is not None and name_of(head, model) == "dense":
        return input_size(model)
    layer = inner_layer(head)
    size = _true_size(layer, getattr(layer, "out_features", None), getattr(layer, "in_features", None))
    return size and size + int(getattr(layer, "out_additional_features", 0))


def rows_of(table: Any) -> int | None:
    """The number of rows in an embedding table."""
    # I-BERT's quantised table has a name of its own for the size.
    declared = getattr(table, "num_embeddings", None) or getattr(table, "num_", None)
    return _true_size(table, declared, getattr(table, "embedding_dim", None))


def _true_size(layer: Any, declared: object, width: int | None) -> int | None:
    """The declared size comes first, because sharded and quantised weights have other shapes."""
    if not isinstance(declared, int):
        return None
    weight = getattr(layer, "weight", None)
    if isinstance(weight, torch.Tensor) and weight.ndim == 2 and weight.shape[1] == width:
        return max(declared, int(weight.shape[0]))
    return declared


def _sharded_size(model: Model) -> int | None:
    """Under tensor parallelism a layer holds one rank's share, and only the config has the whole size."""
    if not getattr(model, "_tp_size", None):
        return None
    size: int | None = getattr(setting(model, "text_config"), "vocab_size", None) or setting(model, "vocab_size")
    return size
