"""Audit a finished or dead run from its folder, and name the checkpoint to keep."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from trainguard.checks.doctor.read.folder import Save, SavedRun
from trainguard.checks.doctor.read.log import SavedLog
from trainguard.checks.learning.facts import CurveFacts, EvalCurveFacts
from trainguard.checks.learning.read import STRETCH, LossCurve
from trainguard.checks.preference.facts import ChosenFacts, PolicyFacts
from trainguard.core.facts.base import Origin, Task, Unavailable
from trainguard.core.ledger import Ledger
from trainguard.core.paths import PathLike, UnreadableInput
from trainguard.core.settings import load_options
from trainguard.core.wording import counted
from trainguard.findings import Report, Severity
from trainguard.hf.model.checkpoint_files import read_json, saved_vocabulary
from trainguard.hf.model.task import task_of_class_name

_TASK_OF_ADAPTER = {"CAUSAL_LM": Task.CAUSAL, "SEQ_2_SEQ_LM": Task.SEQ2SEQ}


@dataclass(frozen=True)
class _Choice:
    """Saves in the order in which they are worth keeping, and what to say of the first that is good."""

    saves: list[Save]
    why: str


def audit_run(output_dir: PathLike, *, ignore: Iterable[str] = ()) -> Report:
    """Judge a run from its trainer_state.json and its checkpoints. Nothing is unpickled, and nothing is changed.

    Args:
        output_dir: The run's folder, one of its checkpoints, or a trainer_state.json.
        ignore: Codes of checks to leave out.

    The report's summary names the checkpoint to keep, and `figures["keep_step"]` is its step. Raises ValueError if
    there is neither a log nor weights that can be read.
    """
    ledger, run = Ledger(load_options(ignore=ignore)), SavedRun(Path(output_dir).expanduser())
    choices = [_Choice(run.saves[::-1], "the latest that is good")]
    if run.log is None:
        ledger.examine([Unavailable(kinds=(CurveFacts, EvalCurveFacts), reason="no trainer_state.json could be read")])
    else:
        _describe(ledger, run, run.log)
        choices = _judge_curves(ledger, run, run.log)
    keep, why = _choose(run, choices)
    hits = ledger.run(run.facts(keep.name if keep else ""))
    ledger.record(hits)
    errors = [hit.finding.code for hit in ledger.root_causes(hits) if hit.finding.severity is Severity.ERROR]
    if "log-shows-no-learning" in errors:
        keep = None
    _name_the_one_to_keep(ledger, run, keep, why)
    return ledger.report()


def _choose(run: SavedRun, choices: list[_Choice]) -> tuple[Save | None, str]:
    for choice in choices:
        if save := run.first_good(choice.saves):
            return save, choice.why
    return None, ""


def _describe(ledger: Ledger, run: SavedRun, log: SavedLog) -> None:
    planned = f" of {log.planned_steps:,}" if log.planned_steps else ""
    ending = "finished at" if log.has_finished else "was last saved at"
    checkpoints = counted(sum(one.is_checkpoint for one in run.saves), "checkpoint")
    ledger.overview.lines["run"] = f"the run {ending} step {log.step:,}{planned}, and has {checkpoints}"
    ledger.overview.figures["steps"] = log.step
    ledger.overview.show_losses([(entry.step, entry.loss) for entry in log.true_losses()])


def _judge_curves(ledger: Ledger, run: SavedRun, log: SavedLog) -> list[_Choice]:
    """Returns the ways to choose the save to keep, the best way first."""
    saves, latest = run.saves[::-1], "the latest that is good"
    if (last_good_step := _judge_training_curve(ledger, run, log)) is not None:
        saves = [one for one in saves if one.step is not None and one.step <= last_good_step]
        latest = "the last from before the loss climbed"
    checkpoints = [one for one in saves if one.is_checkpoint]
    choices = [_Choice([one for one in checkpoints if one.name == log.best], "the best by the run's own metric")]
    rising = [facts for facts in eval_curves(run, log) if _has_a_finding(ledger, facts)]
    if rising:
        steps, losses = zip(*((one.step, one.loss) for one in rising[0].evaluations), strict=True)
        by_loss = sorted(checkpoints, key=lambda one: float(np.interp(one.step or 0, steps, losses)))
        choices.append(_Choice(by_loss, f"the one with the lowest {rising[0].name}"))
    return [*choices, _Choice(saves, latest)]


def _has_a_finding(ledger: Ledger, facts: EvalCurveFacts) -> bool:
    hits = ledger.run([facts])
    ledger.record(hits)
    return bool(hits) if facts.keeps_best else any(hit.finding.severity.weight for hit in hits)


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
    climbs = [hits for facts in stretches if (hits := ledger.run([facts]))]
    if not climbs:
        return None
    end = stretches[-1]
    # A run that has recovered is back where it was before.
    if end.latest.median <= 1.25 * min(end.start, end.best.median) and end.latest.median <= (end.guessing or math.inf):
        ledger.record([hit.with_finding(severity=Severity.INFO) for hit in climbs[0]])
        return None
    ledger.record(climbs[-1])
    if end.best.median > 1.5 * end.start or end.best.median > 2 * (end.guessing or math.inf):
        return 0
    # The climb may have begun well before it was large enough for a finding.
    return max(facts.latest.last_step for facts in stretches if _is_near_best(facts))


def _is_near_best(facts: CurveFacts) -> bool:
    return facts.latest.median <= facts.best.median + 0.1 * abs(facts.best.median)


def _name_the_one_to_keep(ledger: Ledger, run: SavedRun, keep: Save | None, why: str) -> None:
    if keep is None:
        has_weights = any(one.has_weights for one in run.saves)
        ledger.overview.lines["keep"] = "no checkpoint is worth keeping" if has_weights else "no weights were found"
        return
    unread = "" if keep.shapes else ", going by the log alone, since its weights cannot be read"
    ledger.overview.lines["keep"] = f"keep {keep.name}, {why}{unread}"
    if keep.step is not None:
        ledger.overview.figures["keep_step"] = keep.step


def training_curve(run: SavedRun, log: SavedLog) -> list[CurveFacts]:
    """The facts after each stretch, in order."""
    entries = log.true_losses()
    if not entries:
        return []
    interval = max(median(entry.step - entry.previous_step for entry in entries), 1)
    curve = LossCurve(max(2, math.ceil(STRETCH / interval)))
    folder = next((one.folder.path for one in reversed(run.saves) if any(one.folder.path.glob("*config.json"))), None)
    task, guessing = _task_and_guessing(folder) if folder else (Task.OTHER, None)
    rates = [entry.rate for entry in entries if entry.rate is not None]
    rate = run.arguments.get("learning_rate", max(rates, default=None))

    def facts() -> CurveFacts:
        latest = curve.stretches["latest"]
        return CurveFacts(
            task=task,
            origin=Origin(detail=f"steps {latest.first_step:,} to {latest.last_step:,}"),
            start=entries[0].loss,
            guessing=guessing,
            is_shuffled=not run.arguments.get("group_by_length"),
            has_large_steps=entries[0].step > 1,
            learning_rate=rate if isinstance(rate, float) else None,
            has_adapter=folder is not None and (folder / "adapter_config.json").is_file(),
            is_from_a_log=True,
            given_rate=None,
            rate_setting="learning_rate",
            maximizes=False,
            **curve.stretches,
        )

    found = [facts() for entry in entries if curve.add(entry.step, entry.loss)]
    return [*found, facts()] if curve.close() else found


def eval_curves(run: SavedRun, log: SavedLog) -> list[EvalCurveFacts]:
    return [
        EvalCurveFacts(
            origin=Origin(detail=f"the evaluations up to step {evaluations[-1].step:,}"),
            name=name,
            evaluations=tuple(evaluations),
            keeps_best=log.has_finished and bool(run.arguments.get("load_best_model_at_end")),
            saved_steps=tuple(one.step or 0 for one in run.saves if one.is_checkpoint and not one.damage),
        )
        for name, evaluations in log.evaluations().items()
    ]


def _task_and_guessing(folder: Path) -> tuple[Task, float | None]:
    """The loss of a uniform guess is None where the saved configs do not give it."""
    config, adapter = _config(folder / "config.json"), _config(folder / "adapter_config.json")
    task = _TASK_OF_ADAPTER.get(str(adapter.get("task_type")), Task.OTHER)
    if isinstance(names := config.get("architectures"), list) and names:
        task = task_of_class_name(str(names[0]))
    choices = None
    if task in (Task.CLASSES, Task.TAGS) and config.get("problem_type") in (None, "single_label_classification"):
        # A config with the default two labels is saved without them.
        choices = len(config["id2label"]) if config.get("id2label") else 2
    elif task in (Task.CAUSAL, Task.MASKED, Task.SEQ2SEQ):
        choices = config.get("vocab_size")
        with suppress(ValueError):
            choices = choices or len(saved_vocabulary(folder))
    return task, math.log(choices) if isinstance(choices, int) and choices > 1 else None


def _config(path: Path) -> dict[str, Any]:
    try:
        return read_json(path)
    except UnreadableInput:
        return {}
