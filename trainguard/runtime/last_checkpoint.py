"""After a stop or a crash: write the last good step, or name the checkpoint that holds it."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from trainguard.adapters import compat
from trainguard.adapters.model.run_folder import last_good_checkpoint
from trainguard.adapters.model.weights_file import write_weights
from trainguard.adapters.trainer.checkpoint import is_complete
from trainguard.adapters.trainer.metrics import without_unstorable
from trainguard.adapters.trainer.parallelism import holds_whole_model
from trainguard.adapters.trainer.parameters import non_finite_names, trainable_weights
from trainguard.adapters.trainer.resume import resumed_from
from trainguard.adapters.trainer.resumed_weights import untrained_keys
from trainguard.findings import TrainGuardError
from trainguard.runtime.run import Run
from trainguard.runtime.stop_folder import StopFolder
from trainguard.runtime.wraps import Wraps


class LastCheckpoint:
    """Its methods return the checkpoint to resume from, if there is one, and a note for the user."""

    def __init__(self, run: Run, *, all_ranks_stop: bool) -> None:
        self.folder = StopFolder(run, all_ranks_stop=all_ranks_stop)
        self._trainer, self._ranks, self._all_ranks_stop = run.trainer, self.folder.ranks, all_ranks_stop
        self._step, self._first_step = run.trainer.state.global_step, run.first_step

    def after_stop(self, error: TrainGuardError, saved_step: int) -> tuple[Path | None, str]:
        """Where the resume itself is at fault, the same resume is no way forward."""
        codes = {finding.code for finding in error.findings}
        if "resume-not-finite" in codes:
            return self._last_finite(saved_step - 1)[0], ""
        if self._step == saved_step and any(code.startswith("resume-") for code in codes):
            return None, ""
        return self._checkpoint(saved_step)

    def after_crash(self, saved_step: int) -> tuple[Path | None, str]:
        """A whole checkpoint, or else the weights alone."""
        checkpoint, note = self._checkpoint_or_weights(saved_step)
        begun = self.folder.run_folder / f"checkpoint-{self._step}"
        if begun.is_dir() and begun != checkpoint and not is_complete(begun):
            note += f" (the crash left {begun} incomplete: remove it before resume_from_checkpoint=True)"
        return checkpoint, note

    def _checkpoint_or_weights(self, saved_step: int) -> tuple[Path | None, str]:
        checkpoint, note = self._checkpoint(saved_step)
        if checkpoint is not None or self._step == saved_step:
            return checkpoint, note
        folder = self.folder.path / f"weights-{self._step}"
        if failure := self.folder.attempt(partial(self._write_weights, folder)):
            shutil.rmtree(folder, ignore_errors=True)
            return None, f"Step {self._step} could not be saved, and the earlier checkpoints are untouched: {failure}"
        why = "a whole checkpoint could not be written" if self._all_ranks_stop else "not every rank stopped here"
        return None, f"The weights of step {self._step} are in {folder}, without the optimizer, because {why}."

    def _write_weights(self, folder: Path) -> None:
        if not holds_whole_model(self._trainer):
            raise ValueError("no single rank holds the whole model")
        self._refuse_bad_weights()
        if self._ranks.rank == 0:
            write_weights(self._trainer.model, folder)

    def _last_finite(self, up_to_step: int) -> tuple[Path | None, str]:
        """An existing checkpoint, whose weights are all read before it is named."""
        untrained = untrained_keys(self._trainer.model)
        found = last_good_checkpoint(self.folder.run_folder, up_to_step=up_to_step, except_for=untrained)
        if found is None:
            return None, "No earlier checkpoint was found to have finite weights."
        resume = f"trainer.train(resume_from_checkpoint={str(found.path)!r})"
        return found.path, f"The last checkpoint with finite weights is that of step {found.step}. Resume with {resume}"

    def _checkpoint(self, saved_step: int) -> tuple[Path | None, str]:
        name = f"checkpoint-{self._step}"
        final, staged = self.folder.run_folder / name, self.folder.path / name
        resume = f"Step {self._step} was the last good one. Resume with trainer.train(resume_from_checkpoint={{!r}})"
        if self._step == saved_step:
            if self._step and (failure := self.folder.attempt(self._refuse_bad_weights)):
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
        if failure := self.folder.attempt(self._refuse_bad_weights):
            earlier, note = self._last_finite(saved_step)
            return earlier, f"No checkpoint was written: {failure}. {note}"
        if failure := self.folder.attempt(write):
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
        wraps.add(self._trainer, "_get_output_dir", lambda *_, **__: str(self.folder.path))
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
        if state.best_model_checkpoint == str(self.folder.path / destination.name):
            state.best_model_checkpoint = str(destination)
        # A metric that JSON cannot hold may be the very reason for the stop.
        logs, state.log_history = state.log_history, [without_unstorable(entry) for entry in state.log_history]
        try:
            save_to_json(path)
        finally:
            state.log_history = logs
