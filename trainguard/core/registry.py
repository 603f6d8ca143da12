"""The `check` decorator, the table of checks that it fills, and the search for the subjects that define them."""

import difflib
import functools
import importlib
import importlib.util
import inspect
import json
import pkgutil
import re
import signal
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeVar

import numpy as np

from trainguard.core.crashes import ANYWHERE, Crash
from trainguard.core.facts.base import Array, Facts, Origin, Task
from trainguard.core.needs import Need
from trainguard.findings import Edit, Excerpt, Severity

_Function = TypeVar("_Function", bound=Callable[[Any], "Problem | None"])


@dataclass(frozen=True, eq=False)
class Problem:
    """What a check returns. The user's data goes in `excerpts` alone. `severity` replaces the check's own."""

    message: str
    cause: str = ""
    fix: str = ""
    evidence: str = ""
    rows: Sequence[int] | Array = ()
    excerpts: Sequence[Excerpt] = ()
    severity: Severity | None = None
    edits: Sequence[Edit] = ()
    # True where leaving out the step would not help, though the check's findings are mostly about one step.
    outlasts_step: bool = False


class Skip(Exception):
    """Raised by a check that applies but cannot judge. Its text is the reason."""


class NotApplicable(Exception):
    """Raised by a check that has nothing to say about such a run. It is neither passed nor skipped."""


@dataclass(frozen=True)
class Check:
    """A registered check. The fields are the arguments of `check`, and `reads` is the kind of facts that it takes."""

    code: str
    severity: Severity
    function: Callable[[Any], Problem | None]
    reads: type[Facts]
    explains: frozenset[str]
    symptom_of: frozenset[str]
    tasks: frozenset[Task] | None
    batches: bool
    eval_sets: bool
    crashes: tuple[Crash, ...]
    needs: tuple[Need, ...]
    spoils_step: bool
    is_never_meant: bool
    assumes_library: bool
    is_provisional: bool

    @property
    def doc(self) -> str:
        return inspect.getdoc(self.function) or self.code

    @property
    def summary(self) -> str:
        """The first line of its docstring, which says what it finds."""
        return self.doc.splitlines()[0]

    @property
    def is_built_in(self) -> bool:
        return _is_built_in(self.function)

    @property
    def topic(self) -> str:
        """The words before the colon in the docstring of its subject's package."""
        if not self.is_built_in:
            return "Your own checks"
        subject = sys.modules[self.function.__module__.partition(".rules")[0]]
        return (subject.__doc__ or "").partition(":")[0]

    def unmet_need(self, facts: Facts) -> str:
        """Why it cannot look at these facts, or ""."""
        for need in self.needs:
            if reason := need.why_not(facts):
                return reason
        return ""

    def applies(self, task: Task, origin: Origin) -> bool:
        return (
            (self.tasks is None or task in self.tasks)
            and (self.batches or not origin.scope.is_batch)
            and (self.eval_sets or not origin.is_eval)
        )


_REGISTERED: dict[str, Check] = {}


def all_checks() -> dict[str, Check]:
    """By code: the built-in checks, which are loaded on first use, and any of the user's own."""
    import_from_each_subject("rules")
    return _REGISTERED


def check(
    code: str,
    severity: Severity | str = Severity.WARNING,
    *,
    explains: Iterable[str] = (),
    symptom_of: Iterable[str] = (),
    tasks: Collection[Task] | None = None,
    batches: bool = False,
    eval_sets: bool = False,
    crashes: str | Iterable[Crash] | None = None,
    needs: Iterable[Need] = (),
    spoils_step: bool = False,
    is_never_meant: bool = False,
    assumes_library: bool = False,
    is_provisional: bool = False,
) -> Callable[[_Function], _Function]:
    """Register a function from facts to a `Problem` or None. Its argument's annotation says which facts it reads.

    Args:
        code: A kebab-case name.
        severity: The severity of its findings, unless a `Problem` gives another.
        explains: Codes of symptoms that this finding replaces.
        symptom_of: Codes of causes that replace this finding.
        tasks: The objectives that it applies to; all by default.
        batches: Whether it also runs on every micro-batch.
        eval_sets: Whether it also runs on eval sets.
        crashes: The crashes that its finding explains. A string is a regular expression for "ExceptionType: text".
        needs: What it cannot look without. If one is missing, it is listed as skipped.
        spoils_step: Whether its finding is about one optimizer step, which `skip_steps` may then leave out.
        is_never_meant: Whether its finding leaves out the hint on `ignore`, which would let NaN into the weights.
        assumes_library: Whether it predicts what a library will do. On an untested release it then gives no error.
        is_provisional: Whether its finding leaves the report if it passes later in the run.
    """
    if not isinstance(code, str) or not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", code):
        raise ValueError(f"a check code is a kebab-case name such as 'rows-too-short', not {code!r}")

    def register(function: _Function) -> _Function:
        earlier = (_REGISTERED if _is_built_in(function) else all_checks()).get(code)
        # A notebook cell that runs again defines the same function anew.
        if earlier and _name_of(earlier.function) != _name_of(function):
            raise ValueError(f"the check code {code!r} is taken by {_name_of(earlier.function)}")
        _REGISTERED[code] = Check(
            code=code,
            severity=Severity(severity),
            function=function if _is_built_in(function) else _contained(function),
            reads=_facts_read_by(function),
            explains=frozenset(explains),
            symptom_of=frozenset(symptom_of),
            tasks=None if tasks is None else frozenset(tasks),
            batches=batches,
            eval_sets=eval_sets,
            crashes=(Crash(BaseException, ANYWHERE, crashes),) if isinstance(crashes, str) else tuple(crashes or ()),
            needs=tuple(needs),
            spoils_step=spoils_step,
            is_never_meant=is_never_meant,
            assumes_library=assumes_library,
            is_provisional=is_provisional,
        )
        return function

    return register


def known_codes(codes: str | Iterable[str]) -> frozenset[str]:
    """The codes as a set. An unknown one is refused, with the nearest suggested."""
    wanted = [codes] if isinstance(codes, str) else list(codes)
    for code in wanted:
        if code not in all_checks():
            (nearest,) = difflib.get_close_matches(str(code).lower(), all_checks(), n=1, cutoff=0)
            raise ValueError(f"unknown check code {code!r}; did you mean {nearest!r}? `trainguard explain` lists them")
    return frozenset(wanted)


def _is_built_in(function: Callable[..., Any]) -> bool:
    return (function.__module__ or "").startswith("trainguard.")


def _name_of(function: Callable[..., Any]) -> str:
    return f"{function.__module__}.{function.__qualname__}"


def _facts_read_by(function: Callable[..., Any]) -> type[Facts]:
    parameters = list(inspect.signature(function).parameters.values())
    kind = parameters[0].annotation if len(parameters) == 1 else None
    if isinstance(kind, str):
        kind = next((known for known in Facts.__subclasses__() if known.__name__ == kind.split(".")[-1]), None)
    if not (isinstance(kind, type) and issubclass(kind, Facts)):
        raise TypeError(f"{function.__name__} must take one argument annotated with its facts, as `rows: RowFacts`")
    return kind


def _contained(function: Callable[[Any], Problem | None]) -> Callable[[Any], Problem | None]:
    """A slip in a user's function is a crash of that check, and never the end of the process."""

    @functools.wraps(function)
    def run(facts: Any) -> Problem | None:
        try:
            problem = function(facts)
        except SystemExit as ending:
            if _is_from_a_signal_handler(ending):
                raise
            raise RuntimeError("the check called sys.exit; return a Problem or None") from ending
        return None if problem is None else _checked(problem)

    return run


def _is_from_a_signal_handler(ending: SystemExit) -> bool:
    """A scheduler's SIGTERM may arrive while a check is running."""
    handlers = [getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()]
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(ending.__traceback__))


def _checked(problem: object) -> Problem:
    """Otherwise the slip would show only as the report is written, and cost the whole report."""
    if not isinstance(problem, Problem):
        raise TypeError(f"a check returns a Problem or None, not {type(problem).__name__}")
    for name in ("message", "cause", "fix", "evidence"):
        if not isinstance(value := getattr(problem, name), str):
            raise TypeError(f"a Problem's {name} is a string, not {type(value).__name__}")
    problem = replace(problem, excerpts=tuple(problem.excerpts), edits=tuple(problem.edits))
    if not all(isinstance(excerpt, Excerpt) for excerpt in problem.excerpts):
        raise TypeError("a Problem's excerpts are a list such as [row_excerpt(rows, index)]")
    if not all(isinstance(edit, Edit) for edit in problem.edits):
        raise TypeError("a Problem's edits are a list such as [Edit('max_length', 512)]")
    json.dumps([edit.value for edit in problem.edits])  # raises for a NumPy number, say
    if np.asarray(problem.rows).dtype == bool:
        raise TypeError("a Problem's rows are row numbers, such as rows.numbers[mask], and not a mask")
    return problem


@cache
def import_from_each_subject(part: str) -> None:
    """Import the "rules" or the "watch" of each subject that has them, since shared code may name none."""
    for subject in _modules_in("trainguard.checks"):
        if importlib.util.find_spec(f"{subject}.{part}"):
            import_all(f"{subject}.{part}")


def import_all(name: str) -> None:
    """Import a module, or a package with all of its modules."""
    for module in _modules_in(name):
        importlib.import_module(module)


def _modules_in(package: str) -> list[str]:
    folders = getattr(importlib.import_module(package), "__path__", [])
    return [f"{package}.{module.name}" for module in pkgutil.iter_modules(folders)]
