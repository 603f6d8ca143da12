"""Chats and texts: rows that do not put a question as the model will get it."""

from __future__ import annotations

import numpy as np

from trainguard.checks.support import crashes
from trainguard.checks.support.excerpts import row_excerpt, text_excerpt
from trainguard.checks.support.length_limit import with_higher_limit
from trainguard.checks.support.needs import LABELS, TOKENIZER
from trainguard.checks.support.registry import NotApplicable, Problem, check
from trainguard.checks.support.wording import (
    ENOUGH_ROWS,
    NEARLY_ALL,
    NEXT_TOKEN,
    listed,
    of_all,
    quoted,
    severity_by_share,
)
from trainguard.edits import Edit
from trainguard.facts.base import Array, Task
from trainguard.facts.raw import CutAnswerFacts
from trainguard.facts.rows import RowFacts
from trainguard.facts.templates import TemplateFacts
from trainguard.findings import Severity

_ROWS_READ = 8


@check(
    "template-of-another-model",
    Severity.WARNING,
    explains=[
        "token-id-out-of-range",
        "label-out-of-range",
        "lookup-out-of-range",
        "untrained-tokens-frozen",
        "end-of-turn-not-a-stop",
        "no-stop-token",
    ],
    crashes=crashes.BAD_TOKEN,
)
def template_of_another_model(facts: TemplateFacts) -> Problem | None:
    """The framework's `template` does not write the chat format that the model came with.

    Both render one short chat. They differ if the run's lacks a tag that opens the model's answers, or the one that
    ends them. A warning for a model that stops on its own template's end of turn, as a chat model does, and where the
    template writes control tags that the tokenizer does not have. An error if such a tag is past the embedding table.
    A base model may be taught any format, so there it is info.
    """
    if not facts.own_text:
        raise NotApplicable
    if not facts.missing:
        return None
    severity = Severity.WARNING if facts.is_chat_model or facts.unknown_tags else Severity.INFO
    cause = f"the model's own chat template writes {' and '.join(map(quoted, facts.missing))}, and this one does not"
    if facts.unknown_tags:
        cause += f"; the model has no token for its {listed(facts.unknown_tags)}"
    edit = Edit(facts.setting, facts.read_fitting())
    return Problem(
        f"{Edit(facts.setting, facts.chosen)} is not this model's chat format",
        cause,
        f"set {edit}" + ("" if edit.value else ", so that the format is read from the tokenizer"),
        excerpts=[text_excerpt("trained", facts.text, most=400), text_excerpt("its own", facts.own_text, most=400)],
        severity=Severity.ERROR if facts.overruns_table else severity,
        edits=[edit],
    )


@check(
    "prompts-truncated",
    Severity.WARNING,
    explains=[
        "stop-token-truncated",
        "no-stop-token",
        "rows-identical",
        "answers-identical",
        "eval-rows-in-train",
        "kto-contradictory-labels",
    ],
    tasks=[*NEXT_TOKEN, Task.REWARD],
    needs=[TOKENIZER],
)
def prompts_truncated(rows: RowFacts) -> Problem | None:
    """Truncation cuts the end off each prompt, so the answer follows an unfinished question.

    Where prompt and answer share one limit, a long prompt loses the end of its question and the header of the answer.
    Such a row ends at the limit and has targets, yet no answer header. With no limit on record, 90% of the rows must
    have one length and open a chat turn. A warning from half the rows; info below that.
    """
    chat = rows.tokenizer and rows.tokenizer.chat
    if not chat or not chat.response_ids or LABELS.why_not(rows):
        raise NotApplicable
    lengths, limit = rows.counts.length, rows.truncation.max_length
    is_set = rows.truncation.cuts_prompts and limit is not None
    if not is_set:
        limit = int(lengths.max(initial=0))
    detail = rows.detail
    has_no_header = (detail.answers == 0) & (detail.stops_trained <= 1) & (detail.first_trained > (0 if is_set else 1))
    found = np.flatnonzero((lengths == limit) & has_no_header)
    if not len(found) or not (is_set or _are_cut_chats(rows, found, chat.instruction_ids[:1])):
        return None
    at = f"{rows.truncation.setting}={limit}" if is_set else f"a limit of {limit:,} tokens"
    problem = Problem(
        f"the end of the prompt is cut off in {of_all(len(found), len(rows))}",
        f"truncation at {at} shortens the prompt to make room, so the answer follows an unfinished question",
        rows=rows.numbers[found],
        excerpts=[row_excerpt(rows, found[0])],
        severity=None if 2 * len(found) >= len(rows) else Severity.INFO,
    )
    return with_higher_limit(problem, rows, rows.read_full_lengths(found), limit, "these rows whole")


def _are_cut_chats(rows: RowFacts, found: Array, opener: tuple[int, ...]) -> bool:
    """Whether they are nearly all rows, open a chat turn in their masked prompt, and owe no length to padding."""
    assert rows.tokenizer is not None
    if len(found) < max(ENOUGH_ROWS, NEARLY_ALL * len(rows)) or not rows.tokenizer.special_ids.intersection(opener):
        return False
    for index in found[:_ROWS_READ]:
        ids = rows.fetch(int(index)).without_padding().ids.values
        if opener[0] not in ids[: rows.detail.first_trained[index]] or ids[-1] == ids[-2]:
            return False
    return True


def only_prompts_are_left(facts: CutAnswerFacts) -> Problem:
    """`answers-truncated-away` for a file whose prompts are trained too, so that the labels do not show it."""
    rows, low, high = facts.rows, int(facts.starts.min()), int(facts.starts.max())
    limit, severity = rows.truncation.max_length, severity_by_share(len(facts.cut), len(rows))
    problem = Problem(
        f"no answer is left in {of_all(len(facts.cut), len(rows))}, so only the prompt is trained there",
        f"the answers start at token {low:,}{f' to {high:,}' if high > low else ''}, past max_length={limit}",
        rows=rows.numbers[facts.cut],
        excerpts=[row_excerpt(rows, facts.cut[0])],
        severity=Severity.WARNING if rows.origin.is_eval and severity is Severity.ERROR else severity,
    )
    return with_higher_limit(problem, rows, rows.read_full_lengths(np.arange(len(rows))), limit, "every answer whole")
