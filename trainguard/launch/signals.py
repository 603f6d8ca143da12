"""Start a command as a child that gets the signals it would have got in this process's place, each of them once.

`kill PID` reaches only this process, so its signal is passed on. Ctrl-C and SLURM signal every process of the job,
and a second copy would cut the command's cleanup short. A signal does not say which kind it is, so an idle process
beside the command, the witness, is asked whether it got the signal too.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from trainguard.startup import _signal_witness
from trainguard.startup._signal_witness import FOLDER_VARIABLE, PID_VARIABLE, signals

# The time that a sender may take to get round all processes of a job.
_SECONDS_TO_REACH_ALL = 0.2


@contextmanager
def start_with_signals(
    command: Sequence[str], folder: Path, **popen: Any
) -> Iterator[tuple[subprocess.Popen[bytes], Callable[[], None]]]:
    """Give the process, and a function to call often, which passes on the signals that have come.

    If this process is killed, the command is killed too and `folder` is removed.
    """
    with ExitStack() as stack:
        if os.name != "posix":
            # The console sends Ctrl-C to the command too.
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, lambda *_: None))
            yield subprocess.Popen(command, close_fds=False, **popen), lambda: None
            return
        # Signals wait until all three processes are ready. The handlers come last, so that the command inherits what
        # nohup has set to be ignored.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals())
        unblock = partial(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        try:
            process = subprocess.Popen(command, close_fds=False, preexec_fn=unblock, **popen)
            relay = _Relay(process, command, folder)
            stack.callback(relay.close)
            for number in signals():
                # A handler that was set in C, such as faulthandler's, is given as None.
                stack.callback(signal.signal, number, signal.signal(number, relay.receive) or signal.SIG_DFL)
        finally:
            unblock()
        yield process, relay.pass_on


class _Relay:
    def __init__(self, process: subprocess.Popen[bytes], command: Sequence[str], folder: Path) -> None:
        self._process = process
        self._received: list[tuple[int, float]] = []
        # Its command line has the command's words and not trainguard's, so that `pkill -f` finds both or neither.
        script = Path(_signal_witness.__file__)
        self._witness = subprocess.Popen(
            [sys.executable, "-I", "-S", script.name, *command],
            cwd=script.parent,
            env={**os.environ, PID_VARIABLE: str(process.pid), FOLDER_VARIABLE: str(folder)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        )

    def receive(self, number: int, _: Any) -> None:
        self._received.append((number, time.monotonic()))

    def pass_on(self) -> None:
        while self._received and time.monotonic() - self._received[0][1] > _SECONDS_TO_REACH_ALL:
            number, moment = self._received.pop(0)
            if not self._has_reached_the_command(number, moment):
                self._process.send_signal(number)

    def _has_reached_the_command(self, number: int, moment: float) -> bool:
        assert self._witness.stdin and self._witness.stdout
        with suppress(OSError, ValueError):  # the command or the witness has ended
            # A command such as `timeout` leaves the process group.
            if os.getpgid(self._process.pid) == os.getpgrp():
                self._witness.stdin.write(b"%d\n" % number)
                return float(self._witness.stdout.readline()) > moment - _SECONDS_TO_REACH_ALL
        return False

    def close(self) -> None:
        # If the command still runs, this process has crashed. That is no reason to lose the training.
        self._witness.kill()
        self._witness.communicate()


def exit_as(status: int) -> NoReturn:
    """Exit with this status, or for a negative one, die of that signal. Shells and schedulers tell the two apart."""
    if status < 0:
        import resource  # not on Windows, where no status is negative

        # The command's core dump is the one to keep.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    # The first process of a container is immune to its own signals.
    sys.exit(128 - status if status < 0 else status)
