"""Files, columns and cells that a trainer's constructor cannot read."""

import difflib
import shlex

import numpy as np

from trainguard.core.excerpts import text_excerpt
from trainguard.core.facts.base import Task
from trainguard.core.facts.raw import FileFacts, MarkerFacts, RawFacts
from trainguard.core.needs import need
from trainguard.core.privacy import private
from trainguard.core.registry import NotApplicable, Problem, check
from trainguard.core.wording import counted, listed, of_all, quoted
from trainguard.findings import Edit, Severity

_CLASS_COLUMNS = ("category", "class", "sentiment", "intent", "topic", "target")
_SYNONYMS = {
    "prompt": ("question", "instruction", "query", "input", "problem", "context", "source"),
    "completion": ("answer", "output", "response", "target", "solution", "reply"),
    "chosen": ("better", "preferred", "accepted", "winner", "good", "positive", "response_j", "best"),
    "rejected": ("worse", "dispreferred", "loser", "bad", "negative", "response_k", "worst"),
    "label": ("labels", "vote", "kto_tag", "is_good", "desirable", "rating", "score", *_CLASS_COLUMNS),
    "messages": ("conversation", "conversations", "chat", "dialogue", "dialog"),
    "text": ("content", "document", "body", "sentence", "review", "comment"),
}
_KEY_SYNONYMS: dict[str, tuple[str, ...]] = {
    "role": ("from", "speaker", "author"),
    "content": ("value", "text", "message"),
}
# Renaming the others would leave these behind, and they are part of the prompt.
_PROMPT_PARTS = ("input", "context", "system", "history")
_TASK_NAMES = {Task.KTO: "kto", Task.PAIRS: "dpo", Task.REWARD: "reward", Task.ONLINE: "grpo"}
_SEARCHED = need(
    "rows to search",
    lambda facts: facts.rows or facts.response_marker is None,
    "a stream is masked as it is read, so its markers are not counted",
)


def _closest_name(wanted: str, spare: list[str], synonyms: dict[str, tuple[str, ...]]) -> str | None:
    by_spelling = {name.strip().lower(): name for name in spare}
    known = [name for name in (wanted, *synonyms.get(wanted, ())) if name in by_spelling]
    near = (
        known
        or [name for name in by_spelling if wanted in name]
        or difflib.get_close_matches(wanted, by_spelling, 1, 0.75)
    )
    return by_spelling[near[0]] if near else None


def _convert(raw: RawFacts, columns: dict[str, str] | None = None) -> str:
    """The fix for a layout that takes more than new names."""
    options = f', task="{_TASK_NAMES[raw.task]}"' if raw.task in _TASK_NAMES else ""
    options += f", columns={private(columns)}" if columns else ""
    return f"convert it, and train on the result's .dataset: trainguard.clean(dataset, tokenizer{options})"


def _as_alpaca(raw: RawFacts, renames: dict[str, str]) -> dict[str, str] | None:
    """The mapping under which the columns are Alpaca's, if new names alone would lose part of each prompt."""
    spare = [name for name in _PROMPT_PARTS if name in raw.columns and name not in renames]
    if not spare or "prompt" not in renames.values() or raw.task is Task.ONLINE:
        return None
    alpaca = {"prompt": "instruction", "completion": "output"}
    columns = {alpaca.get(new, new): old for old, new in renames.items()}
    if "completion" in raw.columns:
        columns["output"] = "completion"
    if "context" in spare and "input" not in spare:
        columns["input"] = "context"
    return {new: old for new, old in columns.items() if new != old}


def _rename_or_convert(raw: RawFacts, renames: dict[str, str]) -> str:
    alpaca = _as_alpaca(raw, renames)
    if raw.is_file:
        mapping = {new: old for old, new in renames.items()} if alpaca is None else alpaca
        flags = " ".join(f"--column {shlex.quote(f'{new}={old}')}" for new, old in mapping.items())
        return f"say which they are: {private(flags)}, or in Python columns={private(mapping)}"
    return f"dataset.rename_columns({private(renames)})" if alpaca is None else _convert(raw, alpaca)


@check("dataset-empty", Severity.ERROR, explains=["columns-missing", "no-steps"], eval_sets=True)
def dataset_empty(raw: RawFacts) -> Problem | None:
    """The dataset has no rows.

    TRL's constructors raise a bare StopIteration on it.
    """
    if raw.rows != 0:
        return None
    return Problem("the dataset is empty", "a filter, split or path left no rows", "print len(dataset) after each step")


@check("columns-missing", Severity.ERROR, eval_sets=True, assumes_library=True)
def columns_missing(raw: RawFacts) -> Problem | None:
    """The dataset has none of the sets of columns that the trainer reads."""
    if raw.used or raw.is_tokenized or raw.has_formatting_func:
        return None
    fix = "rename or map the columns to one of those sets"
    for layout in sorted(raw.layouts, key=lambda names: (-len(set(names) & set(raw.columns)), -len(names))):
        spare = [name for name in raw.columns if name not in layout]
        missing = [name for name in layout if name not in raw.columns]
        renames = {old: new for new in missing if (old := _closest_name(new, spare, _SYNONYMS))}
        if len(renames) == len(missing):
            fix = _rename_or_convert(raw, renames)
            break
    if {"messages", "conversations"} & set(raw.columns) and raw.task in (Task.KTO, Task.PAIRS) and not raw.is_file:
        fix = _convert(raw)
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
    """A cell, or a message's role or content, is None.

    A blank CSV cell becomes None. A tool call needs no content.
    """
    judged = {name: column for name, column in raw.used.items() if name != "label" or raw.is_file}
    in_cells = {name: column.null_rows for name, column in judged.items() if len(column.null_rows)}
    in_messages = {name: column.null_message_rows for name, column in judged.items() if len(column.null_message_rows)}
    if not in_cells and not in_messages:
        return None
    found = np.unique(np.concatenate([*in_cells.values(), *in_messages.values()]))
    gaps = [f"{' or '.join(in_cells)} is None"] if in_cells else []
    fix = "fill in these rows, or drop them with "
    if in_messages:
        gaps.append(f"a message in {' or '.join(in_messages)} has None for its role or content")
    if raw.is_file:
        fix += "`trainguard clean`"
    elif in_messages:
        fix += "trainguard.clean(dataset, tokenizer).dataset"
    else:
        fix += f"dataset.filter(lambda row: {' and '.join(f'row[{quoted(name)}] is not None' for name in in_cells)})"
    return Problem(
        f"{', or '.join(gaps)} in {of_all(len(found), raw.rows or len(found))}",
        "the value is missing in the source, and None cannot be tokenized",
        fix,
        rows=found,
    )


@check("message-keys-wrong", Severity.ERROR, explains=["null-cells"], eval_sets=True, assumes_library=True)
def message_keys_wrong(raw: RawFacts) -> Problem | None:
    """Messages lack the keys "role" and "content", which chat templates read."""
    for name, column in raw.used.items():
        keys = list(column.message_keys)
        missing = [key for key in ("role", "content") if key not in keys]
        # SFTTrainer converts ShareGPT's keys itself.
        if column.kind != "messages" or not missing or (raw.task is Task.CAUSAL and {"from", "value"} <= set(keys)):
            continue
        renames = (
            f"{private(quoted(_closest_name(key, keys, _KEY_SYNONYMS) or '…'))} to {quoted(key)}" for key in missing
        )
        return Problem(
            f"the items of {name} have no {' or '.join(map(quoted, missing))} key",
            'the chat template reads "role" and "content"',
            _convert(raw) if {"from", "value"} <= set(keys) else f"rename {' and '.join(renames)} in each message",
            evidence=f"their keys are {private(listed(keys, 8))}",
        )
    return None


@check("formats-mixed", Severity.ERROR, eval_sets=True, assumes_library=True)
def formats_mixed(raw: RawFacts) -> Problem | None:
    """Some columns are plain text and others are lists of messages, and the trainer cannot join them."""
    if raw.is_file:
        raise NotApplicable
    plain = [name for name, column in raw.used.items() if column.kind == "text" and name != "label"]
    chats = [name for name, column in raw.used.items() if column.kind == "messages"]
    if not plain or not chats:
        return None
    return Problem(
        f"plain text in {listed(plain)} is mixed with messages in {listed(chats)}",
        "the prompt and its answers must both be strings, or both be conversational",
        _convert(raw),
    )


@check("cells-not-text", Severity.ERROR, explains=["formats-mixed"], eval_sets=True, assumes_library=True)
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
        elif column.kind == "dict" and name in ("chosen", "rejected"):
            fix = _convert(raw)
        elif column.kind not in ("number", "bool"):
            fix = "turn each value into a string, with json.dumps for structured answers"
        return Problem(
            f"{name} holds {column.kind} values, where the trainer needs {' or '.join(wanted)}",
            "the column's type comes from how the file was written or parsed",
            fix,
            excerpts=[text_excerpt(raw.origin.name_row(0), raw.read_cell(0, name))],
        )
    return None


@check("formatting-func-wrong-type", Severity.ERROR, eval_sets=True, assumes_library=True)
def formatting_func_wrong_type(raw: RawFacts) -> Problem | None:
    """`formatting_func` returns something other than one string for a row."""
    if raw.bad_formatting is None:
        return None
    kind, row = raw.bad_formatting
    return Problem(
        f"formatting_func returned {kind}, not a string",
        "this version of TRL calls it on one row at a time, and tokenizes what it returns",
        "return one string for the row that it is given",
        rows=[row],
    )


@check("rows-rejected", Severity.ERROR, eval_sets=True)
def rows_rejected(raw: RawFacts) -> Problem | None:
    """Rows cannot be turned into text: the chat template raises on them, or a cell has the wrong shape.

    A trainer's rows are rendered only once its constructor has crashed, and those that raise the same error are named.
    That search takes as long as the constructor did and 5 seconds more, so `trainguard check` may find further rows.
    """
    if not (raw.is_file or raw.rejected_rows):
        raise NotApplicable
    if not raw.rejected_rows:
        return None
    if len(raw.rejected_rows) == raw.rows:
        fix = "no row passes, so correct what they all share: the chat template, or the code that writes the rows"
    else:
        fix = "correct these rows, or leave them out with `trainguard clean`; the trainer would crash on the first"
    return Problem(
        f"{of_all(len(raw.rejected_rows), raw.rows or 0)} cannot be turned into text",
        raw.rejection,
        fix,
        rows=raw.rejected_rows,
    )


@check("chat-template-missing", Severity.ERROR, assumes_library=True)
def chat_template_missing(raw: RawFacts) -> Problem | None:
    """The data is conversational, and the tokenizer has no chat template.

    A base model's tokenizer often has none.
    """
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
    for name, marker, found, right in (
        ("response", facts.response_marker, facts.rows_with_response, facts.suggested_response),
        ("instruction", facts.instruction_marker, facts.rows_with_instruction, facts.suggested_instruction),
    ):
        if marker is None or found:
            continue
        cause = "the rows were not rendered with this chat template, or have no such turn"
        fix = f"set {name}_marker to the text that stands before each such turn"
        if facts.origin.is_raw_data:
            fix += "; `trainguard clean` lists the chats that have none"
        edits = []
        if facts.other_role and name == "response":
            cause = f"the answers stand under the role {quoted(facts.other_role)}, which no model is prompted with"
            fix = (
                "rename the roles, and keep the marker; for ShareGPT, use trainguard.clean(dataset, tokenizer).dataset"
            )
        elif right:
            edits = [Edit(f"{name}_marker", right)]
            cause = f"it is not this model's marker: the chat template writes {quoted(right)}"
            fix = f"set {name}_marker={quoted(right)}, or leave it out and it is derived from the template"
        harm = "every label would be masked" if name == "response" else "user turns would be trained"
        message = f"the {name} marker {quoted(marker)} is in none of the {facts.rows:,} rows, so {harm}"
        return Problem(message, cause, fix, excerpts=excerpts, edits=edits)
    return None


@check("file-read-differently", Severity.INFO, eval_sets=True)
def file_read_differently(facts: FileFacts) -> Problem | None:
    """`datasets.load_dataset`, with its defaults, would not read the file as `trainguard check` did.

    In training, the same file would fail to load, or load as something else.
    """
    if not facts.quirks:
        return None
    return Problem(
        "load_dataset would not read this file the same way",
        "; ".join(quirk for quirk, _ in facts.quirks),
        "; ".join(dict.fromkeys(remedy for _, remedy in facts.quirks)) + "; or convert it with `trainguard clean`",
    )


@check("layout-needs-converting", Severity.WARNING)
def layout_needs_converting(facts: FileFacts) -> Problem | None:
    """The data was judged after a conversion that TRL's trainers do not make, as from Alpaca or ShareGPT.

    They would refuse it as it is, or train on something else. Ignore this where a framework such as LLaMA-Factory, or
    your own formatting code, does the conversion.
    """
    if not facts.conversions:
        return None
    return Problem(
        f"the trainer would not read this data as it was checked, as {facts.layout}",
        "; ".join(facts.conversions),
        "train on what `trainguard clean` makes of it; in Python, trainguard.clean(data, tokenizer).dataset",
    )


@check("line-broken", Severity.ERROR)
def line_broken(facts: FileFacts) -> Problem | None:
    """Lines of a file cannot be parsed.

    `clean` leaves them out, where `check` refuses the file at the first.
    """
    if not facts.broken_lines:
        return None
    return Problem(
        f"{counted(len(facts.broken_lines), 'line')} cannot be read",
        next(iter(facts.broken_lines.values())),
        "fix these lines, or write the file again with a JSON or CSV library",
        rows=list(facts.broken_lines),
    )
