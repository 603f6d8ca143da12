"""Tell a Python script, which `trainguard run` runs in its own process, from a command that it starts."""

import importlib.util
import os
import shutil
import sys

from trainguard.cli import output


def require_module(name: str) -> None:
    sys.path.insert(0, os.getcwd())
    try:
        if importlib.util.find_spec(name.partition(".")[0]) is None:
            output.refuse(f"{name}: no such module")
    finally:
        del sys.path[0]


def program_of(target: str) -> list[str]:
    """The words that start a command. There are none for a Python script."""
    if not os.path.isfile(target):
        return [shutil.which(target) or output.refuse(f"{target}: no such script or command")]
    if target.endswith((".py", ".pyc", ".pyz")):
        return []
    with open(target, "rb") as file:
        first_line = file.readline(1024)
    path, is_executable = os.path.abspath(target), os.access(target, os.X_OK)
    if first_line.startswith(b"#!"):
        interpreter = os.fsdecode(first_line[2:]).split()
        # Only a full path names another environment's Python.
        if "python" in " ".join(interpreter) and (not is_executable or interpreter[0].endswith("/env")):
            return []
        return [path] if is_executable else [*interpreter, target]
    if target.endswith((".sh", ".bash")):
        return ["bash", target]
    return [path] if is_executable and b"\0" in first_line else []
