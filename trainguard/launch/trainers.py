"""Put the guard on every Trainer that this process builds, and tell `trainguard run` what became of each."""

from __future__ import annotations

import atexit
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

from transformers import Trainer, TrainerCallback

from trainguard.findings import Report, TrainGuardError
from trainguard.hf.frameworks import framework_of, kind_of, overrides_of
from trainguard.launch.notes import ReportedStop, State, note_stop
from trainguard.runtime.callback import TrainGuard, guard_of, put_guard_among
from trainguard.runtime.construction import Arguments
from trainguard.runtime.search import is_pruned, prunes_on_stop
from trainguard.runtime.wraps import StandingWrap, Wraps
from trainguard.trainers.constructor import GuardedConstructor, RefusedChats

if TYPE_CHECKING:
    from trainguard.startup._trainguard_process import Process


@dataclass(eq=False)
class _Built:
    """A trainer, and how far it has got."""

    number: int
    name: str
    trainer: weakref.ref[Any]
    guard: TrainGuard
    state: State = State.BUILT
    has_trained: bool = False
    last_good_trial: Report | None = None

    def report(self) -> Report:
        """A search goes on after a stopped trial, so that trial speaks for it only if none has done better."""
        report, trainer = self.guard.report, self.trainer()
        if trainer is None or not prunes_on_stop(trainer):
            return report
        if self.state is State.FINISHED and not any(map(self.guard.options.stops_at, report.findings)):
            self.last_good_trial = report
        return self.last_good_trial or report


class Launcher:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._built: list[_Built] = []
        self._added_guards: weakref.WeakSet[TrainGuard] = weakref.WeakSet()

    def start(self) -> None:
        constructor = Trainer.__init__

        @functools.wraps(constructor)
        def construct(trainer: Any, *args: Any, **kwargs: Any) -> None:
            constructor(trainer, *args, **kwargs)
            self._attach(trainer)

        Trainer.__init__ = construct
        _check_raw_data_in_constructors(self._new_guard, self._stop)
        atexit.register(self._finish_own_loops)

    def _finish_own_loops(self) -> None:
        for built in self._built:
            if built.state is State.IN_OWN_LOOP:
                self._note(built, State.FINISHED)

    def follows_own_loop(self) -> bool:
        """Whether a guard is following a loop of the script's own, as it can if the loop fires events. It is noted."""
        for built in self._built:
            if (trainer := built.trainer()) is not None and built.guard.run_of(trainer) is not None:
                built.has_trained = True
                self._note(built, State.IN_OWN_LOOP)
                return True
        return False

    def _new_guard(self) -> TrainGuard:
        guard = TrainGuard()
        self._added_guards.add(guard)
        return guard

    def _attach(self, trainer: Any) -> None:
        guard = guard_of(trainer)
        if guard is None:
            guard = self._new_guard()
            trainer.add_callback(guard)
            guard.wrap_train(trainer)
        built = _Built(len(self._built), type(trainer).__name__, weakref.ref(trainer), guard)
        self._built.append(built)
        self._note(built, State.BUILT)
        self._settle_callbacks(trainer, built)
        methods = kind_of(trainer).methods
        StandingWrap(trainer, methods.loop, functools.partial(self._train, built))
        StandingWrap(trainer, methods.evaluation_loop, functools.partial(self._evaluate, built))

    def _settle_callbacks(self, trainer: Any, built: _Built) -> None:
        """A script may drop the callbacks after it builds a trainer, or add a guard of its own."""
        handler = trainer.callback_handler
        guards = [callback for callback in handler.callbacks if isinstance(callback, TrainGuard)]
        own = [guard for guard in guards if guard not in self._added_guards]
        if own:
            built.guard = own[0]
            handler.callbacks = [
                callback for callback in handler.callbacks if callback in own or not isinstance(callback, TrainGuard)
            ]
        elif not guards:
            handler.callbacks = [*handler.callbacks, built.guard]
        if self._process.dry_run:
            others = [callback for callback in handler.callbacks if not isinstance(callback, _EndBeforeStepOne)]
            handler.callbacks = [*others, _EndBeforeStepOne(lambda: self._end_dry_run(built))]

    def _train(self, built: _Built, trainer: Any, loop: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._settle_callbacks(trainer, built)
        methods, wraps = kind_of(trainer).methods, Wraps()
        if self._process.dry_run:
            # For a trainer that never fires on_train_begin.
            reason = f"{built.name} was not checked: it reached a step without calling its callbacks"

            def step(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
                is_rehearsal = built.guard.has_begun
                return original(*args, **kwargs) if is_rehearsal else self._process.note_gap("events", reason)

            wraps.add(trainer, methods.training_step, step)
        built.has_trained = True
        try:
            with nullcontext() if overrides_of(trainer, methods.loop) else self._process.expecting_steps():
                return self._follow(built, lambda: loop(*args, **kwargs))
        finally:
            wraps.remove()

    def _evaluate(self, built: _Built, trainer: Any, loop: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if built.state in (State.RUNNING, State.IN_OWN_LOOP):
            return loop(*args, **kwargs)
        self._settle_callbacks(trainer, built)
        return self._follow(built, lambda: loop(*args, **kwargs))

    def _follow(self, built: _Built, loop: Callable[[], Any]) -> Any:
        self._note(built, State.RUNNING)
        try:
            result = loop()
        except BaseException as error:
            if isinstance(error, TrainGuardError) and not is_pruned(error):
                self._note(built, State.FINISHED)
                self._stop(error)
            is_crash = isinstance(error, Exception) and not is_pruned(error)
            if built.state is not State.FINISHED:
                self._note(built, State.CRASHED if is_crash else State.FINISHED)
            raise
        self._note(built, State.FINISHED)
        return result

    def _end_dry_run(self, built: _Built) -> None:
        built.has_trained = True
        self._note(built, State.FINISHED)
        self._process.end_dry_run()

    def _stop(self, error: TrainGuardError) -> NoReturn:
        """It is noted here, because a script may catch the error, and a launcher may hide its exit status."""
        if not note_stop(self._process, error):
            raise error
        if self._process.dry_run:
            self._process.end_dry_run()
        if self._process.is_main:
            raise error
        raise ReportedStop(error.findings, error.report, error.checkpoint, error.notes) from error.__cause__

    def _note(self, built: _Built, state: State) -> None:
        built.state = state
        # A note that cannot be written must not end the run.
        with suppress(Exception):
            self._process.note(
                "trainer",
                built.number,
                name=built.name,
                state=state.value,
                has_trained=built.has_trained,
                is_in_main_process=self._process.is_main,
                is_first_rank=os.environ.get("RANK", "0") == "0",
                report=built.report().to_dict(),
            )


class _EndBeforeStepOne(TrainerCallback):  # type: ignore[misc]
    def __init__(self, end: Callable[[], None]) -> None:
        self._end = end

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end()


def _check_raw_data_in_constructors(
    new_guard: Callable[[], TrainGuard], on_stop: Callable[[TrainGuardError], None]
) -> None:
    """Wrap the constructor of each framework's trainer that prepares raw rows, even if it is imported later."""

    def wrap(cls: Any) -> None:
        if not _prepares_raw_rows(cls):
            return
        constructor = cls.__init__

        @functools.wraps(constructor)
        def construct(trainer: Any, *args: Any, **kwargs: Any) -> None:
            # A guarded trainer, or an outer constructor, has done the same already.
            if "_trainguard_constructor" in vars(trainer):
                constructor(trainer, *args, **kwargs)
                return
            given = Arguments(cls.__mro__, args, kwargs)
            guarded = GuardedConstructor(trainer, given, put_guard_among(given, new_guard))
            try:
                guarded.run(lambda: constructor(trainer, *given.args, **given.kwargs))
            except RefusedChats:
                raise  # it is a stop only if the script does not catch it
            except TrainGuardError as error:
                on_stop(error)
                raise

        cls.__init__ = construct

    def on_new_subclass(cls: type, /, **kwargs: Any) -> None:
        super(Trainer, cls).__init_subclass__(**kwargs)
        wrap(cls)

    for cls in set(_descendants(Trainer)):
        wrap(cls)
    Trainer.__init_subclass__ = classmethod(on_new_subclass)


def _descendants(cls: Any) -> Iterator[type]:
    for child in cls.__subclasses__():
        yield child
        yield from _descendants(child)


def _prepares_raw_rows(cls: type) -> bool:
    framework = framework_of(cls)
    kind = framework.trainers.get(cls.__name__) if framework else None
    return kind is not None and bool(kind.columns) and "__init__" in vars(cls)
