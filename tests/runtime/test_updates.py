"""Which steps the weights are read on, and which of them count."""

import pytest

from tests import kit
from trainguard import Problem, TrainGuard, check
from trainguard.adapters.trainer import weight_sample
from trainguard.facts.training import StepFacts
from trainguard.runtime.watchers.updates import is_watched


def test_watched_steps_thin_out_and_never_end():
    watched = [step for step in range(1, 100_000) if is_watched(step)]
    assert watched[:23] == [*range(1, 20), 24, 25, 26, 27]
    assert len(watched) < 1000 and watched[-1] > 99_000


def test_a_watched_step_takes_one_transfer_and_the_others_none(monkeypatch):
    trainer, steps, to_host = kit.trainer(TrainGuard(), max_steps=25), [], weight_sample.to_host

    def counting(values):
        steps.append(trainer.state.global_step + 1)
        return to_host(values)

    monkeypatch.setattr(weight_sample, "to_host", counting)
    trainer.train()
    assert steps == [*range(1, 20), 24, 25]


@pytest.mark.usefixtures("own_checks")
def test_skipped_steps_are_not_taken_for_lost_updates():
    @check("unwanted-step", "error", spoils_step=True)
    def unwanted_step(step: StepFacts):
        return Problem("unwanted") if step.number <= 5 else None

    guard = TrainGuard(skip_steps=5)
    kit.trainer(guard, max_steps=8).train()
    assert kit.codes(guard.report.findings) == ["unwanted-step"] and "updates-vanish" in guard.report.passed


def test_a_run_of_one_step_says_that_it_measured_nothing():
    guard = TrainGuard()
    kit.trainer(guard, max_steps=1).train()
    assert {"updates-vanish", "weights-not-updated"} <= {entry.code for entry in guard.report.skipped}
