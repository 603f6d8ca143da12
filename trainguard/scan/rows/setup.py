"""What stays the same for every row of a run."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from trainguard.core.facts.base import Facts, Task
from trainguard.core.facts.batches import TargetFacts
from trainguard.core.facts.media_plan import Head
from trainguard.core.facts.model import ModelFacts, TokenizerFacts
from trainguard.core.facts.preference import KtoClassFacts, PairFacts
from trainguard.core.facts.rows import RowFacts, Truncation
from trainguard.hf.protocols import Tokenizer
from trainguard.scan.media.batch import promised_kinds, read_media
from trainguard.scan.rows.batch import Collated, read_batch
from trainguard.scan.rows.scanner import Scanner


@dataclass(frozen=True, eq=False)
class Setup:
    """The objective, the model, the tokenizer and the length limit under which rows are read."""

    task: Task
    model: ModelFacts
    tokenizer: TokenizerFacts | None = None
    # The tokenizer object, to tokenize text again when a length has to be explained.
    live_tokenizer: Tokenizer | None = None
    truncation: Truncation = field(default_factory=Truncation)
    text_field: str = "text"
    kto_weights: tuple[float, float] = (1.0, 1.0)
    kto_needs_bool: bool = False
    # Whether each column of a row is a text that is encoded by itself, as for an embedding model.
    has_text_columns: bool = False

    def read_batch(self, batch: Any, *, with_signals: bool = True) -> Collated:
        """Without signals, the values of images and sound are not measured."""
        plan = self.model.media
        media = (
            partial(read_media, plan=plan, tokenizer=self.tokenizer, with_signals=with_signals)
            if plan.is_needed
            else None
        )
        return read_batch(batch, self.task, self.truncation, has_text_columns=self.has_text_columns, read_media=media)

    @cached_property
    def scanner(self) -> Scanner:
        return Scanner(self.task, self.model, self.tokenizer)

    @property
    def data_kinds(self) -> tuple[type[Facts], ...]:
        """The facts that rows give under this objective. An online trainer's rows are only prompts."""
        return () if self.task is Task.ONLINE else (*self._token_kinds, *promised_kinds(self.model.media))

    @property
    def _token_kinds(self) -> tuple[type[Facts], ...]:
        if self.model.media.head in (Head.TRANSCRIPT, Head.MASK, Head.OBJECTS):
            return ()
        if self.task is Task.CLASSES:
            reads_no_tokens = self.model.is_multimodal and self.model.input_size is None
            return (TargetFacts,) if reads_no_tokens else (RowFacts, TargetFacts)
        if self.task is Task.KTO:
            return (RowFacts, TargetFacts, KtoClassFacts)
        if self.task in (Task.PAIRS, Task.REWARD):
            return (RowFacts, PairFacts)
        return (RowFacts,)
