"""The check reference as Markdown, from the registry and the checks' docstrings."""

import re
from collections.abc import Iterable, Mapping, Sequence

from trainguard.cli.moments import MOMENTS, when_it_runs
from trainguard.core.registry import Check, all_checks

_INTRODUCTION = """\
# Check reference

Look up a finding's code here, or with `trainguard explain CODE`. The index lists the checks by topic. Each entry then
says what its check finds, its thresholds, and [when it runs](#when-a-check-runs). A check is listed with its usual
severity, and its text says where a finding has another. If what is found is intended, pass
`TrainGuard(ignore=["CODE"])`."""

_ABOUT_EXAMPLES = "Each example is a real finding, followed by its fix. Your own finding has the values for your run."

_AFTER_MOMENTS = """\
**Without training** names the commands and functions that run the check too. `audit_data` counts as
`trainguard check`, `audit_tokens` as `trainguard tokens`, and `audit_run` as `trainguard doctor`. A check with no
**Tasks** runs under any task that has what it reads. One that lacks what it **Needs** is listed as skipped."""


def reference(examples: Mapping[str, str]) -> str:
    """Every built-in check. `examples` holds the text of a finding for some codes."""
    checks = sorted((check for check in all_checks().values() if check.is_built_in), key=lambda check: check.code)
    topics = by_topic(checks)
    parts = [_INTRODUCTION, _ABOUT_EXAMPLES] if examples else [_INTRODUCTION]
    parts += ["## Index", " ·\n".join(_link(topic) for topic in topics)]
    for topic, members in topics.items():
        rows = [(_link(check.code), str(check.severity), check.summary) for check in members]
        parts += [f"### {topic}", _table(("Code", "Severity", "What it finds"), rows)]
    moments = [(moment.words, moment.meaning) for moment in MOMENTS.values() if not moment.is_command]
    parts += ["## When a check runs", _table(("In a run", "Meaning"), moments), _AFTER_MOMENTS, "## Checks from A to Z"]
    for check in checks:
        parts += _entry(check, examples.get(check.code, ""))
    return "\n\n".join(parts) + "\n"


def by_topic(checks: Iterable[Check]) -> dict[str, list[Check]]:
    topics: dict[str, list[Check]] = {}
    for check in sorted(checks, key=lambda check: (check.topic, check.code)):
        topics.setdefault(check.topic, []).append(check)
    return topics


def anchor_of(heading: str) -> str:
    """The anchor that GitHub gives a heading."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def _entry(check: Check, example: str) -> list[str]:
    when = "\n".join(f"- **{label}:** {text}" for label, text in when_it_runs(check).items())
    parts = [f"### {check.code}", f"*{check.severity}* · {_link(check.topic)}", when, check.doc]
    # The fix goes below the finding, where a long line wraps. The hint on `ignore` follows it, and is always the same.
    finding, _, rest = example.partition("\n  fix ")
    if finding:
        parts.append(f"```text\n{finding}\n```")
    if rest:
        parts.append(f"**Fix:** {_as_text(rest.splitlines()[0].strip())}")
    return parts


def _as_text(words: str) -> str:
    """Escape what Markdown would take for a tag, an escape or emphasis."""
    return re.sub(r"[<*\\]|\b__|__\b", lambda found: "".join(f"\\{sign}" for sign in found[0]), words)


def _link(heading: str) -> str:
    return f"[{heading}](#{anchor_of(heading)})"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)
