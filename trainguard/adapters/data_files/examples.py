"""Bring a row of any common layout into the form that TRL's trainers read."""

from __future__ import annotations

import ast
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from trainguard.adapters.compat import prompt_extractor
from trainguard.adapters.data_files.csv_rows import plain_name
from trainguard.adapters.data_files.limits import is_too_deep
from trainguard.adapters.data_files.records import Record
from trainguard.adapters.paths import UnreadableInput
from trainguard.facts.base import Task
from trainguard.privacy import private

TASKS = {"sft": Task.CAUSAL, "kto": Task.KTO, "dpo": Task.PAIRS, "reward": Task.REWARD, "grpo": Task.ONLINE}


@dataclass(frozen=True)
class Layout:
    """A set of columns that means something, and the tasks that it can serve."""

    name: str
    columns: tuple[str, ...]
    tasks: tuple[str, ...]


# The first that fits is taken, and its first task is the default.
LAYOUTS = (
    Layout("pre-tokenised rows", ("input_ids",), ("sft",)),
    Layout("preference pairs", ("prompt", "chosen", "rejected"), ("dpo", "reward", "kto")),
    Layout("ShareGPT preference pairs", ("conversations", "chosen", "rejected"), ("dpo", "reward", "kto")),
    Layout("Alpaca preference pairs", ("instruction", "chosen", "rejected"), ("dpo", "reward", "kto")),
    Layout("preference pairs with no prompt column", ("chosen", "rejected"), ("dpo", "reward", "kto")),
    Layout("KTO labels", ("prompt", "completion", "label"), ("kto",)),
    Layout("KTO labels on messages", ("messages", "label"), ("kto",)),
    Layout("KTO labels on ShareGPT", ("conversations", "label"), ("kto",)),
    Layout("KTO labels on Alpaca", ("instruction", "output", "label"), ("kto",)),
    Layout("prompts and completions", ("prompt", "completion"), ("sft",)),
    Layout("messages", ("messages",), ("sft",)),
    Layout("ShareGPT", ("conversations",), ("sft",)),
    Layout("Alpaca", ("instruction", "output"), ("sft",)),
    Layout("text", ("text",), ("sft",)),
    Layout("prompts", ("prompt",), ("grpo",)),
)
_TOKEN_COLUMNS = ("input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks")
KNOWN_COLUMNS = frozenset(
    {name for layout in LAYOUTS for name in layout.columns}
    | {*_TOKEN_COLUMNS, "input", "system", "history", "tools", "chat_template_kwargs"}
)
_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_BOOLEAN_WORDS = {"true": True, "yes": True, "false": False, "no": False}


class MissingCell(Exception):
    """A cell that the layout needs is None, or a message in it has no role or content."""

    def __init__(self, column: str, *, in_message: bool = False) -> None:
        self.column, self.in_message = column, in_message


class BadRow(Exception):
    """The text says what is wrong with it, and marks as private whatever it quotes."""


@dataclass
class Examples:
    """Finds the layout of raw rows, and converts each. `mapping` gives the data's name for a column that TRL reads."""

    task: str | None
    mapping: Mapping[str, str]
    template: str | None
    quirks: dict[str, str]
    layout: Layout | None = None
    columns: tuple[str, ...] = ()
    _names: dict[str, str] = field(default_factory=dict)

    def detect(self, first: Sequence[Record]) -> None:
        """Find the layout from the keys of several rows, since any one of them may lack a key."""
        record = replace(first[0], cells={name: None for one in first for name in one.cells})
        self.columns = tuple(map(str, record.cells))
        for wanted, given in self.mapping.items():
            if plain_name(given) not in map(plain_name, self.columns):
                columns = private(", ".join(self.columns))
                raise UnreadableInput(f"{record}: there is no column {given!r} for {wanted}; the columns are {columns}")
        names = set(self._renamed(record))
        # A lone prompt column is more often half of a misnamed pair than a GRPO dataset.
        fitting = (
            one
            for one in LAYOUTS
            if set(one.columns) <= names
            and (self.task in one.tasks if self.task else one.tasks != ("grpo",) or len(names) == 1)
        )
        self.layout = next(fitting, None)
        self.task = self.task or (self.layout.tasks[0] if self.layout else None)

    def convert(self, record: Record) -> list[dict[str, Any]]:
        """One example, or two where KTO is given a pair."""
        assert self.layout is not None
        cells, used = self._renamed(record), self.layout.columns
        for name in used:
            if cells.get(name) is None:
                raise MissingCell(name)
        if "input_ids" in used:
            return [
                {name: self._token_ids(cells[name], name) for name in _TOKEN_COLUMNS if cells.get(name) is not None}
            ]
        row: dict[str, Any] = {
            name: self._text(cells[name], name) if name == "text" else self._turns_or_text(cells[name], name)
            for name in used
            if name not in ("label", "instruction")
        }
        if "instruction" in used:
            row = self._from_alpaca(cells, row)
        if "conversations" in row:
            system = (
                [{"role": "system", "content": self._text(cells["system"], "system")}] if cells.get("system") else []
            )
            row["prompt" if "chosen" in row else "messages"] = system + row.pop("conversations")
            row = {name: _as_turns(value, "assistant") for name, value in row.items()}
        if "label" in used and "messages" in row:
            *prompt, answer = row.pop("messages")
            row.update(prompt=prompt, completion=[answer])
        if len({type(value) for value in row.values()}) > 1:
            raise BadRow("plain text is mixed with lists of messages; a prompt and its answers must be of one kind")
        if "prompt" not in row and "chosen" in row and self.task != "reward":
            row = _with_prompt(row)
        extras = {
            name: self._parsed(cells[name], name) for name in ("tools", "chat_template_kwargs") if cells.get(name)
        }
        if self.task == "kto" and "chosen" in row:
            return [
                {"prompt": row["prompt"], "completion": row[side], "label": side == "chosen", **extras}
                for side in ("chosen", "rejected")
            ]
        return [{**row, **extras, **({"label": self._kto_label(cells["label"], record)} if "label" in used else {})}]

    def _renamed(self, record: Record) -> dict[str, Any]:
        for name in record.cells.keys() - self._names.keys():
            plain = plain_name(name)
            mapped = next((wanted for wanted, given in self.mapping.items() if plain_name(given) == plain), None)
            self._names[name] = mapped or ("" if plain in self.mapping else "label" if plain == "kto_tag" else plain)
            if not mapped and plain != name and plain in KNOWN_COLUMNS:
                self.quirks[f"the column {name!r} was read as {plain}"] = "rename the columns"
        return {self._names[name]: value for name, value in record.cells.items()}

    def _parsed(self, value: Any, name: str) -> Any:
        """A value that a CSV file or a careless export holds as JSON, or as Python's repr, in a string."""
        if not isinstance(value, str):
            return value.tolist() if hasattr(value, "tolist") else value
        for parse in (json.loads, ast.literal_eval):
            try:
                parsed = parse(value.strip())
                json.dumps(parsed, ensure_ascii=False).encode()
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
            if is_too_deep(parsed):
                break
            if name != "tools":
                self.quirks[f"{name} holds lists as strings"] = "parse them with json.loads in a map()"
            return parsed
        raise BadRow(f"{name} is a string that is not JSON, or is nested too deep")

    def _token_ids(self, value: Any, name: str) -> list[int]:
        ids = self._parsed(value, name)
        if (
            not isinstance(ids, list)
            or not set(map(type, ids)) <= {int, bool}
            or max(map(abs, ids), default=0) >= 2**31
        ):
            raise BadRow(f"{name} is not a list of token-sized integers")
        return ids

    def _text(self, value: Any, name: str) -> str:
        if isinstance(value, str):
            return value
        if not isinstance(value, int | float):
            raise BadRow(f"{name} holds a {type(value).__name__} where text belongs")
        self.quirks[f"{name} holds numbers or booleans, which the trainer cannot tokenise"] = "store them as strings"
        return json.dumps(value)

    def _turns_or_text(self, value: Any, name: str) -> Any:
        must_be_turns = name in ("messages", "conversations")
        if isinstance(value, str) and (
            must_be_turns or value.lstrip().startswith(('[{"role', "[{'role", '[{"content', "[{'content"))
        ):
            value = self._parsed(value, name)
        if isinstance(value, Mapping) and name in ("chosen", "rejected"):
            value = [value]
        if not must_be_turns and (name == "output" or not isinstance(value, list)):
            return self._text(value, name)
        if not isinstance(value, list) or not value or not all(isinstance(turn, Mapping) for turn in value):
            raise BadRow(f"{name} is not a list of one or more messages")
        return [self._turn(turn, name) for turn in value]

    def _turn(self, turn: Mapping[str, Any], column: str) -> Mapping[str, Any]:
        if type(turn.get("role")) is type(turn.get("content")) is str:
            return turn
        keys = {plain_name(key): value for key, value in turn.items()}
        if not ({"role", "from"} & keys.keys() and {"content", "value", "tool_calls"} & keys.keys()):
            keys_given = private(", ".join(map(repr, turn)))
            raise BadRow(f'a message in {column} needs "role" and "content", and has {keys_given}')
        speaker, content = keys.pop("from", None), keys.pop("value", keys.get("content"))
        role = keys.get("role") if speaker is None else _ROLES.get(str(speaker), speaker)
        if not isinstance(role, str) or (content is None and not keys.get("tool_calls")):
            raise MissingCell(column, in_message=True)
        if speaker == "function_call" and "tool_calls" in (self.template or ""):
            calls = self._parsed(content, "tools")
            wrapped = [
                {"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])
            ]
            return {"role": role, "content": "", "tool_calls": wrapped}
        return {
            **keys,
            "role": role,
            "content": content
            if isinstance(content, list)
            else self._text("" if content is None else content, "content"),
        }

    def _from_alpaca(self, cells: Mapping[str, Any], answers: dict[str, Any]) -> dict[str, Any]:
        parts = (
            self._text(cells[name], name) for name in ("instruction", "input") if cells.get(name) not in (None, "")
        )
        question = "\n".join(parts)
        answers = {"completion" if name == "output" else name: value for name, value in answers.items()}
        if self.template is None:
            return {"prompt": question + "\n", **answers}
        turns = [{"role": "system", "content": self._text(cells["system"], "system")}] if cells.get("system") else []
        history = self._parsed(cells["history"], "history") if cells.get("history") else []
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise BadRow("history is not a list of [question, answer] pairs")
        for asked, answered in history:
            turns += _as_turns(self._text(asked, "history"), "user") + _as_turns(
                self._text(answered, "history"), "assistant"
            )
        return {
            "prompt": turns + _as_turns(question, "user"),
            **{name: _as_turns(value, "assistant") for name, value in answers.items()},
        }

    def _kto_label(self, value: Any, record: Record) -> float:
        if isinstance(value, int | float) and abs(value) < 1e300:
            return value
        word = str(value).strip().lower()
        is_table = ".csv" in record.place.lower() or ".tsv" in record.place.lower()
        if not is_table or word in ("yes", "no") or word != str(value).lower():
            self.quirks["label holds strings, which KTOTrainer cannot count"] = "convert them to booleans"
        try:
            return _BOOLEAN_WORDS[word] if word in _BOOLEAN_WORDS else float(word)
        except ValueError:
            raise BadRow("label is neither true, false nor a number") from None


def _with_prompt(pair: dict[str, Any]) -> dict[str, Any]:
    """Split off the opening that both sides share, as TRL does."""
    if (extract_prompt := prompt_extractor()) is None:
        raise UnreadableInput("this version of TRL needs a prompt column beside chosen and rejected")
    return dict(extract_prompt(pair)) if pair["chosen"] != pair["rejected"] else {**pair, "prompt": pair["chosen"][:0]}


def _as_turns(value: Any, role: str) -> list[Any]:
    return value if isinstance(value, list) else [{"role": role, "content": value}]
