"""Weights that differ from their checkpoint, and ids and lengths that do not fit the model's tables."""

import numpy as np

from trainguard.core import crashes
from trainguard.core.excerpts import token_name
from trainguard.core.facts.base import Task
from trainguard.core.facts.batches import LookupFacts
from trainguard.core.facts.checkpoints import CheckpointVocabularyFacts, LoadedWeightFacts, Role, SavedAdapterFacts
from trainguard.core.facts.rows import RowFacts
from trainguard.core.limits import past_the_table, size_of_input_table, where_it_goes
from trainguard.core.needs import INPUT_EMBEDDINGS, LABELS, TOKENIZER
from trainguard.core.privacy import private
from trainguard.core.registry import NotApplicable, Problem, Skip, check
from trainguard.core.wording import LABELLED, counted, info_if, listed, of_rows, quoted
from trainguard.findings import Edit, Severity

_MOST_WEIGHTS = 0.75
_MATRICES_OF_A_LAYER = 3
_SOME_IDS, _MANY_IDS = 0.05, 0.25
# What PEFT adds to the keys of the layers that it adapts.
_ADAPTED = ".base_layer."
_ROWS_READ = 32


@check(
    "checkpoint-not-loaded",
    Severity.ERROR,
    explains=["new-head-never-trained", "model-misreads-input"],
    assumes_library=True,
)
def checkpoint_not_loaded(facts: LoadedWeightFacts) -> Problem | None:
    """The model names a checkpoint, and its weights are random instead of that checkpoint's.

    `from_pretrained` only logs the keys that it does not find. Up to 48 matrices of the base model are compared with
    the local or cached files, by name and by a few rows.

    - An error when three quarters were not loaded, since the run then starts from nothing.
    - A warning for fewer, if the checkpoint holds them under a longer key, or was saved from this very architecture and
      lacks them, or if an adapter leaves them frozen.
    - No finding for a new head or new layers that are trained, for converted or resized weights, for weights that were
      trained or drawn anew since, or for a model that is built from a config.
    """
    lost = [*facts.left_behind, *facts.absent]
    is_mostly_random = len(lost) >= max(_MOST_WEIGHTS * facts.compared, 1)
    stay_random = facts.absent_and_frozen >= _MATRICES_OF_A_LAYER and facts.role is Role.POLICY and facts.has_adapter
    if not (is_mostly_random or stay_random or facts.left_behind or (facts.absent and facts.should_be_whole)):
        return None
    cause, fix = _why_not_loaded(facts)
    if stay_random and not (is_mostly_random or facts.left_behind or facts.should_be_whole):
        cause = "the config asks for layers that the checkpoint does not have, and beside an adapter they are frozen"
        fix = (
            "load the model with the checkpoint's own config, or name the new layers in modules_to_save "
            "and give the base this config wherever the adapter is loaded"
        )
    return Problem(
        f"{'the' if is_mostly_random else 'some'} weights of {facts.role.value} were not loaded, and are random",
        cause,
        fix,
        evidence=f"{len(lost)} of {facts.compared} matrices compared are not from {private(facts.checkpoint)}: "
        + listed(lost, 2),
        severity=None if is_mostly_random else Severity.WARNING,
    )


def _why_not_loaded(facts: LoadedWeightFacts) -> tuple[str, str]:
    if any(_ADAPTED in key for key in facts.left_behind.values()):
        return (
            "the checkpoint was saved with PEFT's layers still in the model, so their keys have base_layer in them",
            "call merge_and_unload() on the PEFT model, and save what it returns",
        )
    is_other_class = facts.saved_as not in ("", facts.model)
    for name, key in facts.left_behind.items():
        if key.endswith(name):
            prefix = private(quoted(key.removesuffix(name)))
            return (
                f"the checkpoint's keys start with {prefix}, as they do when a compiled or wrapped model is saved",
                f"save the inner model, or rename each key with key.removeprefix({prefix})",
            )
        if not is_other_class and not facts.other_family:
            return (
                f"the checkpoint stores {name} as {private(key)}, as it does when a wrapped model is saved",
                "save the inner model, or rename the keys to the model's own",
            )
    if facts.other_family and not is_other_class:
        return (
            f"the checkpoint is of a {private(facts.other_family)} model, whose weights {facts.model} does not find",
            "load it with the Auto class for the task",
        )
    if is_other_class:
        return (
            f"the checkpoint was saved from {facts.saved_as}, whose weights have other names than {facts.model}'s",
            f"load it with {facts.saved_as}, or with the Auto class for the task",
        )
    return (
        "the checkpoint does not have these weights: it was saved in part, or under other names",
        "save the whole model again with save_pretrained, or load the checkpoint that this one was trained from",
    )


@check("loaded-weights-wiped", Severity.WARNING, explains=["model-misreads-input"])
def loaded_weights_wiped(facts: LoadedWeightFacts) -> Problem | None:
    """The checkpoint was loaded, and its matrices were then initialized again at random.

    It shows in norm layers that are still the checkpoint's. A warning where the run builds on what the model knows: it
    is part of a larger module, has a new head, or is partly frozen. Otherwise it may be new pretraining, and is info.
    """
    if not facts.was_wiped:
        return None
    return Problem(
        f"the pretrained weights of {facts.role.value} were initialized again, and are random",
        "an initializer ran over the whole model after from_pretrained, as apply() or a wrapper's init_weights() does",
        "apply it to the new layers alone; to train from nothing, build the model from its config",
        evidence=f"its matrices are unrelated to those in {private(facts.checkpoint)}, and its norms are the same",
        severity=None if facts.is_built_upon else Severity.INFO,
    )


@check("starts-from-random-weights", Severity.INFO, symptom_of=["loaded-weights-wiped", "checkpoint-not-loaded"])
def starts_from_random_weights(facts: LoadedWeightFacts) -> Problem | None:
    """The model has the config of a checkpoint and none of its weights, as it should only for new pretraining."""
    if not facts.is_from_config or facts.role is not Role.POLICY:
        return None
    return Problem(
        f"the model starts from random weights, and not from those of {private(facts.checkpoint)}",
        "it was built from the config, as by from_config(), which loads no weights",
        "to fine-tune, load it with from_pretrained()",
    )


@check("token-embeddings-not-loaded", Severity.WARNING, explains=["model-misreads-input"])
def token_embeddings_not_loaded(facts: CheckpointVocabularyFacts) -> Problem | None:
    """The token embeddings are random, though the tokenizer and the other weights are the checkpoint's.

    New embeddings for a new tokenizer are fine.
    """
    if facts.new_table is None or len(facts.differing) >= _SOME_IDS * facts.compared:
        return None
    rows, saved_rows = facts.new_table
    cause = "the input embeddings were replaced or initialized after loading"
    fix = "keep their rows, and initialize only new ones"
    if rows != saved_rows:
        cause = (
            f"it has {rows:,} rows and the checkpoint {saved_rows:,}, and ignore_mismatched_sizes drops such a weight"
        )
        fix = f"load it without vocab_size, and then call model.resize_token_embeddings({rows})"
    return Problem(f"the token embeddings of {facts.role.value} were not loaded, and are random", cause, fix)


@check("new-head-never-trained", Severity.WARNING)
def new_head_never_trained(facts: LoadedWeightFacts) -> Problem | None:
    """A reward model, a teacher or a reference has a head that is not in its checkpoint, so its outputs are random.

    The run never trains such a model. A head that the script may have trained first is fine: the base must still be
    exactly the checkpoint's, with no adapter and no part frozen.
    """
    if facts.role is Role.POLICY:
        raise NotApplicable
    if not facts.new_head:
        return None
    return Problem(
        f"{facts.role.value} has a new, random head, which nothing trains",
        f"{private(facts.checkpoint)} was saved from {facts.saved_as or 'another class'}, "
        f"and does not have {listed(facts.new_head)}",
        f"give a checkpoint that was trained and saved as {facts.model}",
    )


@check("checkpoint-vocabulary-differs", Severity.ERROR, explains=["tokenizer-mismatch", "model-misreads-input"])
def checkpoint_vocabulary_differs(facts: CheckpointVocabularyFacts) -> Problem | None:
    """The tokenizer's ids mean other tokens than they do in the tokenizer that is saved with the model.

    Up to 1,024 ids are compared, and added tokens are left out. It is a warning from 5% of them, which leaves room for
    renamed reserved tokens. For a teacher, a reference or a reward model, which cannot learn the new ids, it is an
    error from a quarter: unrelated tokenizers may still share their alphabet. Embeddings that were made anew or moved
    to fit the tokenizer are fine, and so is a teacher that has a tokenizer of its own. Where the user's own code feeds
    the other model, this is info.
    """
    share = len(facts.differing) / facts.compared
    if share < _SOME_IDS or not facts.keeps_embeddings:
        return None
    checkpoint = private(quoted(facts.checkpoint))
    number, (given, saved) = list(facts.differing.items())[len(facts.differing) // 2]
    fix = {
        Role.POLICY: f"load AutoTokenizer.from_pretrained({checkpoint}), and tokenize the data with it",
        Role.REFERENCE: "load the reference from the checkpoint that the policy started from",
        Role.TEACHER: "use a teacher with the student's tokenizer, or TRL's GOLDTrainer with use_uld_loss=True",
        Role.REWARD: f"give AutoTokenizer.from_pretrained({checkpoint}) for it in reward_processing_classes",
    }[facts.role]
    severity = Severity.ERROR if share >= _MANY_IDS and facts.role is not Role.POLICY else Severity.WARNING
    return Problem(
        f"{facts.role.value} was trained with another tokenizer, so it reads these ids as other tokens",
        f"id {number} is {private(quoted(str(given)))} in this run, and {private(quoted(saved))} in the vocabulary "
        f"of {checkpoint}",
        fix,
        evidence=f"{len(facts.differing):,} of {facts.compared:,} ids compared differ",
        severity=severity if facts.reads_these_ids else Severity.INFO,
    )


@check("adapter-not-loaded", Severity.WARNING)
def adapter_not_loaded(facts: SavedAdapterFacts) -> Problem | None:
    """A LoRA adapter was loaded for inference, and is as empty as a new one: all its B matrices are 0.

    PEFT only warns when the saved keys do not match. An adapter that is loaded with `is_trainable=True` cannot be told
    from a new one, and is not judged.
    """
    if not facts.empty:
        return None
    return Problem(
        f"the adapter {listed(map(quoted, facts.empty))} of {facts.role.value} is empty, and changes nothing",
        "its saved keys did not match this model's, or it was saved before it was trained",
        "load it onto the class that it was trained on, and save adapters from the model itself and not from a "
        "compiled or twice wrapped one",
    )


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
    needs=[INPUT_EMBEDDINGS],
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
        evidence=f"such ids are in {of_rows(len(found), rows)}",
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
        evidence=f"such labels are in {of_rows(len(found), rows)}",
        rows=rows.numbers[found],
        severity=info_if(rows.model.custom_loss),
        edits=edits,
    )


@check("tokenizer-mismatch", Severity.WARNING, needs=[TOKENIZER, INPUT_EMBEDDINGS])
def tokenizer_mismatch(rows: RowFacts) -> Problem | None:
    """The tokenizer seems to be another model's, although every id fits.

    The input embeddings are padded by a few percent at most. So it is a warning when the vocabulary is under 80% of
    their rows and more than 1,000 tokens short of them, or more than 1,000 tokens over them.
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
                evidence=f"too long: {of_rows(len(found), rows)}",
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
    # trainable_token_indices would be cheaper, but TRL's fused head crashes on it where the head is tied.
    edit = Edit("modules_to_save", [name for name in (rows.model.embedding_name, rows.model.head_name) if name])
    return Problem(
        f"untrained tokens have frozen embeddings: {listed(token_name(rows.tokenizer, token) for token in tokens)}",
        f"{rows.model.untrained_ids[tokens[0]]}, and nothing in this run trains {rows.model.embedding_name}",
        f"in LoraConfig set {edit}, beside any modules that it names already",
        evidence=f"they are used in {of_rows(len(found), rows)}",
        rows=rows.numbers[found],
        edits=[edit],
    )
