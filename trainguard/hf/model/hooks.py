"""Forward hooks that can neither change a pass nor break it, and that a copy of the model does not inherit."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from trainguard.hf.compat import is_compiling


@contextmanager
def hooked(register: Callable[..., Any], read: Callable[..., object], **options: bool) -> Iterator[None]:
    """Inside, `read` is a hook of a module. `register` is that module's method for such hooks."""
    hook = _Hook(read)
    hook.handle = register(hook, **options)
    try:
        yield
    finally:
        hook.handle.remove()
        for hooks in hook.in_copies:
            hooks.pop(hook.handle.id, None)


class _Hook:
    """A teacher or a moving average is often copied from the model in mid-pass. In such a copy it does nothing."""

    def __init__(self, read: Callable[..., object] | None = None) -> None:
        self._read = read
        self.handle: Any = None
        # The dict of hooks of each deep copy of the module.
        self.in_copies: list[dict[int, Any]] = []

    def __call__(self, *arguments: Any) -> None:
        if self._read is not None:
            self._read(*arguments)

    def __deepcopy__(self, copies: dict[int, Any]) -> _Hook:
        if self.handle is not None:
            self.in_copies.append(copies.get(id(self.handle.hooks_dict_ref()), {}))
        return _Hook()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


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
