"""Find out when each kind of facts is given, from what the watchers promise and from what real runs do.

The result is trainguard/cli/moments_seen.py, so that `trainguard explain` can tell it without loading torch.
"""

import importlib
import inspect
import math
import os
import sys
import tempfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from unittest import mock

from tests import kit
from tests.checks.scenarios import all_scenarios
from trainguard import TrainGuardError, audit_batch, audit_data, mask_responses, masked_mean
from trainguard.cli import moments_seen
from trainguard.cli.moments import MOMENTS
from trainguard.core.ledger import Ledger
from trainguard.core.registry import all_checks
from trainguard.runtime.watcher import Watcher, all_watchers

TABLE = Path(moments_seen.__file__)
HOW_TO_UPDATE = "run: tests/run -m slow --update-snapshots tests/test_docs.py"

# These watchers look from inside their own wraps, or only at some runs, so their phase does not say it.
_OF_WATCHERS = {
    "EvalBatches": "eval_batch",
    "FirstRows": "first_rows",
    "FirstTextRows": "first_rows",
    "Generation": "generate",
}
# A call from this code has this moment, even if a watcher makes it.
_AROUND_WATCHERS = {
    "runtime.generation.": "generate",
    "runtime.watch.finish": "end",
    "runtime.watch.suspects": "crash",
    "runtime.watchers.finite_weights._before_save": "save",
}
# The callers that are no watchers. The innermost one counts.
_OF_CALLERS = {
    "audits.batch.": "audit_batch",
    "audits.cleaning.": "check",
    "audits.data_files.": "check",
    "audits.saved_run.": "doctor",
    "audits.token_files.": "tokens",
    "invariants.arithmetic.masked_mean": "masked_mean",
    "invariants.masking.mask_responses": "mask_responses",
    "runtime.constructors.": "constructor",
    "runtime.loader_crashes.": "crash",
    "runtime.loop.": "crash",
    "runtime.rehearsal.": "rehearsal",
    "trainers.mixin.compute_loss": "compute_loss",
    "trainers.": "constructor",
}
_COMPUTATIONS = {"mask_responses", "masked_mean"}


def _of_watcher(cls):
    return _OF_WATCHERS.get(cls.__name__, cls.phase.name.lower())


def _first_match(places, moments):
    return next((moment for place in places for start, moment in moments.items() if place.startswith(start)), None)


def _callers():
    """The functions of trainguard that are running, the innermost first, and the innermost watcher."""
    places, watcher, frame = [], None, inspect.currentframe()
    while frame := frame.f_back:
        package, _, module = frame.f_globals.get("__name__", "").partition(".")
        if package == "trainguard":
            places.append(f"{module}.{frame.f_code.co_name}")
            if watcher is None and isinstance(frame.f_locals.get("self"), Watcher):
                watcher = frame.f_locals["self"]
    return places, watcher


class Observer:
    def __init__(self):
        self.given = defaultdict(set)
        # For each check, the moments at which it found something.
        self.found = defaultdict(set)
        self.unknown_callers = set()
        self._run = None

    def watch(self, play):
        """Note the moment of every check that `play` runs, and what the watchers of its run promise."""
        run_one, self._run = Ledger._run_one, None

        def noting(ledger, check, facts):
            hit = run_one(ledger, check, facts)
            for moment in self._moments_of_call(check.reads):
                self.given[check.reads].add(moment)
                if hit is not None:
                    self.found[check.code].add(moment)
            return hit

        os.chdir(tempfile.mkdtemp(dir=os.getcwd()))
        with mock.patch.object(Ledger, "_run_one", noting):
            play()
            if self._run is not None:
                self._note_promises(self._run)
                _audit_a_batch_of(self._run)
        os.chdir("..")

    def _moments_of_call(self, kind):
        places, watcher = _callers()
        if watcher is None:
            if (moment := _first_match(places, _AROUND_WATCHERS) or _first_match(places, _OF_CALLERS)) is None:
                self.unknown_callers.add(tuple(places))
                return []
            return [moment]
        if not watcher.gives:
            return []  # it only has the facts of another watcher judged again
        self._run = watcher.run
        moment = _OF_WATCHERS.get(type(watcher).__name__) or _first_match(places, _AROUND_WATCHERS)
        moment = moment or _of_watcher(type(watcher))
        if moment == "batch" and kind not in watcher.gives:
            # Only some batches hold such facts, so no watcher promises them. These three read batches alike.
            return ["batch", "eval_batch", "first_rows"]
        return [moment]

    def _note_promises(self, run):
        """Also of the watchers that a stop has kept from looking. What some promise depends on the run."""
        for cls in all_watchers():
            gives = getattr(cls, "gives", ())
            with suppress(Exception):  # one that cannot be built for this run promises no more than its class
                gives = cls(run).gives
            for kind in gives:
                self.given[kind].add(_of_watcher(cls))

    def left_out(self, check):
        """A checked computation gives a kind of facts for the sake of one check, which may have no other use."""
        given, found = self.given[check.reads], self.found[check.code]
        return given - found if found and found <= _COMPUTATIONS else (given & _COMPUTATIONS) - found

    def note_what_needs_two_ranks(self):
        """No run here gives those facts, so their moment is that of the module of the runtime that names them."""
        for kind in {check.reads for check in all_checks().values()} - set(self.given):
            for name, module in list(sys.modules.items()):
                if name.startswith("trainguard.runtime.") and vars(module).get(kind.__name__) is kind:
                    watchers = {_of_watcher(cls) for cls in all_watchers() if cls.__module__ == name}
                    self.given[kind] |= watchers or {_first_match([f"{name.partition('.')[2]}."], _OF_CALLERS)}


def _audit_a_batch_of(run):
    # Many of these runs are built so that their loader crashes.
    with suppress(Exception):
        batch = next(iter(run.trainer.get_train_dataloader()))
        audit_batch(batch, run.trainer.model, run.trainer.processing_class)


def _check_each_task():
    classes = [{"text": question, "label": index % 2} for index, (question, _, _) in enumerate(kit.facts())]
    data = {"sft": kit.chats(), "kto": kit.kto_rows(), "dpo": kit.pairs(), "reward": kit.pairs()}
    for task, rows in {**data, "classification": classes}.items():
        audit_data(rows, kit.tokenizer(), task=task, max_length=32, eval_data=rows)


def _call_the_computations():
    with suppress(TrainGuardError):
        masked_mean([math.nan], [1])
    with suppress(TrainGuardError):
        mask_responses(kit.table(kit.chat_rows(kit.tokenizer())), kit.tokenizer(), response_marker="in no row")


def observe():
    observer = Observer()
    for scenario in all_scenarios():
        if scenario.severity is not None:
            observer.watch(scenario.play)
    observer.watch(_check_each_task)
    observer.watch(_call_the_computations)
    observer.note_what_needs_two_ranks()
    assert not observer.unknown_callers, "give this caller its moment in _OF_CALLERS"
    return observer


def _entries(moments_by_name):
    order = list(MOMENTS)
    return "".join(
        f'    "{name}": "{" ".join(sorted(moments, key=order.index))}",\n'
        for name, moments in sorted(moments_by_name.items())
        if moments
    )


def table_text(observer):
    given = {kind.__name__: moments for kind, moments in observer.given.items()}
    left_out = {code: observer.left_out(check) for code, check in all_checks().items()}
    return (
        '"""Measured on real runs. `tests/run -m slow --update-snapshots tests/test_docs.py` writes this file."""\n\n'
        "# The moments at which each kind of facts is given.\n"
        f"FACTS_GIVEN = {{\n{_entries(given)}}}\n\n"
        "# The moments at which a check gets its facts, and they are not meant for it.\n"
        f"NOT_APPLICABLE = {{\n{_entries(left_out)}}}\n"
    )


def store(text):
    """The reference is written after this, from the module that is loaded."""
    TABLE.write_text(text, encoding="utf-8")
    importlib.reload(moments_seen)
