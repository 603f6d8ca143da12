"""The public `check`. A slip in a user's function is a crash of that check, and never the end of the process."""

from __future__ import annotations

import functools
import json
import signal
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from trainguard.checks.support import registry
from trainguard.checks.support.registry import Problem
from trainguard.edits import Edit
from trainguard.findings import Excerpt

_Function = Callable[[Any], Problem | None]


@functools.wraps(registry.check)
def check(*args: Any, **kwargs: Any) -> Callable[[_Function], _Function]:
    register = registry.check(*args, **kwargs)

    def register_contained(function: _Function) -> _Function:
        register(_contained(function))
        return function

    return register_contained


def _contained(function: _Function) -> _Function:
    @functools.wraps(function)
    def run(facts: Any) -> Problem | None:
        try:
            problem = function(facts)
        except SystemExit as ending:
            if _is_from_a_signal_handler(ending):
                raise
            raise RuntimeError("the check called sys.exit; return a Problem or None") from ending
        return None if problem is None else _checked(problem)

    return run


def _is_from_a_signal_handler(ending: SystemExit) -> bool:
    """A scheduler's SIGTERM may arrive while a check is running."""
    handlers = [getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()]
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(ending.__traceback__))


def _checked(problem: object) -> Problem:
    """Otherwise the slip would show only as the report is written, and cost the whole report."""
    if not isinstance(problem, Problem):
        raise TypeError(f"a check returns a Problem or None, not {type(problem).__name__}")
    for name in ("message", "cause", "fix", "evidence"):
        if not isinstance(value := getattr(problem, name), str):
            raise TypeError(f"a Problem's {name} is a string, not {type(value).__name__}")
    problem = replace(problem, excerpts=tuple(problem.excerpts), edits=tuple(problem.edits))
    if not all(isinstance(excerpt, Excerpt) for excerpt in problem.excerpts):
        raise TypeError("a Problem's excerpts are a list such as [row_excerpt(rows, index)]")
    if not all(isinstance(edit, Edit) for edit in problem.edits):
        raise TypeError("a Problem's edits are a list such as [Edit('max_length', 512)]")
    json.dumps([edit.value for edit in problem.edits])  # raises for a NumPy number, say
    if np.asarray(problem.rows).dtype == bool:
        raise TypeError("a Problem's rows are row numbers, such as rows.numbers[mask], and not a mask")
    return problem
