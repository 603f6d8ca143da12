"""Find the models that a trainer consults and does not train."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from trainguard.core.facts.base import Origin, Task
from trainguard.core.facts.checkpoints import Role
from trainguard.hf.frameworks import kind_of
from trainguard.hf.model.parts import base_model
from trainguard.hf.protocols import Tokenizer, Trainer
from trainguard.hf.tokenizer.vocabulary import text_tokenizer
from trainguard.hf.trainer.loss import own_code_before_model
from trainguard.scan.setup import setting, tokenizer_of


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
    is_stock = kind.task is not Task.OTHER and not own_code_before_model(trainer)
    found = [
        RunModel(Role.REFERENCE, name, module, tokenizer, reads_these_ids=is_stock)
        for name, module in _held_by(trainer, "ref_model")
    ]
    # It is set where the trainer maps between the student's tokens and the teacher's.
    own_tokenizer = text_tokenizer(setting(trainer, "teacher_tokenizer"))
    found += [
        RunModel(Role.TEACHER, name, module, own_tokenizer or tokenizer, reads_these_ids=is_stock)
        for attribute in ("teacher_model", "teacher_models", "teacher")
        for name, module in _held_by(trainer, attribute)
    ]
    tokenizers = setting(trainer, "reward_processing_classes") or ()
    # The tokenizers of any tools follow those of the reward functions.
    for (name, module), its_tokenizer in zip(_held_by(trainer, "reward_funcs"), tokenizers, strict=False):
        found.append(RunModel(Role.REWARD, name, module, text_tokenizer(its_tokenizer)))
    policy = base_model(trainer.model)
    return [
        other for other in found if isinstance(other.module, torch.nn.Module) and base_model(other.module) is not policy
    ]


def _held_by(trainer: Trainer, attribute: str) -> Iterator[tuple[str, Any]]:
    held = getattr(trainer, attribute, None)
    if isinstance(held, Mapping | list):
        for key, module in held.items() if isinstance(held, Mapping) else enumerate(held):
            yield (attribute if key is None else f"{attribute}[{key!r}]"), module
    else:
        yield attribute, held


def has_reference(trainer: Trainer) -> bool:
    """Whether the loss compares the policy with a reference, be that a model, an adapter or stored figures."""
    is_declared = hasattr(trainer, "ref_model")
    # LLaMA-Factory computes these two losses in its DPO trainer.
    is_free = getattr(trainer, "reference_free", False) or getattr(trainer, "loss_type", None) in ("orpo", "simpo")
    return is_declared and bool(getattr(trainer, "beta", 0)) and not is_free
