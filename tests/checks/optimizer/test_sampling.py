"""Which steps the weights are read on, and which of them count."""

import gc
import weakref

import pytest
import torch
import transformers as hf

from tests import kit
from trainguard import Problem, TrainGuard, check
from trainguard.checks.optimizer import read
from trainguard.checks.optimizer.watch import is_watched
from trainguard.core.facts.training import StepFacts


def test_watched_steps_thin_out_and_never_end():
    in_doubt, when_well = (
        [step for step in range(1, 100_000) if is_watched(step, in_doubt=doubt)] for doubt in (True, False)
    )
    assert in_doubt[:23] == [*range(1, 20), 24, 25, 26, 27] and when_well[:10] == [1, 2, 3, 4, 8, 9, 16, 17, 24, 25]
    assert set(when_well) < set(in_doubt) and len(in_doubt) < 1000 and when_well[-1] > 99_000


def sampled_steps(monkeypatch, trainer):
    steps, to_host = [], read.to_host

    def counting(values):
        steps.append(trainer.state.global_step + 1)
        return to_host(values)

    monkeypatch.setattr(read, "to_host", counting)
    trainer.train()
    return steps


def test_weights_that_are_seen_to_move_are_sampled_less(monkeypatch):
    assert sampled_steps(monkeypatch, kit.trainer(TrainGuard(), max_steps=20)) == [1, 2, 3, 4, 8, 9, 16, 17]


def test_weights_are_sampled_on_until_the_warm_up_is_over(monkeypatch):
    trainer = kit.trainer(TrainGuard(), max_steps=20, warmup_steps=10)
    assert sampled_steps(monkeypatch, trainer) == [*range(1, 13), 16, 17]


def test_a_weight_that_is_unfrozen_between_samples_is_followed_at_once(monkeypatch):
    class Unfreezes(hf.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            model.lm_head.requires_grad_(state.global_step >= 10)

    trainer = kit.trainer(guard := TrainGuard(), max_steps=14)
    trainer.model.lm_head.requires_grad_(False)
    trainer.add_callback(Unfreezes())
    assert sampled_steps(monkeypatch, trainer) == [1, 2, 3, 4, 8, 9, 11, 12, 13, 14]
    assert kit.codes(guard.report.findings) == ["weights-not-updated"]


def test_a_module_that_is_dropped_in_mid_run_is_freed():
    trainer, is_freed = kit.trainer(TrainGuard(), max_steps=6), []
    trainer.model.teacher = torch.nn.Linear(2, 2).requires_grad_(False)
    weight = weakref.ref(trainer.model.teacher.weight)

    class Drops(hf.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            if state.global_step == 3:
                del model.teacher
                gc.collect()
                is_freed.append(weight() is None)

    trainer.add_callback(Drops())
    trainer.train()
    assert is_freed == [True]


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
