"""Audit a finished or dead run from its folder, and name the checkpoint to keep."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from trainguard.audits.verify import verify_final_model
from trainguard.checks.doctor.read import Save, SavedLog, SavedRun
from trainguard.checks.learning.facts import (
    WINDOW_SIZE,
    CurveFacts,
    EvalCurveFacts,
    LossCurve,
    OptimizerSettings,
    Progress,
    ResultFacts,
)
from trainguard.checks.learning.results import Results
from trainguard.checks.preference.facts import ChosenFacts, PolicyFacts
from trainguard.core.facts.base import Origin, Task, Unavailable
from trainguard.core.ledger import Ledger
from trainguard.core.paths import PathLike, UnreadableInput
from trainguard.core.settings import load_options
from trainguard.core.wording import counted
from trainguard.findings import TOO_FEW_STEPS, Report, Severity
from trainguard.hf.model.checkpoint_files import read_json, saved_vocabulary
from trainguard.hf.model.task import task_of_class_name
from trainguard.runtime.report_folder import ReportFolder
from trainguard.scorecard import TRAIN_LOSS
from trainguard.weights.run_folder import CheckpointFolder

_STEPS_OF_A_START, _MIN_ENTRIES = 20, 8
_CLEARLY_LOWER = 0.01
_FACTORS_OF_A_STEP = ("per_device_train_batch_size", "gradient_accumulation_steps", "num_processes")
_TASK_OF_ADAPTER = {"CAUSAL_LM": Task.CAUSAL, "SEQ_2_SEQ_LM": Task.SEQ2SEQ}


def audit_run(output_dir: PathLike, *, ignore: Iterable[str] = ()) -> Report:
    """Judge a run from its trainer_state.json and its checkpoints. Nothing is unpickled, and nothing is changed.

    Args:
        output_dir: The run's folder, one of its checkpoints, or a trainer_state.json.
        ignore: Codes of checks to leave out.

    The report's summary names the checkpoint to keep, and `figures["keep_step"]` is its step. Raises ValueError if
    there is neither a log nor weights that can be read.
    """
    ledger, run = Ledger(load_options(ignore=ignore)), SavedRun(Path(output_dir).expanduser())
    choices = {"the latest that is good": run.saves[::-1]}
    if run.log is None:
        ledger.examine(
            [Unavailable(kinds=(ResultFacts, CurveFacts, EvalCurveFacts), reason="no trainer_state.json could be read")]
        )
    else:
        _describe(ledger, run, run.log)
        choices = _judge_curves(ledger, run, run.log)
        _judge_result(ledger, run, run.log)
    keep, why = _first_good(run, choices)
    if keep is not None and not keep.is_checkpoint and not _passes_verify(ledger, run, keep):
        keep, why = _first_good(run, choices, but=keep)
    hits = ledger.run(run.facts(keep.name if keep else ""))
    ledger.record(hits)
    errors = [hit.finding.code for hit in ledger.root_causes(hits) if hit.finding.severity is Severity.ERROR]
    if "log-shows-no-learning" in errors:
        keep = None
    _name_the_one_to_keep(ledger, run, keep, why)
    return ledger.report()


def _first_good(run: SavedRun, choices: dict[str, list[Save]], but: Save | None = None) -> tuple[Save | None, str]:
    good = ((run.first_good(save for save in saves if save is not but), why) for why, saves in choices.items())
    return next(((save, why) for save, why in good if save), (None, ""))


def _passes_verify(ledger: Ledger, run: SavedRun, final: Save) -> bool:
    checkpoint = run.first_good(save for save in reversed(run.saves) if save.is_checkpoint)
    hits = verify_final_model(ledger, final.folder.path, checkpoint.folder.path if checkpoint else None)
    ledger.record(hits)
    return not any(hit.finding.severity is Severity.ERROR for hit in ledger.root_causes(hits))


def _describe(ledger: Ledger, run: SavedRun, log: SavedLog) -> None:
    planned = f" of {log.planned_steps:,}" if log.planned_steps else ""
    ending = "finished at" if log.has_finished else "was last saved at"
    checkpoints = counted(sum(save.is_checkpoint for save in run.saves), "checkpoint")
    ledger.overview.lines["run"] = f"the run {ending} step {log.step:,}{planned}, and has {checkpoints}"
    ledger.overview.figures["steps"] = log.step
    for entry in log.true_losses():
        ledger.overview.plot(TRAIN_LOSS, entry.step, entry.loss)


def _judge_result(ledger: Ledger, run: SavedRun, log: SavedLog) -> None:
    """A guarded run has saved a scorecard that knows its labels, and that counts before the log's."""
    task, guessing, optimizer = _saved_setup(run, log)
    results = Results(task, ledger.overview.plot)
    # A first entry that is the mean of many steps does not show where the loss began.
    sees_start = bool(log.entries) and log.entries[0].step <= _STEPS_OF_A_START
    is_shuffled = not run.arguments.get("group_by_length")
    results.guessing, results.must_fall = guessing, sees_start and is_shuffled and task is not Task.OTHER
    if len(entries := [record for record in log.history if "loss" in record]) < _MIN_ENTRIES:
        results.must_fall = False
    for record in entries:
        results.add(int(record["step"]), {name: value for name, value in record.items() if name != "loss" or value})
    best_step = next((save.step for save in run.saves if save.name == log.best), None)
    for name, evaluations in log.evaluations().items():
        for evaluation in evaluations:
            results.add_evaluation(name, evaluation, None, best_step)
    rows_a_step = math.prod(int(run.arguments.get(name) or 1) for name in _FACTORS_OF_A_STEP) if run.arguments else 8
    progress = Progress(
        task=task,
        step=log.step,
        planned_steps=log.planned_steps,
        warmup_steps=max(log.entries, key=lambda entry: entry.learning_rate or 0).previous_step if log.entries else 0,
        rows=log.step * rows_a_step,
        was_pretrained=True,
        is_last=log.has_finished,
    )
    facts = results.facts(progress, lambda: optimizer, (), None)
    with suppress(ValueError, OSError):  # a damaged report leaves the log
        _, saved = ReportFolder(run.path).latest() or (None, Report())
        if saved.scorecard is not None and saved.scorecard.step == log.step:
            facts = replace(facts, scorecard=saved.scorecard)
    ledger.overview.scorecard = facts.scorecard
    ledger.examine([facts])


def _judge_curves(ledger: Ledger, run: SavedRun, log: SavedLog) -> dict[str, list[Save]]:
    """Judge the curves. Return each reason to keep a save, with its candidates, both in order of preference."""
    saves, latest = run.saves[::-1], "the latest that is good"
    if (last_good_step := _judge_training_curve(ledger, run, log)) is not None:
        saves = [save for save in saves if save.step is not None and save.step <= last_good_step]
        latest = "the last from before the loss climbed"
    checkpoints = [save for save in saves if save.is_checkpoint]
    choices = {"the best by the run's own metric": [save for save in checkpoints if save.name == log.best]}
    rising = [facts for facts in _eval_curves(run, log) if _has_a_finding(ledger, facts)]
    if rising:
        steps, losses = zip(*((evaluation.step, evaluation.loss) for evaluation in rising[0].evaluations), strict=True)
        by_loss = sorted(checkpoints, key=lambda save: float(np.interp(save.step or 0, steps, losses)))
        choices[f"which has the lowest {rising[0].name} of those that are left"] = by_loss
    return {**choices, latest: saves}


def _has_a_finding(ledger: Ledger, facts: EvalCurveFacts) -> bool:
    hits = ledger.run([facts])
    ledger.record(hits)
    return bool(hits) if facts.keeps_best else any(hit.finding.severity.weight for hit in hits)


def _judge_training_curve(ledger: Ledger, run: SavedRun, log: SavedLog) -> int | None:
    """If the loss ends far above where it was, return the last step before it climbed."""
    if log.objective is not None:
        kind = PolicyFacts if log.objective is Task.ONLINE else ChosenFacts
        ledger.examine([Unavailable(kinds=(kind,), reason="only a live run shows it")])
        return None
    windows = _training_curve(run, log)
    if not windows:
        ledger.examine([Unavailable(kinds=(CurveFacts,), reason=TOO_FEW_STEPS)])
        return None
    climbs = [hits for facts in windows if (hits := ledger.run([facts]))]
    if not climbs:
        return None
    end = windows[-1]
    # A run that has recovered is back where it was before.
    if end.latest.median <= 1.25 * min(end.start, end.best.median) and end.latest.median <= (end.guessing or math.inf):
        ledger.record([hit.with_finding(severity=Severity.INFO) for hit in climbs[0]])
        return None
    ledger.record(climbs[-1])
    if end.best.median > 1.5 * end.start or end.best.median > 2 * (end.guessing or math.inf):
        return 0
    # The climb may have begun well before it was large enough for a finding.
    return max(facts.latest.last_step for facts in windows if _is_near_best(facts))


def _is_near_best(facts: CurveFacts) -> bool:
    return facts.latest.median <= facts.best.median + 0.1 * abs(facts.best.median)


def _name_the_one_to_keep(ledger: Ledger, run: SavedRun, keep: Save | None, why: str) -> None:
    if keep is None:
        has_weights = any(save.folder.has_weights for save in run.saves)
        ledger.overview.lines["keep"] = "no checkpoint is worth keeping" if has_weights else "no weights were found"
        return
    unread = "" if keep.shapes else ", going by the log alone, since its weights cannot be read"
    ledger.overview.lines["keep"] = f"keep {keep.name}, {why}{unread}{_better_one_is_gone(run, keep)}"
    if keep.step is not None:
        ledger.overview.figures["keep_step"] = keep.step


def _better_one_is_gone(run: SavedRun, keep: Save) -> str:
    """The end of the line, where the log shows a better step than any that is left. The run's metric comes first."""
    log = run.log
    if log is None or keep.name == log.best or (not keep.is_checkpoint and run.arguments.get("load_best_model_at_end")):
        return ""
    left = {save.step for save in run.saves if save.folder.has_weights}
    if log.best and CheckpointFolder(Path(log.best)).step not in left:
        return f"; {log.best} was the best by the run's own metric, and is gone"
    for name, evaluations in list(log.evaluations().items())[:1]:
        steps, losses = [one.step for one in evaluations], [one.loss for one in evaluations]
        best, kept = int(np.argmin(losses)), float(np.interp(keep.step or log.step, steps, losses))
        if steps[best] not in left and losses[best] < kept - _CLEARLY_LOWER * abs(kept):
            return (
                f"; step {steps[best]:,} had a lower {name} ({losses[best]:.3g} against {kept:.3g}), and no checkpoint "
                "of it is left: load_best_model_at_end=True would have kept it"
            )
    return ""


def _training_curve(run: SavedRun, log: SavedLog) -> list[CurveFacts]:
    """Return the facts after each window of the log, in order."""
    entries = log.true_losses()
    if not entries:
        return []
    interval = max(median(entry.step - entry.previous_step for entry in entries), 1)
    curve = LossCurve(max(2, math.ceil(WINDOW_SIZE / interval)))
    task, guessing, optimizer = _saved_setup(run, log)
    facts = partial(
        curve.facts,
        task=task,
        guessing=guessing,
        is_shuffled=not run.arguments.get("group_by_length"),
        has_large_steps=entries[0].step > 1,
        read_optimizer=lambda: optimizer,
        is_from_a_log=True,
    )
    found = [facts() for entry in entries if curve.add(entry.step, entry.loss)]
    return [*found, facts()] if curve.close() else found


def _eval_curves(run: SavedRun, log: SavedLog) -> list[EvalCurveFacts]:
    return [
        EvalCurveFacts(
            origin=Origin(detail=f"the evaluations up to step {evaluations[-1].step:,}"),
            name=name,
            evaluations=tuple(evaluations),
            keeps_best=log.has_finished and bool(run.arguments.get("load_best_model_at_end")),
            saved_steps=tuple(save.step or 0 for save in run.saves if save.is_checkpoint and not save.damage),
        )
        for name, evaluations in log.evaluations().items()
    ]


def _saved_setup(run: SavedRun, log: SavedLog) -> tuple[Task, float | None, OptimizerSettings]:
    """Read the task, the loss of a uniform guess and the optimizer's settings, as far as the saved files give them."""
    folders = (save.folder.path for save in reversed(run.saves))
    folder = next((path for path in folders if any(path.glob("*config.json"))), run.path)
    config, adapter = _config(folder / "config.json"), _config(folder / "adapter_config.json")
    task = _TASK_OF_ADAPTER.get(str(adapter.get("task_type")), Task.OTHER)
    if isinstance(names := config.get("architectures"), list) and names:
        task = task_of_class_name(str(names[0]))
    task, choices = log.objective or task, None
    if task in (Task.CLASSES, Task.TAGS) and config.get("problem_type") in (None, "single_label_classification"):
        # A config with the default two labels is saved without them.
        choices = len(config["id2label"]) if config.get("id2label") else 2
    elif task in (Task.CAUSAL, Task.MASKED, Task.SEQ2SEQ):
        choices = config.get("vocab_size")
        with suppress(ValueError):
            choices = choices or len(saved_vocabulary(folder))
    rates = [entry.learning_rate for entry in log.entries if entry.learning_rate is not None]
    rate, width = run.arguments.get("learning_rate", max(rates, default=None)), config.get("hidden_size")
    optimizer = OptimizerSettings(
        task, rate if isinstance(rate, float) else None, bool(adapter), width=width if isinstance(width, int) else None
    )
    return task, math.log(choices) if isinstance(choices, int) and choices > 1 else None, optimizer


def _config(path: Path) -> dict[str, Any]:
    try:
        return read_json(path)
    except UnreadableInput:
        return {}
