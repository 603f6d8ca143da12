"""Read what a save loses or misnames, and what a load or a merge will make of it."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

from trainguard.checks.saving.facts import FreshModelFacts, MergeFacts, SavedWeightFacts, Saves, Wrapper
from trainguard.core.facts.base import Task
from trainguard.core.facts.checkpoints import Role
from trainguard.hf import compat
from trainguard.hf.frameworks import is_library_code
from trainguard.hf.model.checkpoint_files import checkpoint_folder
from trainguard.hf.model.parts import base_model, part_from, peft_configs, setting
from trainguard.hf.model.task import task_of
from trainguard.hf.protocols import Trainer
from trainguard.weights.provenance import Provenance
from trainguard.weights.samples import matrices_of, unwrapped_name
from trainguard.weights.save_plan import SavePlan, is_peft_model, memory_of, silenced

# The child in which each kind of wrapper keeps the model.
_WRAPPERS = {"OptimizedModule": "_orig_mod", "DataParallel": "module", "DistributedDataParallel": "module"}

# About half a second. A dense model of 80 layers has some 1,100.
_MAX_MODULES = 4000
# With these, a constructor may download a backbone.
_BACKBONE_SETTINGS = ("use_pretrained_backbone", "use_timm_backbone", "backbone")


def read_saved_weights(trainer: Trainer, plan: SavePlan, saves: Saves) -> SavedWeightFacts:
    wrapper = _wrapper(plan) or _second_peft_wrapper(plan)
    left_out = {} if wrapper else {name: plan.trained[name] for name in plan.left_out()}
    random = _random_and_left_out(plan) if plan.is_adapter and not wrapper else {}
    uses_safetensors = getattr(trainer.args, "save_safetensors", True)
    return SavedWeightFacts(
        saves=saves,
        is_adapter=plan.is_adapter,
        trained=len(plan.trained),
        left_out=tuple(unwrapped_name(name).removeprefix("base_model.model.") for name in left_out),
        random_and_left_out=tuple(random),
        modules_to_save=modules_to_save(plan, [*left_out.values(), *random.values()]) if plan.is_adapter else (),
        wrapper=wrapper,
        shared=_refused_as_shared(plan) if uses_safetensors else (),
        not_contiguous=_refused_as_not_contiguous(plan) if uses_safetensors else (),
        is_plain_module=plan.saver is None,
        can_save_as_pickle=hasattr(trainer.args, "save_safetensors"),
        is_resumed=trainer.state.global_step > 0,
    )


def _wrapper(plan: SavePlan) -> Wrapper | None:
    """A plain module is loaded by the user's own code, so its keys are not judged."""
    base = base_model(plan.model)
    if not (plan.is_adapter or isinstance(base, PreTrainedModel)):
        return None
    for place, module in plan.model.named_modules():
        if (child := _WRAPPERS.get(type(module).__name__)) is None:
            continue
        start = f"{place}.{child}.".lstrip(".")
        key = next((key for key in plan.tensors if start in key), None)
        empties_adapter = not place and plan.is_adapter and not plan.tensors
        if key or empties_adapter:
            is_inside_own_class = not is_library_code(type(base)) and any(one is module for one in base.modules())
            return Wrapper(kind=type(module).__name__, place=place, example_key=key, may_be_rebuilt=is_inside_own_class)
    return None


def _second_peft_wrapper(plan: SavePlan) -> Wrapper | None:
    if not is_peft_model(plan.saver) or not is_peft_model(inner := plan.saver.get_base_model()):
        return None
    key = next((key for key in plan.tensors if "base_model.model.base_model.model." in key), None)
    is_stack = len({*plan.saver.peft_config, *inner.peft_config}) > 1
    return (
        Wrapper(kind="PeftModel", place="base_model.model", example_key=key, may_be_rebuilt=is_stack) if key else None
    )


def _random_and_left_out(plan: SavePlan) -> dict[str, Any]:
    """The frozen part of a new head, its pooler included. Where no part of it is trained, `head-frozen` says so."""
    base = base_model(plan.model)
    if not isinstance(base, PreTrainedModel) or not base.name_or_path:
        return {}
    in_body = {id(weight) for weight in base.base_model.parameters()}
    head = {name: weight for name, weight in base.named_parameters() if id(weight) not in in_body}
    # The head of a sequence classifier reads the base model's pooler, which a masked model's checkpoint lacks.
    if task_of(base) is Task.CLASSES:
        head |= {name: weight for name, weight in base.named_parameters() if ".pooler." in name}
    frozen = {
        id(weight)
        for name, weight in head.items()
        if not weight.requires_grad and ".original_module." not in name and not plan.keys_of(name, weight)
    }
    is_trained = any(weight.requires_grad for weight in head.values())
    if not frozen or not is_trained or (folder := checkpoint_folder(base)) is None:
        return {}
    candidates = {name: weight for name, weight in matrices_of(base).items() if id(weight) in frozen}
    return {name: candidates[name] for name in Provenance(base, folder, Role.POLICY).not_loaded(candidates)}


def modules_to_save(plan: SavePlan, tensors: Sequence[Any]) -> tuple[str, ...]:
    """Empty if one of the tensors is in no module that PEFT could copy: an adapted layer, or one that holds others."""
    lost = {id(tensor) for tensor in tensors}
    modules = dict(base_model(plan.model).named_modules())
    owners = [
        name
        for name, one in modules.items()
        if any(id(own) in lost for own in (*one.parameters(recurse=False), *one.buffers(recurse=False)))
    ]
    if not owners or any(name != unwrapped_name(name) or any(modules[name].children()) for name in owners):
        return ()
    # PEFT matches by the end of a name, so a short one is used only if it matches nothing else.
    endings = {name.rpartition(".")[2] for name in owners}
    others = modules.keys() - set(owners)
    safe = {ending for ending in endings if not any(name.endswith(ending) for name in others)}
    names = [name.rpartition(".")[2] if name.rpartition(".")[2] in safe else name for name in owners]
    earlier = [name for config in peft_configs(plan.saver) for name in getattr(config, "modules_to_save", None) or ()]
    return tuple(dict.fromkeys([*sorted(earlier), *names]))


def _refused_as_shared(plan: SavePlan) -> tuple[tuple[str, ...], ...]:
    if is_peft_model(plan.saver):  # it writes a copy of each
        return ()
    tensors = {key: one for key, one in plan.tensors.items() if memory_of(one) is not None}
    if plan.saver is None:
        groups = compat.tensors_that_share_memory(tensors)
        return tuple(sorted(tuple(sorted(group)) for group in groups if len(group) > 1))
    by_memory: dict[Hashable, dict[str, Any]] = {}
    for key, tensor in tensors.items():
        by_memory.setdefault(memory_of(tensor), {})[key] = tensor
    tied = (group for group in by_memory.values() if len(group) > 1)
    return tuple(tuple(sorted(group)) for group in tied if compat.refuses_tie(plan.saver, group))


def _refused_as_not_contiguous(plan: SavePlan) -> tuple[str, ...]:
    if plan.saver is not None and compat.saves_contiguous_copies(plan.saver):
        return ()
    dense = {key: one for key, one in plan.tensors.items() if torch.is_tensor(one) and memory_of(one) is not None}
    return tuple(key for key, tensor in dense.items() if not tensor.is_contiguous())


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


def why_not_buildable(model: Any) -> str:
    if not type(model).__module__.startswith("transformers.models."):
        return "the model's class is not transformers' own, so its constructor is not run again"
    if getattr(model, "hf_quantizer", None) is not None:
        return "the model is quantized"
    if any(getattr(model.config, name, None) for name in _BACKBONE_SETTINGS):
        return "building the model again might download its backbone"
    return "building the model again would take too long" if len(list(model.modules())) > _MAX_MODULES else ""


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
