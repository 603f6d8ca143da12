"""Collators and loaders: columns and collators that lose or spoil the labels."""

from __future__ import annotations

import re

import numpy as np

from trainguard.checks.support import crashes
from trainguard.checks.support.crashes import Crash
from trainguard.checks.support.excerpts import row_excerpt
from trainguard.checks.support.needs import (
    LABELS,
)
from trainguard.checks.support.registry import NotApplicable, Problem, Skip, check
from trainguard.checks.support.wording import info_if, listed, of_all, quoted
from trainguard.edits import Edit
from trainguard.facts.base import Task
from trainguard.facts.batches import BatchFacts, CollationFacts, ColumnFacts
from trainguard.facts.media import RemovedColumnFacts
from trainguard.facts.rows import RowFacts
from trainguard.findings import Severity
from trainguard.privacy import private

_SUPERVISED = [task for task in Task if task.is_supervised]
_LABEL_LIKE = re.compile(r"label|class|target|tag|categor|sentiment|score|rating|^y$", re.IGNORECASE)


@check(
    "no-model-inputs",
    Severity.ERROR,
    explains=["labels-missing"],
    crashes=[*crashes.NO_COLUMNS, Crash(ValueError, r"transformers\.tokenization_utils_base\.pad", "that includes")],
)
def no_model_inputs(facts: ColumnFacts) -> Problem | None:
    """`remove_unused_columns` leaves the model no input.

    Trainer keeps only the columns that the model's `forward` names, so raw text is gone before the collator sees it.
    """
    if not facts.columns or set(facts.kept) - {"label", "labels", "label_ids"}:
        return None
    return Problem(
        "no column is an input of the model",
        "the rows are not tokenised, and Trainer removes each column that the model's forward() does not name",
        "tokenise the dataset first; if the collator does that, set remove_unused_columns=False",
        evidence=f"the columns are {private(listed(facts.columns, 12))}",
    )


@check(
    "needed-column-removed",
    Severity.ERROR,
    explains=["no-model-inputs", "labels-missing"],
    crashes=[*crashes.NO_COLUMNS, Crash(KeyError, crashes.ANYWHERE)],
)
def needed_column_removed(facts: RemovedColumnFacts) -> Problem | None:
    """The dataset's transform, the collator or your own loss reads a column that Trainer removes before it runs.

    It is measured: a batch can be made with the column and not without it, or a step raises KeyError on a line that
    looks the column up in the batch by name.
    """
    if not facts.needed:
        return None
    edit = Edit("remove_unused_columns", False)
    fix = f"set {edit}"
    if facts.dropping_collator:
        fix += f", and give a data_collator that adds the column to the batch, as {facts.dropping_collator} does not"
    elif facts.crashing_columns:
        fix += f", and remove {private(listed(map(quoted, facts.crashing_columns), 8))}, which the collator cannot take"
    return Problem(
        f"{facts.reader} raises {facts.error_type} for lack of the column {private(listed(map(quoted, facts.needed)))}",
        "Trainer first removes each column that the model's forward() does not name",
        fix,
        edits=[edit],
    )


@check(
    "labels-missing",
    Severity.ERROR,
    tasks=[*_SUPERVISED, Task.OTHER],
    batches=True,
    crashes=[
        Crash(ValueError, r"transformers\.trainer\.", "did not return a loss"),
        Crash(ValueError, r"transformers\.models\.", "decoder_input"),
    ],
    assumes_library=True,
)
def labels_missing(batch: BatchFacts) -> Problem | None:
    """Batches have no labels, so the model returns no loss.

    Usually Trainer removed the label column as unused, because it has another name or the model has no head. A custom
    loss, or a model with no known head, may need no labels, so there it is info unless the step crashes for lack of
    them.
    """
    if batch.task is Task.OTHER and batch.model.is_headless:
        return _no_head(batch)
    if batch.task is Task.OTHER and not (batch.model.has_own_forward and "labels" in batch.removed_columns):
        raise NotApplicable
    if {"labels", "shift_labels"} & set(batch.keys):
        return None
    severity = Severity.INFO if batch.task is Task.OTHER else info_if(batch.model.unknown_loss)
    evidence = f"a batch holds {private(listed(batch.keys, 8))}"
    if "labels" in batch.removed_columns:
        return Problem(
            "batches have no labels",
            f"the forward() of {batch.model.name} takes no labels, so Trainer removed that column",
            "let forward() take labels and return the loss",
            evidence,
            severity=severity,
            outlasts_step=True,
        )
    likely = [name for name in batch.removed_columns if _LABEL_LIKE.search(name)]
    if batch.task in (Task.CLASSES, Task.TAGS) and not likely:
        likely = list(batch.removed_columns[-1:])
    if likely:
        removed = private(listed(batch.removed_columns, 8))
        cause = f"remove_unused_columns removed {removed}, which forward() does not name"
        fix = f'dataset.rename_column({private(quoted(likely[0]))}, "labels")'
        return Problem("batches have no labels", cause, fix, evidence, severity=severity)
    fix = {
        Task.CAUSAL: "add a labels column, or use DataCollatorForLanguageModeling(tokenizer, mlm=False)",
        Task.MASKED: "use DataCollatorForLanguageModeling(tokenizer)",
        Task.SEQ2SEQ: "tokenise with tokenizer(source, text_target=target)",
    }.get(batch.task, "add a labels column")
    cause = f"neither the dataset nor the collator {batch.collator} gives labels"
    return Problem("batches have no labels", cause, fix, evidence, severity=severity)


def _no_head(batch: BatchFacts) -> Problem:
    # The user's own loss may put the hidden states to any use.
    if batch.model.media.own_code:
        raise NotApplicable
    if "pixel_values" in batch.keys:
        head = "AutoModelForImageClassification"
    elif {"input_values", "input_features"} & set(batch.keys):
        head = "AutoModelForAudioClassification or AutoModelForCTC"
    else:
        head = "AutoModelForCausalLM or AutoModelForSequenceClassification"
    return Problem(
        "the model takes no labels, so it returns no loss",
        f"{batch.model.name} has no head",
        f"load the class for your task in place of AutoModel, such as {head}",
        severity=Severity.INFO,
        outlasts_step=True,
    )


@check("labels-not-padded", Severity.ERROR, crashes=crashes.NOT_COLLATED)
def labels_not_padded(crash: CollationFacts) -> Problem | None:
    """Rows carry labels of different lengths, and the collator does not pad labels."""
    ragged = r"Unable to create tensor|expected sequence of length|equal size|inhomogeneous"
    if len(set(crash.label_lengths)) < 2 or not re.search(ragged, crash.error):
        return None
    right = "DataCollatorForTokenClassification" if crash.task is Task.TAGS else "DataCollatorForSeq2Seq"
    return Problem(
        "the collator cannot make a batch: the labels are not padded",
        f"{crash.collator} does not pad labels",
        f"set data_collator={right}(tokenizer), which pads them with -100",
        evidence=f"one batch has labels of length {min(crash.label_lengths)} to {max(crash.label_lengths)}",
    )


@check("collator-overwrites-mask", Severity.WARNING, tasks=[Task.CAUSAL], needs=[LABELS])
def collator_overwrites_mask(rows: RowFacts) -> Problem | None:
    """The dataset masks its prompts, and the collator rebuilds the labels from `input_ids`.

    A warning when half the rows gain more than two targets, which is more than a special token or two explains.
    """
    stored = rows.stored
    if stored is None or not stored.has_labels or len(stored) != len(rows):
        return None
    gained = rows.counts.supervised - stored.counts.supervised
    changed = np.flatnonzero(gained > 2)
    if 2 * len(changed) < len(rows):
        return None
    if not rows.collator.rebuilds_labels:
        raise Skip(f"{rows.collator.name} adds targets in a way that is not understood")
    return Problem(
        f"the collator overwrites the prompt mask in {of_all(len(changed), len(rows))}",
        f"{rows.collator.name} discards the dataset's labels and copies input_ids",
        "set data_collator=DataCollatorForSeq2Seq(tokenizer), which keeps them",
        evidence=f"{int(gained[changed].sum()):,} masked tokens become targets",
        rows=rows.numbers[changed],
        excerpts=[row_excerpt(rows, changed[0])],
    )
