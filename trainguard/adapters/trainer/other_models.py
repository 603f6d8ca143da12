"""Find the models that a trainer consults and does not train, and read their state and their input."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from trainguard.adapters.frameworks import kind_of
from trainguard.adapters.model.architecture import base_model
from trainguard.adapters.model.weight_samples import is_readable
from trainguard.adapters.protocols import Tokenizer, Trainer
from trainguard.adapters.tokenizer.vocabulary import text_tokenizer
from trainguard.adapters.trainer.loss import own_code_before_model
from trainguard.adapters.trainer.setup import setting, tokenizer_of
from trainguard.adapters.transfers import to_host
from trainguard.facts.base import Origin, Task
from trainguard.facts.checkpoints import Role
from trainguard.facts.other_models import OtherWeightFacts

_SECONDS_TO_SWEEP = 0.2


@dataclass(frozen=True, eq=False)
class RunModel:
    """A model of the run, the trainer's name for it, and the tokenizer whose ids it gets."""

    role: Role
    name: str
    module: Any
    tokenizer: Tokenizer | None
    # False where the user's own code may give it other ids.
    reads_these_ids: bool = True

    @property
    def origin(self) -> Origin:
        """Each other model is accounted for by itself, as each split is."""
        return Origin(detail="the model") if self.role is Role.POLICY else Origin(self.name)


def policy_of(trainer: Trainer) -> RunModel:
    return RunModel(Role.POLICY, "model", trainer.model, tokenizer_of(trainer))


def other_models(trainer: Trainer) -> list[RunModel]:
    """A trainer that is its own teacher or reference has no other model in that role."""
    kind, tokenizer = kind_of(trainer), tokenizer_of(trainer)
    names, is_stock = kind.models, kind.task is not Task.OTHER and not own_code_before_model(trainer)
    found = [
        RunModel(Role.REFERENCE, name, module, tokenizer, reads_these_ids=is_stock)
        for name, module in _held_by(trainer, names.reference)
    ]
    own_tokenizer = text_tokenizer(setting(trainer, names.teacher_tokenizer))
    found += [
        RunModel(Role.TEACHER, name, module, own_tokenizer or tokenizer, reads_these_ids=is_stock)
        for attribute in names.teachers
        for name, module in _held_by(trainer, attribute)
    ]
    tokenizers = setting(trainer, names.reward_tokenizers) or ()
    # The tokenizers of any tools follow those of the reward functions.
    for (name, module), its_tokenizer in zip(_held_by(trainer, names.rewards), tokenizers, strict=False):
        found.append(RunModel(Role.REWARD, name, module, text_tokenizer(its_tokenizer)))
    policy = base_model(trainer.model)
    return [one for one in found if isinstance(one.module, torch.nn.Module) and base_model(one.module) is not policy]


def _held_by(trainer: Trainer, attribute: str) -> Iterator[tuple[str, Any]]:
    held = getattr(trainer, attribute, None)
    if isinstance(held, Mapping | list):
        for key, one in held.items() if isinstance(held, Mapping) else enumerate(held):
            yield (attribute if key is None else f"{attribute}[{key!r}]"), one
    else:
        yield attribute, held


def read_weights(other: RunModel) -> OtherWeightFacts:
    """Every weight is swept while time allows, the smallest first."""
    weights = dict(other.module.named_parameters())
    # accelerate keeps an offloaded weight on the meta device, and a hook fetches it for each pass.
    is_offloaded = any(hasattr(module, "_hf_hook") for module in other.module.modules())
    on_meta = [name for name, weight in weights.items() if weight.is_meta and not is_offloaded]
    non_finite, deadline = [], time.perf_counter() + _SECONDS_TO_SWEEP
    for name in sorted(weights, key=lambda name: weights[name].numel()):
        if is_readable(weights[name]) and not torch.stack(torch.aminmax(weights[name].detach())).isfinite().all():
            non_finite.append(name)
        if time.perf_counter() > deadline:
            break
    return OtherWeightFacts(origin=other.origin, role=other.role, on_meta=tuple(on_meta), non_finite=tuple(non_finite))


def dropping_modules(model: Any) -> tuple[str, ...]:
    """The modules that drop activations at random as things stand. Many keep only the rate, and call the function."""
    return tuple(
        name or type(module).__name__
        for name, module in model.named_modules()
        if module.training and any(isinstance(rate, float) and rate > 0 for rate in _dropout_rates(module))
    )


def _dropout_rates(module: Any) -> list[Any]:
    if isinstance(module, torch.nn.Dropout):
        return [module.p]
    return [vars(module).get(name) for name in ("attention_dropout", "dropout")]


def extent_of(inputs: Mapping[str, Any]) -> tuple[int, int]:
    """The highest id and the longest row, without its padding, in the arguments of a forward pass."""
    ids, mask, positions = inputs["input_ids"], inputs.get("attention_mask"), inputs.get("position_ids")
    on_device = {"id": ids.max()}
    if positions is not None:
        on_device["longest"] = positions.max() + 1
    elif mask is not None and mask.shape == ids.shape:
        on_device["longest"] = mask.count_nonzero(-1).max()
    read = to_host(on_device)
    return int(read["id"]), int(read.get("longest", ids.shape[-1]))
