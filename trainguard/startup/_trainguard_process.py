"""One Python process of a launch. It waits for a trainer to be built, and only then loads the guard.

So a process that never trains stays quick, and a script's imports happen in its own order. Where the guard cannot be
loaded, this module still ends a dry run.
"""

from __future__ import annotations

import functools
import importlib.machinery
import json
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

PLAN_VARIABLE = "TRAINGUARD_LAUNCH"
# Each process of the launch holds this file open. A fork inherits that, and a new program does not.
BADGE = "badge"
_SECONDS_TO_BE_ENDED = 600
_PACKAGE_PARENT = os.path.abspath(os.path.join(__file__, *[os.pardir] * 3))


class Process:
    """`plan` is that of `plan_of_launch`."""

    def __init__(self, plan: dict[str, Any]) -> None:
        self.dry_run: bool = plan["dry_run"]
        self._folders: list[str] = plan["folders"]
        self._launch_pid: int = plan["pid"]
        self._launcher: Any = None
        self._waits_for_a_trainer = True
        self._step_watch = ExitStack()
        self._seen_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()

    @property
    def is_main(self) -> bool:
        """Whether `trainguard run` itself started this process."""
        return os.getppid() == self._launch_pid

    def start(self) -> None:
        for folder in self._folders:
            with suppress(OSError):  # on another machine, or after the command has ended
                os.open(os.path.join(folder, BADGE), os.O_RDONLY)
        after_import = {
            "torch": self._watch_steps,
            "transformers.trainer": self._await_a_trainer,
            "trainguard.findings": self._note_uncaught_stops,
        }
        sys.meta_path.insert(0, _Finder(after_import))
        # The user's own sitecustomize may have imported them.
        for name, call in after_import.items():
            if name in sys.modules:
                call()

    def note(self, kind: str, key: object, **content: Any) -> bool:
        """Leave a note for each launch, in place of this process's last with that key. False if they are all gone."""
        text, is_noted = json.dumps({"pid": os.getpid(), "time": time.time(), **content}, default=str), False
        for folder in self._folders:
            path = os.path.join(folder, f"{kind}-{os.getpid()}-{key}")
            with suppress(OSError):
                with open(path, "w", encoding="utf-8") as file:
                    file.write(text)
                os.replace(path, path + ".json")
                is_noted = True
        return is_noted

    def note_gap(self, key: str, reason: str) -> None:
        """Say that something trains unchecked. A dry run ends instead."""
        if not self.note("gap", key, reason=reason):
            print(f"trainguard: {reason}", file=sys.stderr)
        if self.dry_run:
            self.end_dry_run()

    def end_dry_run(self) -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        # To exit would let a `finally` block or the parent process go on to save, so this one waits to be killed.
        deadline = time.monotonic() + _SECONDS_TO_BE_ENDED
        self.note("waiting", "")
        while all(map(os.path.isdir, self._folders)) and time.monotonic() < deadline:
            time.sleep(0.1)
        raise SystemExit("trainguard: the dry run ends here, before step 1")

    @contextmanager
    def expecting_steps(self) -> Iterator[None]:
        """For a guarded loop. Sharded optimizers also take an empty step as they are set up."""
        self._step_watch.close()
        try:
            yield
        finally:
            self._watch_steps()

    def _watch_steps(self) -> None:
        """Notice training that no guarded loop surrounds."""
        self._step_watch.close()
        with suppress(ImportError):  # torch 1 has no such hook
            from torch.optim.optimizer import register_optimizer_step_pre_hook

            self._step_watch.callback(register_optimizer_step_pre_hook(self._before_step).remove)
        if self.dry_run and (autograd := sys.modules.get("torch.autograd")):
            backward = autograd.backward

            # A trainer may update its weights with no optimizer.
            @functools.wraps(backward)
            def before_backward(*args: Any, **kwargs: Any) -> Any:
                if name := _training_caller():
                    self._note_own_loop(name)
                return backward(*args, **kwargs)

            vars(autograd)["backward"] = before_backward
            self._step_watch.callback(setattr, autograd, "backward", backward)

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        if self.dry_run:
            self._note_own_loop(_training_caller() or "an optimizer")
        elif optimizer not in self._seen_optimizers:
            self._seen_optimizers.add(optimizer)
            is_followed = self._launcher is not None and self._launcher.follows_own_loop()
            # Other optimizers are no news: a script may fit a temperature, say, after it has trained.
            if not is_followed and (name := _training_caller()):
                self._note_own_loop(name)

    def _note_own_loop(self, name: str) -> None:
        self.note_gap(f"loop-{name}", f"{name} was not checked: it trains outside the loop of transformers' Trainer")

    def _note_uncaught_stops(self) -> None:
        """The command prints them when it ends. Some come from no trainer, such as those of `mask_responses`."""
        print_exception, stop_class = sys.excepthook, sys.modules["trainguard.findings"].TrainGuardError

        def on_uncaught(kind: type[BaseException], error: Any, traceback: Any) -> None:
            if isinstance(error, stop_class):
                notes = importlib.import_module("trainguard.launch.notes")
                if notes.note_stop(self, error):
                    print(notes.ReportedStop(error.findings), file=sys.stderr)
                    return
            print_exception(kind, error, traceback)

        sys.excepthook = on_uncaught

    def _await_a_trainer(self) -> None:
        trainer_class = sys.modules["transformers.trainer"].Trainer

        # Python looks up __init__ after __new__, so the guard is in time for the first trainer too.
        @functools.wraps(trainer_class.__init__)
        def create(cls: Any, *args: Any, **kwargs: Any) -> Any:
            if self._waits_for_a_trainer:
                self._load_the_guard()
            return super(trainer_class, cls).__new__(cls)

        trainer_class.__new__ = staticmethod(create)

    def _load_the_guard(self) -> None:
        self._waits_for_a_trainer = False
        try:
            launcher = importlib.import_module("trainguard.launch.trainers").Launcher(self)
            launcher.start()
            self._launcher = launcher
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            self.note_gap("guard", f"a trainer was not checked: trainguard does not load in {sys.executable} ({cause})")


class _Finder:
    """Calls a function once a module has been imported, and finds trainguard where the command itself found it."""

    def __init__(self, after_import: dict[str, Callable[[], None]]) -> None:
        self._after_import = after_import

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name == "trainguard":
            return importlib.machinery.PathFinder.find_spec(name, [_PACKAGE_PARENT])
        if name not in self._after_import:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._after_import[name])  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, after_import: Callable[[], None]) -> None:
        self._loader, self._after_import = loader, after_import

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._after_import()


def _training_caller() -> str:
    """The class of the nearest caller that is named like a trainer and is past its constructor, if there is one."""
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",) and frame.f_code.co_name != "__init__":
            names = [cls.__name__ for cls in type(frame.f_locals.get("self")).__mro__]
            if any(name.endswith("Trainer") for name in names):
                return names[0]
        frame = frame.f_back
    return ""


def plan_of_launch() -> dict[str, Any] | None:
    """The `folders` for notes, whether this is a `dry_run`, the guard's `options`, and the innermost launch's `pid`."""
    return json.loads(os.environ[PLAN_VARIABLE]) if os.environ.get(PLAN_VARIABLE) else None


def flags_of_launch() -> dict[str, Any]:
    """The flags of `trainguard run`, which win over the arguments of every guard in its processes."""
    return plan["options"] if (plan := plan_of_launch()) else {}


def join_the_launch() -> None:
    # Nested launches from two environments put two sitecustomize modules on the path.
    if (plan := plan_of_launch()) and not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        Process(plan).start()
