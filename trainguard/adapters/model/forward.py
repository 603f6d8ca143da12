"""Whose code a model's forward is, and which arguments it takes."""

from __future__ import annotations

import inspect
from typing import Any

from trainguard.adapters.frameworks import is_library_code
from trainguard.adapters.protocols import Model


def forward_owner(model: Model) -> type:
    return next((cls for cls in type(model).__mro__ if "forward" in vars(cls)), type(model))


def has_own_forward(model: Any) -> bool:
    """Whether the user or a model's repository wrote it, in a class or as a patch over a framework's."""
    forward = inspect.unwrap(model.forward)
    # Liger's patches fuse the head with the loss, and read the batch as the stock forward does.
    is_liger = _module_of(forward).startswith("liger_kernel.")
    return not is_library_code(forward_owner(model)) or not (is_library_code(forward) or is_liger)


def is_stock(code: Any) -> bool:
    """Whether transformers itself defines this class or function."""
    return _module_of(code).startswith("transformers.")


def forward_lacks(model: Model, argument: str) -> bool:
    """Only stock signatures are trusted, since a patch may take anything as **kwargs."""
    # A subclass may pass the argument on to the forward of its base.
    classes = [cls for cls in type(model).__mro__ if is_stock(cls) and "forward" in vars(cls)]
    forwards = [inspect.unwrap(vars(cls)["forward"]) for cls in classes]
    return bool(forwards) and all(
        is_stock(one) and argument not in inspect.signature(one).parameters for one in forwards
    )


def _module_of(code: Any) -> str:
    return getattr(code, "__module__", None) or ""
