"""Finished runs: whether the checkpoints on disk can be used, as `trainguard doctor` reads them."""

from __future__ import annotations

from trainguard.checks.support.needs import need
from trainguard.checks.support.registry import Problem, check
from trainguard.checks.support.wording import go_back_to, listed
from trainguard.facts.saved_runs import RunFolderFacts, RunWeightsFacts
from trainguard.findings import Severity

# The first step has a rate of 0 under a warm-up, and a loss scaler may skip the next.
_LEAST_STEPS = 3


@check(
    "saved-weights-not-finite",
    Severity.ERROR,
    explains=["log-not-finite", "log-shows-no-learning"],
    is_never_meant=True,
)
def saved_weights_not_finite(facts: RunWeightsFacts) -> Problem | None:
    """The latest saved weights hold a NaN or an infinity, so the model is useless and a resume cannot mend it.

    Every value is read, from the latest checkpoint back to the first that is finite. An infinity counts only in a
    layer's weight or an adapter, since a stored mask may hold one by design.
    """
    if not facts.not_finite:
        return None
    evidence = f"first in {facts.first_bad_key}"
    cause = "the log shows no bad step, so they broke after its last entry, or in a cast or a merge when saving"
    if facts.log_not_finite_from is not None:
        evidence += f"; the log is not finite from step {facts.log_not_finite_from:,}"
        cause = "a NaN gradient was applied; Trainer goes on after that, and its filter logs a NaN loss as 0"
    return Problem(
        f"the weights of {listed(facts.not_finite)} are not finite",
        cause,
        f"{go_back_to(facts.keep)}; TrainGuard() stops such a run before the bad step, and names its cause",
        evidence=evidence,
    )


@check(
    "saved-weights-never-moved",
    Severity.ERROR,
    needs=[
        need(
            "an adapter or two checkpoints",
            lambda facts: facts.can_show_movement,
            "one checkpoint alone does not show whether its weights moved",
        )
    ],
)
def saved_weights_never_moved(facts: RunWeightsFacts) -> Problem | None:
    """What was saved has learnt nothing: its adapter is still at 0, or its weights equal an earlier checkpoint's.

    A LoRA adapter starts with every B matrix at 0, which changes nothing of the model. Equal checkpoints are a warning
    if they are a fifth of the run apart, and an error at half of it unless the logged rate had reached 0.
    """
    fix = "run it again with TrainGuard(), which names the cause within a few steps"
    if facts.adapter_is_zero and (facts.step is None or facts.step >= _LEAST_STEPS):
        cause = "the adapter got no update, or another one was saved than the one that was trained"
        return Problem(
            f"the adapter in {facts.name} never moved, so it leaves the base model as it was",
            cause,
            f"use {facts.keep}, whose adapter has moved" if facts.keep else fix,
            evidence="every B matrix is still 0",
        )
    if facts.same_since is None or facts.step is None:
        return None
    idle = facts.step - facts.same_since
    if idle < _LEAST_STEPS or 5 * idle < facts.step:
        return None
    return Problem(
        f"no saved weight moved between step {facts.same_since:,} and step {facts.step:,}",
        "the updates were 0, skipped or rounded away, or what was trained is not what was saved",
        fix,
        evidence=f"every value in {facts.name} equals that in checkpoint-{facts.same_since}",
        severity=None if 2 * idle >= facts.step and not facts.rate_ran_out else Severity.WARNING,
    )


@check("checkpoint-damaged", Severity.ERROR)
def checkpoint_damaged(facts: RunFolderFacts) -> Problem | None:
    """A checkpoint has a file that is missing, cut, empty or filled with zeros.

    It is an error for the latest one, which `resume_from_checkpoint=True` would take, and a warning for an older one.
    """
    if not facts.damaged:
        return None
    worst = facts.damaged[-1]
    names = listed(one.name for one in reversed(facts.damaged))
    return Problem(
        f"{names} cannot be loaded",
        "the run was killed or the disk filled up during the save, a copy was cut short, or a shard was saved alone",
        f"{go_back_to(facts.keep)}; give its path to resume_from_checkpoint" if facts.keep else go_back_to(""),
        evidence=worst.reason,
        severity=None if worst.is_latest else Severity.WARNING,
    )


@check("checkpoints-of-several-runs", Severity.WARNING)
def checkpoints_of_several_runs(facts: RunFolderFacts) -> Problem | None:
    """The checkpoints in one folder logged different losses for the same steps, so they come from different runs."""
    if not facts.of_other_runs:
        return None
    return Problem(
        f"{listed(facts.of_other_runs)} and {facts.latest} are not of the same run",
        "output_dir was used again; resume_from_checkpoint=True takes the highest number, whichever run wrote it",
        "give each run its own output_dir, and resume from a checkpoint's path",
        evidence=f"their logs differ at the same steps; this report is about the run of {facts.latest}",
    )
