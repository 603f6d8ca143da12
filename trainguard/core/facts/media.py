"""What is known of inputs that are no tokens, and of targets that are neither tokens nor one class a row."""

from dataclasses import dataclass

from trainguard.core.facts.base import Array, Facts
from trainguard.core.facts.media_plan import MediaPlan
from trainguard.core.facts.rows import Table


@dataclass(frozen=True, eq=False)
class Entries(Table):
    """`row` is the row of each entry: at first its place in a batch, later the user's number. -1 is for not known."""

    row: Array


@dataclass(frozen=True, eq=False)
class Signals(Entries):
    """One entry for each image or clip. Exact zeros are padding, and count for neither `low` nor `high`."""

    low: Array
    high: Array
    # The range within one channel, and the standard deviation over all.
    span: Array
    deviation: Array
    # The share of the values that the processor cannot give.
    outside: Array
    is_finite: Array
    digest: Array
    # Of a transcript, over the seconds of its clip; 0 where either is not known.
    letters_a_second: Array


@dataclass(frozen=True, eq=False)
class Values(Entries):
    """The targets of each row, such as its letters, its pixels' classes or its boxes' classes."""

    count: Array
    low: Array
    high: Array
    ignored: Array
    digest: Array


@dataclass(frozen=True, eq=False)
class Structure(Entries):
    """Of each row's `count` targets, those that are no part of a text."""

    count: Array
    placeholders: Array
    repeated_starts: Array
    blanks: Array
    unknown: Array


@dataclass(frozen=True, eq=False)
class Alignments(Entries):
    """The frames that each clip gives a CTC loss, and those that its transcript needs."""

    frames: Array
    needed: Array


@dataclass(frozen=True, eq=False)
class Placeholders(Entries):
    """One entry for each batch. `expected` is -1 where only the model can tell. `row` is one at fault, if any.

    That row was cut inside an image, or else `is_bare`: it has no image token, though it is too short to have been cut.
    """

    tokens: Array
    images: Array
    expected: Array
    width: Array
    # Stretches of image tokens. An image has one or more.
    runs: Array
    is_bare: Array


@dataclass(frozen=True, eq=False)
class Boxes(Entries):
    """Each box as center x, center y, width and height; and where its image's right and bottom edges are."""

    box: Array
    edges: Array


@dataclass(frozen=True, eq=False)
class Spans(Entries):
    start: Array
    end: Array
    width: Array
    # Whether it covers a special token or padding.
    is_on_structure: Array
    # Which of the row's two texts it starts in, or -1; and their lengths.
    text: Array
    first_length: Array
    second_length: Array


@dataclass(frozen=True, kw_only=True, eq=False)
class SignalFacts(Facts, when="setup first_rows batch eval_batch"):
    plan: MediaPlan
    entries: Signals


@dataclass(frozen=True, kw_only=True, eq=False)
class ValueFacts(Facts, when="setup first_rows batch eval_batch audit_batch"):
    plan: MediaPlan
    entries: Values
    # How a segmentation mask differs from one integer for each pixel, or "".
    wrong_form: str = ""


@dataclass(frozen=True, kw_only=True, eq=False)
class StructureFacts(Facts, when="setup first_rows batch eval_batch"):
    plan: MediaPlan
    entries: Structure
    collator: str = ""


@dataclass(frozen=True, kw_only=True, eq=False)
class AlignmentFacts(Facts, when="setup first_rows batch eval_batch audit_batch"):
    plan: MediaPlan
    entries: Alignments


@dataclass(frozen=True, kw_only=True, eq=False)
class PlaceholderFacts(Facts, when="setup first_rows batch eval_batch crash audit_batch"):
    plan: MediaPlan
    entries: Placeholders
    # Whether the model has just raised an exception on these.
    is_refused: bool = False
    # Those of the dataset's columns that hold images.
    image_columns: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True, eq=False)
class BoxFacts(Facts, when="setup first_rows batch eval_batch audit_batch"):
    plan: MediaPlan
    entries: Boxes


@dataclass(frozen=True, kw_only=True, eq=False)
class SpanFacts(Facts, when="setup first_rows batch eval_batch"):
    plan: MediaPlan
    entries: Spans
