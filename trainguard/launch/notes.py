"""The notes that the processes of a launch leave in its folder, and what they add up to."""

from __future__ import annotations

import json
import uuid
from collections import Counter
from dataclasses import dataclass, fields, replace
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainguard.findings import Coverage, Report, TrainGuardError

if TYPE_CHECKING:
    from trainguard.startup._trainguard_process import Process


class State(str, Enum):
    BUILT = "built"
    RUNNING = "running"
    # In a train() of the script's own, whose end cannot be seen.
    IN_OWN_LOOP = "in its own loop"
    FINISHED = "finished"
    CRASHED = "crashed"


@dataclass(frozen=True)
class TrainerNote:
    pid: int
    name: str
    state: State
    has_trained: bool
    is_first_rank: bool
    is_in_main_process: bool
    report: Report

    @property
    def was_checked(self) -> bool:
        return self.state is not State.BUILT and self.report.coverage is not Coverage.NOTHING


class ReportedStop(TrainGuardError):
    """A stop in a child process. The command prints it, so tracebacks and launchers that quote it stay short."""

    def __str__(self) -> str:
        codes = ", ".join(finding.code for finding in self.findings)
        return f"trainguard stopped this process ({codes}); the report follows when the command ends"


def note_stop(process: Process, error: TrainGuardError) -> bool:
    """Return False if no launch is left to print it."""
    return process.note(
        "stop",
        uuid.uuid4().hex,
        findings=Report(error.findings).to_dict(),
        report=error.report.to_dict(),
        checkpoint=error.checkpoint,
        notes=error.notes,
    )


@dataclass(frozen=True)
class Notes:
    folder: Path

    def trainers(self) -> list[TrainerNote]:
        """The latest comes last."""
        notes = ({field.name: note[field.name] for field in fields(TrainerNote)} for note in self._read("trainer"))
        return [
            replace(TrainerNote(**note), state=State(note["state"]), report=Report.from_dict(note["report"]))
            for note in notes
        ]

    def stops(self) -> list[TrainGuardError]:
        """Each stop once, however many ranks met it."""
        stops: dict[tuple[tuple[str, str], ...], TrainGuardError] = {}
        for note in self._read("stop"):
            findings = Report.from_dict(note["findings"]).findings
            key = tuple((finding.code, finding.message) for finding in findings)
            # Only the rank that saved the checkpoint may know of it.
            if key not in stops or len(note["notes"]) > len(stops[key].notes):
                report = Report.from_dict(note["report"])
                stops[key] = TrainGuardError(findings, report, note["checkpoint"], note["notes"])
        return list(stops.values())

    def gaps(self) -> list[str]:
        """Each thing that trained unchecked, or would have."""
        return list(dict.fromkeys(note["reason"] for note in self._read("gap")))

    def unused_trainers(self) -> Counter[str]:
        """How many of each class were built and never run. Ranks build the same ones, so the first rank counts."""
        return Counter(
            trainer.name for trainer in self.trainers() if trainer.state is State.BUILT and trainer.is_first_rank
        )

    def waiting(self) -> set[int]:
        """The processes that have come to the end of a dry run."""
        return {note["pid"] for note in self._read("waiting")}

    def _read(self, kind: str) -> list[dict[str, Any]]:
        notes = [json.loads(path.read_bytes()) for path in self.folder.glob(f"{kind}-*.json")]
        return sorted(notes, key=lambda note: note["time"])
