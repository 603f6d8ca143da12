"""Cut a forked child off from the files, pipes and sockets that it shares with its parent. Linux only."""

from __future__ import annotations

import os
import socket
import stat
from collections.abc import Callable
from typing import NoReturn

_OUTPUT_DESCRIPTORS = (1, 2)
_STATELESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")


class Tripwire:
    """A socket that stands in for each inherited pipe, socket and device, and shows whether one was used.

    Closing them would not do: the user's code may catch the error and go on with a made-up row.
    """

    def __init__(self, refuse: Callable[[str], NoReturn]) -> None:
        self._refuse = refuse
        self.stand_in, self._far_end = socket.socketpair()
        self.stand_in.setblocking(False)
        self._far_end.setblocking(False)
        # A read takes this byte away, and a write leaves bytes at the far end.
        self._far_end.send(b"\0")

    def check(self) -> None:
        if _has_data(self._far_end) or not _has_data(self.stand_in):
            self._refuse("it uses a pipe, a socket or a device")


def detach_files(result_pipe: int, refuse: Callable[[str], NoReturn]) -> Tripwire:
    """Replace every inherited descriptor but `result_pipe`, under its own number."""
    listed = [int(name) for name in os.listdir("/proc/self/fd")]
    # The listing held a descriptor of its own, which is closed by now.
    inherited = [number for number in listed if number != result_pipe and os.path.lexists(_link(number))]
    tripwire = Tripwire(refuse)
    for descriptor in inherited:
        replacement = _private_copy(descriptor)
        if replacement is None:
            replacement = os.dup(tripwire.stand_in.fileno())
        os.dup2(replacement, descriptor)
        os.close(replacement)
    return tripwire


def _private_copy(descriptor: int) -> int | None:
    """A descriptor that reads the same and shares nothing, not even its offset. None if there can be none."""
    import fcntl  # Windows has no such module

    link, kind = _link(descriptor), os.fstat(descriptor).st_mode
    if descriptor in _OUTPUT_DESCRIPTORS:
        return os.open(os.devnull, os.O_WRONLY)
    if os.readlink(link) in _STATELESS_DEVICES:
        return os.dup(descriptor)
    if stat.S_ISDIR(kind):
        return os.open(link, os.O_RDONLY)
    if not stat.S_ISREG(kind):
        return None
    if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY:
        return os.open(os.devnull, os.O_WRONLY)
    try:
        offset = os.lseek(descriptor, 0, os.SEEK_CUR)
        copy = os.open(link, os.O_RDONLY)
    except OSError:
        return None
    os.lseek(copy, offset, os.SEEK_SET)
    return copy


def _link(descriptor: int) -> str:
    return f"/proc/self/fd/{descriptor}"


def _has_data(end: socket.socket) -> bool:
    try:
        return bool(end.recv(1, socket.MSG_PEEK))
    except BlockingIOError:
        return False
