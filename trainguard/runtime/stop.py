"""What a stop leaves on disk: the last good checkpoint, the report and the offending batch."""

from __future__ import annotations

import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from trainguard.adapters import compat
from trainguard.adapters.protocols import Trainer
from trainguard.adapters.trainer.checkpoint import saves_checkpoints, write_batch
from trainguard.adapters.trainer.parameters import non_finite_names
from trainguard.findings import TrainGuardError
from trainguard.runtime.ranks import Ranks
from trainguard.runtime.wraps import Wraps


class StopRecord:
    """Failures to write become notes on the error, so that a full disk does not hide the finding."""

    def __init__(self, trainer: Trainer, ranks: Ranks, agreed: bool) -> None:
        self._trainer, self._rank, self._is_distributed = trainer, ranks.rank, ranks.size > 1
        # A rank that stops alone cannot wait for the others.
        self._ranks, self._agreed = ranks if agreed else Ranks(), agreed
        self._step = trainer.state.global_step
        self._run_folder = Path(trainer._get_output_dir(getattr(trainer, "_trial", None)))
        names = (f"trainguard-stop-{self._step}" + f".{attempt}" * (attempt > 1) for attempt in count(1))
        self.folder = self._ranks.gather(
            next(self._run_folder / name for name in names if not (self._run_folder / name).exists())
        )[0]

    def write(self, error: TrainGuardError, batches: Sequence[Any], offender: int, saved_step: int) -> TrainGuardError:
        """`saved_step` is the latest step that is on disk already, or that the run began with."""
        failure = self._attempt(lambda: self._write_evidence(error, batches, offender))
        saved = "report and the batch are" if any(self._ranks.gather(bool(batches))) else "report is"
        notes = [f"The report could not be saved: {failure}" if failure else f"The {saved} in {self.folder}"]
        checkpoint = None
        if saves_checkpoints(self._trainer):
            checkpoint, note = self._checkpoint(saved_step)
            notes += [note] * bool(note)
        return TrainGuardError(error.findings, error.report, str(checkpoint) if checkpoint else None, notes)

    def _attempt(self, write: Any) -> str:
        """The first failure on any rank, or ""."""
        failure = ""
        try:
            write()
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
        return next(filter(None, self._ranks.gather(failure)), "")

    def _write_evidence(self, error: TrainGuardError, batches: Sequence[Any], offender: int) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        if self._ranks.rank == 0:
            (self.folder / "report.json").write_text(json.dumps(error.report.to_dict(), indent=2), encoding="utf-8")
        suffix = f"-rank{self._rank}" * self._is_distributed
        if batches:
            write_batch(self.folder / f"batch{suffix}.safetensors", {"": batches[offender]})
        if len(batches) > 1:
            write_batch(
                self.folder / f"step{suffix}.safetensors", {f"{index}/": one for index, one in enumerate(batches)}
            )

    def _checkpoint(self, saved_step: int) -> tuple[Path | None, str]:
        name = f"checkpoint-{self._step}"
        final, staged = self._run_folder / name, self.folder / name
        resume = f"Step {self._step} was the last good one. Resume with trainer.train(resume_from_checkpoint={{!r}})"
        if self._step == saved_step:
            return (final, resume.format(str(final))) if self._step and final.exists() else (None, "")
        if not self._agreed:
            return None, "No checkpoint was written, because the other ranks did not stop at the same point."
        if failure := self._attempt(self._refuse_bad_weights) or self._attempt(self._write_staged):
            shutil.rmtree(staged, ignore_errors=True)
            return None, f"No checkpoint was written, and the earlier ones are untouched: {failure}"
        # One of that name from an earlier run is not replaced.
        is_taken = any(self._ranks.gather(final.exists()))
        if not is_taken and self._trainer.args.local_process_index == 0:
            with suppress(OSError):  # on a shared disk another node may have been first
                staged.rename(final)
        self._ranks.gather(None)
        path = self._ranks.gather(staged if staged.exists() else final)[0]
        return path, resume.format(str(path))

    def _refuse_bad_weights(self) -> None:
        if names := non_finite_names(self._trainer.model.named_parameters()):
            raise ValueError(f"{names[0]} is not finite")

    def _write_staged(self) -> None:
        """Inside the stop's own folder, rotation sees no other checkpoint, and a resume sees no partial one."""
        wraps = Wraps()
        wraps.add(self._trainer, "_get_output_dir", lambda *_, **__: str(self.folder))
        wraps.add(self._trainer, "_push_from_checkpoint", lambda *_, **__: None)
        try:
            compat.save_checkpoint(self._trainer)
        finally:
            wraps.remove()
