"""`trainguard explain`, and the check reference that is made from the same docstrings."""

from collections.abc import Mapping
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer

from trainguard.cli import output

if TYPE_CHECKING:
    from trainguard.checks.support.registry import Check


def explain(
    code: Annotated[str | None, typer.Argument(help="A check's code. By default, list them all.")] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the whole reference as Markdown.")] = False,
) -> None:
    """Say what a check finds, and why its threshold is what it is."""
    from trainguard.checks.support.registry import CHECKS, known_codes

    options = output.options_of()
    if markdown:
        print(reference(examples={}), end="")
    elif code is not None:
        with output.judging():
            known_codes(code)
        print(f"{code} ({_scope(CHECKS[code])})\n\n{CHECKS[code].doc}")
        if code in options.ignore:
            print(f"\n{options.settings_file} ignores it.")
        elif severity := dict(options.severity).get(code):
            print(f"\n{options.settings_file} sets its severity to {severity}.")
    else:
        for topic, checks in _by_topic():
            print(f"{topic}", *(f"  {one.code:34} {one.doc.splitlines()[0]}" for one in checks), "", sep="\n")


def reference(examples: Mapping[str, str]) -> str:
    """Every built-in check as Markdown. `examples` holds the text of a finding for some codes."""
    parts = [
        "# Check reference",
        "Each entry gives a check's usual severity, when it runs, and its threshold. `trainguard explain CODE` prints\n"
        "the same text. A finding itself names the cause and the value to set.",
    ]
    for topic, checks in _by_topic():
        if topic == "Your own checks":
            continue
        parts.append(f"## {topic}")
        for one in checks:
            parts += [f"### {one.code}", f"*{_scope(one)}*", one.doc]
            if example := examples.get(one.code):
                parts.append(f"```text\n{example}\n```")
    return "\n\n".join(parts) + "\n"


def _by_topic() -> "list[tuple[str, list[Check]]]":
    from trainguard.checks.support.registry import CHECKS

    ordered = sorted(CHECKS.values(), key=lambda one: (one.topic, one.code))
    return [(topic, list(checks)) for topic, checks in groupby(ordered, key=lambda one: one.topic)]


def _scope(check: "Check") -> str:
    also = [name for name, runs in (("each micro-batch", check.batches), ("eval sets", check.eval_sets)) if runs]
    parts = [str(check.severity)]
    if also:
        parts.append(f"also on {' and '.join(also)}")
    if check.needs:
        parts.append(f"needs {' and '.join(one.what for one in check.needs)}")
    return "; ".join(parts)
