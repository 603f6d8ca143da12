"""A program that runs beside the command of a launch, and answers each signal's number with when it last got it."""

import os
import shutil
import signal
import sys
import time
from contextlib import suppress

PID_VARIABLE, FOLDER_VARIABLE = "TRAINGUARD_COMMAND_PID", "TRAINGUARD_LAUNCH_FOLDER"
_SIGNALS = ("HUP", "INT", "QUIT", "ABRT", "USR1", "USR2", "ALRM", "TERM", "URG", "XCPU", "CONT", "WINCH")


def signals() -> list[int]:
    """Those that people and schedulers send to a job, and that a process can catch."""
    return [signal.Signals[f"SIG{name}"] for name in _SIGNALS]


def main() -> None:
    moments = dict.fromkeys(signals(), float("-inf"))
    for number in moments:
        signal.signal(number, lambda number, _: moments.update({number: time.monotonic()}))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, moments)
    for line in sys.stdin:
        print(moments[int(line)], flush=True)
    # The pipe closes only if the launch was killed, and SIGKILL cannot be passed on in any other way.
    with suppress(ProcessLookupError):
        os.kill(int(os.environ[PID_VARIABLE]), signal.SIGKILL)
    shutil.rmtree(os.environ[FOLDER_VARIABLE], ignore_errors=True)


if __name__ == "__main__":
    main()
