"""Trainers that check their raw data before their parent's constructor runs."""

import importlib
from typing import Any

from trainguard.trainers.mixin import GuardMixin, KTOGuardMixin, SFTGuardMixin

_PARENTS: dict[str, tuple[type, str]] = {
    "Trainer": (GuardMixin, "transformers"),
    "SFTTrainer": (SFTGuardMixin, "trl"),
    "KTOTrainer": (KTOGuardMixin, "trl"),
    "DPOTrainer": (GuardMixin, "trl"),
    "RewardTrainer": (GuardMixin, "trl"),
    "GRPOTrainer": (GuardMixin, "trl"),
}


def __getattr__(name: str) -> Any:
    """Each class is made on first use: an older TRL lacks some parents, and Unsloth replaces them on import."""
    parent_name = name.removeprefix("Guarded")
    if parent_name == name or parent_name not in _PARENTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    mixin, package = _PARENTS[parent_name]
    library = importlib.import_module(package)
    if (parent := getattr(library, parent_name, None)) is None:
        raise ImportError(f"{name} needs {parent_name}, which {package} {library.__version__} does not have")
    doc = f"`{package}.{parent_name}` with `{mixin.__name__}`. It takes the same arguments."
    globals()[name] = type(parent)(name, (mixin, parent), {"__module__": __name__, "__doc__": doc})
    return globals()[name]
