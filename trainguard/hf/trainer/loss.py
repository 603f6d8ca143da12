"""Read whose code computes a trainer's loss, and what a known one does with the labels."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from trainguard.core.facts.base import Origin, Task
from trainguard.core.facts.model import ModelFacts
from trainguard.core.facts.training import LossFacts
from trainguard.findings import Edit
from trainguard.hf import compat
from trainguard.hf.frameworks import is_defined_in, is_library_code, kind_of, overrides_of
from trainguard.hf.model.architecture import read_model
from trainguard.hf.model.packing import CACHE_OFF
from trainguard.hf.model.parts import base_model
from trainguard.hf.protocols import Trainer


def under_trainer(model: ModelFacts, trainer: Trainer, task: Task) -> ModelFacts:
    """The model's facts, corrected for what the trainer does to a batch and to its loss."""
    if kind_of(trainer).turns_cache_off and model.packing_edit == CACHE_OFF:
        model = replace(model, ignores_packing="", packing_edit=None)
    own_code = own_code_before_model(trainer)
    if own_code or getattr(trainer, "compute_loss_func", None) is not None:
        model = replace(
            model, media=replace(model.media, own_code=own_code or "the loss is a custom compute_loss_func")
        )
    if task.is_supervised:
        model = _under_stock_loss(model, trainer)
    else:
        # A preference trainer computes its own loss, which shifts, whatever the model's would do.
        model = replace(model, custom_loss="", unshifted_loss="")
    if own_code:
        model = replace(model, custom_inputs=own_code)
        return replace(model, custom_loss=own_code) if task.is_supervised else model
    if getattr(trainer, "compute_loss_func", None) is not None and task.is_supervised:
        return replace(model, custom_loss="the loss is a custom compute_loss_func")
    return model


def own_code_before_model(trainer: Trainer) -> str:
    """Names the user's code that a batch passes on its way to the model, or is "". It may do anything to the batch."""
    methods = kind_of(trainer).methods
    for name in (*methods.batch_path, methods.training_step, methods.fetch_step):
        if overrides_of(trainer, name):
            return f"{type(trainer).__name__} has its own {name}"
    hooks = getattr(trainer.model, "_forward_pre_hooks", {}).values()
    # FSDP gathers its shards in such a hook, and leaves the batch's values alone.
    hooks = [hook for hook in hooks if not is_defined_in(hook, "torch.distributed")]
    return "the model has a forward pre-hook" if not all(map(is_library_code, hooks)) else ""


def has_stock_model_loss(trainer: Trainer) -> bool:
    """Whether the model's own loss is a stock one, whatever the trainer's code then does with it."""
    return not read_model(trainer.model).custom_loss


def _under_stock_loss(model: ModelFacts, trainer: Trainer) -> ModelFacts:
    if kind_of(trainer).task is Task.CAUSAL and compat.sft_computes_its_own_loss(trainer):
        return replace(model, unshifted_loss="", custom_loss="")
    if getattr(trainer, "label_smoother", None) is not None and model.task is Task.CAUSAL:
        fault = _smoothing_fault(trainer)
        edit = Edit("label_smoothing_factor", 0) if fault else None
        return replace(model, unshifted_loss=fault, shift_edit=edit, custom_loss="")
    return model


def _smoothing_fault(trainer: Trainer) -> str:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    name = type(base_model(trainer.model)).__name__
    if name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
        return ""
    return (
        "label_smoothing_factor makes Trainer compute the loss, "
        f"and it shifts only for class names that it knows, not {name}"
    )


def name_of_own_loss(trainer: Trainer) -> str:
    if getattr(trainer, "compute_loss_func", None) is not None:
        return "compute_loss_func"
    for method in ("compute_loss", kind_of(trainer).methods.training_step):
        if overrides_of(trainer, method):
            return f"{type(trainer).__name__}.{method}"
    return f"{type(base_model(trainer.model)).__name__}.forward"


def read_loss(loss: Any, replicas: int, origin: Origin) -> LossFacts:
    shape = getattr(loss, "shape", None) if hasattr(loss, "requires_grad") else None
    return LossFacts(
        origin=origin,
        type_name=type(loss).__name__,
        shape=None if shape is None else tuple(shape),
        replicas=replicas,
        detached=shape is not None and not loss.requires_grad,
    )
