"""Faults of single raw rows, which real data has a few of."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

from trainguard.facts.base import Facts

# ShareGPT's names for the roles, each with the name that chat templates use.
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}


class Flaw(Enum):
    """Each value is the code of the check that reports it. Of two flaws in one row, the first is its reason."""

    ROLE_SKIPPED = "turns-skipped"
    ROLE_UNKNOWN = "role-unknown"
    NO_ANSWER = "answer-missing"
    EMPTY = "content-empty"
    MARKUP = "chat-markup-in-text"


@dataclass(frozen=True, kw_only=True, eq=False)
class FlawFacts(Facts):
    """For each flaw, the rows that have it. Each has its detail: the role, the markup, or the column."""

    total: int
    flaws: Mapping[Flaw, Mapping[int, str]]
    # Those that hold messages.
    chat_columns: tuple[str, ...] = ()
    # False where the roles were read from the rendered text.
    has_messages: bool = True
    # Each role that is unknown or skipped, with its usual name if it has one.
    usual_roles: Mapping[str, str | None]
