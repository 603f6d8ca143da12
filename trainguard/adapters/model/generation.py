"""Read the arguments of generate(), and the inputs and logits of each of its forward passes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trainguard.adapters.protocols import GenerativeModel
from trainguard.facts.base import Origin
from trainguard.facts.generation import DecodingFacts, LogitFacts, PromptFacts
from trainguard.facts.model import ModelFacts

_CACHES = ("past_key_values", "cache", "cache_params")


def _shape(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, torch.Tensor) else None


def _length(value: Any) -> int | None:
    return int(value.shape[1]) if isinstance(value, torch.Tensor) and value.ndim > 1 else None


def _has_two_stacks(model: GenerativeModel) -> bool:
    return bool(getattr(model.config, "is_encoder_decoder", False))


def read_prompt(
    model: GenerativeModel,
    facts: ModelFacts,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    origin: Origin,
) -> PromptFacts:
    given = (*args[:1], kwargs.get("inputs"), kwargs.get("input_ids"))
    ids = next((one for one in given if isinstance(one, torch.Tensor) and not one.is_floating_point()), None)
    embeds, mask = kwargs.get("inputs_embeds"), kwargs.get("attention_mask")
    width = _length(ids if embeds is None else embeds) or 1
    positions = width
    if _has_two_stacks(model):
        positions = _length(kwargs.get("decoder_input_ids")) or 1
    elif facts.position_limit and isinstance(mask, torch.Tensor) and mask.ndim == 2 and mask.numel():
        positions = int(mask.sum(dim=1).max())
    table = model.get_input_embeddings() if embeds is not None else None
    low, high = torch.stack(torch.aminmax(ids)).tolist() if ids is not None and ids.numel() else (None, 0)
    config = args[1] if len(args) > 1 else kwargs.get("generation_config")
    return PromptFacts(
        origin=origin,
        model=facts,
        ids_shape=_shape(ids),
        embeds_shape=_shape(embeds),
        mask_shape=_shape(mask) if ids is not None or embeds is not None else None,
        id_range=None if low is None else (low, high),
        embedding_width=getattr(table, "embedding_dim", None),
        has_cache=any(kwargs.get(name) is not None for name in _CACHES),
        prompt_positions=positions,
        max_new_tokens=_max_new_tokens(
            kwargs, config or model.generation_config, positions if _has_two_stacks(model) else width
        ),
        min_new_tokens=kwargs.get("min_new_tokens")
        or getattr(config or model.generation_config, "min_new_tokens", 0)
        or 0,
    )


def _max_new_tokens(kwargs: Mapping[str, Any], config: Any, prompt: int) -> int | None:
    if new := kwargs.get("max_new_tokens") or getattr(config, "max_new_tokens", None):
        return int(new)
    total = kwargs.get("max_length") or getattr(config, "max_length", None)
    return int(total) - prompt if total and total > prompt else None


def read_decoding(
    model: GenerativeModel, prompt: PromptFacts, step: int, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> DecodingFacts:
    prefix = "decoder_" if _has_two_stacks(model) else ""
    positions, limit = (
        prompt.prompt_positions + step,
        prompt.model.decoder_position_limit or prompt.model.position_limit,
    )
    # Guidance makes extra passes and long audio restarts, so past the limit the count of passes proves nothing.
    real, are_counted = kwargs.get(f"{prefix}position_ids"), True
    if limit and positions > limit and isinstance(real, torch.Tensor) and real.numel():
        positions, are_counted = int(real.max()) + 1, False
    return DecodingFacts(
        origin=prompt.origin,
        model=prompt.model,
        step=step,
        ids_length=_length(kwargs.get(f"{prefix}input_ids", args[0] if args and not prefix else None)),
        embeds_length=_length(kwargs.get(f"{prefix}inputs_embeds")),
        prompt_embeds_length=prompt.embeds_shape[1] if prompt.embeds_shape and not prefix else None,
        positions=positions,
        positions_are_counted=are_counted,
    )


def read_logits(output: Any, step: int, origin: Origin) -> LogitFacts | None:
    logits = getattr(output, "logits", None)
    if not isinstance(logits, torch.Tensor) or logits.ndim != 3 or not logits.numel():
        return None
    # The maximum is NaN if any score is, and -inf only if all are.
    finite = logits[:, -1].amax(dim=-1).isfinite().tolist()
    bad_rows = tuple(row for row, is_finite in enumerate(finite) if not is_finite)
    return LogitFacts(origin=origin, step=step, bad_rows=bad_rows, dtype=str(logits.dtype).removeprefix("torch."))
