"""Run a script or a command so that each Python process in it is guarded. Nothing here loads torch."""

from __future__ import annotations

import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil

from trainguard.findings import TrainGuardError
from trainguard.runtime import descendants, startup
from trainguard.runtime.launch_notes import Notes, State, stop_note
from trainguard.runtime.startup._trainguard_process import BADGE, PLAN_VARIABLE, DryRunOver, Process
from trainguard.settings.file import SETTINGS_VARIABLE

# A process takes seconds to get from importing torch to its first step.
_SECONDS_BETWEEN_LOOKS = 1.0
_SECONDS_BETWEEN_LOOKS_IN_A_DRY_RUN = 0.1


class Launch:
    """One run, whose processes leave their notes in `folder`.

    `options` win over those of each trainer's guard. `settings_file` holds for a process in any working folder.
    """

    def __init__(self, folder: Path, *, dry_run: bool, options: Mapping[str, Any], settings_file: str) -> None:
        self.notes = Notes(folder)
        self.was_cut_short = False
        (folder / BADGE).touch()
        plan = {"folder": str(folder), "dry_run": dry_run, "options": dict(options)}
        self._process = Process(plan, is_host=True)
        self._descendants = descendants.Descendants(folder / BADGE)
        search_path = [os.path.dirname(startup.__file__), *filter(None, [os.environ.get("PYTHONPATH")])]
        self._variables = {PLAN_VARIABLE: json.dumps(plan), "PYTHONPATH": os.pathsep.join(search_path)}
        if settings_file:
            self._variables[SETTINGS_VARIABLE] = settings_file

    def run_script(self, target: str, arguments: Sequence[str], *, is_module: bool) -> Any:
        """In this process, as `python target arguments` would, or `python -m`. Return what it gives to sys.exit."""
        try:
            with ExitStack() as stack:
                stack.enter_context(_as_main_script(target, arguments, self._variables, is_module=is_module))
                stack.callback(self._process.close)
                self._process.start()
                # A rank's launcher ends its children, and a handler could not run while it waits for other ranks.
                if "RANK" not in os.environ and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
                    stack.enter_context(_handling(signal.SIGTERM, self._end_with_the_children))
                # Not in a real run, where the watch would take time from the training in this process.
                if self._process.dry_run and os.name == "posix":
                    stack.enter_context(_handling(signal.SIGURG, self._leave_the_script))
                    stack.enter_context(self._watching(_interrupt_the_script))
                if is_module:
                    runpy.run_module(target, run_name="__main__", alter_sys=True)
                else:
                    runpy.run_path(target, run_name="__main__")
        except DryRunOver:
            self.was_cut_short = True
        except TrainGuardError as error:
            self._process.note("stop", "uncaught", **stop_note(error))
        except SystemExit as ending:
            return ending.code
        except Exception as error:
            # Such as a CalledProcessError for the child that was stopped.
            if not self.notes.stopped() - {os.getpid()}:
                _print_as_uncaught(error)
                return 1
        return 0

    def run_command(self, command: Sequence[str]) -> int:
        """Return its exit status, as a shell would give it."""
        signalled: list[psutil.Process] = []

        def pass_on(number: int, _: Any) -> None:
            signalled.extend([one for one in self._descendants.all() if one not in signalled])
            # The terminal sends Ctrl-C to the command too, and a second one would cut its clean-up short.
            if number != signal.SIGINT or not _is_in_the_foreground():
                descendants.send(number, signalled)

        def tell_the_command(number: int, _: Any) -> None:
            descendants.send(number, self._descendants.all()[:1])

        # A scheduler warns of its time limit with the last two, which would kill a process that does not expect them.
        handlers = dict.fromkeys(("SIGINT", "SIGTERM", "SIGHUP"), pass_on)
        handlers.update(SIGUSR1=tell_the_command, SIGUSR2=tell_the_command)
        with ExitStack() as stack:
            for number in signal.Signals:
                # What nohup has set to be ignored stays so.
                if number.name in handlers and signal.getsignal(number) is not signal.SIG_IGN:
                    stack.enter_context(_handling(number, handlers[number.name]))
            stack.enter_context(self._watching())
            status = subprocess.Popen(command, env={**os.environ, **self._variables}, close_fds=False).wait()
            # A shell dies at once, while its trainer may still be saving.
            while self._is_any_running(signalled):
                time.sleep(0.1)
        if self.was_cut_short:
            return 0
        return 128 - status if status < 0 else status

    @contextmanager
    def _watching(self, interrupt: Callable[[], None] | None = None) -> Iterator[None]:
        """Note each process that has lost the guard, and end them all when a dry run is over."""
        is_over, dry_run = threading.Event(), self._process.dry_run

        def watch() -> None:
            nonlocal interrupt
            while not is_over.wait(_SECONDS_BETWEEN_LOOKS_IN_A_DRY_RUN if dry_run else _SECONDS_BETWEEN_LOOKS):
                has_unguarded = self._note_unguarded()
                if dry_run and (has_unguarded or self._have_checks_ended()):
                    processes, self.was_cut_short = self._descendants.all(), True
                    if interrupt is not None:
                        interrupt()
                    descendants.kill(processes)
                    # Once is enough: a second interruption could land in the clean-up.
                    interrupt = None

        thread = threading.Thread(target=watch, name="trainguard-launch", daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()

    def _note_unguarded(self) -> bool:
        unguarded = self._descendants.unguarded()
        for process in unguarded:
            reason = (
                f"{descendants.label(process)} was not checked: it loaded torch without the guard. Extend PYTHONPATH, "
                f"as in PYTHONPATH=src:$PYTHONPATH, keep {PLAN_VARIABLE}, and start Python without -E, -I or -S"
            )
            if reason not in self.notes.gaps() and descendants.is_alive(process):
                self._process.note("gap", process.pid, reason=reason)
        return bool(unguarded)

    def _have_checks_ended(self) -> bool:
        """Whether a process waits at the end of its dry run, and no other is still in its checks."""
        if not (waiting := self.notes.waiting()):
            return False
        # A rank that ends alone leaves the others waiting for it.
        if self.notes.stopped() or self.notes.gaps():
            return True
        return not self._is_any_running([one for one in self._descendants.all() if one.pid not in waiting])

    def _is_any_running(self, processes: Sequence[psutil.Process]) -> bool:
        running = {one.pid for one in self.notes.trainers() if one.state is State.RUNNING}
        return any(one.pid in running and descendants.is_alive(one) for one in processes)

    def _leave_the_script(self, *_: Any) -> None:
        if self.was_cut_short:
            raise DryRunOver

    def _end_with_the_children(self, number: int, _: Any) -> None:
        descendants.send(number, self._descendants.all())
        shutil.rmtree(self.notes.folder, ignore_errors=True)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


@contextmanager
def launching(*, dry_run: bool, options: Mapping[str, Any], settings_file: str) -> Iterator[Launch]:
    # Not a TemporaryDirectory, which a forked child would remove as it exits.
    folder, owner = Path(tempfile.mkdtemp(prefix="trainguard-run-")), os.getpid()
    try:
        yield Launch(folder, dry_run=dry_run, options=options, settings_file=settings_file)
    finally:
        if os.getpid() == owner:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _as_main_script(
    target: str, arguments: Sequence[str], variables: Mapping[str, str], *, is_module: bool
) -> Iterator[None]:
    argv, path, earlier = sys.argv, sys.path[:], {name: os.environ.get(name) for name in variables}
    sys.argv = [target, *arguments]
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.abspath(target)))
    os.environ.update(variables)
    try:
        yield
    finally:
        sys.argv, sys.path[:] = argv, path
        for name, value in earlier.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _print_as_uncaught(error: Exception) -> None:
    """From the script's first frame on. Left to rise, an EOFError or a broken pipe would pass for the command's own."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy", "pkgutil"):
        frames = frames.tb_next
    sys.excepthook(type(error), error.with_traceback(frames), frames)


@contextmanager
def _handling(number: int, handler: Callable[[int, Any], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def restore() -> None:
        if signal.getsignal(number) is handler:
            signal.signal(number, earlier)

    earlier = signal.signal(number, handler)
    if os.name == "posix":
        os.register_at_fork(after_in_child=restore)
    try:
        yield
    finally:
        restore()


def _interrupt_the_script() -> None:
    """A signal reaches it even as it waits for a child. Scripts have no use for this one."""
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)


def _is_in_the_foreground() -> bool:
    if os.name != "posix":
        return True
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
