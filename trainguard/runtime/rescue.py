"""A run ends early, by a stop or by a crash: go back to the last good step, save it, and say where it is."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from trainguard.findings import TrainGuardError
from trainguard.report import text
from trainguard.runtime.judge import is_out_of_memory
from trainguard.runtime.last_checkpoint import LastCheckpoint, Saved, StopFolder
from trainguard.runtime.last_good_step import LastGoodStep
from trainguard.runtime.ranks import Ranks
from trainguard.runtime.run import Run
from trainguard.runtime.search import is_pruned


class Rescue:
    def __init__(self, run: Run, last_good: LastGoodStep) -> None:
        self._run, self._judge, self._last_good = run, run.judge, last_good
        # The latest step that is on disk, or that the run began with.
        self.saved_step = run.first_step
        self._rescued_step: int | None = None

    @property
    def has_acted(self) -> bool:
        """In this step. The user's code may catch a stop, and train on."""
        return self._rescued_step == self._run.step

    def before_stop(self, error: TrainGuardError, *, all_ranks_stop: bool) -> TrainGuardError:
        """A rank that stops alone may be inside a forward pass, so it saves only once the error has left that."""
        self._judge.ledger.overview.stopped_at = self._run.step
        error = TrainGuardError(error.findings, self._judge.report)
        return self._with_notes(error, self._save(error, all_ranks_stop=True)) if all_ranks_stop else error

    def after(self, error: Exception) -> None:
        """For an exception that is ending the run. Raises a stop in its place, or returns to let it pass."""
        run, judge = self._run, self._judge
        if self.has_acted:
            return
        if isinstance(error, TrainGuardError):
            raise self._with_notes(error, self._save(error)) from error.__cause__
        # A search prunes a trial by raising, and auto_find_batch_size goes on from the weights in memory.
        if is_pruned(error) or (run.trainer.args.auto_find_batch_size and is_out_of_memory(error)):
            return
        if not self._last_good.is_in_pass:
            try:
                judge.explain(error, [*run.doubts, *run.eval_suspects])
            except TrainGuardError as stop:
                self.after(stop)
                raise
        saved = self._save(None)
        if saved.note:
            # The first rank may not have crashed, and then it has nothing to say.
            judge.prints = judge.prints or saved.checkpoint is None
            judge.say([[("trainguard: ", "headline"), (text.printable(self._judge.shown_note(saved.note)), "plain")]])

    def _save(self, stop: TrainGuardError | None, *, all_ranks_stop: bool = False) -> Saved:
        run, judge = self._run, self._judge
        if self.has_acted:
            return Saved()
        self._rescued_step = run.step
        with judge.safely("restoring-the-last-good-step"):
            self._last_good.restore()
        if not judge.options.save_on_stop or (all_ranks_stop and judge.prunes_trial):
            return Saved()
        with judge.safely("saving-the-stop"), self._ranks_that_save(all_ranks_stop) as ranks:
            if ranks is None:
                return Saved()
            folder = StopFolder(run, ranks)
            notes = [] if stop is None else [folder.write_evidence(stop)]
            codes = [] if stop is None else [finding.code for finding in stop.findings]
            # A rank that crashed in on_save may not have heard of the checkpoint that the others know.
            saved = LastCheckpoint(run, folder, self._last_good).save(min(ranks.gather(self.saved_step)), codes)
            if saved.checkpoint is not None:
                place = os.path.relpath(saved.checkpoint, run.trainer.args.output_dir)
                judge.ledger.overview.lines["keep"] = f"keep {place}, which has the last good step"
            for record in run.after_rescue if run.trainer.state.global_step > run.first_step else ():
                record(ranks)
            return Saved(saved.checkpoint, "\n".join(filter(None, [*notes, saved.note])))
        return Saved()

    @contextmanager
    def _ranks_that_save(self, all_ranks_stop: bool) -> Iterator[Ranks | None]:
        """All ranks if they all come here, or else the first that does, alone. None for those that come after it.

        The others may be waiting in a collective of the trainer's, so none is made until all are known to be here.
        """
        run, ranks = self._run, self._judge.ranks
        if all_ranks_stop or (arrival := ranks.arrive_at(f"rescue/{run.step}")) is None:
            yield ranks
            return
        # In mid-pass a sharded model is half gathered, and saving it could hang.
        can_join = not ranks.is_apart and (run.engine.holds_whole_model or not self._last_good.is_in_pass)
        if can_join and arrival.have_all_arrived():
            yield ranks
        elif arrival.is_first:
            try:
                yield Ranks()
            finally:
                arrival.say_done()
        else:
            # The launcher ends every rank as soon as one exits, and the first is still writing.
            arrival.wait_until_done(run.trainer.args.ddp_timeout)
            yield None

    def _with_notes(self, error: TrainGuardError, saved: Saved) -> TrainGuardError:
        checkpoint = None if saved.checkpoint is None else str(saved.checkpoint)
        notes = [*filter(None, self._judge.shown_note(saved.note).split("\n")), *error.notes]
        return TrainGuardError(error.findings, error.report, checkpoint, notes)
