"""Run an unedited script with the guard on every Trainer that it builds."""

from __future__ import annotations

import functools
import os
import runpy
import sys
from collections.abc import Sequence
from typing import Any

from transformers import Trainer, TrainerCallback

from trainguard.adapters.frameworks import kind_of
from trainguard.findings import Report, TrainGuardError
from trainguard.runtime.callback import TrainGuard, guard_of
from trainguard.runtime.constructors import checking_raw_data
from trainguard.runtime.wraps import StandingWrap


class DryRunOver(BaseException):
    """Not an Exception, so that the script's own handlers let it pass."""


class Launch:
    """One run of a script. `options` are those of the guard that each of its trainers gets."""

    def __init__(self, *, dry_run: bool, **options: Any) -> None:
        TrainGuard(**options)  # refuses bad options before the script starts
        self._dry_run, self._options = dry_run, options
        self.guards: list[TrainGuard] = []
        # Kept because a script may catch the error, and a stop must still give exit status 1.
        self.stop: TrainGuardError | None = None
        self.has_run = False
        self._trained: TrainGuard | None = None

    @property
    def report(self) -> Report:
        """That of the latest trainer that trained, or else of the latest that was built."""
        return (self._trained or self.guards[-1]).report

    def run(self, target: str, arguments: Sequence[str], *, is_module: bool) -> None:
        """As `python target arguments` would, or `python -m target arguments`."""
        constructor = Trainer.__init__

        @functools.wraps(constructor)
        def construct(trainer: Any, *args: Any, **kwargs: Any) -> None:
            constructor(trainer, *args, **kwargs)
            self._attach(trainer)

        before = (sys.argv, sys.path[:])
        Trainer.__init__, sys.argv = construct, [target, *arguments]
        sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.abspath(target)))
        try:
            with checking_raw_data(lambda: TrainGuard(**self._options), self._note_stop):
                if is_module:
                    runpy.run_module(target, run_name="__main__", alter_sys=True)
                else:
                    runpy.run_path(target, run_name="__main__")
        except DryRunOver:
            pass
        finally:
            Trainer.__init__, (sys.argv, sys.path[:]) = constructor, before

    def _attach(self, trainer: Any) -> None:
        def train(trainer: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
            self._trained = guard
            return self._keep_stop(trainer, original, *args, **kwargs)

        guard = guard_of(trainer)
        if guard is None:
            guard = TrainGuard(**self._options)
            trainer.add_callback(guard)
            guard.wrap_train(trainer)
        if self._dry_run:
            trainer.add_callback(_EndBeforeStepOne())
        self.guards.append(guard)
        StandingWrap(trainer, kind_of(trainer).methods.loop, train)
        StandingWrap(trainer, kind_of(trainer).methods.evaluation_loop, self._keep_stop)

    def _keep_stop(self, _: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.has_run = True
        try:
            return original(*args, **kwargs)
        except TrainGuardError as error:
            self._note_stop(error)
            raise

    def _note_stop(self, error: TrainGuardError) -> None:
        self.stop = error


class _EndBeforeStepOne(TrainerCallback):  # type: ignore[misc]
    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        raise DryRunOver
