"""Find the saves of a run, and read what they show together."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cached_property
from itertools import takewhile
from pathlib import Path

from trainguard.adapters.model.run_folder import STATE, CheckpointFolder, checkpoints_of
from trainguard.adapters.model.saved_arguments import saved_arguments
from trainguard.adapters.paths import UnreadableInput
from trainguard.adapters.saved_run.log import SavedLog
from trainguard.adapters.saved_run.saves import Save
from trainguard.facts.base import Facts, Origin, Task, Unavailable
from trainguard.facts.saved_runs import Damage, LogFacts, RunFolderFacts, RunWeightsFacts

_RUNS_SUGGESTED = 3


class SavedRun:
    """`saves` are those of the run that got furthest, the earliest first. One of no known step comes last."""

    def __init__(self, path: Path) -> None:
        self.path = path
        found = _saves_at(path)
        logged = [one for one in found if one.log is not None]
        if not logged and not any(one.shapes for one in found):
            raise UnreadableInput(next((one.damage for one in reversed(found) if one.damage), _holds_no_run(path)))
        self._furthest = max(reversed(logged), key=lambda one: one.step or 0, default=found[-1])
        self.log: SavedLog | None = self._furthest.log
        self._of_other_runs = [one for one in logged if self.log and one.log and one.log.disagrees_with(self.log)]
        self.saves = [one for one in found if one not in self._of_other_runs]
        self._readable = [one for one in self.saves if one.shapes]
        self._readable_checkpoints = [one for one in self._readable if one.is_checkpoint]

    @cached_property
    def arguments(self) -> dict[str, object]:
        names = ("fp16", "learning_rate", "load_best_model_at_end", "group_by_length")
        return next(filter(None, (saved_arguments(one.folder.path, names) for one in reversed(self.saves))), {})

    def first_good(self, candidates: Iterable[Save]) -> Save | None:
        """The first that is whole, finite and has learnt. Weights that cannot be read are judged by the log."""
        broken_from = self.log.not_finite_from if self.log else None
        for one in candidates:
            if one.damage or not one.has_weights:
                continue
            if one.shapes and not one.first_bad_key and not one.adapter_is_zero:
                return one
            if not one.shapes and (broken_from is None or (one.step or broken_from) < broken_from):
                return one
        return None

    def facts(self, keep: str) -> list[Facts]:
        return [self._folder_facts(keep), self._weights_facts(keep), self._log_facts(keep)]

    def _folder_facts(self, keep: str) -> RunFolderFacts:
        # A resume takes the last checkpoint, and a user the final model.
        checkpoints = [one for one in self.saves if one.is_checkpoint]
        latest = [self.saves[-1], *checkpoints[-1:]]
        damaged = [Damage(one.name, one.damage, one in latest) for one in self.saves if one.damage]
        if any(one.has_weights for one in checkpoints) and not (checkpoints[-1].has_weights or checkpoints[-1].damage):
            damaged.append(Damage(checkpoints[-1].name, "it has no weights, and earlier ones have", is_latest=True))
        return RunFolderFacts(
            origin=Origin(detail=str(self.path)),
            latest=self._furthest.name,
            damaged=tuple(damaged),
            of_other_runs=tuple(one.name for one in self._of_other_runs),
            keep=keep,
        )

    def _weights_facts(self, keep: str) -> Facts:
        if not self._readable:
            reason = "no weights were found in safetensors or .bin files that can be read"
            return Unavailable(kinds=(RunWeightsFacts,), reason=reason)
        latest = self._readable[-1]
        checkpoints, same = self._readable_checkpoints, self._same_as_last_checkpoint
        # The final model may be a copy of the best checkpoint, so only checkpoints are compared.
        moved = checkpoints[-1] if same and not latest.adapter_is_zero else latest
        return RunWeightsFacts(
            origin=Origin(detail=str(self.path)),
            name=moved.name,
            step=moved.step,
            not_finite=tuple(one.name for one in reversed(self._not_finite)),
            first_bad_key=self._not_finite[-1].first_bad_key if self._not_finite else "",
            log_not_finite_from=self.log.not_finite_from if self.log else None,
            adapter_is_zero=latest.adapter_is_zero,
            same_since=same[-1].step if same else None,
            rate_ran_out=bool(same and self.log and self.log.has_no_rate_after(same[-1].step or 0)),
            can_show_movement=latest.has_lora or len(checkpoints) > 1,
            keep=keep,
        )

    def _log_facts(self, keep: str) -> Facts:
        if self.log is None:
            return Unavailable(kinds=(LogFacts,), reason=f"no {STATE} could be read")
        finite = [one for one in self._readable if one not in self._not_finite]
        different = [one for one in self._readable_checkpoints[:-1] if one not in self._same_as_last_checkpoint]
        fp16 = self.arguments.get("fp16")
        return LogFacts(
            task=self.log.objective or Task.OTHER,
            origin=Origin(detail=str(self._furthest.state)),
            entries=self.log.entries,
            eval_not_finite_from=self.log.eval_not_finite_from,
            has_reward_risen=self.log.has_reward_risen,
            uses_fp16=None if fp16 is None else bool(fp16),
            finite_at=max((one.step for one in finite if one.step is not None), default=-1),
            moved_after=(different[-1].step or 0) if different else -1,
            keep=keep,
        )

    @cached_property
    def _not_finite(self) -> list[Save]:
        """The latest first. The final model may be an earlier, best checkpoint, so a finite one ends nothing."""
        latest_first = self._readable[::-1]
        if latest_first and not latest_first[0].is_checkpoint and not latest_first[0].first_bad_key:
            latest_first = latest_first[1:]
        return list(takewhile(lambda one: one.first_bad_key, latest_first))

    @cached_property
    def _same_as_last_checkpoint(self) -> list[Save]:
        """The checkpoints just before the last that equal it, the latest first."""
        checkpoints = self._readable_checkpoints
        return list(takewhile(lambda one: one.has_same_weights(checkpoints[-1]), reversed(checkpoints[:-1])))


def _saves_at(path: Path) -> list[Save]:
    """For a run's folder, one of its checkpoints, or the log in either."""
    if not path.exists():
        raise UnreadableInput(f"{path}: no such file or folder")
    if path.is_file() and path.name != STATE:
        return [Save(path, state=path)]
    folder = path.parent if path.is_file() else path
    if (step := CheckpointFolder(folder.resolve()).step) is not None:
        folder = folder if CheckpointFolder(folder).step == step else folder.resolve()
        return [Save(one.path) for one in checkpoints_of(folder.parent) if (one.step or 0) <= step]
    saves = [Save(one.path) for one in checkpoints_of(folder)]
    final = Save(folder)
    finals = [final] if final.state.exists() or final.has_weights else []
    if not final.has_weights:
        finals += [one for one in map(Save, sorted(folder.glob("final*/"))) if one.has_weights][-1:]
    # After a resume, the final model of the first run is older than the latest checkpoints.
    return sorted([*saves, *finals], key=lambda one: math.inf if one.step is None else one.step) or [final]


def _holds_no_run(path: Path) -> str:
    states = sorted([*path.glob(f"*/{STATE}"), *path.glob(f"*/checkpoint-*/{STATE}")])
    runs = dict.fromkeys(str(path / state.relative_to(path).parts[0]) for state in states)
    if runs:
        return f"{path}: it holds no run of its own; try {', '.join(list(runs)[:_RUNS_SUGGESTED])}"
    return (
        f"{path}: it holds no {STATE}, no checkpoint-N folder and no weights that can be read; "
        "Trainer writes its log with each checkpoint, and on trainer.save_state()"
    )
