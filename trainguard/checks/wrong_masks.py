"""Masks and labels: masks that train the wrong part of a row."""

from __future__ import annotations

import numpy as np

from trainguard.checks.support import crashes
from trainguard.checks.support.excerpts import row_excerpt
from trainguard.checks.support.needs import (
    LABELS,
    TOKENIZER,
)
from trainguard.checks.support.registry import NotApplicable, Problem, Skip, check
from trainguard.checks.support.wording import (
    LABELLED,
    NEARLY_ALL,
    info_if,
    of_all,
    quoted,
)
from trainguard.facts.base import Task
from trainguard.facts.rows import RowFacts
from trainguard.findings import Severity


@check(
    "mask-inverted",
    Severity.WARNING,
    explains=["stop-token-masked", "no-stop-token", "user-turns-trained", "answers-identical", "stop-token-truncated"],
    tasks=[Task.CAUSAL],
    needs=[LABELS],
)
def mask_inverted(rows: RowFacts) -> Problem | None:
    """The loss covers the prompt and skips the answer.

    A warning when 90% of the rows with targets train from their first token and mask the assistant's turns, or, with
    no chat template, mask at least two ordinary tokens at the end. Training a user simulator looks the same.
    """
    detail, learns = rows.detail, rows.counts.supervised > 0
    by_turns = (detail.answers_trained == 0) & (detail.questions_trained > 0)
    by_position = (detail.first_trained <= 1) & (detail.masked_tail >= 2)
    inverted = np.flatnonzero(learns & np.where(detail.answers > 0, by_turns, by_position))
    if len(inverted) < max(2, NEARLY_ALL * learns.sum()):
        return None
    return Problem(
        f"the prompt is trained and the answer is masked in {of_all(len(inverted), len(rows))}",
        "the mask is inverted: -100 marks what the loss ignores, and here it stands on the answer",
        "put -100 on the prompt and keep the answer's ids, or use trainguard.mask_responses(dataset, tokenizer)",
        rows=rows.numbers[inverted],
        excerpts=[row_excerpt(rows, inverted[0])],
    )


@check("user-turns-trained", Severity.WARNING, tasks=[Task.CAUSAL], needs=[LABELS, TOKENIZER])
def user_turns_trained(rows: RowFacts) -> Problem | None:
    """The first user turn is masked, but later ones are trained.

    That is what a wrong instruction marker does. A warning when it holds for half the chats with several user turns.
    Training on every turn is a choice, and gives no finding, even where the tokens of an image are masked. It is info
    where the later turns stand in a `completion` column, which asks for all of it to be trained.
    """
    if rows.tokenizer is None or rows.tokenizer.chat is None:
        raise NotApplicable
    detail = rows.detail
    masks_first_turn = (detail.first_question_trained == 0) & (detail.first_trained > 1)
    leaking = np.flatnonzero(masks_first_turn & (detail.questions_trained > 0))
    if not len(leaking):
        return None
    completion = rows.read_cells(int(leaking[0])).get("completion")
    is_asked_for = isinstance(completion, list) and len(completion) > 1
    is_common = 2 * len(leaking) >= (detail.questions > 1).sum()
    marker = quoted(rows.tokenizer.chat.instruction_marker)
    return Problem(
        f"later user turns are trained in {of_all(len(leaking), len(rows))}",
        f"masking does not resume after the first answer; this template's instruction marker is {marker}",
        f"set the instruction marker to {marker}, or use trainguard.mask_responses(dataset, tokenizer)",
        rows=rows.numbers[leaking],
        excerpts=[row_excerpt(rows, leaking[0])],
        severity=Severity.WARNING if is_common and not is_asked_for else Severity.INFO,
    )


@check(
    "ignore-value-wrong",
    Severity.ERROR,
    explains=["label-out-of-range", "labels-unrelated", "answer-not-attended", "padding-trained", "tags-not-aligned"],
    tasks=LABELLED,
    batches=True,
    eval_sets=True,
    crashes=crashes.BAD_TARGET,
    needs=[LABELS],
    assumes_library=True,
)
def ignore_value_wrong(rows: RowFacts) -> Problem | None:
    """Labels are masked with a negative value other than -100.

    The loss ignores only -100, and reads any other value as a class index. Under a custom loss, which may have its own
    ignore value, this is info unless the loss crashes.
    """
    if rows.counts.label_min.min(initial=0) >= 0:
        return None
    wrong = np.flatnonzero(rows.counts.label_min < 0)
    value = int(rows.counts.label_min[wrong[0]])
    if rows.model.is_multimodal and rows.counts.id_min[wrong[0]] == value:
        raise Skip("negative labels here are a multimodal model's placeholders")
    return Problem(
        f"labels hold the negative value {value} in {of_all(len(wrong), len(rows))}",
        f"the loss ignores only -100, and takes {value} for a class index: an IndexError, or a device-side assert",
        f"mask with -100 in place of {value}, as in "
        'dataset.map(lambda row: {"labels": [-100 if label < 0 else label for label in row["labels"]]})',
        rows=rows.numbers[wrong],
        severity=info_if(rows.model.custom_loss),
    )
