"""Give the trainers of an unedited script the checks that a guarded trainer runs around its constructor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

from transformers import Trainer

from trainguard.findings import TrainGuardError
from trainguard.hf.frameworks import framework_of
from trainguard.runtime.callback import TrainGuard, put_guard_among
from trainguard.runtime.construction import Arguments
from trainguard.runtime.constructor_crashes import RefusedChats
from trainguard.trainers.constructor import GuardedConstructor


def check_raw_data_in_constructors(
    new_guard: Callable[[], TrainGuard], on_stop: Callable[[TrainGuardError], None]
) -> None:
    """Wrap the constructor of each framework's trainer that prepares raw rows, even if it is imported later."""

    def wrap(cls: Any) -> None:
        if not _prepares_raw_rows(cls):
            return
        constructor = cls.__init__

        @functools.wraps(constructor)
        def construct(trainer: Any, *args: Any, **kwargs: Any) -> None:
            # A guarded trainer, or an outer constructor, has done the same already.
            if "_trainguard_constructor" in vars(trainer):
                constructor(trainer, *args, **kwargs)
                return
            given = Arguments(cls.__mro__, args, kwargs)
            guarded = GuardedConstructor(trainer, given, put_guard_among(given, new_guard))
            try:
                guarded.run(lambda: constructor(trainer, *given.args, **given.kwargs))
            except RefusedChats:
                raise  # it is a stop only if the script does not catch it
            except TrainGuardError as error:
                on_stop(error)
                raise

        cls.__init__ = construct

    def on_new_subclass(cls: type, /, **kwargs: Any) -> None:
        super(Trainer, cls).__init_subclass__(**kwargs)
        wrap(cls)

    for cls in set(_descendants(Trainer)):
        wrap(cls)
    Trainer.__init_subclass__ = classmethod(on_new_subclass)


def _descendants(cls: Any) -> Iterator[type]:
    for child in cls.__subclasses__():
        yield child
        yield from _descendants(child)


def _prepares_raw_rows(cls: type) -> bool:
    framework = framework_of(cls)
    kind = framework.trainers.get(cls.__name__) if framework else None
    return kind is not None and bool(kind.columns) and "__init__" in vars(cls)
