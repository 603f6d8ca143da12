"""Before step 1: the chat template, where the framework formats the rows with one of its own."""

from __future__ import annotations

from collections.abc import Iterable

from trainguard.adapters.frameworks import kind_of
from trainguard.adapters.trainer.templates import read_template
from trainguard.facts.base import Facts
from trainguard.facts.templates import TemplateFacts
from trainguard.runtime.watchers.base import Phase, Watcher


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
