"""Learn what a chat template writes around turns, by rendering small conversations with it."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from trainguard.core.facts.model import ChatFormat
from trainguard.hf.protocols import Tokenizer

Message = dict[str, Any]

# Other names for the roles that chat templates know.
USUAL_ROLE = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "ai", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}

_ASK, _REPLY, _ASK_AGAIN, _REPLY_AGAIN, _THOUGHT, _TOOL, _RESULT = (f"Zq{letter}qz" for letter in "abcdefg")
_CHAT: list[Message] = [
    {"role": role, "content": content}
    for role, content in (("user", _ASK), ("assistant", _REPLY), ("user", _ASK_AGAIN), ("assistant", _REPLY_AGAIN))
]
_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "id": "call00001", "function": {"name": _TOOL, "arguments": {}}}],
}
_TOOL_TURN: Message = {"role": "tool", "name": _TOOL, "tool_call_id": "call00001", "content": _RESULT}
# Private-use characters stand in for the generation tags, so that a plain rendering shows where they were.
_OPEN, _CLOSE = "\ue000", "\ue001"
_GENERATION_TAG = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_UNIT = re.compile(rf"{_TAG.pattern}|\w+|.", re.DOTALL)


def template_of(tokenizer: Tokenizer) -> str | None:
    template = getattr(tokenizer, "chat_template", None)
    template = template.get("default") if isinstance(template, dict) else template
    return template if isinstance(template, str) and template else None


def has_generation_tags(template: str) -> bool:
    return bool(_GENERATION_TAG.search(template))


def renders_role(tokenizer: Tokenizer, role: str) -> bool:
    """Whether a turn with this role reaches the text. A template that raises on it is not silent, and counts as yes."""
    render, turn = _renderer(tokenizer, template_of(tokenizer) or ""), {"role": role, "content": _THOUGHT}
    texts = []
    for messages in ([turn, _CHAT[0]], [_CHAT[0], turn], [_CHAT[0], _CALL, {**_TOOL_TURN, **turn}]):
        with suppress(Exception):
            texts.append(render(messages))
    return not texts or any(_THOUGHT in text for text in texts)


@dataclass(frozen=True)
class ToolSupport:
    """What a template does with tools."""

    renders_schemas: bool
    renders_calls: bool
    renders_results: bool
    needs_string_arguments: bool


def tool_support(tokenizer: Tokenizer) -> ToolSupport:
    def rendered(messages: list[Message], **options: Any) -> str:
        try:
            return str(tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except Exception:  # a template can raise anything
            return ""

    def renders_call(arguments: Any) -> bool:
        call = {**_CALL["tool_calls"][0], "function": {"name": _TOOL, "arguments": arguments}}
        text = rendered([_CHAT[0], {**_CALL, "tool_calls": [call]}])
        return _RESULT in text and repr({"key": _RESULT}) not in text

    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": ""}}, "required": []}
    schema = {"type": "function", "function": {"name": _TOOL, "description": _THOUGHT, "parameters": parameters}}
    takes_mappings = renders_call({"key": _RESULT})
    return ToolSupport(
        renders_schemas=_THOUGHT in rendered(_CHAT[:2], tools=[schema]),
        renders_calls=takes_mappings or renders_call(f'{{"key": "{_RESULT}"}}'),
        renders_results=any(_RESULT in rendered([_CHAT[0], asks, _TOOL_TURN, _CHAT[3]]) for asks in (_CALL, _CHAT[1])),
        needs_string_arguments=not takes_mappings,
    )


def chat_format(tokenizer: Tokenizer, tagged_twin: str | None = None) -> tuple[ChatFormat, str] | None:
    """The format and a rendered chat from its first question on, or None if the template does not render a plain chat.

    Generation tags, in the template or in its twin, say exactly where training starts and ends. Without them it starts
    where the generation prompt ends, and ends with the text that closes every answer.
    """
    template = template_of(tokenizer)
    if template is None:
        return None
    render = _renderer(tokenizer, template)
    try:
        example, alone, prompted = render(_CHAT), render(_CHAT[:1]), render(_CHAT[:1], add_generation_prompt=True)
        leads = [_between(example, _ASK, _REPLY), _between(example, _ASK_AGAIN, _REPLY_AGAIN)]
        gap, tail, prompt = _between(example, _REPLY, _ASK_AGAIN), _after(example, _REPLY_AGAIN), _after(prompted, _ASK)
        user_close = _common(_after(alone, _ASK), prompt)
    except Exception:
        return None

    header = re.split(r"</?think>", _common(*leads))[0] or _common(*leads)
    if header.startswith(prompt) and prompt.strip() and (prompt != user_close or header.rstrip(" ") == prompt):
        header = prompt
    if tail == prompt == user_close and tail != _first_tag(tail):  # a generation prompt follows every chat
        tail = _first_tag(tail)
    shared_end = _common(gap, tail)
    if not shared_end.strip() or _first_tag(gap).startswith(shared_end):
        shared_end = _first_tag(gap)
    skipped = next(
        (len(end) for end in (user_close, shared_end) if header.startswith(end) and header[len(end) :].strip()), 0
    )
    marker = header[skipped:].lstrip()
    if not marker:
        return None

    def opener(lead: str) -> str:
        return lead[lead.index(marker) :] if marker in lead else marker

    openers = [opener(prompt)]
    openers += [opener(prompt + "\n") for lead in leads if prompt.endswith("\n") and lead.startswith(prompt + "\n")]
    closers = [shared_end, tail]
    tagged = template if has_generation_tags(template) else tagged_twin
    if tagged and (exact := _tagged_edges(_renderer(tokenizer, tagged, show_tags=True))):
        openers, closers = [opener(lead) for lead in exact[0]], closers + exact[1]
    instruction = gap[len(shared_end) :].lstrip() or gap.lstrip()
    tool_header, after_tool = _tool_edges(render)
    found = ChatFormat(
        response_marker=marker,
        instruction_marker=instruction,
        openers=_longest_first([marker, *openers, "" if marker in after_tool else after_tool]),
        closers=_longest_first(closer.lstrip() for closer in closers),
        other_headers=_longest_first([instruction, tool_header]),
        has_generation_tags=has_generation_tags(template),
    )
    return found, example[example.index(_ASK) :]


def _renderer(tokenizer: Tokenizer, template: str, show_tags: bool = False) -> Callable[..., str]:
    def block(tag: re.Match[str]) -> str:
        sign = (_CLOSE if tag[2] else _OPEN) if show_tags else ""
        return f"{{%{tag[1]} if true %}}{{{{ '{sign}' }}}}{{% endif {tag[3]}%}}"

    source = _GENERATION_TAG.sub(block, template)
    return lambda messages, **options: str(
        tokenizer.apply_chat_template(messages, chat_template=source, tokenize=False, **options)
    )


def _tagged_edges(render: Callable[..., str]) -> tuple[list[str], list[str]] | None:
    """The masked text before each trained span, and the trained text after each answer."""
    reasoned = {**_CHAT[1], "reasoning_content": _THOUGHT, "reasoning": _THOUGHT, "thinking": _THOUGHT}
    try:
        text = render(_CHAT).replace(_OPEN + _CLOSE, "").replace(_CLOSE + _OPEN, "")
        leads = [_between(text, _ASK, _REPLY), _between(text, _ASK_AGAIN, _REPLY_AGAIN)]
        ends = [_between(text, _REPLY, _CLOSE), _between(text, _REPLY_AGAIN, _CLOSE)]
    except Exception:
        return None
    with suppress(Exception):
        leads.append(_between(render([_CHAT[0], reasoned]), _ASK, _THOUGHT).replace(_OPEN + _CLOSE, ""))
    return [lead.partition(_OPEN)[0] for lead in leads if _OPEN in lead], ends


def _tool_edges(render: Callable[..., str]) -> tuple[str, str]:
    """The text that starts a tool's result, and the text between that result and the next answer."""
    try:
        called, answered = render([_CHAT[0], _CALL]), render([_CHAT[0], _CALL, _TOOL_TURN, _CHAT[3]])
        call_end = _common(_after(called, _TOOL), _after(answered, _TOOL))
        header = _between(answered, _TOOL, _RESULT)[len(call_end) :]
        after_tool = _between(answered, _RESULT, _REPLY_AGAIN)
    except Exception:
        return "", ""
    header = re.split(f"{_TOOL}|call00001", header)[0].strip()
    last_tags = _TAG.findall(call_end)[-1:]
    # Some templates open the result inside the call's own turn.
    header = (
        header if _TAG.search(header) else next((tag for tag in last_tags if re.search("response|result", tag)), "")
    )
    return header, after_tool.lstrip("\"'} \n") if _TAG.search(after_tool) else ""


def _after(text: str, word: str) -> str:
    return text[text.index(word) + len(word) :]


def _between(text: str, first: str, second: str) -> str:
    rest = _after(text, first)
    return rest[: rest.index(second)]


def _common(*texts: str) -> str:
    """The common prefix in whole tags and words, so that <think> and </think> share nothing."""
    columns = zip(*map(_UNIT.findall, texts), strict=False)
    return "".join(units[0] for units in takewhile(lambda units: len(set(units)) == 1, columns))


def _first_tag(gap: str) -> str:
    """Where the last answer ends differently from the others: their first tag, with its line end."""
    found = re.match(rf"\s*(?:{_TAG.pattern})(?:\n(?=.))?", gap)
    return found.group() if found else ""


def _longest_first(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted({text for text in texts if text.strip()}, key=lambda text: (-len(text), text)))
