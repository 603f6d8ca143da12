"""Read how many tokens an evaluation may generate."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from trainguard.facts.evaluation import GenerationRoomFacts

# What generate() adds to its prompt when nothing sets a limit. Older versions keep it as the config's max_length.
_DEFAULT_LENGTH = 20


def read_room(config: Any, passed: Mapping[str, Any], prompt: int) -> GenerationRoomFacts:
    """`passed` are the keyword arguments of generate(), and `prompt` is the number of tokens that it starts from."""
    config = passed.get("generation_config") or config
    if new := passed.get("max_new_tokens"):
        return GenerationRoomFacts(room=new, target_lengths=None, setting="max_new_tokens", counted_beside=0)
    if new := getattr(config, "max_new_tokens", None):  # it wins over any max_length
        setting = "model.generation_config.max_new_tokens"
        return GenerationRoomFacts(room=new, target_lengths=None, setting=setting, counted_beside=0)
    total = passed.get("max_length") or getattr(config, "max_length", None) or _DEFAULT_LENGTH
    is_default = not passed.get("max_length") and total == _DEFAULT_LENGTH
    room = _DEFAULT_LENGTH if is_default else max(total - prompt, 0)
    return GenerationRoomFacts(room=room, target_lengths=None, counted_beside=prompt, is_default=is_default)
