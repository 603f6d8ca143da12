"""What is known of a framework's chat template, beside the one that the model came with."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from trainguard.facts.base import Facts


@dataclass(frozen=True, kw_only=True, eq=False)
class TemplateFacts(Facts):
    """One short chat, as the run formats it and as the tokenizer's own template does. `own_text` is "" with none."""

    setting: str
    chosen: str | None
    text: str
    own_text: str = ""
    # What the own template writes to open or end an answer, and the run does not.
    missing: tuple[str, ...] = ()
    # Whether the model stops where its own template ends a turn, as one that was tuned on it does.
    is_chat_model: bool = False
    # Tags of the run's format that the tokenizer spells out in pieces, and whether a tag is past the model's table.
    unknown_tags: tuple[str, ...] = ()
    overruns_table: bool = False
    # The framework's template that is nearest to the model's own, if one fits.
    read_fitting: Callable[[], str | None] = lambda: None
