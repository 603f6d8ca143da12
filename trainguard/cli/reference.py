"""The check reference: what each check finds, by its docstring, and when it runs, by its kind of facts and options."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from trainguard.core.facts.base import Origin, Scope, Task
from trainguard.core.needs import MORE_THAN_A_LIVE_BATCH
from trainguard.core.registry import Check, all_checks
from trainguard.data_files.layouts import TASKS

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


@dataclass(frozen=True)
class _Moment:
    """A time in a guarded run, or a command, at which checks get their facts."""

    words: str
    meaning: str = ""
    is_command: bool = False
    # What the facts of this moment are about, which decides whether a check takes them.
    origin: Origin = field(default_factory=Origin)
    tasks: tuple[Task, ...] = tuple(Task)
    # The commands that reach this moment too, with no training.
    reached_by: tuple[str, ...] = ()


_BATCH = Scope.UNSCANNED_BATCH
_DRY_RUN = "`trainguard run --dry-run`"

# In the order of a run. A name such as "setup" is that of the watchers' phase.
MOMENTS = {
    "constructor": _Moment(
        "in the constructor",
        "While a guarded trainer is built, or any TRL trainer under `trainguard run`",
        reached_by=(_DRY_RUN,),
    ),
    "setup": _Moment("before step 1", "At the start of `train()`", reached_by=("`audit(trainer)`", _DRY_RUN)),
    "rehearsal": _Moment(
        "in a rehearsal",
        "Before step 1, under `rehearse=True` or `trainguard run --rehearse`. That also runs the checks at evaluation",
        reached_by=("`trainguard run --dry-run --rehearse`",),
    ),
    "resume": _Moment("on a resume", "Before the first step, if the run starts from a checkpoint"),
    "first_rows": _Moment(
        "on a stream's first rows", "On the first 256 rows as they are trained, of any data that was not read early"
    ),
    "batch": _Moment("on each batch", "Before the forward pass of a training micro-batch", origin=Origin(scope=_BATCH)),
    "compute_loss": _Moment("in `compute_loss`", "On the result of a guarded trainer's `compute_loss`"),
    "step": _Moment(
        "at steps",
        "During an optimizer step, before the weights change. Costly checks watch only the first steps, or a few at "
        "growing intervals",
    ),
    "own_loop": _Moment(
        "in a loop of your own",
        "Under `guard_loop`, at the backward passes, before the optimizer steps, and when the block ends",
    ),
    "generate": _Moment("in `generate()`", "In any generation during the run", reached_by=("`guard_generation`",)),
    "eval_batch": _Moment(
        "on each eval batch",
        "Before the forward pass of a batch that is evaluated or predicted",
        origin=Origin(scope=_BATCH, is_eval=True),
    ),
    "evaluation": _Moment("at evaluation", "During or after a pass over an eval set"),
    "save": _Moment("at a save", "Just before or after a checkpoint is written"),
    "epoch": _Moment("after an epoch", "When the data loader has ended an epoch"),
    "end": _Moment("at the end", "After the last step"),
    "crash": _Moment("after a crash", "When the loader or a training step has raised, to name the cause"),
    "check": _Moment("`trainguard check`, `trainguard clean`", is_command=True, tasks=tuple(TASKS.values())),
    "tokens": _Moment("`trainguard tokens`", is_command=True),
    "doctor": _Moment("`trainguard doctor`", is_command=True),
    "verify": _Moment("`trainguard verify`", is_command=True),
    "audit_batch": _Moment("`audit_batch`", is_command=True, origin=Origin(scope=Scope.LONE_BATCH)),
    "mask_responses": _Moment("`mask_responses`", is_command=True),
    "masked_mean": _Moment("`masked_mean`", is_command=True),
}


def _moments_of(check: Check) -> list[_Moment]:
    return [moment for name, moment in MOMENTS.items() if name in check.reads.moments and _takes(check, moment)]


def _takes(check: Check, moment: _Moment) -> bool:
    if moment.origin.scope is _BATCH and MORE_THAN_A_LIVE_BATCH in check.needs:
        return False
    return any(check.applies(task, moment.origin) for task in moment.tasks)


def when_it_runs(check: Check) -> dict[str, str]:
    """Where and on what a check runs, as labeled lines. A line with nothing to say is left out."""
    moments = _moments_of(check)
    commands = [command for moment in moments for command in moment.reached_by]
    commands += [moment.words for moment in moments if moment.is_command]
    tasks = [task.value for task in Task if check.tasks is not None and task in check.tasks]
    lines = {
        "In a run": ", ".join(moment.words for moment in moments if not moment.is_command),
        "Without training": ", ".join(dict.fromkeys(commands)),
        "Data": "eval sets too" if check.eval_sets else "",
        "Tasks": ", ".join(tasks),
        "Needs": "; ".join(need.what for need in check.needs),
    }
    return {label: text for label, text in lines.items() if text}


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
