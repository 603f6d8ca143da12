"""Raw data: faults that crash a trainer's constructor, where no callback runs."""

from __future__ import annotations

import difflib
import shlex

from trainguard.checks.support.excerpts import text_excerpt
from trainguard.checks.support.needs import need
from trainguard.checks.support.registry import NotApplicable, Problem, check
from trainguard.checks.support.wording import listed, of_all, quoted
from trainguard.edits import Edit
from trainguard.facts.base import Task
from trainguard.facts.raw import FileFacts, MarkerFacts, RawFacts
from trainguard.findings import Severity
from trainguard.privacy import private

_SYNONYMS = {
    "prompt": ("question", "instruction", "query", "input", "problem", "context", "source"),
    "completion": ("answer", "output", "response", "target", "solution", "reply"),
    "chosen": ("better", "preferred", "accepted", "winner", "good", "positive", "response_j", "best"),
    "rejected": ("worse", "dispreferred", "loser", "bad", "negative", "response_k", "worst"),
    "label": ("labels", "vote", "kto_tag", "is_good", "desirable", "rating", "score"),
    "messages": ("conversation", "conversations", "chat", "dialogue", "dialog"),
    "text": ("content", "document", "body", "sentence"),
}
_KEY_SYNONYMS: dict[str, tuple[str, ...]] = {
    "role": ("from", "speaker", "author"),
    "content": ("value", "text", "message"),
}
_SEARCHED = need(
    "rows to search",
    lambda facts: facts.rows or facts.response_marker is None,
    "a stream is masked as it is read, so its markers are not counted",
)


def _stand_in(wanted: str, spare: list[str], synonyms: dict[str, tuple[str, ...]]) -> str | None:
    by_spelling = {name.strip().lower(): name for name in spare}
    known = [name for name in (wanted, *synonyms.get(wanted, ())) if name in by_spelling]
    near = (
        known
        or [name for name in by_spelling if wanted in name]
        or difflib.get_close_matches(wanted, by_spelling, 1, 0.75)
    )
    return by_spelling[near[0]] if near else None


@check("dataset-empty", Severity.ERROR, explains=["columns-missing", "no-steps"], eval_sets=True)
def dataset_empty(raw: RawFacts) -> Problem | None:
    """The dataset has no rows. TRL's constructors raise a bare StopIteration on it."""
    if raw.rows != 0:
        return None
    return Problem("the dataset is empty", "a filter, split or path left no rows", "print len(dataset) after each step")


@check("columns-missing", Severity.ERROR, eval_sets=True)
def columns_missing(raw: RawFacts) -> Problem | None:
    """The dataset has none of the sets of columns that the trainer reads."""
    if raw.used or raw.is_tokenised or raw.has_formatting_func:
        return None
    fix = "rename or map the columns to one of those sets"
    for layout in sorted(raw.layouts, key=lambda names: (-len(set(names) & set(raw.columns)), -len(names))):
        spare = [name for name in raw.columns if name not in layout]
        renames = {_stand_in(name, spare, _SYNONYMS): name for name in layout if name not in raw.columns}
        if None not in renames and len(renames) == len(set(layout) - set(raw.columns)):
            fix = f"dataset.rename_columns({private(renames)})"
            if raw.is_file:
                flags = " ".join(f"--column {shlex.quote(f'{new}={old}')}" for old, new in renames.items())
                fix += f" (on the command line: {private(flags)})"
            break
    if raw.task is Task.CAUSAL and not raw.is_file:
        fix += ", or set dataset_text_field, or pass a formatting_func"
    return Problem(
        "the dataset lacks the columns that the trainer reads",
        "it needs " + "; or ".join(" and ".join(layout) for layout in raw.layouts),
        fix,
        evidence=f"the columns are {private(listed(raw.columns, 20))}",
    )


@check("null-cells", Severity.ERROR, eval_sets=True)
def null_cells(raw: RawFacts) -> Problem | None:
    """A cell, or a message's role or content, is None. A blank CSV cell becomes one. A tool call needs no content."""
    for name, column in raw.used.items():
        in_message = not len(column.null_rows) and column.null_message_rows is not None
        found = column.null_message_rows if in_message else column.null_rows
        if found is not None and len(found) and (name != "label" or raw.is_file):
            what = f"a message in {name} has None for its role or content" if in_message else f"{name} is None"
            return Problem(
                f"{what} in {of_all(len(found), raw.rows or len(found))}",
                "the value is missing in the source, and None cannot be tokenised",
                "fill in these rows, or drop them"
                + ("" if in_message else f" with dataset.filter(lambda row: row[{quoted(name)}] is not None)"),
                rows=found,
            )
    return None


@check("message-keys-wrong", Severity.ERROR, explains=["null-cells"], eval_sets=True)
def message_keys_wrong(raw: RawFacts) -> Problem | None:
    """Messages lack the keys "role" and "content", which chat templates read."""
    for name, column in raw.used.items():
        keys = list(column.message_keys)
        missing = [key for key in ("role", "content") if key not in keys]
        # SFTTrainer converts ShareGPT's keys itself.
        if column.kind != "messages" or not missing or (raw.task is Task.CAUSAL and {"from", "value"} <= set(keys)):
            continue
        renames = (f"{private(quoted(_stand_in(key, keys, _KEY_SYNONYMS) or '…'))} to {quoted(key)}" for key in missing)
        return Problem(
            f"the items of {name} have no {' or '.join(map(quoted, missing))} key",
            'the chat template reads "role" and "content"',
            f"rename {' and '.join(renames)} in each message",
            evidence=f"their keys are {private(listed(keys, 8))}",
        )
    return None


@check("formats-mixed", Severity.ERROR, eval_sets=True)
def formats_mixed(raw: RawFacts) -> Problem | None:
    """Some columns are plain text and others are lists of messages, and the trainer cannot join them."""
    if raw.is_file:
        raise NotApplicable
    plain = [name for name, column in raw.used.items() if column.kind == "text" and name != "label"]
    chats = [name for name, column in raw.used.items() if column.kind == "messages"]
    if not plain or not chats:
        return None
    role = "user" if plain[0] == "prompt" else "assistant"
    return Problem(
        f"plain text in {listed(plain)} is mixed with messages in {listed(chats)}",
        "the prompt and its answers must both be strings, or both be conversational",
        f'wrap it: dataset.map(lambda row: {{"{plain[0]}": [{{"role": "{role}", "content": row["{plain[0]}"]}}]}})',
    )


@check("cells-not-text", Severity.ERROR, explains=["formats-mixed"], eval_sets=True)
def cells_not_text(raw: RawFacts) -> Problem | None:
    """A column holds numbers or other values where text or messages belong."""
    if raw.is_file:  # a file's cells are judged one by one, as they are read
        raise NotApplicable
    for name, column in raw.used.items():
        wanted = ("messages",) if name in ("messages", "conversations") else ("text", "messages")
        wanted = ("text",) if len(raw.used) == 1 and name not in ("messages", "conversations", "prompt") else wanted
        if name == "label" or column.kind in (*wanted, "empty"):
            continue
        fix = f'convert it: dataset.cast_column({quoted(name)}, datasets.Value("string"))'
        if column.kind == "text":
            fix = f"parse it: dataset.map(lambda row: {{{quoted(name)}: json.loads(row[{quoted(name)}])}})"
        elif column.kind == "messages":
            fix = f'dataset.rename_column({quoted(name)}, "messages")'
        elif column.kind not in ("number", "bool"):
            fix = "turn each value into a string, with json.dumps for structured answers"
        return Problem(
            f"{name} holds {column.kind} values, where the trainer needs {' or '.join(wanted)}",
            "the column's type comes from how the file was written or parsed",
            fix,
            excerpts=[text_excerpt(raw.origin.name_row(0), raw.read_cell(0, name))],
        )
    return None


@check("formatting-func-wrong-type", Severity.ERROR, eval_sets=True)
def formatting_func_wrong_type(raw: RawFacts) -> Problem | None:
    """`formatting_func` returns something other than one string for a row."""
    if raw.bad_formatting is None:
        return None
    kind, row = raw.bad_formatting
    return Problem(
        f"formatting_func returned {kind}, not a string",
        "this version of TRL calls it on one row at a time, and tokenises what it returns",
        "return one string for the row that it is given",
        rows=[row],
    )


@check("rows-rejected", Severity.ERROR, eval_sets=True)
def rows_rejected(raw: RawFacts) -> Problem | None:
    """Rows cannot be turned into text: the chat template raises on them, or a cell has the wrong shape."""
    if not raw.is_file:
        raise NotApplicable
    if not raw.rejected_rows:
        return None
    return Problem(
        f"{of_all(len(raw.rejected_rows), raw.rows or 0)} cannot be turned into text",
        raw.rejection,
        "correct or remove these rows; the trainer would crash on the first",
        rows=raw.rejected_rows,
    )


@check("chat-template-missing", Severity.ERROR)
def chat_template_missing(raw: RawFacts) -> Problem | None:
    """The data is conversational, and the tokenizer has no chat template, as a base model's often has not."""
    if raw.has_chat_template or not any(column.kind == "messages" for column in raw.used.values()):
        return None
    return Problem(
        "the data has messages, and the tokenizer has no chat template",
        "nothing says how to turn messages into text",
        "use the instruct model's tokenizer, or set tokenizer.chat_template",
    )


@check("marker-never-matches", Severity.ERROR, eval_sets=True, needs=[_SEARCHED])
def marker_never_matches(facts: MarkerFacts) -> Problem | None:
    """A marker for `mask_responses` is in no row, or none was given and the tokenizer has no chat template."""
    excerpts = [text_excerpt(facts.origin.name_row(0), facts.example, most=400)] if facts.example else []
    if facts.response_marker is None:
        fix = 'pass the text that stands before each answer, as in response_marker="### Response:\\n"'
        cause = "the tokenizer has no chat template that marks the assistant's turns"
        return Problem("the response marker cannot be derived", cause, fix, excerpts=excerpts)
    for name, marker, found, right, harm in (
        (
            "response",
            facts.response_marker,
            facts.rows_with_response,
            facts.suggested_response,
            "every label would be masked",
        ),
        (
            "instruction",
            facts.instruction_marker,
            facts.rows_with_instruction,
            facts.suggested_instruction,
            "user turns would be trained",
        ),
    ):
        if marker is None or found:
            continue
        cause = "the rows were not rendered with this chat template, or have no such turn"
        fix = f"set {name}_marker to the text that stands before each such turn"
        edits = []
        if right:
            edits = [Edit(f"{name}_marker", right)]
            cause = f"it is not this model's marker: the chat template writes {quoted(right)}"
            fix = f"set {name}_marker={quoted(right)}, or leave it out and it is derived from the template"
        message = f"the {name} marker {quoted(marker)} is in none of the {facts.rows:,} rows, so {harm}"
        return Problem(message, cause, fix, excerpts=excerpts, edits=edits)
    return None


@check("file-read-differently", Severity.INFO, eval_sets=True)
def file_read_differently(facts: FileFacts) -> Problem | None:
    """`trainguard check` read the file with more care than `datasets.load_dataset` takes by default.

    In training, the same file would fail to load, or load as something else.
    """
    if not facts.quirks:
        return None
    return Problem(
        "load_dataset would not read this file the same way",
        "; ".join(quirk for quirk, _ in facts.quirks),
        "; ".join(dict.fromkeys(remedy for _, remedy in facts.quirks)),
    )
