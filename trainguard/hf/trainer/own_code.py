"""Tell where the user's own code replaces a part of the trainer."""

import re
from typing import Any

from trainguard.hf.frameworks import is_library_code, overrides_of
from trainguard.hf.protocols import OnlineTrainer, Trainer


def own_rollouts(trainer: OnlineTrainer) -> str:
    """Says which of the user's own code makes or scores the completions, or is ""."""
    if any(getattr(trainer, name, None) for name in ("rollout_func", "environment_factory")):
        return "the rollouts come from the user's own code"
    return describe_override(trainer, "generate|reward")


def describe_override(trainer: Trainer, pattern: str) -> str:
    """Says which method with such a name is the user's own, or is ""."""
    names = (name for name in dir(type(trainer)) if re.search(pattern, name) and callable(getattr(type(trainer), name)))
    own = next((name for name in names if overrides_of(trainer, name)), None)
    return f"{type(trainer).__name__} has its own {own}" if own else ""


def has_own_code(owner: object, *methods: str) -> bool:
    return any(overrides_of(owner, method) for method in methods)


def has_own_callback(trainer: Trainer, *events: str) -> bool:
    """Whether a callback of the user's handles one of these events."""
    handlers = (getattr(callback, event, None) for callback in callbacks_of(trainer) for event in events)
    return any(handler is not None and not is_library_code(handler) for handler in handlers)


def later_callbacks_have_set_up(trainer: Trainer, guard: object) -> bool:
    """During the guard's on_train_begin: whether no callback of the user's has yet to get that event."""
    callbacks = callbacks_of(trainer)
    place = next(index for index, callback in enumerate(callbacks) if callback is guard)
    return all(is_library_code(getattr(callback, "on_train_begin", guard)) for callback in callbacks[place:])


def callbacks_of(trainer: Trainer) -> list[Any]:
    return list(getattr(getattr(trainer, "callback_handler", None), "callbacks", ()))
