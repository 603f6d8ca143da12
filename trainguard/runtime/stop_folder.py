"""The folder of one stop, and the evidence in it: the report and the offending batch."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from trainguard.core.privacy import private
from trainguard.findings import TrainGuardError
from trainguard.hf import compat
from trainguard.runtime.last_good_step import write_batch
from trainguard.runtime.ranks import Ranks
from trainguard.runtime.report_folder import GUARD_FOLDER, make_ignored_folder
from trainguard.runtime.run import MicroBatch, Run


class StopFolder:
    """`ranks` are those that write it together. A failure becomes a note, so that a full disk hides no finding."""

    def __init__(self, run: Run, ranks: Ranks) -> None:
        trainer, self._run, self.ranks = run.trainer, run, ranks
        output_dir = Path(trainer.args.output_dir)
        self._root = output_dir / GUARD_FOLDER
        self.run_folder = compat.run_folder(trainer)
        name = ranks.gather(self._free_name(trainer.state.global_step))[0]
        self.path = self._root / self.run_folder.relative_to(output_dir) / name

    def make(self) -> None:
        make_ignored_folder(self._root)
        self.path.mkdir(parents=True, exist_ok=True)

    def write_evidence(self, error: TrainGuardError) -> str:
        """Returns a note."""
        run = self._run
        batches = [
            batch for batch in run.micro_batches if isinstance(batch.inputs, Mapping) and run.judge.options.excerpts
        ]
        failure = self.attempt(lambda: self._write_evidence(error, batches))
        saved = "report and the batch are" if any(self.ranks.gather(bool(batches))) else "report is"
        return f"The report could not be saved: {failure}" if failure else f"The {saved} in {self.path}"

    def attempt(self, write: Callable[[], None]) -> str:
        """Call `write`, and return the first failure on any rank, or ""."""
        return next(filter(None, self.ranks.gather(failure_of(write))), "")

    def _free_name(self, step: int) -> str:
        name, attempt = f"trainguard-stop-{step}", 1
        taken = {path.name for path in self._root.glob("**/trainguard-stop-*")}
        while name in taken:
            attempt += 1
            name = f"trainguard-stop-{step}.{attempt}"
        return name

    def _write_evidence(self, error: TrainGuardError, batches: Sequence[MicroBatch]) -> None:
        self.make()
        if self.ranks.rank == 0:
            (self.path / "report.json").write_text(json.dumps(error.report.to_dict(), indent=2), encoding="utf-8")
        all_ranks = self._run.judge.ranks
        suffix = "" if all_ranks.is_whole_run else f"-rank{all_ranks.rank}"
        if batches:
            write_batch(self.path / f"batch{suffix}.safetensors", {"": self._offender(batches).inputs})
        if len(batches) > 1:
            step = {f"{index}/": batch.inputs for index, batch in enumerate(batches)}
            write_batch(self.path / f"step{suffix}.safetensors", step)

    def _offender(self, batches: Sequence[MicroBatch]) -> MicroBatch:
        """The first with a finding that stops or a bad loss, or else the one in progress, or else the latest."""
        for batch in batches:
            has_bad_loss = isinstance(batch.loss, float) and not math.isfinite(batch.loss)
            if has_bad_loss or any(self._run.judge.options.stops_at(hit.finding) for hit in batch.hits):
                return batch
        return next((batch for batch in batches if batch.loss is None), batches[-1])


def failure_of(write: Callable[[], None]) -> str:
    """Call `write`, and describe what it raises. The text of an exception may quote the user's data."""
    try:
        write()
    except Exception as error:
        return f"{type(error).__name__}: {private(error)}"
    return ""
