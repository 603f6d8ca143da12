"""Cut a forked child off from the files, pipes and sockets that it shares with its parent. Linux only."""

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


def separate_offsets() -> None:
    """Open anew each inherited file that can be read, so that reading it here does not move the parent's offset."""
    import fcntl  # Windows has no such module

    for descriptor in _open_descriptors():
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
        is_read = descriptor not in _OUTPUT_DESCRIPTORS and flags & os.O_ACCMODE != os.O_WRONLY
        if is_read and (copy := _reopened(descriptor, flags & (os.O_ACCMODE | os.O_APPEND))) is not None:
            os.dup2(copy, descriptor)
            os.close(copy)


def detach_files(result_pipe: int, refuse: Callable[[str], NoReturn]) -> Tripwire:
    """Replace every inherited descriptor but `result_pipe`, under its own number."""
    inherited = [number for number in _open_descriptors() if number != result_pipe]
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
    return _reopened(descriptor, os.O_RDONLY)


def _reopened(descriptor: int, flags: int) -> int | None:
    """The same regular file at the same offset, which is now its own. None for anything else."""
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        return None
    try:
        offset = os.lseek(descriptor, 0, os.SEEK_CUR)
        copy = os.open(_link(descriptor), flags)
    except OSError:
        return None
    os.lseek(copy, offset, os.SEEK_SET)
    return copy


def _open_descriptors() -> list[int]:
    listed = [int(name) for name in os.listdir("/proc/self/fd")]
    # The listing held a descriptor of its own, which is closed by now.
    return [number for number in listed if os.path.lexists(_link(number))]


def _link(descriptor: int) -> str:
    return f"/proc/self/fd/{descriptor}"


def _has_data(end: socket.socket) -> bool:
    try:
        return bool(end.recv(1, socket.MSG_PEEK))
    except BlockingIOError:
        return False
