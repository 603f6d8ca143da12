"""Try library code on the side, so that the user sees nothing of it."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

_Object = TypeVar("_Object")


@contextmanager
def silenced() -> Iterator[None]:
    """Warnings are caught and not filtered, since transformers 4.41 refuses a config by counting them."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        with warnings.catch_warnings(record=True):
            yield
    finally:
        logging.disable(before)


def stand_in_for(original: _Object, **changes: object) -> _Object:
    """A shallow copy with some fields changed. Unlike copy.copy, it makes no tokenizer load its files again."""
    copy = object.__new__(type(original))
    vars(copy).update(vars(original), **changes)
    return copy
