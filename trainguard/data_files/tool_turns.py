"""Put a chat's tools and tool calls into the form in which this chat template keeps them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from trainguard.checks.fidelity.read.parts import function_of, parsed
from trainguard.hf.tokenizer.chat_template import ToolSupport


def with_tools_kept(row: dict[str, Any], support: ToolSupport, *, is_from_arrow: bool) -> dict[str, Any]:
    """What the template cannot render goes into the text of a message, and a tool's result into a user turn."""
    tools = row.get("tools") if isinstance(row.get("tools"), list) else []
    chats = [
        name for name in ("messages", "prompt", "completion", "chosen", "rejected") if isinstance(row.get(name), list)
    ]
    row = {
        **row,
        **{name: [_mended(turn, tools or [], support, is_from_arrow) for turn in row[name]] for name in chats},
    }
    if tools and not support.renders_schemas:
        # The first is the prompt. A pair that has none holds the whole chat on both sides.
        for name in chats if chats[:1] == ["chosen"] else chats[:1]:
            row[name] = _with_schemas(row[name], tools)
    return row


def _mended(turn: Mapping[str, Any], tools: list[Any], support: ToolSupport, is_from_arrow: bool) -> dict[str, Any]:
    # A table fills in None for the keys that only other messages have.
    mended = {key: value for key, value in turn.items() if value is not None}
    mended.setdefault("content", "")
    if mended["role"] == "tool" and not support.renders_results:
        mended["role"] = "user"
    if not isinstance(calls := mended.get("tool_calls"), list):
        return mended
    calls = [_call(parsed(call), tools, support, is_from_arrow) for call in calls]
    if support.renders_calls or not isinstance(mended["content"], str):
        return {**mended, "tool_calls": calls}
    written = mended.pop("tool_calls")
    # The text has only each function, and a call may also have an id.
    if any(isinstance(call, Mapping) and "function" in call and call.keys() - {"type", "function"} for call in calls):
        mended["original_tool_calls"] = written
    lines = [json.dumps(function_of(call) or call, ensure_ascii=False) for call in calls]
    return {**mended, "content": "\n".join(filter(None, [mended["content"], *lines]))}


def _call(call: Any, tools: list[Any], support: ToolSupport, is_from_arrow: bool) -> Any:
    function = function_of(call)
    arguments = parsed(function.get("arguments"))
    if not isinstance(arguments, Mapping):
        return call
    schema = next((one for one in map(function_of, tools) if one.get("name") == function.get("name")), {})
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
