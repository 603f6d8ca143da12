"""Run a user's code in a forked child, so that whatever it changes in memory is gone when the child ends."""

import gc
import multiprocessing
import os
import pickle
import random
import signal
import sys
import time
import warnings
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NoReturn, TypeVar

from trainguard.scan.isolation.confinement import confine, prepare_child
from trainguard.scan.isolation.inherited_files import separate_offsets

_Result = TypeVar("_Result")

# poll() takes no endless timeout.
_MAX_POLL_SECONDS = 3600
_WHY_KILLED = {
    "SIGSEGV": "it writes to shared memory, or cannot run in a forked process",
    "SIGXFSZ": "it writes to a file",
}


class Unsafe(Exception):
    """The code cannot be run early. The text says why, and quotes neither data nor another exception's text."""


class OutOfTime(Unsafe):
    def __init__(self) -> None:
        super().__init__("it takes longer than scan_seconds allows")


@dataclass
class TimeBudget:
    """The seconds that are left for running one dataset's code and its collator."""

    seconds: float


@dataclass(frozen=True)
class _End:
    """The child's last message."""

    error: Exception | None = None


def can_fork() -> bool:
    """Confining a child needs Linux's list of its open files and memory maps."""
    return sys.platform == "linux" and hasattr(os, "fork") and os.path.isdir("/proc/self/fd")


def run_forked(
    produce: Callable[[], Iterable[_Result]], budget: TimeBudget, share: float = 1.0, *, is_confined: bool = True
) -> Generator[_Result, None, None]:
    """Yield what `produce` yields in a fresh, confined child, which may use this share of the budget.

    The results are pickled, so they should be small and hold none of the user's objects. Raises Unsafe if the child
    tries to reach outside itself, and OutOfTime at the deadline. The child is gone once the iterator ends or is closed.
    """
    if not can_fork():
        raise Unsafe("this platform cannot run it in a forked process")
    if budget.seconds <= 0:
        raise OutOfTime
    started, child = time.monotonic(), None
    deadline = started + budget.seconds * share
    receiver, sender = multiprocessing.Pipe(duplex=False)
    try:
        with sender:
            child = _fork(lambda: _serve(produce, sender, is_confined=is_confined))
        while not isinstance(message := _receive(receiver, deadline), _End):
            yield message
    except EOFError:
        assert child is not None
        status, child = _kill(child), None
        raise Unsafe(_why_it_died(status)) from None
    finally:
        if child is not None:
            _kill(child)
        receiver.close()
        budget.seconds -= time.monotonic() - started
    if message.error is not None:
        raise message.error


def _fork(serve: Callable[[], None]) -> int:
    """Start a child that calls `serve` and never returns to the caller. Returns its process id."""
    parent, random_state = os.getpid(), random.getstate()
    collects_garbage, parallelism = gc.isenabled(), os.environ.get("TOKENIZERS_PARALLELISM")
    # A collection in the child would run the finalizers of the parent's garbage.
    gc.disable()
    # Otherwise tokenizers prints a warning, or waits for threads that the child does not have.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    try:
        with warnings.catch_warnings():
            # Python 3.12 warns that the child of a threaded process may hang. The deadline covers that.
            warnings.simplefilter("ignore", DeprecationWarning)
            child = os.fork()
        if child == 0:
            gc.freeze()
            gc.enable()
            random.setstate(random_state)  # Python seeds it anew in a child
            serve()
        return child
    except OSError as error:
        raise Unsafe(f"forking a process for it raised {type(error).__name__}") from None
    finally:
        if os.getpid() != parent:
            os._exit(0)
        if collects_garbage:
            gc.enable()
        if parallelism is None:
            del os.environ["TOKENIZERS_PARALLELISM"]
        else:
            os.environ["TOKENIZERS_PARALLELISM"] = parallelism


def _serve(produce: Callable[[], Iterable[Any]], sender: Connection, *, is_confined: bool) -> None:
    def send(message: Any) -> None:
        # Connection.send would pass tensors through shared memory.
        sender.send_bytes(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def refuse(reason: str) -> NoReturn:
        # The user's code could catch an exception and go on with a made-up row, so the child ends here.
        try:
            send(_End(Unsafe(reason)))
        finally:
            os._exit(0)

    def send_if_untripped(message: Any) -> None:
        if tripwire is not None:
            tripwire.check()
        send(message)

    tripwire = None
    try:
        prepare_child(refuse)
        if is_confined:
            tripwire = confine(sender.fileno(), refuse)
        else:
            separate_offsets()
    except OSError as error:
        refuse(f"confining its process raised {type(error).__name__}")
    end = _End()
    try:
        for result in produce():
            send_if_untripped(result)
    except Unsafe as reason:
        end = _End(reason)
    except Exception as error:
        end = _End(RuntimeError(f"{type(error).__name__} in a forked process"))
    send_if_untripped(end)


def _receive(receiver: Connection, deadline: float) -> Any:
    while (left := deadline - time.monotonic()) > 0:
        if receiver.poll(min(left, _MAX_POLL_SECONDS)):
            try:
                payload = receiver.recv_bytes()
            except OSError:  # the child died in the middle of a message
                raise EOFError from None
            return pickle.loads(payload)
    raise OutOfTime


def _kill(child: int) -> int:
    """End the child if it still runs, and return its wait status."""
    # A program that ignores SIGCHLD has no child left to wait for.
    with suppress(ProcessLookupError, ChildProcessError):
        os.kill(child, signal.SIGKILL)
        return os.waitpid(child, 0)[1]
    return 0


def _why_it_died(status: int) -> str:
    for name, reason in _WHY_KILLED.items():
        if os.WIFSIGNALED(status) and os.WTERMSIG(status) == getattr(signal, name):
            return reason
    return "it ended the forked process that ran it"
