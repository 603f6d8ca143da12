"""Faulty and healthy runs on real trainers. Each one in a subject's folder is collected as a test."""

import importlib
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from transformers import set_seed

from tests.checks.fixes import Fix
from trainguard import Report, TrainGuard, TrainGuardError


@dataclass(frozen=True)
class Scenario:
    """`run` returns a trainer to train, a report, or None. `stack` is the oldest that can build it.

    A healthy scenario is `run(guard)`, and a faulty one `run(guard, fix)`.
    """

    run: Callable
    codes: tuple[str, ...]
    severity: str | None
    says: tuple[str, ...]
    stack: str
    noted: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()

    @property
    def name(self):
        return self.run.__name__

    @property
    def topic(self):
        return self.run.__module__.rpartition(".")[2].removeprefix("test_")

    @property
    def path(self):
        return f"{self.topic}/{self.name}"

    @property
    def takes_a_fix(self):
        return "fix" in inspect.signature(self.run).parameters

    def play(self, fix=None, **options):
        """The report, and whether the run was stopped."""
        guard = TrainGuard(**options)
        set_seed(0)
        try:
            result = self.run(guard, fix or Fix()) if self.takes_a_fix else self.run(guard)
            if hasattr(result, "train"):
                result.train()
        except TrainGuardError as error:
            print(error, file=sys.stderr)
            return error.report, True
        return (result, not result.ok) if isinstance(result, Report) else (guard.report, False)


SCENARIOS = []


def _register(codes, severity, says, stack, **others):
    def add(run):
        SCENARIOS.append(Scenario(run, codes, severity, says, stack, **others))
        return run

    return add


def error(code, *says, stack="old"):
    """The run stops with this finding alone, and its text holds each of `says`."""
    return _register((code,), "error", says, stack)


def warning(code, *says, stack="old"):
    return _register((code,), "warning", says, stack)


def info(code, *says, stack="old"):
    return _register((code,), "info", says, stack)


def healthy(*near_misses, noted=(), skipped=(), stack="old"):
    """The run gives no error and no warning. It comes close to these checks, which run and pass.

    The checks in `noted` run and give info. Those in `skipped` cannot look, and the report says so.
    """
    return _register(near_misses, None, (), stack, noted=tuple(noted), skipped=tuple(skipped))


def all_scenarios():
    for path in Path(__file__).parent.glob("*/test_*.py"):
        importlib.import_module(f"tests.checks.{path.parent.name}.{path.stem}")
    return sorted(SCENARIOS, key=lambda one: one.topic)
