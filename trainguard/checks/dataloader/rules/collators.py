"""Columns and collators that lose or spoil the labels, and tensors that the model cannot take."""

import re

import numpy as np

from trainguard.core import crashes
from trainguard.core.crashes import Crash
from trainguard.core.excerpts import row_excerpt
from trainguard.core.facts.base import Task
from trainguard.core.facts.batches import BatchFacts, CollationFacts, ColumnFacts, LoadingCrashFacts, RemovedColumnFacts
from trainguard.core.facts.rows import RowFacts
from trainguard.core.needs import LABELS
from trainguard.core.privacy import private
from trainguard.core.registry import NotApplicable, Problem, Skip, check
from trainguard.core.wording import counted, info_if, listed, of_rows, quoted
from trainguard.findings import Edit, Severity

_SUPERVISED = [task for task in Task if task.is_supervised]
_LABEL_LIKE = re.compile(r"label|class|target|tag|categor|sentiment|score|rating|^y$", re.IGNORECASE)
_LABEL_PER_TOKEN = (Task.CAUSAL, Task.MASKED, Task.TAGS, Task.SEQ2SEQ)
_IN_THE_MODEL = r"torch\.(nn|functional)|transformers\.(models|masking_utils|modeling_|integrations|loss)"
_CRASHES = [Crash(kind, _IN_THE_MODEL) for kind in (ValueError, RuntimeError, IndexError)]
_EXTRA_AXIS_CAUSE = (
    'each row was prepared alone with return_tensors="pt", or inside a list, and kept a batch axis of one'
)
_EXTRA_AXIS_FIX = "leave out return_tensors where a single row is prepared, or take [0] of each of its tensors"
_RIGHT_COLLATOR = {Task.CLASSES: "DataCollatorWithPadding", Task.TAGS: "DataCollatorForTokenClassification"}
_PAD_LABELS = ("DataCollatorForSeq2Seq", "DataCollatorForTokenClassification")
_TEXT_OR_ID = re.compile(r"text|sentence|question|prompt|title|review|premise|hypothesis|^idx?$", re.IGNORECASE)


@check(
    "no-model-inputs",
    Severity.ERROR,
    explains=["labels-missing", "loading-crashes"],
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
        "the rows are not tokenized, and Trainer removes each column that the model's forward() does not name",
        "tokenize the dataset first; if the collator does that, set remove_unused_columns=False",
        evidence=f"the columns are {private(listed(facts.columns, 12))}",
    )


@check(
    "needed-column-removed",
    Severity.ERROR,
    explains=["no-model-inputs", "labels-missing", "loading-crashes"],
    crashes=[*crashes.NO_COLUMNS, Crash(KeyError, crashes.ANYWHERE)],
)
def needed_column_removed(facts: RemovedColumnFacts) -> Problem | None:
    """The dataset's transform, the collator or your own loss reads a column that Trainer removes before it runs.

    It is measured: a batch can be made with the column and not without it, or a step raises KeyError for its name,
    and no longer does once the batch has that key. Under several ranks the KeyError alone counts.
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
        likely = [name for name in batch.removed_columns if not _TEXT_OR_ID.search(name)][-1:]
    if likely:
        removed = private(listed(batch.removed_columns, 8))
        cause = f"remove_unused_columns removed {removed}, which forward() does not name"
        fix = f'dataset.rename_column({private(quoted(likely[0]))}, "labels")'
        return Problem("batches have no labels", cause, fix, evidence, severity=severity)
    fix = {
        Task.CAUSAL: "add a labels column, or use DataCollatorForLanguageModeling(tokenizer, mlm=False)",
        Task.MASKED: "use DataCollatorForLanguageModeling(tokenizer)",
        Task.SEQ2SEQ: "tokenize with tokenizer(source, text_target=target)",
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


@check("labels-not-padded", Severity.ERROR, explains=["loading-crashes"], crashes=crashes.NOT_COLLATED)
def labels_not_padded(crash: CollationFacts) -> Problem | None:
    """Rows carry labels of different lengths, and the collator does not pad labels."""
    ragged = r"Unable to create tensor|expected sequence of length|equal size|inhomogeneous"
    if len(set(crash.label_lengths)) < 2 or not re.search(ragged, crash.error):
        return None
    # A tokenizer names the column that it failed on.
    if crash.collator in _PAD_LABELS or re.search(r"\(`(?!labels`)\w+` in this case", crash.error):
        return None
    right = "DataCollatorForTokenClassification" if crash.task is Task.TAGS else "DataCollatorForSeq2Seq"
    cause, fix = (
        f"{crash.collator} does not pad labels",
        f"set data_collator={right}(tokenizer), which pads them with -100",
    )
    if crash.task is Task.CLASSES:
        cause = "the labels are lists of differing lengths, and a head that classifies rows takes one size"
        fix = "give each row one class; or for several, num_labels floats with 1.0 at each of its classes"
    return Problem(
        "the collator cannot make a batch: the labels are not padded",
        cause,
        fix,
        evidence=f"one batch has labels of length {min(crash.label_lengths)} to {max(crash.label_lengths)}",
    )


@check(
    "loading-crashes",
    Severity.ERROR,
    explains=["token-id-out-of-range"],
    eval_sets=True,
    crashes=[Crash(Exception, crashes.ANYWHERE)],
)
def loading_crashes(crash: LoadingCrashFacts) -> Problem | None:
    """The dataset or the collator raises an exception on a batch that the data loader will make.

    The batch is one that the real sampler draws, and it has raised again outside the guard's confined process. Its
    rows, and up to 256 others, are then tried one by one, and its columns are left out or exchanged, to find the cause.
    It is info where the run may not get there: it ends first, or your own code may prevent the exception. On several
    ranks, which fill up or drop the last batches, a fault of only some rows is a warning. Both become the error if
    training meets them.
    """
    if (failure := crash.failure) is None:
        return None
    is_of_some_rows = 0 < len(crash.bad_rows) < crash.rows_tried
    is_of_one_batch = is_of_some_rows or crash.is_short
    where = f"on {len(crash.bad_rows):,} of the {crash.rows_tried:,} rows tried" if crash.bad_rows else "on a batch"
    cause, fix = _why_rows_raise(crash) if is_of_some_rows else _why_a_batch_raises(crash, failure.text)
    return Problem(
        f"{crash.reader} raises {failure.error_type} {where}",
        cause + (f"; {failure.doubt}" if failure.doubt else ""),
        fix,
        evidence=private(f"{failure.text}; raised at {failure.place}"),
        rows=crash.bad_rows if is_of_some_rows else (),
        severity=info_if(failure.doubt) or (Severity.WARNING if crash.has_ranks and is_of_one_batch else None),
        edits=[Edit("dataloader_drop_last", True)] if crash.is_short else [],
    )


def _why_rows_raise(crash: LoadingCrashFacts) -> tuple[str, str]:
    """The cause and the fix."""
    fix = "repair these rows and any like them, or filter them out"
    for column, (bad, good) in crash.odd_cells.items():
        how = "holds a value that it cannot take" if bad == good else f"is {bad}, where a good row's is {good}"
        return f"the row's {private(quoted(column))} {how}; with a good row's in its place, it passes", fix
    return "each of these rows raises by itself, and the others pass", fix


def _why_a_batch_raises(crash: LoadingCrashFacts, error: str) -> tuple[str, str]:
    """The cause and the fix, where all rows are alike: each raises by itself, or none does."""
    if crash.is_short:
        cause = f"the last batch has only {counted(len(crash.batch), 'row')}, and passes once it is full"
        return cause, "let that code take a batch of any size, or set dataloader_drop_last=True"
    if crash.refused_columns:
        names = private(", ".join(map(quoted, crash.refused_columns)))
        cause = f"it cannot take {names}, which the model does not take either; without that the batch passes"
        return cause, f"leave that out of the rows, as with dataset.remove_columns([{names}])"
    if "does not have a padding token" in error:
        fix = "set tokenizer.pad_token to one of its special tokens, and model.config.pad_token_id to that token's id"
        return "the collator pads, and the tokenizer has no pad token", fix
    for column, (first, second) in crash.odd_cells.items():
        cause = f"each row passes by itself, but {private(quoted(column))} is {first} and {second}"
        if column != "input_ids":
            return cause, "give it one type and size in every row: resize images, and pad or cut sequences"
        right = _RIGHT_COLLATOR.get(crash.task, "DataCollatorForSeq2Seq")
        return f"{cause}, so they need padding", f"set data_collator={right}(tokenizer), or pad in your own collator"
    if crash.bad_rows and crash.row_form:
        fix = "give it the rows that it expects, such as dicts of tokenized inputs, or use a collator for these rows"
        return f"it fails on every row, and a row {private(crash.row_form)}", fix
    if crash.bad_rows:
        return "every row raises, so the fault is in that code or in what all rows share", "fix the line that raises"
    return f"no row is at fault by itself, but rows {listed(crash.batch, 8)} raise together", "fix the line that raises"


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
        f"the collator overwrites the prompt mask in {of_rows(len(changed), rows)}",
        f"{rows.collator.name} discards the dataset's labels and copies input_ids",
        "set data_collator=DataCollatorForSeq2Seq(tokenizer), which keeps them",
        evidence=f"{int(gained[changed].sum()):,} masked tokens become targets",
        rows=rows.numbers[changed],
        excerpts=[row_excerpt(rows, changed[0])],
    )


def _ranks(batch: BatchFacts) -> dict[str, int]:
    """The number of axes that this head takes, for the tensors where that is certain."""
    model = batch.model
    ranks = dict.fromkeys(("input_ids", "token_type_ids"), 3 if model.has_choices else 2)
    if batch.task in _LABEL_PER_TOKEN:
        ranks["labels"] = 2
    if model.input_size is None:
        ranks.update(input_features=3, input_values=2)
        if "Video" not in model.name:
            ranks["pixel_values"] = 4
    return ranks


@check(
    "tensor-rank-wrong",
    Severity.WARNING,
    explains=["label-type-mismatch", "labels-unrelated", "labels-do-not-suit-head"],
    tasks=_SUPERVISED,
    batches=True,
    crashes=_CRASHES,
)
def tensor_rank_wrong(batch: BatchFacts) -> Problem | None:
    """A tensor of the batch has an extra axis of size 1, or the token ids have no batch axis.

    It becomes the error when the forward pass crashes on it. It is info where the user's own code may reshape it, and
    for GPT-2, which does so itself.
    """
    ranks, shapes = _ranks(batch), batch.shapes
    extra = [name for name, shape in shapes.items() if len(shape) - 1 == ranks.get(name) and shape[1] == 1]
    is_flat = len(shapes.get("input_ids", (0, 0))) == 1
    if not extra and not is_flat:
        return None
    name = extra[0] if extra else "input_ids"
    may_be_reshaped = batch.model.custom_inputs or batch.model.custom_loss or batch.model.name.startswith("GPT2")
    cause, fix = _EXTRA_AXIS_CAUSE, _EXTRA_AXIS_FIX
    if not extra:
        cause = f"{batch.collator} gives one row by itself, or squeeze() took the batch axis of a batch of one"
        fix = "stack the rows with torch.stack, and use squeeze(1) in place of squeeze()"
    return Problem(
        f"{name} has the shape {list(shapes[name])}, and {batch.model.name} takes {ranks[name]} axes",
        cause,
        fix,
        evidence=f"the same holds for {listed(extra[1:])}" if extra[1:] else "",
        severity=Severity.INFO if may_be_reshaped else None,
    )


@check("rows-nested", Severity.ERROR, explains=["labels-not-padded", "loading-crashes"], crashes=crashes.NOT_COLLATED)
def rows_nested(crash: CollationFacts) -> Problem | None:
    """Each row's token ids are inside another list, and the collator cannot pad them."""
    if not crash.error or not crash.are_ids_nested:
        return None
    return Problem("the collator cannot make a batch: input_ids has an extra axis", _EXTRA_AXIS_CAUSE, _EXTRA_AXIS_FIX)


@check(
    "labels-do-not-suit-head",
    Severity.ERROR,
    explains=[
        "label-type-mismatch",
        "label-out-of-range",
        "class-out-of-range",
        "labels-unrelated",
        "single-class",
        "no-supervised-tokens",
        "tags-not-aligned",
    ],
    tasks=_SUPERVISED,
    batches=True,
    crashes=[*_CRASHES, *crashes.WRONG_TARGET_SHAPE],
    assumes_library=True,
)
def labels_do_not_suit_head(batch: BatchFacts) -> Problem | None:
    """A head that classifies rows gets a label for each token, or a head that predicts tokens gets one for each row.

    Under a custom loss this is info unless the step crashes.
    """
    labels, ids, model = batch.shapes.get("labels"), batch.shapes.get("input_ids"), batch.model
    if labels is None or ids is None or len(ids) != 2:
        raise NotApplicable
    is_for_language = "ForLanguageModeling" in batch.collator
    has_label_per_token = batch.task is Task.CLASSES and labels == ids and labels[1] not in (1, model.num_labels)
    if batch.task in _RIGHT_COLLATOR and is_for_language:
        cause = f"{batch.collator} is for pretraining, and makes its labels from input_ids"
        fix = f"set data_collator={_RIGHT_COLLATOR[batch.task]}(tokenizer), or load a ForMaskedLM model to pretrain"
    elif has_label_per_token:
        cause = "there is a label for each token, and the head gives one result for each row"
        fix = "give each row one label, or load the model with AutoModelForTokenClassification"
    elif batch.task in _LABEL_PER_TOKEN and labels == ids[:1]:
        cause = "there is one label for each row, and the head gives a result for each token"
        fix = "load the model with AutoModelForSequenceClassification, or give each token a label"
    else:
        return None
    return Problem(
        f"the labels do not suit the head of {model.name}",
        cause,
        fix,
        evidence=f"labels has the shape {list(labels)}, and input_ids {list(ids)}",
        severity=info_if(model.custom_loss),
    )


@check(
    "collator-replaces-targets",
    Severity.WARNING,
    explains=["content-lost", "no-stop-token"],
    tasks=[Task.SEQ2SEQ],
    needs=[LABELS],
)
def collator_replaces_targets(rows: RowFacts) -> Problem | None:
    """The dataset has target texts, and a language-modeling collator puts the input in their place."""
    if "ForLanguageModeling" not in rows.collator.name or rows.stored is None or not rows.stored.has_labels:
        return None
    return Problem(
        "the model is trained to copy its input, and never sees the targets",
        f"{rows.collator.name} discards the dataset's labels and makes new ones from input_ids",
        "set data_collator=DataCollatorForSeq2Seq(tokenizer), which keeps them",
    )
