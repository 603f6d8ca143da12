"""Read what is trainable, and what the optimizer will do to it."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from trainguard.core.facts.base import Array, Origin, Task
from trainguard.core.facts.training import ParameterFacts
from trainguard.hf.frameworks import is_defined_in
from trainguard.hf.model.parts import base_model, peft_configs
from trainguard.hf.protocols import Model, Trainer

_HEADS = ("classifier", "score", "pre_classifier", "classification_head", "qa_outputs")
_SAMPLED_TENSORS, _SAMPLED_VALUES = 32, 256


def read_parameters(trainer: Trainer, task: Task, *, is_prepared: bool) -> ParameterFacts:
    model, args = trainer.model, trainer.args
    named = dict(model.named_parameters())
    trainable = trainable_weights(model)
    optimizer = inner_optimizer(trainer.optimizer)
    # These keep flattened or float32 copies of the weights, and step on those.
    keeps_copies = bool(getattr(trainer, "is_deepspeed_enabled", False) or getattr(trainer, "is_fsdp_enabled", False))
    by_dtype = {
        dtype: {} if keeps_copies else {name: weight for name, weight in trainable.items() if weight.dtype is dtype}
        for dtype in (torch.float16, torch.bfloat16)
    }
    epsilon, fused = _adam(optimizer, args)
    devices = {str(device) for device in (getattr(model, "hf_device_map", None) or {}).values()}
    # FSDP and ZeRO fill in meta weights when they prepare the model.
    on_meta = [] if keeps_copies and not is_prepared else [name for name, weight in named.items() if weight.is_meta]
    return ParameterFacts(
        task=task,
        origin=Origin(detail="the model"),
        total=len(named),
        trainable=tuple(trainable),
        has_adapter=bool(peft_configs(model)),
        adapter_in_inference_mode=any(getattr(config, "inference_mode", False) for config in peft_configs(model)),
        outside_optimizer=None if keeps_copies else _outside(optimizer, trainable),
        frozen_new_head=_frozen_new_head(base_model(model)),
        on_meta=tuple(name for name in on_meta if name in trainable or not devices),
        devices=tuple(sorted(devices)),
        data_parallel_ranks=1 if keeps_copies or _may_split_replicas() else args.world_size,
        float16=tuple(by_dtype[torch.float16]),
        bfloat16=tuple(by_dtype[torch.bfloat16]),
        bfloat16_sample=_sample(by_dtype[torch.bfloat16], trainable),
        learning_rate=peak_learning_rate(trainer),
        weight_decay=_decoupled_decay(optimizer, args) if epsilon is not None else 0.0,
        adam_epsilon=epsilon,
        adam_is_fused=fused,
        float16_is_updated=len(by_dtype[torch.float16]) == len(trainable),
        has_loss_scaler=loss_scaler(trainer) is not None,
    )


def _may_split_replicas() -> bool:
    """Accelerate's own switch for data-parallel copies of a model that is spread over devices."""
    return os.environ.get("ACCELERATE_BYPASS_DEVICE_MAP", "false").lower() == "true"


def read_meta_weights(model: Model) -> list[ParameterFacts]:
    """For a model that no trainer holds yet, because moving it to the device failed."""
    named = dict(model.named_parameters()) if isinstance(model, torch.nn.Module) else {}
    on_meta = tuple(name for name, parameter in named.items() if parameter.is_meta)
    facts = ParameterFacts(origin=Origin(detail="the model"), total=len(named), trainable=tuple(named), on_meta=on_meta)
    return [facts] if on_meta else []


def inner_optimizer(optimizer: Any) -> Any:
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def steps_inside_backward(trainer: Trainer) -> bool:
    """DeepSpeed, LOMO and the layer-wise optimizers have changed the weights by the time that backward() returns."""
    name = type(inner_optimizer(trainer.optimizer)).__name__
    return bool(getattr(trainer, "is_deepspeed_enabled", False)) or name in (
        "LayerWiseDummyOptimizer",
        "Lomo",
        "AdaLomo",
    )


def loss_scaler(trainer: Trainer) -> Any | None:
    scaler = getattr(trainer.accelerator, "scaler", None) or getattr(trainer.optimizer, "scaler", None)
    return scaler if scaler is not None and scaler.is_enabled() else None


def peak_learning_rate(trainer: Trainer) -> float | None:
    groups = getattr(inner_optimizer(trainer.optimizer), "param_groups", None)
    if not groups or getattr(trainer, "is_deepspeed_enabled", False):
        custom = getattr(trainer, "optimizer_cls_and_kwargs", None)
        return (custom[1].get("lr") if custom else None) or float(trainer.args.learning_rate)
    # Adafactor with relative steps has no rate of its own.
    if any(group.get("relative_step") or group.get("lr") is None for group in groups):
        return None
    peak = max(float(group.get(key) or 0) for group in groups for key in ("lr", "initial_lr", "max_lr"))
    scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
    # A scheduler that does not multiply the rate may raise it from 0.
    return peak if peak or scheduler is None or hasattr(scheduler, "lr_lambdas") else None


def trainable_weights(model: Model) -> dict[str, Any]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def local_shard(tensor: Any) -> Any:
    """This rank's part of a distributed tensor. Reading the whole would be a collective call."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _outside(optimizer: Any, trainable: Mapping[str, Any]) -> tuple[str, ...] | None:
    if optimizer is None:
        return None
    if type(optimizer).__name__ in ("LayerWiseDummyOptimizer", "DummyOptim") or not hasattr(optimizer, "param_groups"):
        return None
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    outside = tuple(name for name, parameter in trainable.items() if id(parameter) not in held)
    # An optimizer of another class may step on copies and write them back. Whether weights move is measured later.
    return None if outside and not is_defined_in(optimizer, "torch.optim", "transformers") else outside


def _adam(optimizer: Any, args: Any) -> tuple[float | None, bool]:
    """Epsilon and fusedness of a plain Adam. Others may round stochastically or keep float32 state."""
    if optimizer is None:
        name = getattr(args.optim, "value", args.optim)
        return (
            (args.adam_epsilon, name.endswith("fused"))
            if re.fullmatch("adamw_(torch|hf)(_fused)?", name)
            else (None, False)
        )
    if isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW) and is_defined_in(optimizer, "torch"):
        return optimizer.defaults["eps"], bool(optimizer.defaults.get("fused"))
    return None, False


def _decoupled_decay(optimizer: Any, args: Any) -> float:
    if optimizer is None:
        return float(args.weight_decay)
    groups = optimizer.param_groups if isinstance(optimizer, torch.optim.AdamW) else ()
    return max((float(group["weight_decay"]) for group in groups if group["params"]), default=0.0)


def has_new_head(model: Model) -> bool:
    """Whether its checkpoint, if it has one, was saved from another class."""
    saved_as = getattr(getattr(model, "config", None), "architectures", None) or ()
    return not any(cls.__name__ in saved_as for cls in type(model).__mro__)


def _frozen_new_head(model: Model) -> tuple[str, ...]:
    if not has_new_head(model):
        return ()
    heads = {name: list(module.parameters()) for name, module in model.named_children() if name in _HEADS}
    frozen = [
        name
        for name, weights in heads.items()
        if weights and not any(weight.requires_grad for weight in weights) and not _was_trained(weights)
    ]
    # PEFT's task types train the last layer alone in some models, and that is enough to learn.
    return tuple(frozen) if set(frozen) - {"pre_classifier"} else ()


def _was_trained(head: list[Any]) -> bool:
    """Whether the last layer has left both starts: transformers' bias of 0, and torch's uniform weights."""
    if [tensor.ndim for tensor in head[-2:]] != [2, 1] or any(
        type(tensor) is not torch.nn.Parameter or tensor.is_meta for tensor in head
    ):
        return False
    weight, bias = head[-2:]
    # nn.Linear draws up to 1 / sqrt(inputs), and the largest of its weights comes close to that.
    return bool(bias.any()) and not 0.8 < float(weight.abs().max()) * weight.shape[1] ** 0.5 < 1.01


def _sample(bfloat16: Mapping[str, Any], trainable: Mapping[str, Any]) -> Array | None:
    """A few values from each of a few matrices, where bfloat16 holds most of the trainable weights."""
    matrices = [
        weight
        for weight in bfloat16.values()
        if weight.ndim > 1 and type(weight) is torch.nn.Parameter and not weight.is_meta
    ]
    if not matrices or 2 * sum(weight.numel() for weight in matrices) < sum(
        weight.numel() for weight in trainable.values()
    ):
        return None
    # An odd stride meets both of LoRA's matrices.
    chosen = matrices[:: len(matrices) // _SAMPLED_TENSORS | 1]
    rows = [weight.detach().flatten()[weight.numel() // 2 :][:_SAMPLED_VALUES].float().cpu() for weight in chosen]
    values: Array = np.concatenate(rows)
    # LoRA's B starts at zero, where any update shows.
    return values if 4 * sum(bool(row.any()) for row in rows) > 3 * len(rows) else None
