"""A saved log as the facts that the live checks of the curve read."""

from __future__ import annotations

import math
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

from trainguard.adapters.curves import STRETCH, LossCurve
from trainguard.adapters.model.checkpoint_files import saved_vocabulary
from trainguard.adapters.model.run_folder import read_json
from trainguard.adapters.model.task import task_of_class_name
from trainguard.adapters.paths import UnreadableInput
from trainguard.adapters.saved_run.log import SavedLog
from trainguard.adapters.saved_run.run import SavedRun
from trainguard.facts.base import Origin, Task
from trainguard.facts.curve import CurveFacts, EvalCurveFacts

_TASK_OF_ADAPTER = {"CAUSAL_LM": Task.CAUSAL, "SEQ_2_SEQ_LM": Task.SEQ2SEQ}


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
            maximises=False,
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
