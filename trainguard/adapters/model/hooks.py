"""Forward hooks that a copy of the model does not inherit."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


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
