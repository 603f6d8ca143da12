"""The log in a trainer_state.json."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

from trainguard.checks.doctor.facts import LogEntry
from trainguard.core.facts.base import Task
from trainguard.core.facts.training import Evaluation
from trainguard.core.paths import UnreadableInput
from trainguard.core.privacy import private
from trainguard.hf.model.checkpoint_files import read_json
from trainguard.hf.trainer.log import EVAL_LOSS, read_evaluations

_MAX_BYTES = 2**29


@dataclass(frozen=True)
class SavedLog:
    """`history` is Trainer's log_history, with only its numbers."""

    step: int
    planned_steps: int
    # The name of the checkpoint that Trainer found best, or "".
    best: str
    history: tuple[dict[str, float], ...]
    entries: tuple[LogEntry, ...]

    @cached_property
    def objective(self) -> Task | None:
        """What TRL's own figures show. None for a log that has none."""
        keys = {key for record in self.history for key in record}
        if "rewards/accuracies" in keys:
            return Task.PAIRS
        if keys & {"rewards/chosen", "rewards/rejected"}:
            return Task.KTO
        return Task.ONLINE if keys & {"reward", "reward_std", "objective/kl"} else None

    @property
    def has_finished(self) -> bool:
        return self.step >= self.planned_steps > 0 or any("train_runtime" in record for record in self.history)

    @property
    def has_reward_risen(self) -> bool:
        """Whether each of the last three rewards is above the mean of the first three."""
        rewards = [record["reward"] for record in self.history if "reward" in record]
        return len(rewards) > 5 and min(rewards[-3:]) > sum(rewards[:3]) / 3

    @property
    def not_finite_from(self) -> int | None:
        """The step from which every entry is NaN or infinite, or shows the 0 that Trainer's filter puts there."""
        return _bad_from({one.step: not one.is_finite or self._may_be_filtered(one) for one in self.entries})

    @property
    def eval_not_finite_from(self) -> int | None:
        is_bad: dict[int, bool] = {}
        for record in self.history:
            if losses := [value for key, value in record.items() if EVAL_LOSS.fullmatch(key)]:
                step = int(record["step"])
                is_bad[step] = is_bad.get(step, False) or not all(map(math.isfinite, losses))
        return _bad_from(is_bad)

    def true_losses(self) -> list[LogEntry]:
        """The entries whose loss is a measured one."""
        return [entry for entry in self.entries if math.isfinite(entry.loss) and entry.loss != 0]

    def evaluations(self) -> dict[str, list[Evaluation]]:
        losses, since, before = {one.step: one.loss for one in self.true_losses()}, [], {}
        for record in self.history:
            step = int(record["step"])
            if step in losses:
                since.append(losses.pop(step))
            if since and any(key.startswith("eval_") for key in record):
                before[step], since = sum(since) / len(since), []
        return read_evaluations(self.history, before)

    def has_no_rate_after(self, step: int) -> bool:
        return {entry.rate for entry in self.entries if entry.step > step} == {0}

    def disagrees_with(self, other: SavedLog) -> bool:
        losses = {entry.step: entry.loss for entry in other.true_losses()}
        return any(losses.get(entry.step, entry.loss) != entry.loss for entry in self.true_losses())

    def _may_be_filtered(self, entry: LogEntry) -> bool:
        return entry.loss == 0 and entry.gradient_norm is None and self.objective is not Task.ONLINE


def read_log(path: Path) -> SavedLog:
    if path.is_file() and path.stat().st_size > _MAX_BYTES:
        raise UnreadableInput(f"{private(path)}: it is over {_MAX_BYTES >> 20} MiB, the limit for a log")
    state = read_json(path)
    records = state.get("log_history")
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise UnreadableInput(f"{private(path)}: it has no log_history, so it is no trainer_state.json")
    history = tuple(record for record in map(_numbers_in, records) if math.isfinite(record.get("step", math.nan)))
    entries = tuple(_training_entries(history))
    counts = {key: int(value) for key, value in _numbers_in(state).items() if math.isfinite(value)}
    return SavedLog(
        step=counts.get("global_step", entries[-1].step if entries else 0),
        planned_steps=counts.get("max_steps", 0),
        # This splits at either kind of slash.
        best=PureWindowsPath(str(state.get("best_model_checkpoint") or "")).name,
        history=history,
        entries=entries,
    )


def _numbers_in(record: Mapping[str, Any]) -> dict[str, float]:
    """Some versions and tools write a number as text, such as "nan"."""
    numbers = {}
    for key, value in record.items():
        with suppress(TypeError, ValueError, OverflowError):
            numbers[key] = float(value)
    return numbers


def _training_entries(history: tuple[dict[str, float], ...]) -> Iterator[LogEntry]:
    by_step = {int(record["step"]): record for record in history if "loss" in record}
    previous = 0
    for step, record in sorted(by_step.items()):
        yield LogEntry(previous, step, record["loss"], record.get("grad_norm"), record.get("learning_rate"))
        previous = step


def _bad_from(is_bad: Mapping[int, bool]) -> int | None:
    last_good = max((step for step in is_bad if not is_bad[step]), default=-1)
    return min((step for step in is_bad if step > last_good), default=None)
