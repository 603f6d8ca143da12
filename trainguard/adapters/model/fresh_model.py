"""Compare a model with the one that from_pretrained will build from its config. That one holds no memory."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch

from trainguard.adapters import compat
from trainguard.adapters.model.dry_runs import silenced
from trainguard.adapters.model.parts import part_from
from trainguard.facts.saving import FreshModelFacts, Saves

# About half a second. A dense model of 80 layers has some 1,100.
_MOST_MODULES = 4000
# With these, a constructor may download a backbone.
_BACKBONE_SETTINGS = ("use_pretrained_backbone", "use_timm_backbone", "backbone")


def why_not_buildable(model: Any) -> str:
    if not type(model).__module__.startswith("transformers.models."):
        return "the model's class is not transformers' own, so its constructor is not run again"
    if getattr(model, "hf_quantizer", None) is not None:
        return "the model is quantised"
    if any(getattr(model.config, name, None) for name in _BACKBONE_SETTINGS):
        return "building the model again might download its backbone"
    return "building the model again would take too long" if len(list(model.modules())) > _MOST_MODULES else ""


def build_fresh(model: Any) -> Any | None:
    """None if its constructor needs real tensors or more arguments. It may draw random numbers."""
    try:
        with silenced(), torch.device("meta"):
            return type(model)(copy.deepcopy(model.config))
    except Exception:
        return None


def compare_with_fresh(model: Any, fresh: Any, trained: Mapping[str, Any], saves: Saves) -> FreshModelFacts:
    """`trained` holds the model's trained weights, under any names."""
    places = {key: tuple(one.shape) for key, one in fresh.state_dict().items() if torch.is_tensor(one)}
    state = model.state_dict(keep_vars=True)
    placed = {id(tensor) for key, tensor in state.items() if key in places}
    unplaced = {id(weight) for weight in trained.values()} - placed
    shapes = {key: tuple(one.shape) for key, one in state.items() if isinstance(one, torch.nn.Parameter)}
    mine, theirs = _stack_lengths(model), _stack_lengths(fresh)
    return FreshModelFacts(
        saves=saves,
        model=type(model).__name__,
        dropped={key: tensor.numel() for key, tensor in state.items() if id(tensor) in unplaced},
        reshaped={key: (shape, places[key]) for key, shape in shapes.items() if places.get(key, shape) != shape},
        resized_stacks={name: (size, theirs[name]) for name, size in mine.items() if theirs.get(name, size) != size},
        reties_head=_has_tied_head(fresh) and not _has_tied_head(model) and compat.loader_ties_whatever_is_stored(),
        has_layer_types=bool(vars(model.config).get("layer_types")),
    )


def _stack_lengths(model: Any) -> dict[str, int]:
    return {name: len(module) for name, module in model.named_modules() if isinstance(module, torch.nn.ModuleList)}


def _has_tied_head(model: Any) -> bool:
    table = getattr(part_from(model, "get_input_embeddings"), "weight", None)
    return table is not None and table is getattr(part_from(model, "get_output_embeddings"), "weight", None)
