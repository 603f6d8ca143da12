"""What a run trained, beside what a shipped model has in its place."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainguard.core.facts.base import Facts


def digest(value: object) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=8).hexdigest()


@dataclass(frozen=True)
class Probe:
    """What a tokenizer makes of fixed texts. Its tokens and its rendered chats are kept only as digests."""

    size: int
    # Of the tokens below `base_size`, and of each from there on.
    base_size: int
    vocabulary: str
    added: Mapping[str, str]
    ids: Sequence[int]
    # The tokens that it puts before and after a text.
    before: Sequence[int]
    after: Sequence[int]
    # For each kind of chat that its template renders.
    chats: Mapping[str, str]
    generation_prompt: str


@dataclass(frozen=True)
class Shared:
    """A text that all trained prompts share, as its length and its digest."""

    length: int
    digest: str

    def is_same(self, text: str) -> bool:
        return digest(text) == self.digest


@dataclass(frozen=True)
class TrainedFormat:
    """What the first rows of a run show of its prompts and answers."""

    # Whether they hold the markers of the chat template. None if the tokenizer has none that is understood.
    uses_template: bool | None = None
    instruction_marker: str = ""
    response_marker: str = ""
    closers: Sequence[str] = ()
    has_system_prompt: bool = False
    # The text before each question, and without a template also the last line before each answer.
    start: Shared | None = None
    end: Shared | None = None
    leading_bos: int | None = None
    # The special tokens that end the answers, by id.
    stop_tokens: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, eq=False)
class ShippedFileFacts(Facts, when="verify"):
    """Why a folder cannot be loaded, or ""."""

    damage: str


@dataclass(frozen=True, kw_only=True, eq=False)
class ShippedWeightFacts(Facts, when="verify"):
    """A sample of the shipped weights against the run's. The tuples name tensors."""

    is_folder: bool
    holds_adapter: bool
    trained_adapter: bool
    base: str
    step: int
    has_finished: bool
    compared: int
    trained: int
    # The projection of (shipped - start) on (end - start), and its standard error. None if nothing shows it.
    kept: float | None
    error: float
    # The same, as a multiple of what a right copy keeps after its rounding to `precision`.
    gain: float
    precision: str
    is_scaled: bool
    # The checkpoint that it matches better than the end; or whether it is the end of the run before this one.
    checkpoint: int | None
    best_step: int | None
    is_previous_run: bool = False
    # Trained, and still as they were at the start.
    untrained: tuple[str, ...]
    # Absent or of another shape; and unrelated to the run's.
    missing: tuple[str, ...]
    new: tuple[str, ...]
    is_new_trained: bool
    not_finite: tuple[str, ...]
    # Off by more than rounding: those that the run trained, and the others. `distance` is a share of their size.
    differing: tuple[str, ...]
    frozen_differing: tuple[str, ...]
    distance: float
    # Whether each differing tensor is under an unmerged adapter on the right base; or tied to an adapted one.
    is_adapter_off: bool
    is_tie_off: bool
    # Of a shipped adapter: the settings that differ, whether it is turned off, and those loaded beside it.
    adapter_changes: Mapping[str, tuple[Any, Any]]
    is_adapter_disabled: bool
    inactive_adapters: tuple[str, ...]
    # Why the update or the base could not be compared, or "".
    why_no_update: str
    why_no_base: str


@dataclass(frozen=True, kw_only=True, eq=False)
class ShippedConfigFacts(Facts, when="verify"):
    """Settings that differ, as the run's value and the shipped one. `shipped_names` is None if there is no config."""

    holds_adapter: bool
    differences: Mapping[str, tuple[Any, Any]]
    trained_names: Sequence[str]
    shipped_names: Sequence[str] | None


@dataclass(frozen=True, kw_only=True, eq=False)
class ShippedTokenizerFacts(Facts, when="verify"):
    """`shipped` is None if there is no tokenizer, and `why_missing` then says why."""

    trained: Probe
    shipped: Probe | None
    why_missing: str
    format: TrainedFormat
    is_of_base: bool
    generates: bool
    # The model's input is sound or an image, as Whisper's is.
    only_decodes: bool


@dataclass(frozen=True, kw_only=True, eq=False)
class ShippedProcessorFacts(Facts, when="verify"):
    """The image and audio settings that differ. None if the folder has none."""

    differences: Mapping[str, tuple[Any, Any]] | None
    is_of_base: bool


@dataclass(frozen=True, kw_only=True, eq=False)
class ShippedStopFacts(Facts, when="verify"):
    """The tokens that end the trained answers, and the ids that generate() stops on after a load."""

    trained: Mapping[int, str]
    stop_ids: Sequence[int]
    is_folder: bool
    holds_adapter: bool


@dataclass(frozen=True, kw_only=True, eq=False)
class ShippedModeFacts(Facts, when="verify"):
    """The modules of a loaded model that are in training mode, and act otherwise in it."""

    in_training: tuple[str, ...]


@dataclass(frozen=True, kw_only=True, eq=False)
class ShippedPromptFacts(Facts, when="verify"):
    """An app's prompt, without its BOS tokens. Their number is known only if it was given as token ids."""

    text: str
    leading_bos: int | None
    format: TrainedFormat
    has_template_markers: bool


@dataclass(frozen=True, kw_only=True, eq=False)
class ShippedAnswerFacts(Facts, when="verify"):
    """What greedy generation gave for one prompt."""

    tokens: int
    has_stopped: bool
