"""Read plain settings from a checkpoint's training_args.bin. Its pickle is read as a list of values and never run."""

from __future__ import annotations

import pickletools
import zipfile
from collections.abc import Collection, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

# Stands for anything that is no number, string, bool or None.
_OTHER: Any = object()
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_LITERALS = ("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE")


def saved_arguments(checkpoint: Path, names: Collection[str]) -> dict[str, Any]:
    """Those of these settings that have a plain value there. Empty if the file is missing or damaged."""
    try:
        with zipfile.ZipFile(checkpoint / "training_args.bin") as archive:
            (member,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            values = list(_values_in(archive.read(member)))
    except (OSError, ValueError, zipfile.BadZipFile):
        return {}
    found: dict[str, Any] = {}
    # An object's fields are written as name, value, name, value. A nested config that repeats a name comes later.
    for name, value in pairwise(values):
        if name in names:
            found.setdefault(name, value)
    return {name: value for name, value in found.items() if value is not _OTHER}


def _values_in(pickled: bytes) -> Iterator[Any]:
    """For pickle's protocol 2, which torch.save writes. A repeated string is written as a number in the memo."""
    memo: dict[Any, Any] = {}
    value = _OTHER
    for opcode, argument, _ in pickletools.genops(pickled):
        if opcode.name in ("BINPUT", "LONG_BINPUT"):
            memo[argument] = value
            continue
        if opcode.name in ("BINGET", "LONG_BINGET"):
            value = memo.get(argument, _OTHER)
        elif opcode.name in _LITERALS:
            value = argument
        else:
            value = _CONSTANTS.get(opcode.name, _OTHER)
        yield value
