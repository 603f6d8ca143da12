"""Keep what a failing step spoils before the optimizer runs, and write a checkpoint without it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from trainguard.adapters.dataset.random_state import RandomState
from trainguard.adapters.protocols import Trainer


def saves_checkpoints(trainer: Trainer) -> bool:
    return bool(trainer.args.save_strategy != "no") and hasattr(trainer, "_save_checkpoint")


def is_complete(checkpoint: Path) -> bool:
    """Trainer writes its state last."""
    state = checkpoint / "trainer_state.json"
    return state.is_file() and state.stat().st_size > 0


class LastGoodStep:
    """The random generators, and the running statistics that a forward pass updates by itself."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        norms = (module for module in trainer.model.modules() if getattr(module, "track_running_stats", False))
        self._buffers = [buffer for module in norms for buffer in module.buffers(recurse=False)]
        self._copies = [buffer.clone() for buffer in self._buffers]
        self._random: RandomState | None = None
        self._step: int | None = None

    def mark(self) -> None:
        self._step = self._trainer.state.global_step
        self._random = RandomState() if saves_checkpoints(self._trainer) else None
        if self._buffers:
            torch._foreach_copy_(self._copies, self._buffers)

    def undo_passes(self) -> None:
        """Drop the gradients of the step in progress, and put the running statistics back."""
        self._trainer.model.zero_grad()
        if self._buffers and self._is_in_marked_step:
            torch._foreach_copy_(self._buffers, self._copies)

    def restore(self) -> None:
        """The same, and the random generators too, so that a resume repeats the step."""
        self.undo_passes()
        if self._random is not None and self._is_in_marked_step:
            self._random.restore()

    @property
    def _is_in_marked_step(self) -> bool:
        """After a step that was taken, as during an evaluation, the present state is the good one."""
        return bool(self._step == self._trainer.state.global_step)


def write_batch(path: Path, batches: Mapping[str, Any]) -> bool:
    """Write the tensors of each batch under its prefix. False if there are none."""
    tensors = {
        f"{prefix}{name}": value.detach().cpu().contiguous().clone()
        for prefix, batch in batches.items()
        if isinstance(batch, Mapping)
        for name, value in batch.items()
        if isinstance(value, torch.Tensor)
    }
    if tensors:
        path.write_bytes(save(tensors))
    return bool(tensors)
