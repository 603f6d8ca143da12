"""Read the arguments of generate(), and the inputs and logits of each of its forward passes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from trainguard.checks.generation.facts import DecodingFacts, LogitFacts, PromptFacts
from trainguard.core.facts.base import Array, Origin
from trainguard.core.facts.model import ModelFacts
from trainguard.hf.protocols import GenerativeModel
from trainguard.hf.transfers import to_host

_CACHES = ("past_key_values", "cache", "cache_params")


def _shape(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, torch.Tensor) else None


def _length(value: Any) -> int | None:
    return int(value.shape[1]) if isinstance(value, torch.Tensor) and value.ndim > 1 else None


def _is_encoder_decoder(model: GenerativeModel) -> bool:
    return bool(getattr(model.config, "is_encoder_decoder", False))


def read_prompt(
    model: GenerativeModel,
    facts: ModelFacts,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    origin: Origin,
    *,
    ids_are_in_range: bool,
) -> PromptFacts:
    """It reads from the device only what could overrun a table, in one transfer."""
    given = (*args[:1], kwargs.get("inputs"), kwargs.get("input_ids"))
    ids = next((one for one in given if isinstance(one, torch.Tensor) and not one.is_floating_point()), None)
    embeds, mask = kwargs.get("inputs_embeds"), kwargs.get("attention_mask")
    config = (args[1] if len(args) > 1 else kwargs.get("generation_config")) or model.generation_config
    positions = _length(ids if embeds is None else embeds) or 1
    if _is_encoder_decoder(model):
        positions = _length(kwargs.get("decoder_input_ids")) or 1
    max_new_tokens, limit = _max_new_tokens(kwargs, config, positions), facts.position_limit

    wanted = {}
    if ids is not None and ids.numel() and not ids_are_in_range:
        wanted["low"], wanted["high"] = torch.aminmax(ids)
    may_overrun = limit and not _is_encoder_decoder(model) and positions + (max_new_tokens or limit) > limit
    if may_overrun and isinstance(mask, torch.Tensor) and mask.ndim == 2 and mask.numel():
        wanted["positions"] = mask.sum(dim=1).max()
    read = {name: int(value) for name, value in to_host(wanted).items()}

    table = model.get_input_embeddings() if embeds is not None else None
    return PromptFacts(
        origin=origin,
        model=facts,
        ids_shape=_shape(ids),
        embeds_shape=_shape(embeds),
        mask_shape=_shape(mask) if ids is not None or embeds is not None else None,
        id_range=(read["low"], read["high"]) if "low" in read else None,
        embedding_width=getattr(table, "embedding_dim", None),
        has_cache=any(kwargs.get(name) is not None for name in _CACHES),
        prompt_positions=read.get("positions", positions),
        max_new_tokens=max_new_tokens,
        min_new_tokens=kwargs.get("min_new_tokens") or getattr(config, "min_new_tokens", 0) or 0,
    )


def _max_new_tokens(kwargs: Mapping[str, Any], config: Any, prompt: int) -> int | None:
    if new := kwargs.get("max_new_tokens") or getattr(config, "max_new_tokens", None):
        return int(new)
    total = kwargs.get("max_length") or getattr(config, "max_length", None)
    return int(total) - prompt if total and total > prompt else None


def read_decoding(
    model: GenerativeModel, prompt: PromptFacts, step: int, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> DecodingFacts:
    prefix = "decoder_" if _is_encoder_decoder(model) else ""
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


@dataclass
class LogitFlags:
    """For some passes of one call, which rows' scores are not finite. The flags stay on the device."""

    origin: Origin
    dtype: str = ""
    _by_pass: dict[int, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self._by_pass)

    def add(self, output: Any, step: int, *, spares_sampler: bool) -> None:
        """To spare the sampler, a bad row's scores are set to 0. On CUDA it would assert before the flags are read."""
        logits = getattr(output, "logits", None)
        if not isinstance(logits, torch.Tensor) or logits.ndim != 3 or not logits.numel():
            return
        scores = logits.detach()[:, -1]
        # The maximum is NaN if any score is, and -inf only if all are.
        is_bad = ~scores.amax(dim=-1, keepdim=True).isfinite()
        self._by_pass[step], self.dtype = is_bad, str(logits.dtype).removeprefix("torch.")
        if spares_sampler and not logits.requires_grad:
            # What a forward pass has made in this mode can be changed only in it.
            with torch.inference_mode():
                scores.masked_fill_(is_bad, 0)

    def joined(self) -> Any:
        return torch.cat(list(self._by_pass.values()))

    def facts(self, joined: Array) -> LogitFacts:
        """Of the first pass with a bad row, or else of the last. `joined` is the host's copy of `joined()`."""
        for step, flags in self._by_pass.items():
            is_bad, joined = joined[: len(flags)], joined[len(flags) :]
            if is_bad.any():
                return LogitFacts(
                    origin=self.origin, step=step, bad_rows=tuple(np.flatnonzero(is_bad).tolist()), dtype=self.dtype
                )
        return LogitFacts(origin=self.origin, step=max(self._by_pass), bad_rows=(), dtype=self.dtype)
