"""What is known of the training arguments."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainguard.core.facts.base import Facts


@dataclass(frozen=True, kw_only=True, eq=False)
class ArgumentFacts(Facts, when="setup"):
    """The arguments by name, and the names of those that differ from their defaults."""

    values: Mapping[str, Any]
    changed: frozenset[str]
    # 0 where the length of the run is not known.
    total_steps: int
    # Whether there is an eval set, and nothing but `eval_strategy` to have it evaluated.
    has_idle_eval_set: bool
