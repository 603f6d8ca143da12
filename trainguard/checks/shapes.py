"""Collators and loaders: tensors that the model cannot take, and collators that were written for another head."""

from __future__ import annotations

from trainguard.checks.support import crashes
from trainguard.checks.support.crashes import Crash
from trainguard.checks.support.needs import LABELS
from trainguard.checks.support.registry import NotApplicable, Problem, check
from trainguard.checks.support.wording import info_if, listed
from trainguard.facts.base import Task
from trainguard.facts.batches import BatchFacts, CollationFacts
from trainguard.facts.rows import RowFacts
from trainguard.findings import Severity

_WITH_A_HEAD = [task for task in Task if task.is_supervised]
_LABEL_A_TOKEN = (Task.CAUSAL, Task.MASKED, Task.TAGS, Task.SEQ2SEQ)
_IN_THE_MODEL = r"torch\.(nn|functional)|transformers\.(models|masking_utils|modeling_|integrations|loss)"
_CRASHES = [Crash(kind, _IN_THE_MODEL) for kind in (ValueError, RuntimeError, IndexError)]
_EXTRA_AXIS_CAUSE = (
    'each row was prepared alone with return_tensors="pt", or inside a list, and kept a batch axis of one'
)
_EXTRA_AXIS_FIX = "leave out return_tensors where a single row is prepared, or take [0] of each of its tensors"
_RIGHT_COLLATOR = {Task.CLASSES: "DataCollatorWithPadding", Task.TAGS: "DataCollatorForTokenClassification"}


def _ranks(batch: BatchFacts) -> dict[str, int]:
    """The number of axes that this head takes, for the tensors where that is certain."""
    model = batch.model
    ranks = dict.fromkeys(("input_ids", "token_type_ids"), 3 if model.has_choices else 2)
    if batch.task in _LABEL_A_TOKEN:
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
    tasks=_WITH_A_HEAD,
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


@check("rows-nested", Severity.ERROR, explains=["labels-not-padded"], crashes=crashes.NOT_COLLATED)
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
    tasks=_WITH_A_HEAD,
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
    is_one_a_token = batch.task is Task.CLASSES and labels == ids and labels[1] not in (1, model.num_labels)
    if batch.task in _RIGHT_COLLATOR and is_for_language:
        cause = f"{batch.collator} is for pretraining, and makes its labels from input_ids"
        fix = f"set data_collator={_RIGHT_COLLATOR[batch.task]}(tokenizer), or load a ForMaskedLM model to pretrain"
    elif is_one_a_token:
        cause = "there is a label for each token, and the head gives one result for each row"
        fix = "give each row one label, or load the model with AutoModelForTokenClassification"
    elif batch.task in _LABEL_A_TOKEN and labels == ids[:1]:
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
    """The dataset has target texts, and a language-modelling collator puts the input in their place."""
    if "ForLanguageModeling" not in rows.collator.name or rows.stored is None or not rows.stored.has_labels:
        return None
    return Problem(
        "the model is trained to copy its input, and never sees the targets",
        f"{rows.collator.name} discards the dataset's labels and makes new ones from input_ids",
        "set data_collator=DataCollatorForSeq2Seq(tokenizer), which keeps them",
    )
