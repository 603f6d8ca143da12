"""Read what a trainer's own loss code does, from its bytecode, without running it."""

from __future__ import annotations

import dis
import inspect
import re
import types
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from trainguard.adapters import compat
from trainguard.adapters.frameworks import definitions_of, framework_of, is_library_code, kind_of, overrides_of
from trainguard.adapters.model.architecture import CACHE_OFF, base_model, read_model
from trainguard.adapters.protocols import Trainer
from trainguard.edits import Edit
from trainguard.facts.base import Origin, Task
from trainguard.facts.model import ModelFacts
from trainguard.facts.training import LossFacts


@dataclass(frozen=True)
class _Code:
    """What a function mentions, in itself and in the functions nested in it."""

    names: frozenset[str]
    strings: frozenset[str]
    variables_read: frozenset[str]
    stores_items: bool
    passes_on: bool

    @staticmethod
    def of(function: Any) -> _Code:
        function = inspect.unwrap(getattr(function, "func", function))
        code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
        steps = [step for one in _nested(code) for step in dis.get_instructions(one)] if code else []
        loads = (step.argval for step in steps if re.search("LOAD_(FAST|DEREF|CLOSURE)", step.opname))
        variables = frozenset(name for load in loads for name in (load if isinstance(load, tuple) else [load]))
        extra = [
            one.name
            for one in inspect.signature(function).parameters.values()
            if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
        ]
        return _Code(
            names=frozenset(name for one in _nested(code) for name in one.co_names) if code else frozenset(),
            strings=frozenset(
                step.argval for step in steps if step.opname == "LOAD_CONST" and isinstance(step.argval, str)
            ),
            variables_read=variables,
            stores_items=any(step.opname == "STORE_SUBSCR" for step in steps),
            passes_on=code is None or bool(variables.intersection(extra)),
        )


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _overrides(trainer: Trainer, method: str) -> list[_Code]:
    return [_Code.of(one) for one in overrides_of(trainer, method)]


def under_trainer(model: ModelFacts, trainer: Trainer, task: Task) -> ModelFacts:
    """The model's facts, corrected for what the trainer does to a batch and to its loss."""
    if kind_of(trainer).turns_cache_off and model.packing_edit == CACHE_OFF:
        model = replace(model, ignores_packing="", packing_edit=None)
    if task.is_supervised:
        model = _under_stock_loss(model, trainer)
    else:
        # A preference trainer computes its own loss, which shifts, whatever the model's would do.
        model = replace(model, custom_loss="", unshifted_loss="")
    if own_code := own_code_before_model(trainer):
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
    hooks = [hook for hook in hooks if not (getattr(hook, "__module__", None) or "").startswith("torch.distributed.")]
    return "the model has a forward pre-hook" if not all(map(is_library_code, hooks)) else ""


def has_stock_model_loss(trainer: Trainer) -> bool:
    """Whether the model's own loss is a stock one, whatever the trainer's code then does with it."""
    return not read_model(trainer.model).custom_loss


def _under_stock_loss(model: ModelFacts, trainer: Trainer) -> ModelFacts:
    if kind_of(trainer).task is Task.CAUSAL and _sft_computes_its_own_loss(trainer):
        return replace(model, unshifted_loss="", custom_loss="")
    if getattr(trainer, "label_smoother", None) is not None and model.task is Task.CAUSAL:
        fault = _smoothing_fault(trainer)
        edit = Edit("label_smoothing_factor", 0) if fault else None
        return replace(model, unshifted_loss=fault, shift_edit=edit, custom_loss="")
    return model


def _sft_computes_its_own_loss(trainer: Trainer) -> bool:
    """Trainer's own compute_loss comes last, and is left out."""
    *definitions, _ = filter(framework_of, definitions_of(trainer, "compute_loss"))
    return any(map(compat.sft_computes_its_own_loss, definitions))


def _smoothing_fault(trainer: Trainer) -> str:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    name = type(base_model(trainer.model)).__name__
    if name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
        return ""
    return (
        "label_smoothing_factor makes Trainer compute the loss, "
        f"and it shifts only for class names that it knows, not {name}"
    )


def unscaled_loss(trainer: Trainer, task: Task) -> str:
    """The name of a custom loss that ignores `num_items_in_batch` while Trainer relies on it, or ""."""
    function, declared = getattr(trainer, "compute_loss_func", None), compat.declared_loss_scaling(trainer)
    overrides = _overrides(trainer, "compute_loss")
    assumed = function is not None or (getattr(trainer, "model_accepts_loss_kwargs", False) and task.is_supervised)
    if not (assumed if declared is None else declared) or not compat.fetches_whole_steps(trainer):
        return ""
    if _overrides(trainer, "training_step") or _overrides(trainer, "get_batch_samples"):
        return ""
    name, code = (
        ("compute_loss_func", _Code.of(function))
        if function is not None
        else (f"{type(trainer).__name__}.compute_loss", next(iter(overrides), None))
    )
    if code is None or code.passes_on or "num_items_in_batch" in code.variables_read:
        return ""
    return "" if any("accum" in word.lower() for word in code.names | code.variables_read) else name


def read_loss(loss: Any, replicas: int, origin: Origin) -> LossFacts:
    shape = getattr(loss, "shape", None) if hasattr(loss, "requires_grad") else None
    return LossFacts(
        origin=origin,
        type_name=type(loss).__name__,
        shape=None if shape is None else tuple(shape),
        replicas=replicas,
        detached=shape is not None and not loss.requires_grad,
    )
