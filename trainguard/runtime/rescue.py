"""After a crash in evaluating or saving: write the good weights, say where, and explain the crash if a check can."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from trainguard.adapters.trainer.checkpoint import saves_checkpoints
from trainguard.findings import TrainGuardError
from trainguard.render import text
from trainguard.runtime.judge import is_out_of_memory
from trainguard.runtime.last_checkpoint import LastCheckpoint
from trainguard.runtime.run import Run
from trainguard.runtime.stop_folder import StopFolder
from trainguard.runtime.wraps import Wraps

# A callback may call these itself, at any event.
_RESCUED_METHODS = ("evaluate", "predict", "save_model", "_save_checkpoint")


@dataclass(frozen=True)
class _Saved:
    folder: StopFolder | None = None
    checkpoint: str | None = None
    note: str = ""


class Rescue:
    """`saved_step` gives the latest step that is on disk already, or that the run began with."""

    def __init__(self, run: Run, saved_step: Callable[[], int]) -> None:
        self._run, self._saved_step = run, saved_step
        self._has_acted = False

    def attach(self, wraps: Wraps) -> None:
        wraps.add(self._run.trainer, self._run.methods.after_step, self._after_step)

    def after_leaving_the_loop(self, error: Exception) -> None:
        """For a crash elsewhere in the run. Only now is it certain that the user's code does not catch it."""
        names = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
        if names & set(_RESCUED_METHODS):
            self._act(error)

    def _after_step(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except TrainGuardError as stop:
            # One process has saved as it stopped. A rank that stopped alone could not know whether the others would.
            if stop.checkpoint is None and not self._run.judge.ranks.is_whole_run and (saved := self._save()).note:
                notes = [*(note for note in stop.notes if not note.startswith("No checkpoint")), saved.note]
                raise TrainGuardError(stop.findings, stop.report, saved.checkpoint, notes) from stop.__cause__
            raise
        except Exception as error:
            self._act(error)
            raise

    def _act(self, error: Exception) -> None:
        """Raise TrainGuardError if a check explains the crash. Otherwise return, and let it pass."""
        run, judge = self._run, self._run.judge
        if self._has_acted or self._is_part_of_the_plan(error):
            return
        self._has_acted = True
        saved = self._save()
        judge.before_stop = partial(self._with_notes, saved)
        try:
            judge.explain(error, [*run.doubts, *run.eval_suspects])
        finally:
            judge.before_stop = None
        if saved.note:
            # The first rank may not have crashed, and then it has nothing to say.
            judge.prints = judge.prints or saved.checkpoint is None
            judge.say([[("trainguard: ", "headline"), (text.printable(saved.note), "plain")]])

    def _is_part_of_the_plan(self, error: Exception) -> bool:
        """A search prunes a trial by raising, and auto_find_batch_size goes on from the weights in memory."""
        is_retried = self._run.trainer.args.auto_find_batch_size and is_out_of_memory(error)
        return bool(is_retried) or type(error).__name__ == "TrialPruned"

    def _save(self) -> _Saved:
        run = self._run
        if run.judge.options.save_on_stop:
            with run.judge.safely("saving-the-weights"):
                return self._save_with_the_ranks_that_come()
        return _Saved()

    def _save_with_the_ranks_that_come(self) -> _Saved:
        """The other ranks may be waiting in a collective of the trainer's, so none is made until all are known here."""
        trainer, ranks = self._run.trainer, self._run.judge.ranks
        arrival = ranks.arrive_at("rescue") if saves_checkpoints(trainer) else None
        are_together = ranks.is_whole_run or (arrival is not None and not ranks.is_apart and arrival.have_all_arrived())
        last = LastCheckpoint(self._run, all_ranks_stop=are_together)
        if not saves_checkpoints(trainer):
            return _Saved(last.folder)
        if are_together:
            # A rank that crashed in on_save may not have heard of the checkpoint that the others know.
            checkpoint, note = last.after_crash(min(ranks.gather(self._saved_step())))
            return _Saved(last.folder, str(checkpoint) if checkpoint else None, note)
        if arrival is not None and not arrival.is_first:
            # The launcher ends every rank as soon as one exits, and the first is still writing.
            arrival.wait_until_done(trainer.args.ddp_timeout)
            return _Saved(last.folder)
        try:
            checkpoint, note = last.after_crash(self._saved_step())
        finally:
            if arrival is not None:
                arrival.say_done()
        return _Saved(last.folder, str(checkpoint) if checkpoint else None, note)

    def _with_notes(self, saved: _Saved, error: TrainGuardError, *, all_ranks_stop: bool) -> TrainGuardError:
        notes = [] if saved.folder is None else [saved.folder.write_report(error), saved.note]
        return TrainGuardError(error.findings, error.report, saved.checkpoint, filter(None, notes))
