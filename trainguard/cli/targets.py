"""The command that `trainguard run` starts for a script, a module or a program."""

import importlib.util
import os
import shutil
import sys

from trainguard.cli import output


def module_command(name: str) -> list[str]:
    sys.path.insert(0, os.getcwd())
    try:
        if importlib.util.find_spec(name.partition(".")[0]) is None:
            output.refuse(f"{name}: no such module")
    finally:
        del sys.path[0]
    return [*_this_python(), "-m", name]


def command_of(target: str) -> list[str]:
    if not os.path.isfile(target):
        if program := shutil.which(target):
            return [program]
        if not os.path.isfile(os.path.join(target, "__main__.py")):
            output.refuse(f"{target}: no such script or command")
    script = [*_this_python(), target]
    if target.endswith((".py", ".pyc", ".pyz")) or os.path.isdir(target):
        return script
    with open(target, "rb") as file:
        first_line = file.readline(1024)
    path, is_executable = os.path.abspath(target), os.access(target, os.X_OK)
    if first_line.startswith(b"#!"):
        interpreter = os.fsdecode(first_line[2:]).split()
        # Only a full path names another environment's Python.
        if "python" in " ".join(interpreter) and (not is_executable or interpreter[0].endswith("/env")):
            return script
        return [path] if is_executable else [*interpreter, target]
    if target.endswith((".sh", ".bash")):
        return ["bash", target]
    return [path] if is_executable and b"\0" in first_line else script


def _this_python() -> list[str]:
    """With the options that it was given, as torchrun gives -u. Not -E, -I or -S, which would lose the guard."""
    switches = {
        "-u": getattr(sys.__stdout__, "write_through", False),
        "-B": sys.flags.dont_write_bytecode,
        "-s": sys.flags.no_user_site,
    }
    return [
        sys.executable,
        *(switch for switch, is_on in switches.items() if is_on),
        *["-O"] * sys.flags.optimize,
        *(f"-W{option}" for option in sys.warnoptions),
        *(f"-X{name}" if value is True else f"-X{name}={value}" for name, value in sys._xoptions.items()),
    ]
