"""Turn raw rows into text and tokens, as TRL's trainers do."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from trainguard.core.facts.rows import FullLengths
from trainguard.core.privacy import private
from trainguard.hf.protocols import Tokenizer
from trainguard.hf.tokenizer.vocabulary import encode

NO_SHARED_TURN = "chosen and rejected differ from their first turn on, so the trainer finds no prompt in them"
_ANSWERS = ("completion", "chosen", "rejected")


@dataclass(frozen=True)
class Text:
    """One sequence of a row. A chat template writes its own special tokens; plain text gets the tokenizer's."""

    whole: str
    prompt: str | None = None
    is_chat: bool = False


def render_row(tokenizer: Tokenizer, row: Mapping[str, Any], text_field: str = "text") -> list[Text]:
    """One text for each answer column, or for the row's messages or plain text."""
    tools = json.loads(row["tools"] or "null") if isinstance(row.get("tools"), str) else row.get("tools")
    options = {**({"tools": tools} if tools else {}), **(row.get("chat_template_kwargs") or {})}

    def chat(messages: Any, **more: Any) -> str:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, **options, **more))

    def ended(text: str) -> str:
        eos = tokenizer.eos_token or ""
        return text if text.endswith(eos) else text + eos

    prompt, answers = row.get("prompt"), [row[name] for name in _ANSWERS if row.get(name) is not None]
    if answers and isinstance(answers[0], list):
        start = chat(prompt, add_generation_prompt=True) if prompt else None
        return [Text(chat((prompt or []) + answer), start, is_chat=True) for answer in answers]
    if answers:
        return [Text(ended((prompt or "") + answer), prompt) for answer in answers]
    if prompt is not None and "messages" not in row and text_field not in row:
        is_chat = isinstance(prompt, list)
        return [Text(chat(prompt, add_generation_prompt=True) if is_chat else prompt, is_chat=is_chat)]
    if isinstance(row.get("messages"), list):
        return [Text(chat(row["messages"]), is_chat=True)]
    return [Text(ended(row[text_field]))] if isinstance(row.get(text_field), str) else []


def template_raised(error: Exception) -> str:
    return f"the chat template raised {type(error).__name__}: {private(str(error)[:200])}"


def full_lengths(
    tokenizer: Tokenizer, rows: Iterable[Mapping[str, Any]], text_field: str, sampled: int | None
) -> FullLengths | None:
    """Tokenize the text that a prepared dataset still holds, to learn what truncation cut. None if it holds none."""
    texts, prompts = [], []
    for row in rows:
        texts += (rendered := render_row(tokenizer, row, text_field))
        roles = [message.get("role") for message in row.get("messages") or ()]
        if rendered and rendered[0].prompt is not None:
            prompts.append(rendered[0].prompt)
        elif "assistant" in roles[1:]:
            before = row["messages"][: roles.index("assistant", 1)]
            prompts.append(tokenizer.apply_chat_template(before, tokenize=False, add_generation_prompt=True))
    if not texts:
        return None
    add_special_tokens = not texts[0].is_chat
    longest = max(map(len, encode(tokenizer, [text.whole for text in texts], add_special_tokens=add_special_tokens)))
    starts = [len(ids) for ids in encode(tokenizer, prompts, add_special_tokens=add_special_tokens)]
    return FullLengths(longest, (min(starts), max(starts)) if starts else None, sampled)
