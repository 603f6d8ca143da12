"""A new thing to watch is one class, and what it could not see is listed by itself."""

import os
from dataclasses import dataclass

import pytest
import transformers as hf

from tests import kit
from tests.checks.scenarios import all_scenarios
from trainguard import Problem, TrainGuard, TrainGuardError, check
from trainguard.core.facts.base import Facts
from trainguard.runtime import watch
from trainguard.runtime.run import CannotLook
from trainguard.runtime.watcher import Phase, Watcher

pytestmark = pytest.mark.slow

SETTINGS = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}


@dataclass(frozen=True, kw_only=True, eq=False)
class ClockFacts(Facts):
    step: int


@pytest.fixture
def add_watcher(monkeypatch, own_checks):
    @check("too-late", "error")
    def too_late(clock: ClockFacts):
        return Problem("too late") if clock.step > 99 else None

    def add(phase, look):
        clock = type("Clock", (Watcher,), {"phase": phase, "gives": (ClockFacts,), "look": look})
        watchers = [*watch.all_watchers(), clock]
        monkeypatch.setattr(watch, "all_watchers", lambda: watchers)

    return add


def build(guard, **settings):
    return kit.trainer(guard, held_out=kit.chat_rows(kit.tokenizer(), 4, seed=1), **{**SETTINGS, **settings})


@kit.needs("mid")
@pytest.mark.parametrize(
    ("phase", "steps_done"),
    [
        (Phase.SETUP, [2]),
        (Phase.RESUME, [2]),
        (Phase.BATCH, [2, 2, 3, 3]),
        (Phase.STEP, [2, 3]),
        (Phase.EVALUATION, [4]),
        (Phase.SAVE, [4]),
        (Phase.EPOCH, [4]),
        (Phase.END, [4]),
    ],
)
def test_a_watcher_is_called_in_its_phase_and_can_stop_the_run(add_watcher, phase, steps_done):
    seen, late = [], [0]

    def look(self):
        seen.append(self.run.step - 1)
        yield ClockFacts(step=self.run.step + late[0])

    build(None, gradient_accumulation_steps=2).train()
    add_watcher(phase, look)
    guard = TrainGuard()
    build(guard, gradient_accumulation_steps=2).train(resume_from_checkpoint="out/checkpoint-2")
    assert seen == steps_done and "too-late" in guard.report.passed
    late[0] = 100
    with pytest.raises(TrainGuardError, match="too-late"):
        build(guard).train(resume_from_checkpoint="out/checkpoint-2")


def cannot_look(self):
    raise CannotLook("there is no clock")


@pytest.mark.parametrize(
    ("look", "reason", "crashed"),
    [
        (lambda self: [], "could not read this", False),
        (cannot_look, "no clock", False),
        (lambda self: 1 / 0, "Zero", True),
    ],
    ids=["gives nothing", "says why not", "crashes"],
)
@pytest.mark.parametrize("phase", [Phase.SETUP, Phase.STEP, Phase.SAVE])
def test_facts_that_are_promised_and_not_given_are_listed_as_skipped(add_watcher, phase, look, reason, crashed):
    add_watcher(phase, look)
    guard = TrainGuard()
    assert build(guard).train().global_step == 4
    (entry,) = [one for one in guard.report.skipped if "too few" not in one.reason]
    assert (entry.code, entry.crashed) == ("too-late", crashed) and reason in entry.reason


def test_a_phase_that_this_run_does_not_have_leaves_no_gap(add_watcher):
    add_watcher(Phase.RESUME, cannot_look)
    guard = TrainGuard()
    build(guard).train()
    assert "too-late" not in [*guard.report.passed, *(entry.code for entry in guard.report.skipped)]


@kit.needs("new")
@pytest.mark.newest_only
@pytest.mark.parametrize("scenario", all_scenarios()[::12], ids=lambda one: one.path)
def test_only_the_stated_order_of_the_watchers_matters(scenario, monkeypatch):
    def outcome(folder):
        os.mkdir(folder)
        with monkeypatch.context() as patches:
            patches.chdir(folder)
            report, _ = scenario.play()
        return {one.code for one in report.findings}, report.passed, {one.code for one in report.skipped}

    usual = outcome("usual")
    backwards = watch.all_watchers()[::-1]
    watchers = sorted(backwards, key=lambda cls: cls.order)
    monkeypatch.setattr(watch, "all_watchers", lambda: watchers)
    assert outcome("reversed") == usual


def test_an_evaluation_reads_no_log_entry_that_an_earlier_one_has_read():
    read_at = set()

    class Entry(dict):
        def __iter__(self):
            read_at.add(built.state.global_step)
            return super().__iter__()

    class LogsEarly(hf.TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            state.log_history.append(Entry(loss=1.0, step=0))

    held_out = kit.chat_rows(kit.tokenizer(), 2, seed=1)
    built = kit.trainer(TrainGuard(), held_out=held_out, eval_strategy="steps", eval_steps=1, max_steps=5)
    built.add_callback(LogsEarly())
    built.train()
    # The whole log is read once more at the end, to choose the checkpoint to keep.
    assert read_at == {1, built.state.max_steps}
