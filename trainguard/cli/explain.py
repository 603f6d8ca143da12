"""`trainguard explain`, and the check reference that is made from the same docstrings."""

from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer

from trainguard.cli import output

if TYPE_CHECKING:
    from trainguard.checks.registry import Check


def explain(
    code: Annotated[str | None, typer.Argument(help="A check's code. By default, list them all.")] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the whole reference as Markdown.")] = False,
) -> None:
    """Say what a check finds, and why its threshold is what it is."""
    from trainguard.checks.registry import CHECKS, known_codes

    if markdown:
        print(reference(), end="")
    elif code is not None:
        with output.judging():
            known_codes(code)
        print(f"{code} ({_scope(CHECKS[code])})\n\n{CHECKS[code].doc}")
    else:
        for topic, checks in _by_topic():
            print(f"{topic}", *(f"  {one.code:34} {one.doc.splitlines()[0]}" for one in checks), "", sep="\n")


def reference() -> str:
    parts = [
        "# Check reference",
        "Made from the checks' docstrings by `trainguard explain --markdown > docs/checks.md`. Each entry gives the\n"
        "check's usual severity and when it runs. A finding itself names the cause and the value to set.",
    ]
    for topic, checks in _by_topic():
        if topic != "Your own checks":
            parts += [f"## {topic}", *(f"### {one.code}\n\n*{_scope(one)}*\n\n{one.doc}" for one in checks)]
    return "\n\n".join(parts) + "\n"


def _by_topic() -> "list[tuple[str, list[Check]]]":
    from trainguard.checks.registry import CHECKS

    ordered = sorted(CHECKS.values(), key=lambda one: (one.topic, one.code))
    return [(topic, list(checks)) for topic, checks in groupby(ordered, key=lambda one: one.topic)]


def _scope(check: "Check") -> str:
    also = [name for name, runs in (("each micro-batch", check.batches), ("eval sets", check.eval_sets)) if runs]
    return f"{check.severity}" + (f"; also on {' and '.join(also)}" if also else "")
