"""Guess whether a reward function is a penalty, for which 0 is the best score and not the worst."""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
from typing import Any

_PENALTY_WORDS = re.compile("penal|punish|overlong|repetition|violat|deduct|cost", re.IGNORECASE)


def may_be_penalty(name: str, function: Any) -> bool:
    """Whether it is called one, or its source has a way to give less than 0."""
    function = getattr(function, "func", function)
    if _PENALTY_WORDS.search(f"{name} {getattr(function, '__name__', '')}"):
        return True
    try:
        source = inspect.getsource(function if inspect.isroutine(function) else type(function))
        return _can_go_negative(ast.parse(textwrap.dedent(source)))
    except (OSError, TypeError, SyntaxError):
        return False


def _can_go_negative(node: ast.AST) -> bool:
    match node:
        case ast.Subscript(value=indexed):  # the -1 of turns[-1] is no score
            return _can_go_negative(indexed)
        case ast.UnaryOp(op=ast.USub()) | ast.AugAssign(op=ast.Sub()):
            return True
        case ast.Call(func=ast.Name(id="min"), args=arguments) if any(map(_is_zero, arguments)):
            return True
        case ast.Name(id=name) | ast.Attribute(attr=name) if _PENALTY_WORDS.search(name):
            return True
    return any(map(_can_go_negative, ast.iter_child_nodes(node)))


def _is_zero(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and node.value == 0
