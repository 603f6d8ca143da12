"""Work out which tensors Trainer's stock save would write, and under which keys. Nothing is copied or written."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from typing import Any, cast

import torch
from transformers import PreTrainedModel

from trainguard.adapters import compat
from trainguard.adapters.frameworks import is_library_code
from trainguard.adapters.model.adapter_state import adapter_tensors
from trainguard.adapters.model.dry_runs import silenced
from trainguard.adapters.protocols import Trainer
from trainguard.adapters.trainer.parameters import inner_optimizer, trainable_weights

SHARDED = "the model is sharded, and its weights are gathered only when it is saved"


def is_sharded(trainer: Trainer) -> bool:
    """Asking such a model for its state would be a collective call."""
    flags = ("is_deepspeed_enabled", "is_fsdp_enabled", "is_fsdp_xla_enabled")
    has_shards = any(hasattr(one, "to_local") or hasattr(one, "ds_tensor") for one in trainer.model.parameters())
    has_wrappers = any(hasattr(module, "_fsdp_wrapped_module") for module in trainer.model.modules())
    return has_shards or has_wrappers or any(getattr(trainer, flag, False) for flag in flags)


def memory_of(tensor: Any) -> Hashable | None:
    """Equal for a weight and its entry in a state dict. None for a tensor that is quantised, offloaded or empty."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return (tensor.device, tensor.data_ptr(), tensor.numel()) if is_plain and tensor.data_ptr() else None


def is_peft_model(model: Any) -> bool:
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


class SavePlan:
    """`saver` is the model whose save_pretrained Trainer calls, or None where it writes the bare state dict."""

    def __init__(self, trainer: Trainer) -> None:
        self.model = cast(Any, trainer.model)
        inner = compat.unwrapped_for_saving(trainer)
        self.saver: Any = inner if isinstance(inner, PreTrainedModel) or is_peft_model(inner) else None
        self.is_adapter = is_peft_model(self.saver) or getattr(self.saver, "_hf_peft_config_loaded", False)
        self.trained = _trained_weights(trainer)
        with silenced():
            self.state: dict[str, Any] = dict(self.model.state_dict())
            self.tensors = self._written()
        self._keys: dict[Hashable, list[str]] = {}
        for key, tensor in self.tensors.items():
            self._keys.setdefault(memory_of(tensor), []).append(key)

    def keys_of(self, name: str, tensor: Any) -> list[str]:
        """A tied weight has several, and is stored under any one of them."""
        memory = memory_of(tensor)
        if memory is not None and memory in self._keys:
            return self._keys[memory]
        return [name] if name in self.tensors else []

    def left_out(self) -> list[str]:
        """The trained weights that are not written, neither as they are nor as what may be a converted copy."""
        live = {memory_of(tensor) for tensor in (*self.model.parameters(), *self.model.buffers())}
        copies = [one for one in self.tensors.values() if torch.is_tensor(one) and memory_of(one) not in live]
        sizes_of_copies = {one.numel() for one in copies}
        return [
            name
            for name, weight in self.trained.items()
            if not self.keys_of(name, weight) and weight.numel() not in sizes_of_copies and not self._is_rebuilt(name)
        ]

    def _is_rebuilt(self, name: str) -> bool:
        """PEFT stores some adapters in another form, and a stock class computes the tables that it does not save."""
        if self.is_adapter:
            return any(adapter in name.split(".") for adapter in self.saver.peft_config)
        declared = getattr(type(self.saver), "_keys_to_ignore_on_save", None) or ()
        return is_library_code(type(self.saver)) and name in declared

    def _written(self) -> dict[str, Any]:
        if not self.is_adapter:
            ignored = getattr(self.saver, "_keys_to_ignore_on_save", None) or ()
            return {key: tensor for key, tensor in self.state.items() if key not in ignored}
        try:
            return adapter_tensors(self.saver, self.state)
        except KeyError:
            if self.saver is self.model:
                raise
            return {}  # PEFT does not find its keys in the state of a wrapper


def _trained_weights(trainer: Trainer) -> dict[str, Any]:
    """Those that are trainable, but for any that the optimizer was plainly not given."""
    trainable = {name: one for name, one in trainable_weights(trainer.model).items() if memory_of(one) is not None}
    groups = getattr(inner_optimizer(trainer.optimizer), "param_groups", None) or ()
    held = {id(weight) for group in groups for weight in group["params"]}
    return {name: one for name, one in trainable.items() if id(one) in held} or trainable
