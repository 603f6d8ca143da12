"""Note which train set each checkpoint was trained on. The note is beside the report, not in the checkpoint."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trainguard.adapters.model.run_folder import CheckpointFolder
from trainguard.adapters.protocols import Trainer
from trainguard.facts.resuming import RowFingerprint

_RECORD = Path("_trainguard", "report-checkpoints.jsonl")


def record_data(trainer: Trainer, output_dir: Path, fingerprint: RowFingerprint) -> None:
    """For the checkpoint that was just written."""
    path = output_dir / _RECORD
    line = json.dumps({"checkpoint": _identity(vars(trainer.state)), "train_dataset": asdict(fingerprint)})
    with suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            file.write(f"{line}\n")


def recorded_data(folder: CheckpointFolder) -> RowFingerprint | None:
    """The checkpoint may lie in a trial's or a stop's subfolder of its output_dir."""
    identity = _identity(folder.state())
    record = next(filter(Path.is_file, (parent / _RECORD for parent in folder.path.resolve().parents)), None)
    for line in reversed(record.read_bytes().splitlines() if record else []):
        # A job that is killed may leave half a line.
        with suppress(ValueError, TypeError, KeyError):
            if (entry := json.loads(line))["checkpoint"] == identity:
                return RowFingerprint(**entry["train_dataset"])
    return None


def _identity(state: Mapping[str, Any]) -> str:
    """By its history and not by its name, which a later run in the same folder may have taken."""
    losses = [entry["loss"] for entry in state.get("log_history") or () if isinstance(entry.get("loss"), float)]
    history = [state.get("global_step"), state.get("epoch"), state.get("total_flos"), losses]
    return hashlib.blake2b(json.dumps(history).encode(), digest_size=8).hexdigest()
