"""Read plain settings from a checkpoint's training_args.bin, with a stand-in for every class and function in it."""

import pickle
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any


class _StandIn:
    """Takes whatever a pickle gives an object, and keeps its fields."""

    fields: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.fields = state

    def _drop(self, *items: Any) -> None:
        pass

    __setitem__ = append = extend = add = __call__ = _drop


class _Unpickler(pickle.Unpickler):
    """It imports nothing, so the file can run no code."""

    def find_class(self, module: str, name: str) -> type[_StandIn]:
        # A pickle can set attributes on the class itself, so each gets one of its own.
        return type("StandIn", (_StandIn,), {})

    def persistent_load(self, storage: Any) -> None:
        pass


def saved_arguments(checkpoint: Path, names: Collection[str]) -> dict[str, Any]:
    """Those of these settings that have a plain value there. Empty if the file is missing or damaged."""
    try:
        with zipfile.ZipFile(checkpoint / "training_args.bin") as archive:
            (member,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(member) as file:
                saved = _fields_of(_Unpickler(file).load())
    except Exception:  # a damaged pickle can raise anything
        return {}
    # num_processes is a field of this one.
    saved = {**_fields_of(saved.get("distributed_state")), **saved}
    return {name: saved[name] for name in names if isinstance(saved.get(name, ...), int | float | str | None)}


def _fields_of(value: Any) -> dict[str, Any]:
    fields = value.fields if isinstance(value, _StandIn) else value
    return fields if isinstance(fields, dict) else {}
