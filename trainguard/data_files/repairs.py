"""Repair a prompt that the trainer would read twice or not at all, and tools that the chat template would lose."""

import json
from collections.abc import Mapping, Sequence
from statistics import mode
from typing import Any

from trainguard.checks.fidelity.read.parts import function_of, parsed, question_beside_pair, strings_in
from trainguard.hf.tokenizer.chat_template import ToolSupport

Chat = Sequence[Mapping[str, Any]]

_CHAT_COLUMNS = ("messages", "prompt", "completion", "chosen", "rejected")


def unread_question(pairs: Sequence[Mapping[str, Any]]) -> str | None:
    """The column with the question of most of these pairs, if their sides hold only the answers."""
    return mode(map(_unread_question, pairs))


def _unread_question(pair: Mapping[str, Any]) -> str | None:
    chosen = parsed(pair.get("chosen"))
    column = question_beside_pair({**pair, "chosen": chosen})
    is_in_the_side = column and any(pair[column].strip() in text for text in strings_in(chosen))
    return None if is_in_the_side else column


def with_prompt_once(row: dict[str, Any]) -> dict[str, Any]:
    """Cut the prompt's turns off each answer that opens with them. Either copy may lack the system turn."""
    row = dict(row)
    for name in ("completion", "chosen", "rejected"):
        if name not in row:
            continue
        system, asked = _split_off_system(row["prompt"])
        own_system, turns = _split_off_system(row[name])
        repeats = 0 < len(asked) < len(turns) and all(map(_are_one_turn, asked, turns))
        if repeats and all(map(_are_one_turn, system, own_system)):
            copies = zip([*(system or own_system), *asked], [*(own_system or system), *turns], strict=False)
            row["prompt"], row[name] = [{**turn, **copy} for turn, copy in copies], turns[len(asked) :]
    return row


def adds_to_pair(prompt: Any, pair: Mapping[str, Any]) -> bool:
    """Whether the prompt says anything that the sides do not both hold."""
    sides = ("".join(strings_in(pair.get(side))) for side in ("chosen", "rejected"))
    return any(text.strip() not in side for side in sides for text in strings_in(prompt))


def _split_off_system(chat: Chat) -> tuple[Chat, Chat]:
    count = 1 if chat and chat[0]["role"] == "system" else 0
    return chat[:count], chat[count:]


def _are_one_turn(turn: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Either may have further keys, such as a name."""
    return all(turn.get(key) == other.get(key) for key in {"tool_calls", *(turn.keys() & other.keys())})


def with_tools_kept(row: dict[str, Any], support: ToolSupport, *, is_from_arrow: bool) -> dict[str, Any]:
    """What the template cannot render goes into the text of a message, and a tool's result into a user turn."""
    tools = row.get("tools") if isinstance(row.get("tools"), list) else []
    chats = [name for name in _CHAT_COLUMNS if isinstance(row.get(name), list)]
    row = dict(row)
    for name in chats:
        row[name] = [_repaired_turn(turn, tools or [], support, is_from_arrow) for turn in row[name]]
    if tools and not support.renders_schemas:
        # The first is the prompt. A pair that has none holds the whole chat on both sides.
        for name in chats if chats[:1] == ["chosen"] else chats[:1]:
            row[name] = _with_schemas(row[name], tools)
    return row


def _repaired_turn(
    turn: Mapping[str, Any], tools: list[Any], support: ToolSupport, is_from_arrow: bool
) -> dict[str, Any]:
    # A table fills in None for the keys that only other messages have.
    repaired = {key: value for key, value in turn.items() if value is not None}
    repaired.setdefault("content", "")
    if repaired["role"] == "tool" and not support.renders_results:
        repaired["role"] = "user"
    if not isinstance(calls := repaired.get("tool_calls"), list):
        return repaired
    calls = [_call(parsed(call), tools, support, is_from_arrow) for call in calls]
    if support.renders_calls or not isinstance(repaired["content"], str):
        return {**repaired, "tool_calls": calls}
    written = repaired.pop("tool_calls")
    # The text has only each function, and a call may also have an id.
    if any(isinstance(call, Mapping) and "function" in call and call.keys() - {"type", "function"} for call in calls):
        repaired["original_tool_calls"] = written
    lines = [json.dumps(function_of(call) or call, ensure_ascii=False) for call in calls]
    return {**repaired, "content": "\n".join(filter(None, [repaired["content"], *lines]))}


def _call(call: Any, tools: list[Any], support: ToolSupport, is_from_arrow: bool) -> Any:
    function = function_of(call)
    arguments = parsed(function.get("arguments"))
    if not isinstance(arguments, Mapping):
        return call
    schema = next((tool for tool in map(function_of, tools) if tool.get("name") == function.get("name")), {})
    declared = (schema.get("parameters") or {}).get("properties") or {}
    # And for the arguments that only other tools take. A null in JSON text is the user's own.
    if is_from_arrow and not isinstance(function["arguments"], str):
        arguments = {key: value for key, value in arguments.items() if value is not None or declared.get(key)}
    if support.renders_calls and support.needs_string_arguments:
        arguments = json.dumps(arguments, ensure_ascii=False)
    function = {**function, "arguments": arguments}
    return {**call, "function": function} if call.get("function") else function


def _with_schemas(chat: list[dict[str, Any]], tools: list[Any]) -> list[dict[str, Any]]:
    """In the system turn, or else the first turn, since some templates refuse a system turn."""
    first, *rest = chat
    names = [str(function_of(tool).get("name")) for tool in tools]
    if not isinstance(first["content"], str) or all(f'"{name}"' in first["content"] for name in names):
        return chat
    schemas = "Tools:\n" + "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    parts = [first["content"], schemas] if first["role"] == "system" else [schemas, first["content"]]
    return [{**first, "content": "\n\n".join(filter(None, parts))}, *rest]
