"""What a stop leaves on disk: the last good checkpoint, the report and the offending batch."""

from __future__ import annotations

import json
import math
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from trainguard.adapters import compat
from trainguard.adapters.model.run_folder import last_good_checkpoint
from trainguard.adapters.model.weights_file import write_weights
from trainguard.adapters.trainer.checkpoint import is_complete, saves_checkpoints, write_batch
from trainguard.adapters.trainer.metrics import without_unstorable
from trainguard.adapters.trainer.parallelism import holds_whole_model
from trainguard.adapters.trainer.parameters import non_finite_names, trainable_weights
from trainguard.adapters.trainer.resume import resumed_from
from trainguard.adapters.trainer.resumed_weights import untrained_keys
from trainguard.findings import TrainGuardError
from trainguard.runtime.ranks import Ranks
from trainguard.runtime.run import MicroBatch, Run
from trainguard.runtime.wraps import Wraps


def save_stop(run: Run, error: TrainGuardError, saved_step: int, *, all_ranks_stop: bool) -> TrainGuardError:
    """Write the record, and return the error with notes on where it is.

    `saved_step` is the latest step that is on disk already, or that the run began with.
    """
    batches = [one for one in run.micro_batches if hasattr(one.inputs, "keys")] if run.judge.options.excerpts else []
    record = StopRecord(run, all_ranks_stop=all_ranks_stop)
    return record.write(error, [one.inputs for one in batches], _offender(run, batches), saved_step)


def _offender(run: Run, batches: Sequence[MicroBatch]) -> int:
    """The micro-batch in progress, or the first with a finding that stops or a bad loss, or else the latest."""
    if run.current in batches:
        return batches.index(run.current)
    for index, batch in enumerate(batches):
        has_bad_loss = isinstance(batch.loss, float) and not math.isfinite(batch.loss)
        if has_bad_loss or any(run.judge.options.stops_at(hit.finding) for hit in batch.hits):
            return index
    return -1


class StopRecord:
    """Writes one stop's files. A failure to write becomes a note, so that a full disk does not hide the finding."""

    def __init__(self, run: Run, *, all_ranks_stop: bool) -> None:
        trainer, ranks, self._first_step = run.trainer, run.judge.ranks, run.first_step
        self._trainer, self._all_ranks_stop = trainer, all_ranks_stop
        self._suffix = f"-rank{ranks.rank}" if not ranks.is_whole_run else ""
        # A rank that stops alone cannot wait for the others.
        self._ranks = ranks if all_ranks_stop else Ranks()
        self._step = trainer.state.global_step
        self._run_folder = Path(trainer._get_output_dir(getattr(trainer, "_trial", None)))
        name = self._ranks.gather(self._free_name())[0]
        # Trainer.push_to_hub uploads all of output_dir but for names that start with an underscore or "checkpoint-".
        output_dir = Path(trainer.args.output_dir)
        self.folder = output_dir / "_trainguard" / self._run_folder.relative_to(output_dir) / name
        self._link = self._run_folder / name

    def write(self, error: TrainGuardError, batches: Sequence[Any], offender: int, saved_step: int) -> TrainGuardError:
        failure = self._attempt(lambda: self._write_evidence(error, batches, offender))
        saved = "report and the batch are" if any(self._ranks.gather(bool(batches))) else "report is"
        notes = [f"The report could not be saved: {failure}" if failure else f"The {saved} in {self.folder}"]
        checkpoint = None
        if saves_checkpoints(self._trainer):
            checkpoint, note = self._checkpoint_after(error, saved_step)
            if note:
                notes.append(note)
        return TrainGuardError(error.findings, error.report, str(checkpoint) if checkpoint else None, notes)

    def rescue(self, saved_step: int) -> tuple[Path | None, str]:
        """After a crash: a whole checkpoint, or else the weights alone. Returns the checkpoint, and a note."""
        checkpoint, note = self._checkpoint_or_weights(saved_step)
        begun = self._run_folder / f"checkpoint-{self._step}"
        if begun.is_dir() and begun != checkpoint and not is_complete(begun):
            note += f" (the crash left {begun} incomplete: remove it before resume_from_checkpoint=True)"
        return checkpoint, note

    def _checkpoint_or_weights(self, saved_step: int) -> tuple[Path | None, str]:
        checkpoint, note = self._checkpoint(saved_step)
        if checkpoint is not None or self._step == saved_step:
            return checkpoint, note
        folder = self.folder / f"weights-{self._step}"
        if failure := self._attempt(partial(self._write_weights, folder)):
            shutil.rmtree(folder, ignore_errors=True)
            return None, f"Step {self._step} could not be saved, and the earlier checkpoints are untouched: {failure}"
        why = "a whole checkpoint could not be written" if self._all_ranks_stop else "not every rank stopped here"
        return None, f"The weights of step {self._step} are in {folder}, without the optimizer, because {why}."

    def write_report(self, error: TrainGuardError) -> str:
        """For a rank that may be alone. Returns a note."""
        try:
            self._write_evidence(error, (), -1)
        except Exception as failure:
            return f"The report could not be saved: {type(failure).__name__}: {failure}"
        return f"The report is in {self.folder}"

    def _write_weights(self, folder: Path) -> None:
        if not holds_whole_model(self._trainer):
            raise ValueError("no single rank holds the whole model")
        self._refuse_bad_weights()
        if self._ranks.rank == 0:
            write_weights(self._trainer.model, folder)

    def _free_name(self) -> str:
        name, attempt = f"trainguard-stop-{self._step}", 1
        taken = {path.name for path in Path(self._trainer.args.output_dir).glob("_trainguard/**/trainguard-stop-*")}
        while name in taken or os.path.lexists(self._run_folder / name):
            attempt += 1
            name = f"trainguard-stop-{self._step}.{attempt}"
        return name

    def _add_link(self) -> None:
        """The released path. An upload does not follow a link to a folder, and some file systems allow none."""
        with suppress(OSError):
            self._link.parent.mkdir(parents=True, exist_ok=True)
            self._link.symlink_to(os.path.relpath(self.folder, self._link.parent), target_is_directory=True)

    def _attempt(self, write: Callable[[], None]) -> str:
        """Call `write`, and return the first failure on any rank, or ""."""
        failure = ""
        try:
            write()
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
        return next(filter(None, self._ranks.gather(failure)), "")

    def _write_evidence(self, error: TrainGuardError, batches: Sequence[Any], offender: int) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._add_link()
        if self._ranks.rank == 0:
            (self.folder / "report.json").write_text(json.dumps(error.report.to_dict(), indent=2), encoding="utf-8")
        if batches:
            write_batch(self.folder / f"batch{self._suffix}.safetensors", {"": batches[offender]})
        if len(batches) > 1:
            write_batch(
                self.folder / f"step{self._suffix}.safetensors", {f"{index}/": one for index, one in enumerate(batches)}
            )

    def _checkpoint_after(self, error: TrainGuardError, saved_step: int) -> tuple[Path | None, str]:
        """Where the resume itself is at fault, the same resume is no way forward."""
        codes = {finding.code for finding in error.findings}
        if "resume-not-finite" in codes:
            return self._last_finite(saved_step - 1)[0], ""
        if self._step == saved_step and any(code.startswith("resume-") for code in codes):
            return None, ""
        return self._checkpoint(saved_step)

    def _last_finite(self, up_to_step: int) -> tuple[Path | None, str]:
        """An existing checkpoint, whose weights are all read before it is named."""
        untrained = untrained_keys(self._trainer.model)
        found = last_good_checkpoint(self._run_folder, up_to_step=up_to_step, except_for=untrained)
        if found is None:
            return None, "No earlier checkpoint was found to have finite weights."
        resume = f"trainer.train(resume_from_checkpoint={str(found.path)!r})"
        return found.path, f"The last checkpoint with finite weights is that of step {found.step}. Resume with {resume}"

    def _checkpoint(self, saved_step: int) -> tuple[Path | None, str]:
        name = f"checkpoint-{self._step}"
        final, staged = self._run_folder / name, self.folder / name
        resume = f"Step {self._step} was the last good one. Resume with trainer.train(resume_from_checkpoint={{!r}})"
        if self._step == saved_step:
            if self._step and (failure := self._attempt(self._refuse_bad_weights)):
                earlier, note = self._last_finite(saved_step - 1)
                return earlier, f"Do not resume from step {self._step}: {failure}. {note}"
            # A checkpoint of this name in output_dir may be another run's.
            source = resumed_from(self._trainer)
            path = source.path if source is not None and self._step == self._first_step else final
            return (path, resume.format(str(path))) if self._step and path.exists() else (None, "")
        if not self._all_ranks_stop:
            return None, "No checkpoint was written, because the other ranks did not stop at the same point."
        # One of that name from an earlier run is not replaced.
        is_taken = any(self._ranks.gather(final.exists()))
        write = partial(self._write_staged, staged if is_taken else final)
        if failure := self._attempt(self._refuse_bad_weights):
            earlier, note = self._last_finite(saved_step)
            return earlier, f"No checkpoint was written: {failure}. {note}"
        if failure := self._attempt(write):
            shutil.rmtree(staged, ignore_errors=True)
            return None, f"No checkpoint was written, and the earlier ones are untouched: {failure}"
        if not is_taken and self._trainer.args.local_process_index == 0:
            with suppress(OSError):  # on a shared disk another node may have been first
                staged.rename(final)
        self._ranks.gather(None)
        path = self._ranks.gather(staged if staged.exists() else final)[0]
        return path, resume.format(str(path))

    def _refuse_bad_weights(self) -> None:
        if names := non_finite_names(trainable_weights(self._trainer.model).items()):
            raise ValueError(f"{names[0]} is not finite")

    def _write_staged(self, destination: Path) -> None:
        """Inside the stop's own folder, rotation sees no other checkpoint, and a resume sees no partial one."""
        wraps = Wraps()
        wraps.add(self._trainer, "_get_output_dir", lambda *_, **__: str(self.folder))
        wraps.add(self._trainer, "_push_from_checkpoint", lambda *_, **__: None)
        wraps.add(self._trainer, "save_model", self._save_model_or_fail_together)
        # If this step is the best so far, Trainer records the place where it is staged as the best checkpoint.
        wraps.add(self._trainer.state, "save_to_json", partial(self._save_state, destination))
        try:
            compat.save_checkpoint(self._trainer)
        finally:
            wraps.remove()

    def _save_model_or_fail_together(self, save_model: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """Only the first rank writes the model. If that fails, the others must not go on to the trainer's barrier."""
        try:
            save_model(*args, **kwargs)
        except Exception:
            self._ranks.gather(True)
            raise
        if any(self._ranks.gather(False)):
            raise OSError("another rank could not write the model")

    def _save_state(self, destination: Path, save_to_json: Callable[[str], None], path: str) -> None:
        state = self._trainer.state
        if state.best_model_checkpoint == str(self.folder / destination.name):
            state.best_model_checkpoint = str(destination)
        # A metric that JSON cannot hold may be the very reason for the stop.
        logs, state.log_history = state.log_history, [without_unstorable(entry) for entry in state.log_history]
        try:
            save_to_json(path)
        finally:
            state.log_history = logs
