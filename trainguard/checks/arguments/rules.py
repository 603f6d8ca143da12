"""Arguments that can never take effect."""

from collections.abc import Iterator

from trainguard.checks.arguments.facts import ArgumentFacts
from trainguard.core.registry import Problem, check
from trainguard.findings import Edit, Severity

# An argument, the values of another under which it is not read, and a value under which it is.
_UNREAD = (
    ("eval_steps", ("no", "epoch"), Edit("eval_strategy", "steps")),
    ("eval_delay", ("no",), Edit("eval_strategy", "steps")),
    ("save_steps", ("no", "epoch", "best"), Edit("save_strategy", "steps")),
    ("logging_steps", ("no", "epoch"), Edit("logging_strategy", "steps")),
    ("warmup_steps", ("constant",), Edit("lr_scheduler_type", "constant_with_warmup")),
    ("warmup_ratio", ("constant",), Edit("lr_scheduler_type", "constant_with_warmup")),
    ("gradient_checkpointing_kwargs", (False,), Edit("gradient_checkpointing", True)),
    ("generation_num_beams", (False,), Edit("predict_with_generate", True)),
)


def _without_effect(arguments: ArgumentFacts) -> Iterator[tuple[str, Edit]]:
    """A clause for each such argument, with the edit that gives it an effect."""
    values, changed, total = arguments.values, arguments.changed, arguments.total_steps
    for name, unread_under, edit in _UNREAD:
        if name in changed and (other := values.get(edit.setting)) in unread_under:
            yield f"{Edit(name, values[name])} has no effect under {Edit(edit.setting, other)}", edit
    if arguments.has_idle_eval_set and "eval_steps" not in changed:
        yield "eval_dataset is not evaluated in training under eval_strategy='no'", Edit("eval_strategy", "epoch")
    for action in ("eval", "save", "logging"):
        name = f"{action}_steps"
        if name in changed and values[f"{action}_strategy"] == "steps" and values[name] > total > 0:
            clause = f"{Edit(name, values[name])} is never reached, since the run ends at step {total:,}"
            yield clause, Edit(name, max(total // 10, 1))


@check("argument-has-no-effect", Severity.INFO)
def argument_has_no_effect(arguments: ArgumentFacts) -> Problem | None:
    """An argument was set, and another argument or the length of the run keeps it from ever taking effect.

    That is `eval_steps`, `save_steps` or `logging_steps` under another strategy, or past the last step; a warm-up under
    the constant schedule; options of gradient checkpointing or of generation while those are off; and an eval set that
    training never evaluates. Defaults are not named. It is info, since your own code may read any of them.
    """
    if not (found := dict(_without_effect(arguments))):
        return None
    edits = list({edit.setting: edit for edit in reversed(found.values())}.values())
    return Problem(
        "; ".join(found),
        "Trainer accepts this without a word",
        f"set {' and '.join(map(str, edits))}, or leave out what has no effect",
        edits=edits,
    )
