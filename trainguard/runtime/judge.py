"""Turn facts into a decision: go on, warn, or stop."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from trainguard.facts.base import Facts
from trainguard.findings import Finding, Report, Severity, TrainGuardError
from trainguard.ledger.account import Hit, Ledger
from trainguard.render import terminal, text
from trainguard.runtime.ranks import Ranks


@dataclass(frozen=True)
class Options:
    fail_on: str = "error"
    ignore: frozenset[str] = frozenset()
    quiet: bool = False
    excerpts: bool = True
    save_on_stop: bool = True
    scan_seconds: float = 30.0

    def stops_at(self, finding: Finding) -> bool:
        return self.fail_on != "never" and finding.severity.weight >= Severity(self.fail_on).weight


class Judge:
    def __init__(self, options: Options, prints: bool = True) -> None:
        self.options, self.ranks, self.prints = options, Ranks(), prints
        self.ledger = Ledger(options.ignore)
        # Replaced by a run in progress, to save its state before the error is raised.
        self.before_stop: Callable[[TrainGuardError, bool], TrainGuardError] = lambda error, agreed: error
        # Hits from places where the ranks cannot vote, which wait for the next vote.
        self._waiting: list[Hit] = []

    @property
    def report(self) -> Report:
        report = self.ledger.report()
        return report if self.options.excerpts else report.without_excerpts()

    @contextmanager
    def safely(self, part: str) -> Iterator[None]:
        """A crash in the guard's own work is recorded, and training goes on."""
        try:
            yield
        except TrainGuardError:
            raise
        except Exception as error:
            self.ledger.note_crash(part, error)

    def look(self, part: str, read: Callable[[], Iterable[Facts]]) -> list[Hit]:
        with self.safely(part):
            return self.ledger.run(read())
        return []

    def decide(self, hits: Sequence[Hit], cause: BaseException | None = None) -> None:
        """Vote, then warn or raise. Every rank must call this at the same point."""
        hits, self._waiting = [*self._waiting, *hits], []
        self._act(self.ledger.record(self.ranks.pool([hit for hit in hits if self.ledger.is_new(hit)])), True, cause)

    def decide_alone(self, hits: Sequence[Hit], can_wait: bool) -> None:
        """For places that not every rank reaches. What must not go further stops this rank at once."""
        if self.ranks.size == 1:
            self._act(self.ledger.record(hits), True)
        elif can_wait or not any(self.options.stops_at(hit.finding) for hit in hits):
            self._waiting += [hit for hit in hits if not any(known.covers(hit) for known in self._waiting)]
        else:
            self._act(self.ledger.record([self.ranks.located(hit, [self.ranks.rank]) for hit in hits]), False)

    def explain(self, error: BaseException, hits: Sequence[Hit]) -> None:
        """Raise TrainGuardError from a crash that the hits account for. Otherwise return, and let the crash pass."""
        if not is_out_of_memory(error):
            located = [self.ranks.located(hit, [self.ranks.rank]) for hit in hits]
            self._act(self.ledger.explain(error, located), self.ranks.size == 1, error)

    def say(self, lines: Sequence[text.Line]) -> None:
        if self.prints and lines:
            # A closed or full log must not end the run.
            with suppress(OSError, ValueError):
                terminal.write(lines, sys.stderr)

    def say_findings(self, findings: Iterable[Finding]) -> None:
        loud = (finding for finding in findings if finding.severity is not Severity.INFO)
        self.say([line for finding in loud for line in ([], *text.finding_lines(finding))])

    def _act(self, new: Sequence[Finding], agreed: bool, cause: BaseException | None = None) -> None:
        if not new:
            return
        new = [finding if self.options.excerpts else replace(finding, excerpts=()) for finding in new]
        if not (fatal := [finding for finding in new if self.options.stops_at(finding)]):
            self.say_findings(new)
            return
        fatal.sort(key=lambda finding: -finding.severity.weight)
        raise self.before_stop(TrainGuardError(fatal, self.report), agreed) from cause


def is_out_of_memory(error: BaseException) -> bool:
    text = f"{type(error).__name__} {error}"
    return any(sign in text for sign in ("MemoryError", "out of memory", "can't allocate memory"))
