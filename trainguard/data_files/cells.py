"""Read one cell of a raw row as text, messages, token ids or a label."""

import ast
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from trainguard.checks.fidelity.read.parts import function_of, parsed
from trainguard.core.facts.raw import SHAREGPT_ROLES
from trainguard.core.privacy import private
from trainguard.data_files.csv_rows import plain_name
from trainguard.data_files.limits import is_too_deep

_MESSAGE_KEYS = ("role", "content", "from", "value", "tool_calls")
_BOOLEAN_WORDS = {"true": True, "yes": True, "false": False, "no": False}


class BadRow(Exception):
    """The text says what is wrong with it, and marks as private whatever it quotes. `code` is that of its check."""

    def __init__(self, reason: str, code: str = "rows-rejected") -> None:
        super().__init__(reason)
        self.code = code


class MissingCell(BadRow):
    """A cell that the layout needs is None, or a message in it has no role or content."""

    def __init__(
        self, column: str, *, in_message: bool = False, stands_for_none: str = "", others: tuple[str, ...] = ()
    ) -> None:
        """`stands_for_none` is what the cell holds instead. `others` are the keys of a row that lacks this one."""
        reason = f"a message in {column} has None for its role or content" if in_message else f"{column} is None"
        if stands_for_none:
            reason = f"{column} is {stands_for_none}"
        if others:
            reason = f"the row has no {column}, only {private(', '.join(map(repr, others)))}"
        super().__init__(reason, "null-cells")
        self.column, self.in_message = column, in_message


@dataclass
class CellReader:
    """It notes in `quirks` what `datasets` would read otherwise, and in `conversions` what the trainer would."""

    quirks: dict[str, str]
    # Whether ShareGPT's roles are renamed under the key "role" too, and function calls become tool calls.
    repairs: bool = False
    conversions: dict[str, None] = field(default_factory=dict)
    has_sharegpt_keys: bool = False

    def parsed(self, value: Any, name: str) -> Any:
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
            if name not in ("tools", "a function_call"):
                self.quirks[f"{name} holds lists as strings"] = "parse them with json.loads in a map()"
            return parsed
        raise BadRow(f"{name} is a string that is not JSON, or is nested too deep")

    def token_ids(self, value: Any, name: str) -> list[int]:
        ids = self.parsed(value, name)
        are_integers = isinstance(ids, list) and set(map(type, ids)) <= {int, bool}
        if not are_integers or max(map(abs, ids), default=0) >= 2**31:
            raise BadRow(f"{name} is not a list of token-sized integers")
        return list(ids)

    def text(self, value: Any, name: str) -> str:
        if isinstance(value, str):
            return value
        if is_nan(value):
            raise BadRow(f"{name} is NaN, where text belongs")
        if not isinstance(value, int | float):
            raise BadRow(f"{name} holds a {type(value).__name__} where text belongs")
        self.quirks[f"{name} holds numbers or booleans, which the trainer cannot tokenize"] = "store them as strings"
        return json.dumps(value)

    def holds_turns(self, value: Any) -> bool:
        """Whether it is a list of messages, also where that is written out in a string."""
        if isinstance(value, str) and value.lstrip().startswith(('[{"role', "[{'role", '[{"content', "[{'content")):
            try:
                value = CellReader({}).parsed(value, "")
            except BadRow:
                return False
            return isinstance(value, list) and all(isinstance(turn, dict) and "role" in turn for turn in value)
        return isinstance(value, list | Mapping)

    def turns(self, value: Any, name: str) -> list[Mapping[str, Any]]:
        value = self.parsed(value, name)
        if isinstance(value, Mapping) and name in ("chosen", "rejected"):
            self.conversions[f"{name} is one message, and not a list of them"] = None
            value = [value]
        if not isinstance(value, list) or not all(isinstance(turn, Mapping) for turn in value):
            raise BadRow(f"{name} is not a list of one or more messages")
        if not value:
            raise BadRow(f"{name} is not a list of one or more messages", "content-empty")
        return [self._turn(turn, name) for turn in value]

    def kto_label(self, value: Any, *, is_from_table: bool) -> float:
        if isinstance(value, int | float) and abs(value) < 1e300:
            return value
        word = str(value).strip().lower()
        if not is_from_table or word in ("yes", "no") or word != str(value).lower():
            self.quirks["label holds strings, which KTOTrainer cannot count"] = "convert them to booleans"
        try:
            return _BOOLEAN_WORDS[word] if word in _BOOLEAN_WORDS else float(word)
        except ValueError:
            raise BadRow("label is neither true, false nor a number") from None

    def _turn(self, turn: Mapping[str, Any], column: str) -> Mapping[str, Any]:
        if self.repairs:
            turn = _with_names_of_tools(turn)
            _require_whole_arguments(turn.get("tool_calls"))
        is_plain = type(turn.get("role")) is type(turn.get("content")) is str
        if is_plain and not (self.repairs and _usual_role(turn["role"]) != turn["role"]):
            return turn
        keys = _with_plain_keys(turn)
        self.has_sharegpt_keys = self.has_sharegpt_keys or ("from" in keys and "role" not in keys)
        speaker = keys.pop("role" if "role" in keys else "from", None)
        content = keys.pop("content" if "content" in keys else "value", None)
        if not isinstance(speaker, str) or (content is None and not keys.get("tool_calls")):
            self._refuse(turn, column)
        role = _usual_role(speaker)
        if role != speaker:
            self.conversions["the trainer would keep roles such as gpt, which no model is prompted with"] = None
        if speaker.strip().lower() == "function_call":
            calls = self.parsed(content, "a function_call")
            wrapped = [
                {"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])
            ]
            return {**keys, "role": role, "content": "", "tool_calls": [*(keys.get("tool_calls") or ()), *wrapped]}
        is_text = content is not None and not isinstance(content, list)
        return {**keys, "role": role, "content": self.text(content, "content") if is_text else content}

    def _refuse(self, turn: Mapping[str, Any], column: str) -> NoReturn:
        """In a table all messages have the same keys, so one with other keys shows as None beside those."""
        filled = {plain_name(key) for key, value in turn.items() if value is not None}
        has_keys = {"role", "from"} & set(turn) and {"content", "value", "tool_calls"} & set(turn)
        if not has_keys or (filled and filled.isdisjoint({"role", "content", "from", "value"})):
            given = private(", ".join(repr(key) for key in turn if plain_name(key) in filled))
            raise BadRow(f'a message in {column} needs "role" and "content", and has {given}', "message-keys-wrong")
        raise MissingCell(column, in_message=True)


def is_nan(cell: Any) -> bool:
    """pandas gives NaN for a missing value."""
    return isinstance(cell, float) and math.isnan(cell)


def _usual_role(role: str) -> str:
    """For ShareGPT's roles, and for the usual ones in another case or with spaces."""
    plain = role.strip().lower()
    return SHAREGPT_ROLES.get(plain, plain if plain in ("system", "user", "assistant", "tool") else role)


def _with_plain_keys(turn: Mapping[str, Any]) -> dict[str, Any]:
    """Without the None that a table fills in. The keys that templates read may be written in another case."""
    keys = {key: value for key, value in turn.items() if value is not None}
    for key in list(keys):
        if (plain := plain_name(key)) in _MESSAGE_KEYS and plain not in keys:
            keys[plain] = keys.pop(key)
    return keys


def _with_names_of_tools(turn: Mapping[str, Any]) -> Mapping[str, Any]:
    """Chat templates know "tool" and "tool_calls", which replaced "function" and "function_call"."""
    if turn.get("role") == "function":
        return {**turn, "role": "tool"}
    if not isinstance(call := turn.get("function_call"), Mapping) or turn.get("tool_calls"):
        return turn
    rest = {key: value for key, value in turn.items() if key != "function_call"}
    return {**rest, "tool_calls": [{"type": "function", "function": call}]}


def _require_whole_arguments(calls: Any) -> None:
    """Some tools take free text, so only arguments that open as JSON must parse."""
    for call in calls if isinstance(calls, list) else ():
        arguments = parsed(function_of(call).get("arguments"))
        if isinstance(arguments, str) and arguments.lstrip().startswith("{"):
            raise BadRow("the arguments of a tool call are broken JSON")
