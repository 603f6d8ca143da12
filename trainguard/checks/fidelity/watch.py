"""Before step 1, and after the scan: the rows as the user wrote them, and the framework's chat template."""

from __future__ import annotations

from collections.abc import Iterable

from trainguard.checks.fidelity.facts import FidelityFacts, TemplateFacts
from trainguard.checks.fidelity.read.rows import read_written_rows
from trainguard.checks.fidelity.read.templates import read_template
from trainguard.core.facts.base import Facts
from trainguard.core.facts.batches import LabeledFacts
from trainguard.core.facts.raw import FlawFacts
from trainguard.hf.frameworks import kind_of
from trainguard.runtime.watcher import Phase, Watcher


class WrittenRows(Watcher):
    phase = Phase.SETUP
    gives = (FidelityFacts, FlawFacts, LabeledFacts)
    # Many datasets hold only tokens, and the scan has said why if it could not read those.
    is_occasional = True

    def look(self) -> Iterable[Facts]:
        split = self.run.train_split
        return [] if split is None else read_written_rows(self.run.setup, split, self.run.setup_facts)


class ChatTemplate(Watcher):
    phase = Phase.SETUP
    gives = (TemplateFacts,)
    why_missing = "the framework's template was not found"

    def applies(self) -> bool:
        return kind_of(self.run.trainer).read_templates is not None

    def look(self) -> Iterable[Facts]:
        read = kind_of(self.run.trainer).read_templates
        if read and (templates := read(self.run.trainer)):
            yield read_template(templates, self.run.setup)
