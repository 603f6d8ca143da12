"""Write a model's weights with none of the code that saves a checkpoint, for when that code has crashed."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from trainguard.hf.compat import uncompiled
from trainguard.hf.model.parts import base_model


def write_weights(model: Any, folder: Path) -> None:
    """Write the weights, or a PEFT model's active adapter. Unlike save_pretrained, it works on any rank."""
    model = uncompiled(model)
    if hasattr(type(model), "get_base_model"):
        from peft import get_peft_model_state_dict

        adapter = model.active_adapters[0]
        name, config = "adapter_model.safetensors", model.peft_config[adapter]
        weights = get_peft_model_state_dict(model, adapter_name=adapter)
    else:
        name, config = "model.safetensors", getattr(base_model(model), "config", None)
        weights = base_model(model).state_dict()
    folder.mkdir(parents=True, exist_ok=True)
    save_file(_unshared(weights), folder / name, metadata={"format": "pt"})
    # The config may be what could not be saved, and the weights matter more.
    with suppress(Exception):
        config.save_pretrained(str(folder))


def _unshared(weights: dict[str, Any]) -> dict[str, Any]:
    """Copy the tensors that safetensors refuses: those that share memory, or are not contiguous."""
    seen, tensors = set(), {}
    for name, weight in weights.items():
        if not hasattr(weight, "untyped_storage"):  # a module's extra state
            continue
        place = (weight.device, weight.untyped_storage().data_ptr())
        tensors[name] = (weight.detach().to("cpu", copy=True) if place in seen else weight.detach()).contiguous()
        seen.add(place)
    return tensors
