"""What is known of a dataset before any trainer tokenizes it, and of the flaws of its single rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum

import numpy as np

from trainguard.core.facts.base import Array, Facts

# ShareGPT's names for the roles, each with the name that chat templates use.
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}


@dataclass(frozen=True, eq=False)
class Column:
    """`kind` is "text", "messages", "number", "bool", "empty" (all None) or the type's own name."""

    kind: str
    null_rows: Array
    message_keys: tuple[str, ...] = ()
    # Rows with a message that has no role, or neither content nor a tool call.
    null_message_rows: Array = field(default_factory=lambda: np.zeros(0, int))


@dataclass(frozen=True, kw_only=True, eq=False)
class RawFacts(Facts, when="constructor check"):
    """Raw rows. `layouts` are the sets of columns that the trainer accepts, and `used` is the set it will read."""

    rows: int | None
    columns: Mapping[str, str]
    layouts: tuple[tuple[str, ...], ...]
    used: Mapping[str, Column] = field(default_factory=dict)
    is_tokenized: bool = False
    # What formatting_func gave back in place of text, and for which row.
    bad_formatting: tuple[str, int] | None = None
    has_formatting_func: bool = False
    has_chat_template: bool = True
    # Rows that could not be rendered, and the first few reasons.
    rejected_rows: tuple[int, ...] = ()
    rejection: str = ""
    is_file: bool = False
    read_cell: Callable[[int, str], str] = lambda row, column: ""


@dataclass(frozen=True, kw_only=True, eq=False)
class MarkerFacts(Facts, when="constructor check mask_responses"):
    """How often each marker was found while masking responses."""

    rows: int
    response_marker: str | None
    instruction_marker: str | None = None
    rows_with_response: int = 0
    rows_with_instruction: int = 0
    suggested_response: str | None = None
    suggested_instruction: str | None = None
    example: str = ""
    # The role that stands where the marker has "assistant", such as ShareGPT's "gpt".
    other_role: str = ""


@dataclass(frozen=True, kw_only=True, eq=False)
class FileFacts(Facts, when="check"):
    """Ways in which a data file had to be read with more care than `datasets` takes, each with its remedy."""

    quirks: tuple[tuple[str, str], ...]
    layout: str = ""
    # Why the trainer would refuse the rows as they are, or read them otherwise.
    conversions: tuple[str, ...] = ()
    # By row, why it could not be parsed. Only `clean` reads on past such a line.
    broken_lines: Mapping[int, str] = field(default_factory=dict)


class Flaw(Enum):
    """Each value is the code of the check that reports it. Of two flaws in one row, the first is its reason."""

    ROLE_SKIPPED = "turns-skipped"
    ROLE_UNKNOWN = "role-unknown"
    NO_ANSWER = "answer-missing"
    EMPTY = "content-empty"
    MARKUP = "chat-markup-in-text"


@dataclass(frozen=True, kw_only=True, eq=False)
class FlawFacts(Facts, when="constructor setup check"):
    """For each flaw, the rows that have it. Each has its detail: the role, the markup, or the column."""

    total: int
    flaws: Mapping[Flaw, Mapping[int, str]]
    # Those that hold messages.
    chat_columns: tuple[str, ...] = ()
    # False where the roles were read from the rendered text.
    has_messages: bool = True
    # Whether the trainer may have removed messages that it was given.
    may_lack_raw_rows: bool = False
    # Each role that is unknown or skipped, with its usual name if it has one.
    usual_roles: Mapping[str, str | None]
