"""Measure whether a reward function is a penalty, for which 0 is the best score and not the worst."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from trainguard.adapters.dataset.forked import TimeBudget, Unsafe, run_forked
from trainguard.facts.model import TokenizerFacts

_REPEATS = 2**15


def may_be_penalty(function: Any, arguments: Mapping[str, Any], tokenizer: TokenizerFacts, seconds: float) -> bool:
    """Whether it scores a bad completion below 0, or cannot be tried. `arguments` are those of a call for one row.

    It runs in a forked child, so that it cannot change the run.
    """
    try:
        scores = list(
            run_forked(lambda: _scores_of_bad_completions(function, arguments, tokenizer), TimeBudget(seconds))
        )
    except Unsafe:
        return True
    return not scores or min(scores) < 0


def _scores_of_bad_completions(
    function: Any, arguments: Mapping[str, Any], tokenizer: TokenizerFacts
) -> Iterator[float]:
    """An empty one, a long loop, and the whole vocabulary, which holds any word or script that may be banned."""
    is_chat = isinstance(arguments["completions"][0], list)
    for ids in ([], tokenizer.encode(" again") * _REPEATS, list(range(tokenizer.size))):
        text = tokenizer.decode(ids)
        completion = [{"role": "assistant", "content": text}] if is_chat else text
        # A function that crashes on one of them may still score the next.
        with suppress(Exception):
            scores = function(**{**arguments, "completions": [completion], "completion_ids": [ids]})
            yield float((asyncio.run(scores) if inspect.iscoroutine(scores) else scores)[0])
