"""The processes that a launch has started, at any depth."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil

# These clean up after the others, and then exit by themselves.
_CLEANERS = ("multiprocessing.resource_tracker", "_signal_witness.py")


class Descendants:
    """`badge` is the file that each guarded process holds open."""

    def __init__(self, badge: Path) -> None:
        self._badge = str(badge.resolve())
        self._earlier = set(psutil.Process().children(recursive=True))
        self._suspects: set[psutil.Process] = set()
        self._helpers: set[psutil.Process] = set()

    def all(self) -> list[psutil.Process]:
        """Each parent comes before its children."""
        return [child for child in psutil.Process().children(recursive=True) if child not in self._earlier]

    def unguarded(self, training: Callable[[], set[int]]) -> list[psutil.Process]:
        """Those that have loaded torch without the guard. One look is not enough: a new process looks so at first.

        Not those below a process that is `training`, such as torch.compile's workers, which get their own PYTHONPATH.
        """
        processes = self.all()
        suspects = set(filter(self._is_unguarded, set(processes) - self._helpers))
        if suspects - self._suspects:
            pids = training()
            for process in processes:
                with suppress(psutil.Error):
                    self._helpers.update(process.children(recursive=True) if process.pid in pids else ())
        earlier, self._suspects = self._suspects, suspects - self._helpers
        return list(earlier & self._suspects)

    def _is_unguarded(self, process: psutil.Process) -> bool:
        with suppress(psutil.Error, OSError):
            if not any(file.path == self._badge for file in process.open_files()):
                # psutil's memory_maps also counts every page, which stalls a large process.
                return b"libtorch_python" in Path(f"/proc/{process.pid}/maps").read_bytes()
        return False


def kill(processes: Iterable[psutil.Process]) -> None:
    """At once, since a process that is asked to end may save, or go on to its next command."""
    for process in processes:
        with suppress(psutil.Error):
            if not any(name in word for word in process.cmdline() for name in _CLEANERS):
                process.kill()


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def label(process: psutil.Process) -> str:
    """Its program and script. Its other arguments may hold secrets."""
    with suppress(psutil.Error, ValueError):
        program, *arguments = process.cmdline()
        return " ".join([Path(program).name, *[argument for argument in arguments if argument.endswith(".py")][:1]])
    return "a process"
