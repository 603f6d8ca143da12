"""Find the tied weights that merging an adapter would change behind its back."""

from __future__ import annotations

from typing import Any

from trainguard.adapters import compat
from trainguard.adapters.model.parts import base_model, part_from, peft_configs, setting
from trainguard.adapters.model.weight_samples import unwrapped_name
from trainguard.facts.saving import MergeFacts


def read_merge(model: Any) -> MergeFacts:
    base = base_model(model)
    users: dict[int, list[str]] = {}
    for name, module in base.named_modules():
        # The original of a module in modules_to_save is dropped by the merge.
        if not name.endswith(".original_module"):
            for weight in module.parameters(recurse=False):
                users.setdefault(id(weight), []).append(unwrapped_name(name))
    shared_with = {}
    for name, module in base.named_modules():
        if _adds_to_its_weight(module):
            adapted = unwrapped_name(name)
            weight = getattr(module.get_base_layer(), "weight", None)
            if others := tuple(user for user in users.get(id(weight), ()) if user != adapted):
                shared_with[adapted] = others
    return MergeFacts(
        shared_with=shared_with,
        ties_adapters=any(getattr(config, "ensure_weight_tying", False) for config in peft_configs(model)),
        merge_unties=compat.peft_unties_on_merge(),
        retied_copies=() if compat.peft_unties_on_merge() else _copied_embeddings(base),
    )


def _adds_to_its_weight(module: Any) -> bool:
    """Trainable tokens replace rows, in both tied layers alike, and so merge rightly."""
    layers = getattr(type(module), "adapter_layer_names", ())
    return bool(layers) and "base_layer" in module._modules and "trainable_tokens_delta" not in layers


def _copied_embeddings(base: Any) -> tuple[str, ...]:
    if not setting(base, "tie_word_embeddings") or part_from(base, "get_output_embeddings") is None:
        return ()
    tied = (part_from(base, "get_input_embeddings"), part_from(base, "get_output_embeddings"))
    return tuple(name for name, one in base.named_modules() if one in tied and "modules_to_save" in one._modules)
