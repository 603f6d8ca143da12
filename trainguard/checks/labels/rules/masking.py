"""Rows that give the loss nothing to learn from, and masks that train the wrong part of a row."""

import re
from dataclasses import replace
from functools import partial
from statistics import mode

import numpy as np

from trainguard.core import crashes
from trainguard.core.excerpts import row_excerpt, row_text
from trainguard.core.facts.base import IGNORE_INDEX, Array, Scope, Task
from trainguard.core.facts.rows import DroppedFacts, RowFacts
from trainguard.core.limits import is_in_force, with_higher_limit
from trainguard.core.needs import LABELS, TOKENIZER, need
from trainguard.core.registry import NotApplicable, Problem, Skip, check
from trainguard.core.wording import (
    ENOUGH_ROWS,
    LABELLED,
    NEARLY_ALL,
    NEXT_TOKEN,
    info_if,
    of_all,
    of_rows,
    quoted,
    severity_by_share,
    severity_in,
)
from trainguard.findings import Edit, Severity

_SYMPTOMS = [
    "no-supervised-tokens",
    "no-learning-signal",
    "no-steps",
    "zero-loss-denominator",
    "pairs-identical",
    "metric-not-finite",
]
_PLAIN_MARKER = re.compile(r"(?:#+ ?)?(?:Response|Answer|Assistant|Output|Completion):|\[/INST\]", re.IGNORECASE)
_TOKENS_BEFORE_ANSWER = 10
_ROWS_READ = 8
# Each of these checks names one cause of the rows that `_masked` finds.
_masked_rows_check = partial(check, severity=Severity.ERROR, eval_sets=True, needs=[LABELS])


def _masked(rows: RowFacts) -> Array | None:
    """Positions of the rows with no target, where there is something to say about them."""
    supervised = rows.counts.supervised
    # One masked row in a batch does no harm, and random masking leaves some short rows empty.
    only_all = rows.origin.scope.is_batch or rows.task is Task.MASKED
    return None if supervised.all() or (only_all and supervised.any()) else np.flatnonzero(supervised == 0)


def _severity(rows: RowFacts, masked: int) -> Severity:
    scope = rows.origin.scope
    if scope in (Scope.SCANNED_BATCH, Scope.UNSCANNED_BATCH):
        return Severity.INFO
    if rows.task is Task.MASKED and (scope.is_batch or masked < 4 * ENOUGH_ROWS):
        return Severity.INFO
    severity = severity_in(rows.origin, masked, len(rows))
    # Blank lines are usual in plain text that is split by line.
    if severity is Severity.WARNING and (rows.counts.length[~rows.has_answer] <= 1).all():
        return Severity.INFO
    return Severity.WARNING if rows.origin.is_eval and severity is Severity.ERROR else severity


def _is_raw_text(rows: RowFacts) -> bool:
    """Whether no code of the user's made the labels. A file that is tokenized already keeps its attention mask."""
    return rows.origin.is_raw_data and "attention_mask" not in rows.read_cells(0)


def _lack_an_answer(rows: RowFacts, masked: Array) -> bool:
    """Whether these are chats with no assistant turn."""
    return bool(rows.detail.questions[masked].all() and not rows.detail.answers[masked].any())


def _marker_at_the_end(rows: RowFacts, masked: Array) -> str:
    """The answer marker that most of these rows end with, apart from special tokens and spaces, or ""."""
    if (tokenizer := rows.tokenizer) is None or rows.task is not Task.CAUSAL:
        return ""
    known = [rows.collator.response_marker, tokenizer.chat.response_marker if tokenizer.chat else ""]
    endings = []
    for index in masked[:_ROWS_READ].tolist():
        text = row_text(rows, index)
        markers = [marker.strip() for marker in (*known, *_PLAIN_MARKER.findall(text)) if marker.strip()]
        marker = max((marker for marker in markers if marker in text), key=text.rfind, default="")
        rest = text.rpartition(marker)[2] if marker else text
        for token in tokenizer.special_ids.intersection(rows.fetch(index).ids.values.tolist()):
            rest = rest.replace(tokenizer.decode([token]), "")
        endings.append("" if rest.strip() else marker)
    return mode(endings)


def _problem(rows: RowFacts, masked: Array, cause: str, fix: str, evidence: str = "") -> Problem:
    if len(masked) < len(rows):
        message = f"no token to learn from in {of_rows(len(masked), rows)}"
    elif rows.origin.scope.is_batch:
        message = "a batch has no token to learn from"
    else:
        message = "no row has a token to " + ("score, so eval_loss is NaN" if rows.origin.is_eval else "learn from")
    is_long = rows.counts.length[masked[0]] > 4 * _TOKENS_BEFORE_ANSWER
    answer_start = int(rows.detail.answer_start[masked[0]]) if is_long else 0
    labels = "every answer token is gone" if rows.task in (Task.KTO, Task.PAIRS) else "every label is masked (-100)"
    if _is_raw_text(rows):
        labels = "no token would be trained"
    return Problem(
        message,
        cause,
        fix,
        evidence=evidence or f"{labels} in {of_rows(len(masked), rows)}",
        rows=rows.numbers[masked] if len(masked) < len(rows) or rows.origin.scope.is_batch else rows.numbers[:0],
        excerpts=[row_excerpt(rows, masked[0], start=max(0, answer_start - _TOKENS_BEFORE_ANSWER))],
        severity=_severity(rows, len(masked)),
    )


@_masked_rows_check(
    "no-supervised-tokens", explains=_SYMPTOMS[1:], tasks=LABELLED, batches=True, crashes=crashes.EMPTY_LOSS
)
def no_supervised_tokens(rows: RowFacts) -> Problem | None:
    """Rows have no label that reaches the loss.

    Labels are counted after the collator and the causal shift, which drops position 0. With none, Trainer logs a loss
    of 0 and a fused loss divides by zero.

    - An error if every row is so. A warning from 10% of the rows and at least 4, since real data has a few empty rows
      and they do no harm; info below that, and for blank lines.
    - An eval set gives at most a warning.
    - One empty batch is info, and becomes the error if the loss then crashes.
    - A stream may be sorted, so there it is a warning from 32 rows. It is an error when none of the first 256 has a
      target, or none in a whole shorter run.
    - Masked LM, which picks its targets at random, is judged only when 32 rows or more have none at all.
    """
    if (masked := _masked(rows)) is None:
        return None
    if _is_raw_text(rows) or _lack_an_answer(rows, masked):
        fix = "add their answers, or leave these rows out: `trainguard clean` does that, and lists them"
        return _problem(rows, masked, "these rows have no answer", fix)
    if marker := _marker_at_the_end(rows, masked):
        cause = f"these rows have no answer: nothing follows the marker {quoted(marker)}"
        fix = "put each answer into the text after the marker; for chats, render it too, with no add_generation_prompt"
        return _problem(rows, masked, cause, fix)
    labels = rows.fetch(int(masked[0])).labels
    if labels is not None and len(labels.values) and labels.values[0] != IGNORE_INDEX:
        cause = "the only label is at position 0, which the causal shift drops: nothing comes before it to predict it"
        return _problem(rows, masked, cause, "give these rows a label after position 0, or filter them out")
    if not rows.counts.length[masked].any():
        return _problem(rows, masked, "these rows have no tokens at all", "filter out empty texts before tokenizing")
    if rows.task is Task.MASKED and "ForLanguageModeling" in rows.collator.name:
        if _severity(rows, len(masked)) is Severity.INFO:
            cause = f"{rows.collator.name} picks its targets at random, and few or short rows may get none"
            return _problem(rows, masked, cause, "use larger batches or longer rows, or raise mlm_probability")
        cause = f"{rows.collator.name} picks no token: mlm_probability is 0, or every token counts as special"
        return _problem(rows, masked, cause, "set mlm_probability=0.15, and check the rows' special_tokens_mask")
    fix = "keep each answer's token ids in labels, and put -100 only on the prompt and the padding"
    if chat := rows.tokenizer and rows.task is Task.CAUSAL and rows.tokenizer.chat:
        fix += f"; this chat template starts an answer with {quoted(chat.response_marker)}"
    return _problem(rows, masked, "the code that builds the labels left no target in these rows", fix)


@_masked_rows_check(
    "response-marker-not-found",
    explains=_SYMPTOMS,
    tasks=[Task.CAUSAL],
    batches=True,
    crashes=crashes.EMPTY_LOSS,
    needs=[LABELS, TOKENIZER],
)
def response_marker_not_found(rows: RowFacts) -> Problem | None:
    """Rows hold an answer, yet all of it is masked: the masking step did not find its marker.

    Response-only masking looks for a marker and masks the whole row when it finds none. The marker may come from
    another model's template, or merge with its neighbor into other tokens than it has alone. Severity is as for
    `no-supervised-tokens`.
    """
    if (masked := _masked(rows)) is None:
        return None
    if _marker_at_the_end(rows, masked) or (_lack_an_answer(rows, masked) and not rows.collator.response_marker):
        return None
    assert rows.tokenizer is not None
    tokenizer, given, first = rows.tokenizer, rows.collator.response_marker, int(masked[0])
    text, row = row_text(rows, first), rows.fetch(first)
    if row.labels is not None and (row.labels.values != IGNORE_INDEX).any():
        return None
    if tokenizer.chat and rows.detail.answers[first]:
        marker, source = tokenizer.chat.response_marker, "this chat template starts an answer with"
    elif found := _PLAIN_MARKER.findall(text):
        marker, source = found[-1], "the text starts an answer with"
    elif given:
        cause = f"{rows.collator.name} looks for {quoted(given)}, which it does not find in these rows"
        return _problem(rows, masked, cause, "set response_template to the text that stands before each answer")
    else:
        return None
    if _is_raw_text(rows):
        cause = f"the response marker is not in these rows, where {source} {quoted(marker)}"
        return _problem(rows, masked, cause, "start the answer of every row with the same marker")
    sought = given if given and given in text else marker
    if not _contains(row.ids.values, tokenizer.encode(sought)):
        cause = f"the marker {quoted(sought)} has other tokens in context than alone, so a search for its ids misses it"
    elif given:
        cause = f"{rows.collator.name} looks for the marker {quoted(given)}, but {source} {quoted(marker)}"
    else:
        cause = f"the answers are there, so the masking step probably sought another marker; {source} {quoted(marker)}"
        if rows.detail.answers[first] and tokenizer.chat and not tokenizer.chat.has_generation_tags:
            cause += ". Or it used an assistant mask, which is empty because the template has no {% generation %} tags"
    fix = (
        f"mask with trainguard.mask_responses(dataset, tokenizer, response_marker={quoted(marker)}), which matches text"
    )
    if given or (rows.stored is not None and not rows.stored.has_labels):
        fix += ", and keep those labels with data_collator=DataCollatorForSeq2Seq(tokenizer)"
    return _problem(rows, masked, cause, fix)


def _contains(ids: Array, run: list[int]) -> bool:
    return 0 < len(run) <= len(ids) and bool(
        (np.lib.stride_tricks.sliding_window_view(ids, len(run)) == run).all(1).any()
    )


@_masked_rows_check(
    "answers-truncated-away",
    explains=[
        *_SYMPTOMS,
        "response-marker-not-found",
        "assistant-mask-empty",
        "collator-masks-everything",
        "rows-identical",
        "stop-token-truncated",
        "pairs-identical-after-truncation",
        "eval-rows-in-train",
    ],
    tasks=NEXT_TOKEN,
    batches=True,
    crashes=crashes.EMPTY_LOSS,
)
def answers_truncated_away(rows: RowFacts) -> Problem | None:
    """Truncation removed every token that the loss would learn from.

    Prompts are masked and answers come last, so a short limit keeps only masked tokens. It is the cause when 90% of the
    masked rows end at the limit, whoever applied it. Severity is as for `no-supervised-tokens`.

    In a data file whose prompts are trained too, it is the rows whose first answer starts past the limit.
    """
    limit = rows.truncation.max_length
    if rows.answer_starts is not None and limit:
        return _only_prompts_are_left(rows, rows.answer_starts, limit)
    if (masked := _masked(rows)) is None:
        return None
    reach_it = limit is not None and (rows.counts.length[masked] >= limit).mean() >= NEARLY_ALL
    is_set = reach_it and is_in_force(rows.truncation, int(rows.counts.length[masked].max()))
    if not is_set and (limit := _unrecorded_limit(rows, masked)) is None:
        return None
    if _answers_are_there(rows, masked):
        return None
    full = rows.read_full_lengths(masked)
    cause = "the answers start past the limit"
    if full and full.answers_start:
        cause = f"{_answers_start_at(*full.answers_start)}, past the limit"
    at = f"{rows.truncation.setting}={limit}" if is_set else f"token {limit:,}, where they were truncated"
    evidence = f"{of_rows(len(masked), rows)} end at {at}, inside the masked prompt"
    of_every_row = rows.read_full_lengths(np.arange(len(rows)))
    problem = _problem(rows, masked, cause, "", evidence)
    return with_higher_limit(problem, rows, of_every_row, limit, "every answer whole")


def _answers_start_at(low: int, high: int) -> str:
    return f"the answers start at token {low:,}" + (f" to {high:,}" if high > low else "")


def _only_prompts_are_left(rows: RowFacts, starts: Array, limit: int) -> Problem | None:
    if not len(cut := np.flatnonzero(starts >= limit)):
        return None
    problem = Problem(
        f"no answer is left in {of_rows(len(cut), rows)}, so only the prompt is trained there",
        f"{_answers_start_at(starts[cut].min(), starts[cut].max())}, past max_length={limit}",
        rows=rows.numbers[cut],
        excerpts=[row_excerpt(rows, cut[0])],
        severity=_severity(rows, len(cut)),
    )
    return with_higher_limit(problem, rows, rows.read_full_lengths(np.arange(len(rows))), limit, "every answer whole")


def _unrecorded_limit(rows: RowFacts, masked: Array) -> int | None:
    """The length at which the user's own code cut these rows, if it did."""
    limit, first = int(rows.counts.length.max()), int(masked[0])
    if not limit or (rows.counts.length[masked] == limit).mean() < NEARLY_ALL:
        return None
    if (len(masked) < 2 and len(rows) < ENOUGH_ROWS) or _marker_at_the_end(rows, masked):
        return None
    ending = rows.fetch(first).without_padding().ids.values[-2:].tolist()
    ends_in_prompt = rows.detail.questions[first] > rows.detail.answers[first]
    # Some tokenizers add EOS after they truncate, so a round length counts as a cut even then.
    is_whole = rows.stop_ids.intersection(ending) and not ends_in_prompt and limit % 32
    return None if is_whole else limit


def _answers_are_there(rows: RowFacts, masked: Array) -> bool:
    """Whether the masked rows show the start of their answer, so that the limit is not what masked them."""
    detail, first = rows.detail, int(masked[0])
    if rows.task is not Task.CAUSAL or "prompt" in rows.read_cells(first):
        return False
    if detail.questions[first] or detail.answers[first]:
        shows = (detail.answers > 0) & (detail.answer_end > detail.answer_start + 1)
        return bool(shows[masked].mean() >= NEARLY_ALL and not rows.counts.supervised.any())
    return len(parts := _PLAIN_MARKER.split(row_text(rows, first))) == 2 and len(parts[1]) > 8


@_masked_rows_check(
    "assistant-mask-empty",
    explains=[*_SYMPTOMS, "response-marker-not-found", "collator-masks-everything"],
    tasks=[Task.CAUSAL],
)
def assistant_mask_empty(rows: RowFacts) -> Problem | None:
    """The labels come from an assistant mask that marks no token.

    `return_assistant_tokens_mask=True` gives all zeros when the chat template has no `{% generation %}` tags.
    Severity is as for `no-supervised-tokens`.
    """
    if (masked := _masked(rows)) is None:
        return None
    cells = rows.read_cells(int(masked[0]))
    column = next((name for name in ("assistant_masks", "assistant_mask") if name in cells), None)
    if column is None or np.any(cells[column]):
        return None
    if _marker_at_the_end(rows, masked):
        return None
    chat = rows.tokenizer and rows.tokenizer.chat
    if chat and not rows.detail.answers[masked[0]]:
        return _problem(rows, masked, f"{column} is all zeros: these chats have no assistant turn", "filter them out")
    cause = f"{column} is all zeros, because the chat template has no {{% generation %}} tags"
    if not chat or chat.has_generation_tags:
        cause = f"{column} is all zeros: the template that made it had no {{% generation %}} tags around these answers"
    fix = "use a template with generation tags, or trainguard.mask_responses(dataset, tokenizer), which needs none"
    return _problem(rows, masked, cause, fix)


@_masked_rows_check("collator-masks-everything", explains=[*_SYMPTOMS, "response-marker-not-found"], tasks=LABELLED)
def collator_masks_everything(rows: RowFacts) -> Problem | None:
    """The dataset has labels, and the collator masks them all.

    Severity is as for `no-supervised-tokens`.
    """
    if (masked := _masked(rows)) is None or rows.collator.response_marker:
        return None
    stored = rows.stored
    if stored is None or not stored.has_labels or len(stored) != len(rows):
        return None
    before = stored.counts.supervised[masked]
    if (before > 0).mean() < NEARLY_ALL or (stored.counts.supervised >= stored.counts.length - 1).all():
        return None
    return _problem(
        rows,
        masked,
        f"these rows have {int(before.sum()):,} labels in the dataset, "
        f"and the collator {rows.collator.name} masks them",
        "use a collator that keeps the dataset's labels, such as DataCollatorForSeq2Seq(tokenizer)",
    )


_COUNTED = need(
    "a record of the dropped rows",
    lambda facts: facts.is_counted or not facts.given,
    "this trainer keeps no record of rows that it drops; a guarded trainer and `trainguard run` count them",
)


@check(
    "rows-dropped",
    Severity.ERROR,
    explains=["no-steps", "dataset-empty", "too-few-prompts"],
    needs=[_COUNTED],
    eval_sets=True,
)
def rows_dropped(facts: DroppedFacts) -> Problem | None:
    """The trainer dropped rows while it prepared the data, and did not say how many.

    TRL drops the rows that `max_length` leaves with no answer, and RewardTrainer drops every pair that is longer.
    An error for every row; a warning from 10% and at least 4; info below that.
    """
    if facts.is_counted and not facts.dropped:
        return None
    problem = Problem(
        f"the trainer dropped {of_all(facts.dropped, facts.given) if facts.is_counted else 'every row'}",
        "these rows have no label to learn from, although they fit the length limit",
        "give them labels, for example with trainguard.mask_responses(dataset, tokenizer)",
        evidence=f"{facts.given - facts.dropped:,} are left",
        rows=facts.numbers if facts.dropped < facts.given else (),
        severity=severity_by_share(facts.dropped, facts.given) if facts.is_counted else Severity.ERROR,
    )
    if facts.origin.is_eval and problem.severity is Severity.ERROR:
        problem = replace(problem, severity=Severity.WARNING)
    if facts.truncation.packing:
        edit = Edit("packing", False)
        cause = "the packed rows do not hold them: they have no answer within max_length, or packing has lost them"
        return replace(problem, cause=cause, fix=f"raise max_length, or set {edit}", edits=[edit])
    if not facts.too_long:
        return problem
    rule = "they are longer than" if facts.task is Task.REWARD else "truncation leaves them no answer at"
    limit = facts.cut_at or facts.truncation.max_length
    at = f"{facts.truncation.setting}={limit}" if limit == facts.truncation.max_length else f"{limit:,} tokens"
    problem = replace(problem, cause=f"{rule} {at}")
    return with_higher_limit(problem, facts, facts.read_full_lengths(), limit, "them all")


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
    detail, has_targets = rows.detail, rows.counts.supervised > 0
    by_turns = (detail.answers_trained == 0) & (detail.questions_trained > 0)
    by_position = (detail.first_trained <= 1) & (detail.masked_tail >= 2)
    inverted = np.flatnonzero(has_targets & np.where(detail.answers > 0, by_turns, by_position))
    if len(inverted) < max(2, NEARLY_ALL * has_targets.sum()):
        return None
    return Problem(
        f"the prompt is trained and the answer is masked in {of_rows(len(inverted), rows)}",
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
        f"later user turns are trained in {of_rows(len(leaking), rows)}",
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
        f"labels hold the negative value {value} in {of_rows(len(wrong), rows)}",
        f"the loss ignores only -100, and takes {value} for a class index: an IndexError, or a device-side assert",
        f"mask with -100 in place of {value}, as in "
        'dataset.map(lambda row: {"labels": [-100 if label < 0 else label for label in row["labels"]]})',
        rows=rows.numbers[wrong],
        severity=info_if(rows.model.custom_loss),
    )
