"""Model and tokenizer: ids and lengths that do not fit the model's tables."""

from __future__ import annotations

import numpy as np

from trainguard.checks.support import crashes
from trainguard.checks.support.excerpts import token_name
from trainguard.checks.support.length_limit import where_it_goes
from trainguard.checks.support.needs import (
    LABELS,
    TOKEN_TABLE,
    TOKENIZER,
)
from trainguard.checks.support.registry import NotApplicable, Problem, Skip, check
from trainguard.checks.support.wording import LABELLED, counted, info_if, listed, of_all
from trainguard.edits import Edit
from trainguard.facts.base import Task
from trainguard.facts.batches import LookupFacts
from trainguard.facts.model import ModelFacts, TokenizerFacts
from trainguard.facts.rows import RowFacts
from trainguard.findings import Severity
from trainguard.privacy import private

_ROWS_READ = 32


def past_the_table(token: int, size: int, tokenizer: TokenizerFacts | None) -> tuple[str, str]:
    """The cause and the fix for an id that a table of this size does not hold."""
    if token < 0:
        return "a negative value, such as the -100 of labels, was put in input_ids", "pad input_ids with the pad token"
    if tokenizer is None:
        return (
            "tokens were added without a resize, or the tokenizer is another model's",
            f"use the model's own tokenizer, or call model.resize_token_embeddings({token + 1}) or more",
        )
    if token >= tokenizer.size:
        return (
            f"the tokenizer's vocabulary has only {tokenizer.size:,} tokens too, so these ids come from another",
            "tokenise the data again with this model's tokenizer",
        )
    if tokenizer.base_size > size:
        return (
            f"the tokenizer is another model's: its vocabulary has {tokenizer.base_size:,} tokens, "
            f"and the model's {size:,}",
            "load the tokenizer from the same checkpoint as the model",
        )
    role = "the pad token " if token == tokenizer.pad_id else ""
    return (
        f"{role}{token_name(tokenizer, token)} was added to the tokenizer, and the model was not resized",
        f"call model.resize_token_embeddings({tokenizer.size}), which is len(tokenizer), before building the trainer",
    )


def size_of_input_table(model: ModelFacts) -> int:
    """For a check that needs `TOKEN_TABLE`."""
    assert model.input_size is not None
    return model.input_size


@check(
    "token-id-out-of-range",
    Severity.ERROR,
    explains=[
        "label-out-of-range",
        "tokenizer-mismatch",
        "ignore-value-wrong",
        "prompt-id-out-of-range",
        "end-of-turn-not-a-stop",
        "lookup-out-of-range",
    ],
    batches=True,
    eval_sets=True,
    crashes=crashes.BAD_TOKEN,
    needs=[TOKEN_TABLE],
)
def token_id_out_of_range(rows: RowFacts) -> Problem | None:
    """A token id has no row in the embedding table.

    On CUDA that is a device-side assert, after which the process is unusable. Padding that only the collator adds
    counts too. A multimodal model's image and audio placeholders are exempt. Where the user's own code stands between
    the batch and the table, this is info until the lookup itself confirms it.
    """
    size, counts = size_of_input_table(rows.model), rows.counts
    if counts.id_max.max(initial=0) < size and (rows.model.is_multimodal or counts.id_min.min(initial=0) >= 0):
        return None
    too_high = (counts.id_max >= size) & ~np.isin(counts.id_max, list(rows.model.placeholder_ids))
    found = np.flatnonzero(too_high | ((counts.id_min < 0) & (not rows.model.is_multimodal)))
    if not len(found):
        return None
    token = int(counts.id_max[too_high].max() if too_high.any() else counts.id_min.min())
    return Problem(
        f"token id {token} is outside the embedding table of {size:,} rows",
        *past_the_table(token, size, rows.tokenizer),
        evidence=f"such ids are in {of_all(len(found), len(rows))}",
        rows=rows.numbers[found],
        severity=info_if(rows.model.custom_inputs),
    )


@check(
    "label-out-of-range",
    Severity.ERROR,
    explains=["labels-unrelated"],
    tasks=LABELLED,
    batches=True,
    eval_sets=True,
    crashes=[*crashes.BAD_TARGET, *crashes.BAD_TOKEN],
    needs=[LABELS],
)
def label_out_of_range(rows: RowFacts) -> Problem | None:
    """A label has no output in the model's head: a token past its vocabulary, or a tag past `num_labels`."""
    size = rows.model.num_labels if rows.task is Task.TAGS else rows.model.output_size
    if size is None:
        raise Skip("the size of the model's output layer was not found")
    if (label := int(rows.counts.label_max.max(initial=0))) < size:
        return None
    found = np.flatnonzero(rows.counts.label_max >= size)
    cause, fix = past_the_table(label, size, rows.tokenizer)
    edits = []
    if rows.task is Task.TAGS:
        edits = [Edit("num_labels", label + 1, is_minimum=True)]
        cause, fix = f"the model was built with num_labels={size}", f"load the model with {edits[0]}"
    elif label in rows.model.placeholder_ids:
        cause, fix = "it is an image or audio placeholder, which the model cannot predict", f"mask id {label} with -100"
    return Problem(
        f"label {label} is outside the model's {size:,} outputs",
        cause,
        fix,
        evidence=f"such labels are in {of_all(len(found), len(rows))}",
        rows=rows.numbers[found],
        severity=info_if(rows.model.custom_loss),
        edits=edits,
    )


@check("tokenizer-mismatch", Severity.WARNING, needs=[TOKENIZER, TOKEN_TABLE])
def tokenizer_mismatch(rows: RowFacts) -> Problem | None:
    """The tokenizer seems to be another model's, although every id fits.

    Tables are padded by a few per cent at most. So it is a warning when the vocabulary is under 80% of the table and
    more than 1,000 tokens short of it, or more than 1,000 tokens over it.
    """
    if rows.tokenizer is None or rows.model.is_multimodal:
        raise NotApplicable
    size, tokens = size_of_input_table(rows.model), rows.tokenizer.size
    too_small = tokens < 0.8 * size and size - tokens > 1000 and rows.counts.id_max.max(initial=0) < tokens
    if not (too_small or rows.tokenizer.base_size > size + 1000):
        return None
    return Problem(
        "the tokenizer seems to be another model's, so its ids mean other tokens",
        f"its vocabulary has {tokens:,} tokens, and the model's embedding table has {size:,} rows",
        "load the tokenizer from the same checkpoint as the model",
    )


@check(
    "position-overflow",
    Severity.ERROR,
    batches=True,
    eval_sets=True,
    crashes=crashes.TOO_LONG,
    explains=["lookup-out-of-range"],
    assumes_library=True,
)
def position_overflow(rows: RowFacts) -> Problem | None:
    """A row is longer than the model's table of learned positions.

    On CUDA that is a device-side assert. Rotary, ALiBi and relative positions have no table, and are not judged.
    Where the user's own code stands between the batch and the table, this is info until the lookup itself confirms it.
    """
    model, counts = rows.model, rows.counts
    sides = [("tokens", counts.positions, model.position_limit)]
    if rows.task is Task.SEQ2SEQ:
        sides.append(("labels", counts.label_length, model.decoder_position_limit))
    if all(limit is None for _, _, limit in sides):
        raise NotApplicable
    for what, lengths, limit in sides:
        if limit is not None and (longest := int(lengths.max(initial=0))) > limit:
            found = np.flatnonzero(lengths > limit)
            message = f"a row has {longest:,} {what}, and the model has only {limit:,} positions"
            if model.virtual_tokens:
                message += f" left after {model.virtual_tokens} virtual tokens"
            edit = Edit(rows.truncation.setting, limit)
            fix = f"truncate {'the labels ' if what == 'labels' else ''}with {edit}, or filter out these rows"
            if rows.truncation.max_length is not None:
                fix += f"; {where_it_goes(rows.truncation)}"
            return Problem(
                message,
                f"{model.name} looks positions up in a learned table, and a longer row indexes past its end",
                fix,
                evidence=f"too long: {of_all(len(found), len(rows))}",
                rows=rows.numbers[found],
                severity=info_if(model.custom_inputs),
                edits=[edit],
            )
    return None


@check("lookup-out-of-range", Severity.ERROR, batches=True, eval_sets=True)
def lookup_out_of_range(lookup: LookupFacts) -> Problem | None:
    """An index is past the end of an embedding table: a token id, a position or a segment id.

    It is measured at the lookup, before the device can assert, and so holds for any table, a second vocabulary too.
    Lookups are watched on each batch that has a higher or lower value, or a longer row, than any before it, and on each
    that another check suspects.
    """
    if not lookup.is_out_of_range:
        return None
    index = lookup.bad_index
    cause = "the model computes these indices itself, as it does positions"
    fix = f"keep them from 0 to {lookup.rows - 1:,}; if they are positions, shorten the rows"
    if lookup.source:
        source = private(lookup.source)
        cause = f"the batch holds that value in {source}"
        fix = f"keep {source} from 0 to {lookup.rows - 1:,}, or leave it out if the model has no use for it"
    return Problem(f"index {index} is outside {lookup.table}, which has {counted(lookup.rows, 'row')}", cause, fix)


@check("untrained-tokens-frozen", Severity.WARNING, needs=[TOKENIZER])
def untrained_tokens_frozen(rows: RowFacts) -> Problem | None:
    """The data uses added tokens whose embeddings were never trained and are frozen.

    LoRA leaves the embedding table alone. A token counts as untrained if it was added after the tokenizer was loaded,
    or if its row is zero, the table's mean, or a copy of another's, as a base model's chat tokens often are.
    """
    found = np.flatnonzero(rows.detail.untrained_id >= 0) if rows.model.untrained_ids else np.zeros(0, int)
    if not len(found):
        return None
    seen = np.concatenate([rows.fetch(int(index)).ids.values for index in found[:_ROWS_READ]])
    tokens = sorted(set(rows.model.untrained_ids) & {*seen.tolist(), *rows.detail.untrained_id.tolist()})
    # trainable_token_indices would be cheaper, but TRL's fused head crashes on it where the head is tied to the table.
    edit = Edit("modules_to_save", [name for name in (rows.model.embedding_name, rows.model.head_name) if name])
    return Problem(
        f"untrained tokens have frozen embeddings: {listed(token_name(rows.tokenizer, token) for token in tokens)}",
        f"{rows.model.untrained_ids[tokens[0]]}, and nothing in this run trains {rows.model.embedding_name}",
        f"in LoraConfig set {edit}, beside any modules that it names already",
        evidence=f"they are used in {of_all(len(found), len(rows))}",
        rows=rows.numbers[found],
        edits=[edit],
    )
