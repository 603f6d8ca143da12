"""The reference, the teachers and the reward models: their weights, their input and their mode."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from trainguard.adapters.model.architecture import read_model
from trainguard.adapters.model.hooks import hooked
from trainguard.adapters.model.lookups import is_compiled
from trainguard.adapters.trainer.other_models import RunModel, dropping_modules, extent_of, other_models, read_weights
from trainguard.facts.base import Facts, Task
from trainguard.facts.checkpoints import Role
from trainguard.facts.model import ModelFacts
from trainguard.facts.other_models import OtherInputFacts, OtherModeFacts, OtherWeightFacts
from trainguard.runtime.run import MicroBatch, Run
from trainguard.runtime.watchers.base import Phase, Watcher


class OtherWeights(Watcher):
    phase = Phase.SETUP
    gives = (OtherWeightFacts,)

    def applies(self) -> bool:
        return bool(other_models(self.run.trainer))

    def look(self) -> Iterable[Facts]:
        return map(read_weights, other_models(self.run.trainer))


class OtherModes(Watcher):
    """Looks after the first step's passes, because many trainers call eval() only inside their loss."""

    phase = Phase.STEP
    gives = (OtherModeFacts,)

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._models = other_models(run.trainer)

    def applies(self) -> bool:
        return bool(self._models)

    def look(self) -> Iterable[Facts]:
        self.is_done = True
        for one in self._models:
            yield OtherModeFacts(origin=one.origin, role=one.role, name=one.name, dropping=dropping_modules(one.module))


@dataclass(frozen=True, eq=False)
class _Tables:
    """What the embedding tables of another model hold."""

    owner: RunModel
    model: ModelFacts
    tokenizer_size: int | None
    # Whether no id that it can be given is past its table, so that reading them from the device would tell nothing.
    holds_every_id: bool


class OtherInputs(Watcher):
    """Each batch that enters another model, if its tables could be too small for one."""

    phase = Phase.STEP
    gives = (OtherInputFacts,)
    is_occasional = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        models = (one for one in other_models(run.trainer) if not is_compiled(one.module))
        self._at_risk = [tables for tables in map(self._tables_of, models) if self._could_overrun(tables)]

    def applies(self) -> bool:
        return bool(self._at_risk)

    def watch_pass(self, batch: MicroBatch, hooks: ExitStack) -> None:
        for tables in self._at_risk:
            hook = partial(self._before_forward, tables)
            hooks.enter_context(hooked(tables.owner.module.register_forward_pre_hook, hook, with_kwargs=True))

    def _tables_of(self, one: RunModel) -> _Tables:
        model, setup = read_model(one.module), self.run.setup
        tokenizer_size = None if one.tokenizer is None else len(one.tokenizer)
        # The policy may generate any id of its table. A reward model is given text.
        possible_ids = tokenizer_size if one.role is Role.REWARD else setup.model.input_size
        holds_every_id = model.input_size is None or (possible_ids is not None and possible_ids <= model.input_size)
        return _Tables(one, model, tokenizer_size, holds_every_id and one.reads_these_ids)

    def _could_overrun(self, tables: _Tables) -> bool:
        """Where it gets the policy's batches and has the policy's tables, the policy's checks cover it."""
        model, policy = tables.model, self.run.setup.model
        gets_same_ids = tables.owner.tokenizer is self.run.setup.live_tokenizer
        if gets_same_ids and (model.input_size, model.position_limit) == (policy.input_size, policy.position_limit):
            return False
        return model.input_size is not None or model.position_limit is not None

    def _before_forward(self, tables: _Tables, _: Any, args: Any, kwargs: Any) -> None:
        inputs = {"input_ids": args[0], **kwargs} if args else kwargs
        # No vote is possible inside a forward pass, and the device must not get to the lookup.
        self.run.judge.decide_alone(self.examine(lambda: self._read(tables, inputs)))

    def _read(self, tables: _Tables, inputs: dict[str, Any]) -> list[Facts]:
        ids, limit = inputs.get("input_ids"), tables.model.position_limit
        if not hasattr(ids, "is_floating_point") or ids is None or ids.is_floating_point():
            return []
        holds_every_row = limit is None or (ids.shape[-1] <= limit and inputs.get("position_ids") is None)
        if tables.holds_every_id and holds_every_row and self.run.is_in_later_pass:
            return []
        highest_id, longest = extent_of(inputs)
        is_online = self.run.task is Task.ONLINE
        facts = OtherInputFacts(
            task=self.run.task,
            origin=replace(tables.owner.origin, detail=f"a batch of step {self.run.step:,}"),
            role=tables.owner.role,
            model=tables.model,
            highest_id=highest_id,
            longest=longest,
            tokenizer_size=tables.tokenizer_size,
            length_setting="max_completion_length" if is_online else self.run.setup.truncation.setting,
        )
        return [facts]
