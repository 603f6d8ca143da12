"""What happened when evaluating and saving were tried before step 1."""

from __future__ import annotations

from dataclasses import dataclass

from trainguard.facts.base import Facts


@dataclass(frozen=True)
class Failure:
    """An exception, and the line that is most likely to be the user's."""

    error_type: str
    text: str
    place: str
    # Why the same code may succeed later in the run, or "".
    doubt: str = ""


@dataclass(frozen=True, kw_only=True, eq=False)
class RehearsedEvaluationFacts(Facts):
    failure: Failure | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class RehearsedSaveFacts(Facts):
    failure: Failure | None = None
    # Whether the files were written, so that the failure is in reading them back.
    is_written: bool = False
