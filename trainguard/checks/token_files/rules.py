"""Pre-tokenized data, and the plan that a trainer computes from it."""

import numpy as np

from trainguard.checks.token_files.facts import TokenFile, TokenFileFacts
from trainguard.core.needs import need
from trainguard.core.registry import Problem, Skip, check
from trainguard.core.wording import counted, listed
from trainguard.findings import Edit, Severity

_CONTENT = ["token-file-id-out-of-range", "no-document-separator"]
_ABSURD_EPOCHS = 40
_ZERO_TAIL = 1024
_TOKENS_WITHOUT_SEPARATOR = 1024
_BUDGET = need("a token budget", lambda plan: plan.token_budget is not None, "no token budget was given")
_VOCABULARY = need("the vocabulary size", lambda plan: plan.vocab_size is not None, "no vocabulary size was given")
_EOS = need("the EOS id", lambda plan: plan.eos_id is not None, "no EOS id was given")


def _names(files: list[TokenFile]) -> str:
    return listed(file.path for file in files)


@check("too-few-tokens", Severity.ERROR)
def too_few_tokens(plan: TokenFileFacts) -> Problem | None:
    """The files do not fill one global batch, so an epoch has 0 steps and the trainer divides by that.

    The tokenizer does not enter the formula. Each file is cut into instances by itself, and its remainder is lost.
    """
    if plan.batches:
        return None
    fixes = [f"set global_batch_size={plan.instances_per_epoch} or less"] if plan.instances_per_epoch else []
    lengths = (plan.sequence_length >> shift for shift in range(1, plan.sequence_length.bit_length()))
    fitting = (n for n in lengths if sum(file.tokens // n for file in plan.files) >= plan.global_batch_size)
    if (length := next(fitting, 0)) > 1:
        fixes.append(f"set sequence_length={length}")
    return Problem(
        f"the data holds {plan.tokens:,} tokens, and one step needs {plan.tokens_per_step:,}",
        "an epoch has 0 batches, which ends in a ZeroDivisionError or a run with no step",
        ", or ".join([*fixes, "add data"]),
        evidence=f"{counted(plan.instances, 'instance')} of {plan.sequence_length:,} tokens, "
        f"for a global batch of {plan.global_batch_size:,}",
        edits=[Edit("global_batch_size", plan.instances_per_epoch)] if plan.instances_per_epoch else [],
    )


@check("data-repeats-too-often", Severity.WARNING, needs=[_BUDGET])
def data_repeats_too_often(plan: TokenFileFacts) -> Problem | None:
    """The token budget goes through the data more than 40 times.

    A few repeats are usual. Dozens mostly teach the text by heart, and suggest a budget meant for a larger corpus.
    """
    if plan.epochs is None or plan.epochs <= _ABSURD_EPOCHS:
        return None
    edit = Edit("token_budget", 4 * plan.batches * plan.tokens_per_step)
    return Problem(
        f"the token budget repeats the data {plan.epochs:,.0f} times",
        f"a budget of {plan.token_budget:,} tokens, for an epoch of {plan.batches * plan.tokens_per_step:,}",
        f"set {edit} ({4 * plan.batches:,} steps) for 4 epochs, or add data",
        edits=[edit],
    )


@check("token-dtype-wrong", Severity.ERROR, explains=["vocabulary-exceeds-dtype"])
def token_dtype_wrong(plan: TokenFileFacts) -> Problem | None:
    """The stated dtype is not the one that the file was written with.

    Read too narrow, every other token is 0 or 1. Read too wide, pairs of tokens fuse into huge ids.
    """
    wrong = [file for file in plan.files if plan.dtype is not None and plan.dtype.itemsize != file.dtype.itemsize]
    if plan.dtype is None or not wrong:
        return None
    file, actual, stated = wrong[0], wrong[0].dtype.name, plan.dtype.name
    return Problem(
        f"the tokens are {actual}, and the settings say {stated}",
        f"the file's {file.dtype_source} shows {actual}; read as {stated}, it is other tokens",
        f"set dtype={actual} (in an OLMo config, data.memmap_dtype)",
        evidence=_names(wrong),
        edits=[Edit("dtype", actual)],
    )


@check("vocabulary-exceeds-dtype", Severity.ERROR, explains=_CONTENT, needs=[_VOCABULARY])
def vocabulary_exceeds_dtype(plan: TokenFileFacts) -> Problem | None:
    """The files' dtype cannot hold the vocabulary's highest ids, which wrapped around when they were written."""
    size = plan.vocab_size
    assert size is not None
    if not (narrow := [file for file in plan.files if file.tokens and np.iinfo(file.dtype).max < size - 1]):
        return None
    return Problem(
        f"a vocabulary of {size:,} tokens does not fit {narrow[0].dtype.name}",
        f"ids above {np.iinfo(narrow[0].dtype).max:,} wrapped around, or the files come from another tokenizer",
        "tokenize again with dtype uint32",
        evidence=_names(narrow),
    )


@check("token-file-id-out-of-range", Severity.ERROR)
def token_file_id_out_of_range(plan: TokenFileFacts) -> Problem | None:
    """A file holds an id that is negative or past the vocabulary."""
    bad = [(file, file.first_bad) for file in plan.files if file.first_bad]
    if not bad:
        if plan.vocab_size is None:
            raise Skip("no vocabulary size was given")
        return None
    file, (offset, token) = bad[0]
    highest = max(file.id_max for file, _ in bad)
    return Problem(
        f"token id {token} is outside the vocabulary" + (f" of {plan.vocab_size:,}" if plan.vocab_size else ""),
        "the files come from another tokenizer, or are damaged",
        "tokenize again with the model's tokenizer"
        + (f", or set the vocabulary size to {highest + 1}" if token > 0 else ""),
        evidence=f"first in {file.path} at token offset {offset:,}; "
        f"{counted(sum(file.bad_ids for file, _ in bad), 'such id')} in {counted(len(bad), 'file')}",
    )


@check("token-file-empty", Severity.ERROR)
def token_file_empty(plan: TokenFileFacts) -> Problem | None:
    """A file holds no tokens. An error if all are empty; otherwise a warning."""
    if not (empty := [file for file in plan.files if not file.tokens and not file.promised_tokens]):
        return None
    return Problem(
        f"{counted(len(empty), 'file')} with no tokens",
        "the tokenizing job wrote nothing to it, or the copy failed",
        "write it again, or remove it from the paths",
        evidence=_names(empty),
        severity=None if len(empty) == len(plan.files) else Severity.WARNING,
    )


@check("token-file-zeros", Severity.ERROR, explains=["token-index-disagrees", "no-document-separator"])
def token_file_zeros(plan: TokenFileFacts) -> Problem | None:
    """A file is all zeros, or ends in 1,024 zeros or more, which no text does.

    Writers such as dolma make the file at its full size and cut it on closing, so a job that dies leaves zeros.
    """
    if not (found := [file for file in plan.files if file.tokens and file.zero_tail >= min(_ZERO_TAIL, file.tokens)]):
        return None
    file = found[0]
    real = file.tokens - file.zero_tail
    return Problem(
        f"{file.path} ends in {file.zero_tail:,} zeros" if real else f"{file.path} is all zeros",
        "it was preallocated, and the writer did not fill and close it",
        "tokenize it again"
        + (f", or cut it after token {real:,}" if real else ", and check that the job finds its input"),
        evidence=f"{counted(len(found), 'such file')}: {_names(found)}",
    )


@check("token-file-cut", Severity.ERROR, explains=["token-index-disagrees"])
def token_file_cut(plan: TokenFileFacts) -> Problem | None:
    """A file ends in the middle of a token, or before the length that its header, index or sidecar gives."""
    if not (cut := [file for file in plan.files if file.stray_bytes or file.tokens < (file.promised_tokens or 0)]):
        return None
    file = cut[0]
    evidence = f"{counted(file.stray_bytes, 'byte')} left over after the last whole {file.dtype.name}"
    if file.tokens < (file.promised_tokens or 0):
        evidence = f"it holds {file.tokens:,} tokens, and its {file.promised_by} says {file.promised_tokens:,}"
    return Problem(f"cut short: {_names(cut)}", "a write or a copy did not finish", "copy or write it again", evidence)


@check("token-index-disagrees", Severity.ERROR)
def token_index_disagrees(plan: TokenFileFacts) -> Problem | None:
    """A header, an index or a dolma `.csv.gz` sidecar does not match its token file."""
    found = [file for file in plan.files if file.index_fault or file.promised_tokens not in (None, file.tokens)]
    if not found:
        return None
    file = found[0]
    return Problem(
        f"the {file.promised_by} disagrees with {_names(found)}",
        "the two come from different runs, or one of them is incomplete",
        "write both again in one run",
        evidence=file.index_fault
        or f"the file holds {file.tokens:,} tokens, and its {file.promised_by} says {file.promised_tokens:,}",
    )


@check("no-document-separator", Severity.WARNING, needs=[_EOS])
def no_document_separator(plan: TokenFileFacts) -> Problem | None:
    """A file never holds the EOS id, which suggests another tokenizer.

    Writers put one after each document. A file is judged from 1,024 tokens, or when its index or sidecar shows that
    documents end with another id.
    """
    found = [
        file
        for file in plan.files
        if file.document_end_id not in (None, plan.eos_id)
        or (not file.has_separator and file.tokens >= _TOKENS_WITHOUT_SEPARATOR)
    ]
    if not found:
        return None
    other = found[0].document_end_id
    return Problem(
        f"documents are not separated by the EOS id {plan.eos_id} in {_names(found)}",
        "the files come from another tokenizer, or no EOS was appended",
        "tokenize again with the model's tokenizer and its EOS id",
        evidence=f"the highest id is {found[0].id_max}"
        + (f"; documents end with id {other}" if other is not None else ""),
    )


@check("token-file-has-header", Severity.WARNING)
def token_file_has_header(plan: TokenFileFacts) -> Problem | None:
    """A file has a NumPy header, which a trainer that maps it raw, as OLMo does, will read as tokens."""
    if not plan.maps_raw or not (found := [file for file in plan.files if file.format == "NumPy"]):
        return None
    return Problem(
        f"the NumPy header would be read as tokens in {_names(found)}",
        "numpy.save wrote these files, and this trainer maps them raw",
        "write them with array.tofile(path)",
    )
