"""The folder of one stop, and the evidence in it: the report and the offending batch."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainguard.adapters.trainer.checkpoint import write_batch
from trainguard.findings import TrainGuardError
from trainguard.runtime.ranks import Ranks
from trainguard.runtime.run import Run


class StopFolder:
    """A failure to write becomes a note, so that a full disk does not hide the finding."""

    def __init__(self, run: Run, *, all_ranks_stop: bool) -> None:
        trainer, ranks = run.trainer, run.judge.ranks
        self._output_dir = Path(trainer.args.output_dir)
        self._suffix = f"-rank{ranks.rank}" if not ranks.is_whole_run else ""
        # A rank that stops alone cannot wait for the others.
        self.ranks = ranks if all_ranks_stop else Ranks()
        self.run_folder = Path(trainer._get_output_dir(getattr(trainer, "_trial", None)))
        name = self.ranks.gather(self._free_name(trainer.state.global_step))[0]
        # Trainer.push_to_hub uploads all of output_dir but for names that start with an underscore or "checkpoint-".
        self.path = self._output_dir / "_trainguard" / self.run_folder.relative_to(self._output_dir) / name
        self._link = self.run_folder / name

    def write_evidence(self, error: TrainGuardError, batches: Sequence[Any], offender: int) -> str:
        """Returns a note."""
        failure = self.attempt(lambda: self._write_evidence(error, batches, offender))
        saved = "report and the batch are" if any(self.ranks.gather(bool(batches))) else "report is"
        return f"The report could not be saved: {failure}" if failure else f"The {saved} in {self.path}"

    def write_report(self, error: TrainGuardError) -> str:
        """For a rank that may be alone. Returns a note."""
        try:
            self._write_evidence(error, (), -1)
        except Exception as failure:
            return f"The report could not be saved: {type(failure).__name__}: {failure}"
        return f"The report is in {self.path}"

    def attempt(self, write: Callable[[], None]) -> str:
        """Call `write`, and return the first failure on any rank, or ""."""
        failure = ""
        try:
            write()
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
        return next(filter(None, self.ranks.gather(failure)), "")

    def _free_name(self, step: int) -> str:
        name, attempt = f"trainguard-stop-{step}", 1
        taken = {path.name for path in self._output_dir.glob("_trainguard/**/trainguard-stop-*")}
        while name in taken or os.path.lexists(self.run_folder / name):
            attempt += 1
            name = f"trainguard-stop-{step}.{attempt}"
        return name

    def _add_link(self) -> None:
        """The released path. An upload does not follow a link to a folder, and some file systems allow none."""
        with suppress(OSError):
            self._link.parent.mkdir(parents=True, exist_ok=True)
            self._link.symlink_to(os.path.relpath(self.path, self._link.parent), target_is_directory=True)

    def _write_evidence(self, error: TrainGuardError, batches: Sequence[Any], offender: int) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self._add_link()
        if self.ranks.rank == 0:
            (self.path / "report.json").write_text(json.dumps(error.report.to_dict(), indent=2), encoding="utf-8")
        if batches:
            write_batch(self.path / f"batch{self._suffix}.safetensors", {"": batches[offender]})
        if len(batches) > 1:
            write_batch(
                self.path / f"step{self._suffix}.safetensors", {f"{index}/": one for index, one in enumerate(batches)}
            )
