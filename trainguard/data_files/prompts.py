"""Mend a prompt that the trainer would read twice, or not at all."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import mode
from typing import Any

from trainguard.checks.fidelity.read.parts import parsed, question_beside_pair, strings_in

Chat = Sequence[Mapping[str, Any]]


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
