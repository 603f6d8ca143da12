"""Call the watchers of a run phase by phase, and list what they could not see."""

import time
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from typing import NoReturn

from trainguard.core.hits import Hit
from trainguard.runtime.run import MicroBatch, Run
from trainguard.runtime.watcher import Phase, Watcher, all_watchers
from trainguard.runtime.wraps import Wraps
from trainguard.scan.confirmation import is_read_as_in_training
from trainguard.scan.setup import read_setup
from trainguard.scan.splits import TRAIN

LIVE_PHASES = tuple(phase for phase in Phase if phase not in (Phase.SETUP, Phase.REHEARSAL))
_BYPASSED = "the training loop does not call the methods that the guard watches"
_ROWS_OF_EACH_HIT = 2


def set_up(run: Run) -> list[Hit]:
    """All that can be known before step 1. The ranks of the judge share the scan, so each of them must call this."""
    started = time.perf_counter()
    with run.judge.safely("reading-the-model"):
        run.setup = read_setup(run.trainer)
    watch = Watch(run, [Phase.SETUP], lambda cls: not (run.is_own_loop and cls.reads_weights))
    hits = watch.look(Phase.SETUP)
    with run.judge.safely("confirming-the-scan"):
        hits = confirmed(run, hits)
    watch.note_gaps()
    if run.is_live and run.setup.model.custom_loss:
        run.scanned = run.setup_facts
    run.setup_facts = []
    run.doubts = [hit for hit in hits if not hit.split]
    run.judge.ledger.overview.lines["time"] = f"checked in {time.perf_counter() - started:.2f} s before step 1"
    return hits


class Watch:
    """The watchers of some phases that apply to one run."""

    def __init__(
        self, run: Run, phases: Collection[Phase], is_wanted: Callable[[type[Watcher]], bool] = lambda _: True
    ) -> None:
        self._run = run
        self.watchers: list[Watcher] = []
        self._phases_seen: set[Phase] = set()
        for cls in filter(is_wanted, all_watchers()):
            with run.judge.safely(cls.__name__):
                is_for_this_run = cls.phase in phases and (cls.in_own_loop if run.is_own_loop else cls.in_trainer)
                if is_for_this_run and (watcher := cls(run)).applies():
                    self.watchers.append(watcher)
        looking = [watcher for watcher in self.watchers if type(watcher).look is not Watcher.look]
        self._looking = {phase: [watcher for watcher in looking if watcher.phase is phase] for phase in Phase}
        self._hooking = [watcher for watcher in self.watchers if type(watcher).watch_pass is not Watcher.watch_pass]

    def attach(self, wraps: Wraps) -> None:
        for watcher in self.watchers:
            with self._run.judge.safely(type(watcher).__name__):
                watcher.attach(wraps)

    def watch_pass(self, batch: MicroBatch, hooks: ExitStack) -> None:
        for watcher in self._hooking:
            try:
                watcher.watch_pass(batch, hooks)
            except Exception as error:
                watcher.examine(partial(_raise, error))

    def look(self, phase: Phase) -> list[Hit]:
        self._phases_seen.add(phase)
        hits = []
        for watcher in self._looking[phase]:
            hits += watcher.examine(watcher.look)
            if watcher.is_done:
                self._retire(watcher)
        return hits

    def _retire(self, watcher: Watcher) -> None:
        self._looking[watcher.phase] = [other for other in self._looking[watcher.phase] if other is not watcher]
        self._hooking = [other for other in self._hooking if other is not watcher]

    def suspects(self, batch: MicroBatch, crash: Exception) -> list[Hit]:
        return [hit for watcher in self.watchers for hit in watcher.examine(partial(watcher.suspects, batch, crash))]

    def finish(self) -> list[Hit]:
        hits = [hit for watcher in self.watchers for hit in watcher.examine(watcher.finish)]
        hits += self.look(Phase.END)
        self.note_gaps()
        return hits

    def note_gaps(self, if_never_called: str = _BYPASSED) -> None:
        """List as skipped the checks of all facts that were promised and not given."""
        for watcher in self.watchers:
            if watcher.phase in self._phases_seen:
                self._run.judge.ledger.run([watcher.gap(watcher.why_missing)])
            elif watcher.phase.is_in_every_run:
                self._run.judge.ledger.run([watcher.gap(if_never_called)])


def _raise(error: Exception) -> NoReturn:
    raise error


def confirmed(run: Run, hits: list[Hit]) -> list[Hit]:
    """The hits of the set-up, without those of a split that reads otherwise. Its batches are judged as they come."""
    judge = run.judge
    while run.confined:
        name, (split, source) = run.confined.popitem()
        about_it = [hit for hit in hits if hit.split == name]
        loud = [hit for hit in judge.ledger.root_causes(about_it) if hit.finding.severity.weight]
        rows = [row for hit in loud for row in hit.finding.rows[:_ROWS_OF_EACH_HIT]]
        stops = run.is_live and any(judge.options.stops_at(hit.finding) for hit in loud)
        if loud and not is_read_as_in_training(split, source, rows, judge.options.scan_seconds, stops=stops):
            reason = f"{name} gives other rows when it is read early, in a confined process"
            judge.ledger.withdraw(split.origin, about_it, reason)
            hits = [hit for hit in hits if hit.split != name]
            run.setup_facts = [facts for facts in run.setup_facts if facts.origin.split != name]
            if name == TRAIN:
                run.unscanned_because = reason
    return hits
