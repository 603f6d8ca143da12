"""Go, skip or stop: the decision counts every hit, and a skipped step leaves no trace."""

import contextlib

import pytest
import torch
import transformers as hf
from peft import get_peft_model

from tests import kit
from tests.checks.optimizer.test_schedule import gradient_made, scaled
from trainguard import TrainGuard, TrainGuardError, guard_generation

TOK = kit.tokenizer()
STEADY = {"lr_scheduler_type": "constant", "per_device_train_batch_size": 1}


def test_a_fault_that_was_caught_once_stops_again():
    model = kit.llama(TOK)
    with guard_generation(model) as check:
        for _ in range(2):
            with pytest.raises(TrainGuardError, match="prompt-id-out-of-range"):
                model.generate(torch.tensor([[9999]]))
    assert len(check.report.findings) == 1


def test_a_callback_that_swallows_a_stop_does_not_disarm_the_guard():
    stops = []

    class Sampler(hf.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            try:
                model.generate(torch.tensor([[9999]]))
            except TrainGuardError:
                stops.append(state.global_step)

    trainer = kit.trainer(TrainGuard(save_on_stop=False))
    trainer.add_callback(Sampler())
    trainer.train()
    assert stops == [1, 2]


def with_bad_ids(count, bad):
    rows = kit.chat_rows(TOK, count)
    for index in bad:
        rows[index]["input_ids"][1] = 9999
    return rows


def state_of(trainer):
    return [kit.weights(trainer.model), *trainer.optimizer.state.values()]


@pytest.mark.parametrize("setup", ["plain", "accumulation", "adapter", "loss scaler"])
def test_a_run_that_skips_three_bad_batches_equals_one_without_them(setup):
    size = 2 if setup == "accumulation" else 1
    bad_steps, rows = (0, 2, 3), with_bad_ids(6 * size, [size - 1, 2 * size, 3 * size])

    def train(guard, rows):
        model = get_peft_model(kit.llama(TOK), kit.lora()) if setup == "adapter" else None
        settings = {"max_steps": len(rows) // size, "gradient_accumulation_steps": size, **STEADY}
        trainer = kit.trainer(guard, kit.stream(rows), model=model, **settings)
        (scaled(trainer, 4.0) if setup == "loss scaler" else trainer).train()
        return trainer

    guard = TrainGuard(skip_steps=3)
    skipping = train(guard, rows)
    clean = train(None, [row for index, row in enumerate(rows) if index // size not in bad_steps])
    assert skipping.state.global_step == 6 and all(map(kit.same_weights, state_of(skipping), state_of(clean)))
    assert guard.report.ok and kit.codes(guard.report.findings) == ["token-id-out-of-range"]
    assert "steps skipped: 1, 3, 4" in guard.report.summary


@pytest.mark.parametrize("cls", [kit.nan_at(2), gradient_made(torch.inf, {2})], ids=["loss", "gradient"])
def test_a_step_that_is_not_finite_is_skipped(cls, capsys):
    rows = kit.chat_rows(TOK, 3)
    skipping = kit.trainer(TrainGuard(skip_steps=1), kit.stream(rows), cls=cls, max_steps=3, **STEADY)
    clean = kit.trainer(None, kit.stream(rows[::2]), max_steps=2, **STEADY)
    skipping.train(), clean.train()
    assert all(map(kit.same_weights, state_of(skipping), state_of(clean)))
    assert "step 2, before the optimizer step, skipped (1 of skip_steps=1)" in capsys.readouterr().err


def test_a_loss_scaler_goes_on_after_a_skipped_loss():
    cls = kit.loss_changed(lambda loss, step: loss * torch.nan if step in (2, 3, 4) else loss)
    trainer = scaled(kit.trainer(TrainGuard(skip_steps=1), cls=cls, max_steps=6), 4.0)
    assert trainer.train().global_step == 6 and all(one.isfinite().all() for one in trainer.model.parameters())


def test_running_statistics_forget_a_skipped_step():
    def train(guard, rows):
        torch.manual_seed(0)
        config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
        model, args = hf.ResNetForImageClassification(config), kit.arguments(max_steps=len(rows), **STEADY)
        hf.Trainer(model, args, train_dataset=kit.OneShot(rows), callbacks=guard).train()
        return kit.weights(model)

    rows = [{"pixel_values": torch.rand(3, 16, 16), "labels": index % 2} for index in range(3)]
    rows[1]["pixel_values"][0, 0, 0] = torch.nan
    assert kit.same_weights(train([TrainGuard(skip_steps=1)], rows), train([], rows[::2]))


@pytest.mark.parametrize(("budget", "stops"), [(0, True), (1, True), (2, False)])
def test_the_step_past_the_budget_stops_the_run(budget, stops, capsys):
    trainer = kit.trainer(TrainGuard(skip_steps=budget), kit.stream(with_bad_ids(6, [1, 4])), max_steps=6, **STEADY)
    with pytest.raises(TrainGuardError, match="token-id-out-of-range") if stops else contextlib.nullcontext():
        trainer.train()
    assert trainer.state.global_step == (1, 4, 6)[budget]
    assert ("2 of skip_steps=2" in capsys.readouterr().err) != stops


def test_a_fault_of_the_whole_run_is_not_skipped():
    with pytest.raises(TrainGuardError, match="learning-rate-zero"):
        kit.trainer(TrainGuard(skip_steps=9), learning_rate=0.0).train()


def test_a_skip_of_the_last_step_lets_the_run_finish():
    guard = TrainGuard(skip_steps=1)
    assert kit.trainer(guard, cls=kit.nan_at(3), max_steps=3).train().global_step == 3
    assert guard.report.ok and kit.codes(guard.report.warnings) == ["non-finite-loss"]


def test_steps_are_skipped_where_nothing_may_stop_the_run():
    cls = kit.loss_changed(lambda loss, step: loss * torch.nan if step in (2, 4) else loss)
    trainer = kit.trainer(TrainGuard(skip_steps=2, fail_on="never"), cls=cls, max_steps=5)
    assert trainer.train().global_step == 5 and all(one.isfinite().all() for one in trainer.model.parameters())


@kit.needs("mid")
def test_a_callback_that_reads_gradients_is_not_called_without_any():
    norms = []

    class Norms(hf.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            norms.append(torch.stack([one.grad.norm() for one in model.parameters()]).norm())

    trainer = kit.trainer(TrainGuard(skip_steps=1), kit.stream(with_bad_ids(3, [1])), max_steps=3, **STEADY)
    trainer.add_callback(Norms())
    assert trainer.train().global_step == 3 and len(norms) == 2


@pytest.mark.filterwarnings("error:Detected call of:UserWarning")
def test_a_skip_of_the_first_step_draws_no_warning_from_the_scheduler():
    assert kit.trainer(TrainGuard(skip_steps=1), cls=kit.nan_at(1)).train().global_step == 2
