"""Before step 1: each model of the run beside the checkpoint that it names."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from trainguard.adapters.model.architecture import read_model
from trainguard.adapters.model.checkpoint_files import checkpoint_folder
from trainguard.adapters.model.parts import base_model
from trainguard.adapters.model.provenance import Provenance, pretrained_parts, read_saved_adapters
from trainguard.adapters.trainer.other_models import RunModel, other_models, policy_of
from trainguard.facts.base import Facts, Unavailable
from trainguard.facts.checkpoints import CheckpointVocabularyFacts, LoadedWeightFacts, Role
from trainguard.runtime.watchers.base import Phase, Watcher


class Checkpoints(Watcher):
    phase = Phase.SETUP
    gives = (LoadedWeightFacts, CheckpointVocabularyFacts)
    # A model that names no checkpoint has none to agree with.
    is_occasional = True

    def look(self) -> Iterable[Facts]:
        trainer = self.run.trainer
        models = other_models(trainer)
        # After a resume the policy's weights come from the run's own checkpoint.
        if not trainer.state.global_step:
            models.insert(0, policy_of(trainer))
        for one in models:
            for facts in self._read(one):
                yield replace(facts, task=self.run.task, origin=one.origin)

    def _read(self, one: RunModel) -> Iterator[Facts]:
        if adapters := read_saved_adapters(one.module, one.role):
            yield adapters
        parts = pretrained_parts(one.module)
        if len(parts) > 1:  # which of them the tokenizer feeds is not known
            one = replace(one, tokenizer=None)
        for part in parts:
            with ExitStack() as files:
                yield from self._compare(one, part, files)

    def _compare(self, one: RunModel, part: Any, files: ExitStack) -> Iterator[Facts]:
        if (folder := checkpoint_folder(part)) is None:
            yield Unavailable(kinds=self.gives, reason=f"the checkpoint of {one.role.value} is not on this machine")
            return
        provenance = Provenance(part, folder, one.role, files)
        if provenance.is_comparable:
            yield provenance.weights(is_a_part=part is not base_model(one.module))
        else:
            reason = f"the weights of {one.role.value} are sharded, or its checkpoint has none that can be read"
            yield Unavailable(kinds=(LoadedWeightFacts,), reason=reason)
        if one.tokenizer is None or read_model(part).input_size is None:
            return
        vocabulary = provenance.vocabulary(one.tokenizer, reads_these_ids=one.reads_these_ids)
        if vocabulary is not None and one.role is Role.POLICY:
            self.run.has_new_embeddings = vocabulary.new_table is not None
        yield vocabulary or Unavailable(
            kinds=(CheckpointVocabularyFacts,), reason=f"the checkpoint of {one.role.value} has no vocabulary file"
        )
