"""Audit a finished or dead run from its folder, and name the checkpoint to keep."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from trainguard.adapters.paths import PathLike
from trainguard.adapters.saved_run.curves import eval_curves, training_curve
from trainguard.adapters.saved_run.log import SavedLog
from trainguard.adapters.saved_run.run import SavedRun
from trainguard.adapters.saved_run.saves import Save
from trainguard.checks.support.wording import counted
from trainguard.facts.base import Task, Unavailable
from trainguard.facts.curve import CurveFacts, EvalCurveFacts
from trainguard.facts.drift import ChosenFacts, PolicyFacts
from trainguard.findings import Report, Severity
from trainguard.ledger.account import Ledger


def audit_run(output_dir: PathLike, *, ignore: Iterable[str] = ()) -> Report:
    """Judge a run from its trainer_state.json and its checkpoints. Nothing is unpickled, and nothing is changed.

    Args:
        output_dir: The run's folder, one of its checkpoints, or a trainer_state.json.
        ignore: Codes of checks to leave out.

    The report's summary names the checkpoint to keep, and `figures["keep_step"]` is its step. Raises ValueError if
    there is neither a log nor weights that can be read.
    """
    ledger, run = Ledger(ignore), SavedRun(Path(output_dir).expanduser())
    candidates, why = run.saves[::-1], "the latest that is good"
    if run.log is None:
        ledger.examine([Unavailable(kinds=(CurveFacts, EvalCurveFacts), reason="no trainer_state.json could be read")])
    else:
        _describe(ledger, run, run.log)
        candidates, why = _judge_curves(ledger, run, run.log) or (candidates, why)
    keep = run.first_good(candidates)
    if keep is None:
        keep, why = run.first_good(reversed(run.saves)), "the latest that is good"
    ledger.examine(run.facts(keep.name if keep else ""))
    _name_the_one_to_keep(ledger, run, keep, why)
    return ledger.report()


def _describe(ledger: Ledger, run: SavedRun, log: SavedLog) -> None:
    planned = f" of {log.planned_steps:,}" if log.planned_steps else ""
    ending = "finished at" if log.has_finished else "was last saved at"
    checkpoints = counted(sum(one.is_checkpoint for one in run.saves), "checkpoint")
    ledger.overview.lines["run"] = f"the run {ending} step {log.step:,}{planned}, and has {checkpoints}"
    ledger.overview.figures["steps"] = log.step
    ledger.overview.show_losses([(entry.step, entry.loss) for entry in log.true_losses()])


def _judge_curves(ledger: Ledger, run: SavedRun, log: SavedLog) -> tuple[list[Save], str] | None:
    """Returns the saves that the curves speak for, the best first, and why. None if they favour the latest."""
    checkpoints = [one for one in reversed(run.saves) if one.is_checkpoint]
    last_good_step = _judge_training_curve(ledger, run, log)
    rising = [facts for facts in eval_curves(run, log) if _has_a_finding(ledger, facts)]
    if best := [one for one in checkpoints if one.name == log.best]:
        return best, "the best by the run's own metric"
    if last_good_step is not None:
        return [
            one for one in checkpoints if (one.step or 0) <= last_good_step
        ], "the last from before the loss climbed"
    if rising:
        steps, losses = zip(*((one.step, one.loss) for one in rising[0].evaluations), strict=True)
        by_loss = sorted(checkpoints, key=lambda one: float(np.interp(one.step or 0, steps, losses)))
        return by_loss, f"the one with the lowest {rising[0].name}"
    return None


def _has_a_finding(ledger: Ledger, facts: EvalCurveFacts) -> bool:
    hits = ledger.run([facts])
    ledger.record(hits)
    return any(hit.finding.severity.weight for hit in hits)


def _judge_training_curve(ledger: Ledger, run: SavedRun, log: SavedLog) -> int | None:
    """If the loss ends far above where it was, returns the last step before it climbed."""
    if log.objective is not None:
        kind = PolicyFacts if log.objective is Task.ONLINE else ChosenFacts
        ledger.examine([Unavailable(kinds=(kind,), reason="only a live run shows it")])
        return None
    stretches = training_curve(run, log)
    if not stretches:
        ledger.examine([Unavailable(kinds=(CurveFacts,), reason="the log is too short to tell")])
        return None
    found = [(facts, ledger.run([facts])) for facts in stretches]
    if not found[-1][1]:
        # The run has recovered.
        ledger.record([hit.with_finding(severity=Severity.INFO) for _, hits in found for hit in hits])
        return None
    ledger.record(found[-1][1])
    # The climb may have begun well before it was large enough for a finding.
    best = found[-1][0].best
    climbed_at_once = best.median > 1.5 * found[-1][0].start
    return 0 if climbed_at_once else max(facts.latest.last_step for facts in stretches if _is_near_best(facts))


def _is_near_best(facts: CurveFacts) -> bool:
    return facts.latest.median <= facts.best.median + 0.1 * abs(facts.best.median)


def _name_the_one_to_keep(ledger: Ledger, run: SavedRun, keep: Save | None, why: str) -> None:
    if keep is None:
        has_weights = any(one.has_weights for one in run.saves)
        ledger.overview.lines["keep"] = "no checkpoint is worth keeping" if has_weights else "no weights were found"
        return
    unread = "" if keep.shapes else ", going by the log alone, since its weights are not in safetensors format"
    ledger.overview.lines["keep"] = f"keep {keep.name}, {why}{unread}"
    if keep.step is not None:
        ledger.overview.figures["keep_step"] = keep.step
