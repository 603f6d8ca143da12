"""What a stop leaves on disk: the last good checkpoint, the report and the offending batch."""

from __future__ import annotations

import math
from collections.abc import Sequence

from trainguard.adapters.trainer.checkpoint import saves_checkpoints
from trainguard.findings import TrainGuardError
from trainguard.runtime.last_checkpoint import LastCheckpoint
from trainguard.runtime.run import MicroBatch, Run


def save_stop(run: Run, error: TrainGuardError, saved_step: int, *, all_ranks_stop: bool) -> TrainGuardError:
    """Write the record, and return the error with notes on where it is.

    `saved_step` is the latest step that is on disk already, or that the run began with.
    """
    batches = [one for one in run.micro_batches if hasattr(one.inputs, "keys")] if run.judge.options.excerpts else []
    last = LastCheckpoint(run, all_ranks_stop=all_ranks_stop)
    notes = [last.folder.write_evidence(error, [one.inputs for one in batches], _offender(run, batches))]
    checkpoint, note = last.after_stop(error, saved_step) if saves_checkpoints(run.trainer) else (None, "")
    if note:
        notes.append(note)
    return TrainGuardError(error.findings, error.report, str(checkpoint) if checkpoint else None, notes)


def _offender(run: Run, batches: Sequence[MicroBatch]) -> int:
    """The micro-batch in progress, or the first with a finding that stops or a bad loss, or else the latest."""
    if run.current in batches:
        return batches.index(run.current)
    for index, batch in enumerate(batches):
        has_bad_loss = isinstance(batch.loss, float) and not math.isfinite(batch.loss)
        if has_bad_loss or any(run.judge.options.stops_at(hit.finding) for hit in batch.hits):
            return index
    return -1
