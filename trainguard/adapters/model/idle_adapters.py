"""Find out why a LoRA adapter that should learn takes no part in the forward pass."""

from __future__ import annotations

from trainguard.adapters.protocols import Model
from trainguard.facts.training import IdleAdapter


def idle_adapter(model: Model) -> IdleAdapter | None:
    layers = [module for module in model.modules() if "lora_B" in module._modules]
    if not layers:
        return None
    if all(getattr(layer, "merged", False) for layer in layers):
        return IdleAdapter.MERGED
    if all(getattr(layer, "disable_adapters", False) for layer in layers):
        return IdleAdapter.DISABLED
    scales = [scale for layer in layers for scale in getattr(layer, "scaling", {}).values()]
    return IdleAdapter.SCALED_BY_ZERO if scales and not any(scales) else None
