"""Wrap a method on one object, and take the wrap off again."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

_ABSENT: Any = object()


class Wrap:
    """Stands in an object's `__dict__`, and calls `around(original, *args, **kwargs)`.

    The original is looked up at each call, so a class that is patched or swapped later still takes effect. A copy or a
    pickle of the object gets the plain method, and so never drives the original's guard.
    """

    def __init__(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        self._owner, self._name, self._around = owner, name, around
        self._earlier = vars(owner).get(name, _ABSENT)
        self._is_on = True
        vars(owner)[name] = self

    @property
    def __wrapped__(self) -> Any:
        if self._earlier is not _ABSENT:
            return self._earlier
        return getattr(type(self._owner), self._name).__get__(self._owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._is_on:
            return self.__wrapped__(*args, **kwargs)
        return self._around(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in ("_owner", "_earlier", "__deepcopy__", "__setstate__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return (getattr, (self._owner, self._name)) if self._earlier is _ABSENT else (_itself, (self._earlier,))

    def remove(self) -> None:
        """If something else has wrapped this wrap since, it stays in that chain and passes calls through."""
        self._is_on = False
        if vars(self._owner).get(self._name) is not self:
            return
        earlier = self._earlier
        while isinstance(earlier, Wrap) and not earlier._is_on:
            earlier = earlier._earlier
        if earlier is _ABSENT:
            del vars(self._owner)[self._name]
        else:
            vars(self._owner)[self._name] = earlier


def _itself(value: Any) -> Any:
    return value


class Wraps:
    """Wraps that come off together. `on_error` is called when an exception leaves one of them."""

    def __init__(self, on_error: Callable[[], None] | None = None) -> None:
        self._wraps: list[Wrap] = []
        self._on_error = on_error
        self._undo: list[Callable[[], None]] = []

    def add(self, owner: Any, name: str, around: Callable[..., Any]) -> bool:
        """Wrap the method. Return False if the object has none of that name."""
        exists = hasattr(owner, "__dict__") and (name in vars(owner) or callable(getattr(type(owner), name, None)))
        if exists:
            call = around if self._on_error is None else partial(_call, around, self._on_error)
            self._wraps.append(Wrap(owner, name, call))
        return exists

    def on_removal(self, undo: Callable[[], None]) -> None:
        """For a change that is no wrap, and ends with them."""
        self._undo.append(undo)

    def remove(self) -> None:
        while self._wraps:
            self._wraps.pop().remove()
        while self._undo:
            self._undo.pop()()


def _call(around: Callable[..., Any], on_error: Callable[[], None], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return around(*args, **kwargs)
    except BaseException:
        on_error()
        raise


class StandingWrap:
    """A wrap that stays on a trainer between runs, and calls `around(trainer, original, *args, **kwargs)`.

    It holds no reference to its trainer, which is therefore freed as soon as it is deleted, and it serves a shallow
    copy as well as the original. It is only for a method that the trainer calls on itself: that is how it finds it.
    """

    def __init__(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        self._owner, self._name, self._around = weakref.ref(owner), name, around
        self._earlier = vars(owner).get(name)
        self.__name__ = name
        vars(owner)[name] = self

    def _trainer(self) -> Any:
        caller = find_caller(self._is_on)
        return self._owner() if caller is None else caller

    def _is_on(self, owner: Any) -> bool:
        """Also where it lies beneath later wraps."""
        method = vars(owner).get(self._name)
        while method is not self and isinstance(method, Wrap | StandingWrap):
            method = method._earlier
        return method is self

    def _original(self, trainer: Any) -> Any:
        return self._earlier or getattr(type(trainer), self._name).__get__(trainer)

    @property
    def __wrapped__(self) -> Any:
        """For `inspect.signature`, which auto_find_batch_size calls."""
        return self._original(self._trainer())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer()
        return self._around(trainer, self._original(trainer), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return (getattr, (self._owner(), self._name)) if self._earlier is None else (_itself, (self._earlier,))


def find_caller(is_wanted: Callable[[Any], bool], method: str | None = None) -> Any | None:
    """The nearest object up the call stack whose method is running, and which passes the test.

    Name the method if there may be no such object: each frame that is read keeps a copy of its variables alive.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_argcount and method in (None, frame.f_code.co_name):
            caller = frame.f_locals.get(frame.f_code.co_varnames[0])
            if hasattr(caller, "__dict__") and is_wanted(caller):
                return caller
    return None
