"""Hooks that can neither change a pass nor break it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from trainguard.adapters.compat import is_compiling


class Observer:
    """Keeps the first exception of its hooks, to be raised after the pass, where a crash does no harm."""

    def __init__(self) -> None:
        self._failure: Exception | None = None

    def safely(self, read: Callable[..., object], *, in_backward: bool = False) -> Callable[..., None]:
        """A hook that returns nothing. A forward pass under no_grad, such as a teacher's, is not read."""

        def hook(*arguments: Any) -> None:
            if is_compiling() or self._failure is not None or not (in_backward or torch.is_grad_enabled()):
                return
            try:
                read(*arguments)
            except Exception as error:
                # Its traceback would keep the logits alive.
                self._failure = error.with_traceback(None)

        return hook

    def raise_any_failure(self) -> None:
        if self._failure is not None:
            raise self._failure


def output_named(output: Any, name: str) -> Any:
    """A tensor among a model's outputs, or None. A plain module may return its logits alone, or after its loss."""
    if isinstance(output, Mapping):
        value = output.get(name)
    elif name == "logits":
        parts = output if isinstance(output, tuple) else (output,)
        value = next((part for part in parts if isinstance(part, torch.Tensor) and part.ndim), None)
    else:
        value = None
    return value if isinstance(value, torch.Tensor) else None
