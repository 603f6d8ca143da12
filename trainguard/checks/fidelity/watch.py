"""Before step 1, and after the scan: the rows as the user wrote them, and the framework's chat template."""

from collections.abc import Iterable

from trainguard.checks.fidelity.facts import FidelityFacts, TemplateFacts
from trainguard.checks.fidelity.read.rows import TASKS_WITH_TEXT, read_written_rows
from trainguard.checks.fidelity.read.templates import read_template
from trainguard.core.facts.base import Facts, Origin, Unavailable
from trainguard.core.facts.batches import LabeledFacts
from trainguard.core.facts.raw import FlawFacts
from trainguard.hf.frameworks import kind_of
from trainguard.runtime.watcher import Phase, Watcher
from trainguard.scan.splits import TRAIN


class WrittenRows(Watcher):
    phase = Phase.SETUP
    gives = (FidelityFacts, FlawFacts, LabeledFacts)
    # Many datasets hold no text.
    is_occasional = True

    def look(self) -> Iterable[Facts]:
        run = self.run
        found = read_written_rows(run.trainer, run.setup, run.train_split, run.setup_facts) if run.train_split else []
        if found or not run.unscanned_because or run.task not in TASKS_WITH_TEXT:
            return found
        kinds = (FidelityFacts, FlawFacts)
        return [Unavailable(task=run.task, origin=Origin(TRAIN), kinds=kinds, reason=run.unscanned_because)]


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
