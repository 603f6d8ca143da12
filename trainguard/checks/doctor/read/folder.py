"""Find the checkpoints and the final model of a run, and read what they show together."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from functools import cached_property
from itertools import takewhile
from pathlib import Path

from trainguard.checks.doctor.facts import Damage, LogFacts, RunFolderFacts, RunWeightsFacts
from trainguard.checks.doctor.read.log import SavedLog, read_log
from trainguard.core.facts.base import Facts, Origin, Task, Unavailable
from trainguard.core.paths import UnreadableInput
from trainguard.hf.trainer.saved_arguments import saved_arguments
from trainguard.weights.finite import has_nan
from trainguard.weights.run_folder import STATE, CheckpointFolder, StoredTensors, checkpoints_of

_STARTS_AT_ZERO = re.compile(r"\.lora_(B|E|embedding_A)(\.|$)")
_IS_LEARNT = re.compile(r"(^|\.)(weight|prompt_embeddings)$|lora_")
_RUNS_SUGGESTED = 3


class Save:
    def __init__(self, path: Path, state: Path | None = None) -> None:
        self.folder = CheckpointFolder(path)
        self.state = state or path / STATE
        self.is_checkpoint = self.folder.step is not None
        self.name = path.name if self.is_checkpoint else "the final model"
        self.log: SavedLog | None = None
        self.why_no_log = ""
        if self.is_checkpoint or self.state.exists():
            try:
                self.log = read_log(self.state)
            except UnreadableInput as error:
                self.why_no_log = str(error)

    @property
    def step(self) -> int | None:
        return self.log.step if self.log else self.folder.step

    @cached_property
    def has_weights(self) -> bool:
        return self.folder.has_weights

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Empty if there are no weights that can be read."""
        try:
            return self.folder.tensors().shapes
        except UnreadableInput:
            return {}

    @cached_property
    def damage(self) -> str:
        """Why it cannot be loaded, or "". The weights' values are not read."""
        return next(map(str, self.folder.damage()), self.why_no_log)

    @cached_property
    def first_bad_key(self) -> str:
        """The key of a tensor that is not finite, or ""."""
        stored = self.folder.tensors()
        return next((key for key in stored.shapes if _is_broken(stored, key)), "")

    @property
    def has_lora(self) -> bool:
        return any(map(_STARTS_AT_ZERO.search, self.shapes))

    @cached_property
    def adapter_is_zero(self) -> bool:
        keys = [key for key, shape in self.shapes.items() if _STARTS_AT_ZERO.search(key) and math.prod(shape)]
        # TRL keeps a frozen copy of the adapter as the reference.
        keys = [key for key in keys if not key.startswith("ref/")]
        # AdaLoRA's B matrices start at random values, and only its E at 0.
        keys = [key for key in keys if ".lora_E" in key] or keys
        stored = self.folder.tensors()
        return bool(keys) and not any(chunk.any() for key in keys for chunk in stored.chunks(key))

    def has_same_weights(self, other: Save) -> bool:
        if self.shapes != other.shapes:
            return False
        mine, theirs = self.folder.tensors(), other.folder.tensors()
        return all(
            first.double().equal(second.double())
            for key in sorted(self.shapes, key=lambda key: math.prod(self.shapes[key]))
            for first, second in zip(mine.chunks(key), theirs.chunks(key), strict=True)
        )


def _is_broken(stored: StoredTensors, key: str) -> bool:
    if stored.is_finite(key):
        return False
    return bool(_IS_LEARNT.search(key)) or any(map(has_nan, stored.chunks(key)))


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
        """The first that is whole, finite and has learned. Weights that cannot be read are judged by the log."""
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
