"""Keep a forked child from changing anything outside itself. Linux only.

This guards against ordinary code with side effects. It is no defence against code that means to get out.
"""

import ctypes
import faulthandler
import logging
import mmap
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from trainguard.scan.isolation.inherited_files import Tripwire, detach_files

# Ends the child, and tells the parent why.
Refuse = Callable[[str], NoReturn]

_FORBIDDEN_EVENTS = {
    "it changes a file": (
        "os.chmod os.chown os.link os.remove os.removexattr os.rename os.rmdir os.setxattr os.symlink os.truncate "
        "os.utime"
    ),
    "it uses the network": "socket.bind socket.connect socket.getaddrinfo socket.sendmsg socket.sendto",
    "it starts or signals a process": (
        "os.exec os.fork os.forkpty os.kill os.killpg os.posix_spawn os.system subprocess.Popen"
    ),
}
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_COLLECTIVES = ("allgather", "allreduce", "alltoall", "barrier", "broadcast", "gather", "recv", "reduce", "send")

# From linux/prctl.h and linux/landlock.h.
_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_NO_NEW_PRIVS = 1, 4, 38
_LANDLOCK_CREATE_RULESET, _LANDLOCK_RESTRICT_SELF = 444, 446
# Opening for writing, and removing or making any kind of file.
_LANDLOCK_WRITES = 0b1_1111_1111_0010


def prepare_child(refuse: Refuse) -> None:
    """What any forked child needs, confined or not: it ends with its parent, says nothing, and waits for no thread."""
    _prctl(ctypes.CDLL(None), _PR_SET_PDEATHSIG, signal.SIGKILL)
    _reset_signals()
    _silence()
    _limit_torch(refuse)


def confine(result_pipe: int, refuse: Refuse) -> Tripwire:
    """Call this in the child, before any of the user's code. Raises OSError if it cannot be done."""
    libc = ctypes.CDLL(None, use_errno=True)
    tripwire = detach_files(result_pipe, refuse)
    _protect_shared_memory(libc)
    _forbid_native_writes(libc)
    _forbid_python_events(refuse)
    # A write to shared memory ends the child with a signal, which must leave no core dump.
    _prctl(libc, _PR_SET_DUMPABLE, 0)
    return tripwire


def _prctl(libc: ctypes.CDLL, option: int, value: int) -> None:
    libc.prctl(option, *(ctypes.c_ulong(argument) for argument in (value, 0, 0, 0)))


def _reset_signals() -> None:
    """The parent's handlers, such as one that saves a checkpoint, are not the child's to run."""
    faulthandler.disable()
    handled = [number for number in signal.valid_signals() if callable(signal.getsignal(number))]
    for number in (*handled, signal.SIGSEGV, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)


def _silence() -> None:
    """A notebook's streams and a logger's handlers need not write to descriptors 1 and 2."""
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115 (open until the child ends)
    logging.disable(logging.CRITICAL)


def _protect_shared_memory(libc: ctypes.CDLL) -> None:
    with open("/proc/self/maps", "rb") as maps:
        mappings = [line.split()[:2] for line in maps]
    for addresses, permissions in mappings:
        if b"w" in permissions and b"s" in permissions:
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            if libc.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.PROT_READ) != 0:
                raise OSError(ctypes.get_errno(), "mprotect failed")


def _limit_torch(refuse: Refuse) -> None:
    """The child has none of the parent's threads, so work that is handed to them would wait until the deadline."""
    torch.set_num_threads(1)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if torch.distributed.is_available():
        for name in _COLLECTIVES:
            setattr(torch.distributed.ProcessGroup, name, lambda *_, **__: refuse("it talks to other ranks"))


def _forbid_native_writes(libc: ctypes.CDLL) -> None:
    """Compiled code raises no audit event. The size limit ends the child at its first write to a file.

    Landlock, where the kernel has it, also keeps such code from making, emptying or removing one.
    """
    import resource  # Windows has no such module

    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    denied = ctypes.c_uint64(_LANDLOCK_WRITES)
    ruleset = libc.syscall(_LANDLOCK_CREATE_RULESET, ctypes.byref(denied), ctypes.c_size_t(ctypes.sizeof(denied)), 0)
    if ruleset >= 0:
        _prctl(libc, _PR_SET_NO_NEW_PRIVS, 1)
        libc.syscall(_LANDLOCK_RESTRICT_SELF, ruleset, 0)


def _forbid_python_events(refuse: Refuse) -> None:
    reasons = {event: reason for reason, events in _FORBIDDEN_EVENTS.items() for event in events.split()}

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event in reasons:
            refuse(reasons[event])
        elif event == "open" and arguments[2] & _WRITE_FLAGS:
            refuse("it writes to a file")
        elif event == "os.mkdir" and not os.path.isdir(arguments[0]):
            refuse("it makes a folder")

    # An import would otherwise write its bytecode cache.
    sys.dont_write_bytecode = True
    sys.addaudithook(on_event)
