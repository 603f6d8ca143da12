"""A crash loses no training."""

import errno
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file

from tests import kit
from tests.checks.optimizer.test_schedule import scaled
from tests.runtime.test_no_harm import STANDING, wraps_on
from trainguard import Report, TrainGuard, TrainGuardError

pytestmark = pytest.mark.slow

TOK = kit.tokenizer()
SETTINGS = {"save_strategy": "steps", "save_steps": 50, "max_steps": 5, "eval_strategy": "steps", "eval_steps": 3}


def build(guard, metrics=lambda given: {}, model=None, **settings):
    settings = {"held_out": kit.chat_rows(TOK, 4, 1), "extra": {"compute_metrics": metrics}, **SETTINGS, **settings}
    return kit.trainer(guard, model=model or kit.gpt2(TOK), **settings)


def raising(error):
    def crash(*args, **kwargs):
        raise error

    return crash


def crash_of(trainer, kind=Exception):
    with pytest.raises(kind) as caught:
        trainer.train()
    return caught.value


def with_lora():
    return get_peft_model(kit.llama(TOK), kit.lora(lora_dropout=0.5))


SETUPS = {
    "plain": build,
    "accumulation": lambda *args, **settings: build(*args, gradient_accumulation_steps=2, **settings),
    "fp16 scaling": lambda *args, **settings: scaled(build(*args, **settings)),
    "peft": lambda *args, **settings: build(*args, model=with_lora(), **settings),
}


@kit.needs("mid")
@pytest.mark.parametrize("setup", SETUPS)
def test_resuming_from_the_rescue_equals_an_uninterrupted_run(setup, capsys):
    make, error = SETUPS[setup], LookupError("mine")
    whole = make(None, output_dir="whole")
    whole.train()
    assert crash_of(make(TrainGuard(), raising(error))) is error and error.__cause__ is None
    assert "resume_from_checkpoint='out/checkpoint-3'" in capsys.readouterr().err
    assert Path("out/checkpoint-3/scaler.pt").exists() == (setup == "fp16 scaling")
    resumed = make(TrainGuard())
    resumed.train(resume_from_checkpoint="out/checkpoint-3")
    assert kit.same_weights(kit.weights(whole.model), kit.weights(resumed.model))


@pytest.mark.parametrize("added_later", [False, True])
@pytest.mark.parametrize("error", [KeyError("eval_x"), torch.OutOfMemoryError("CUDA out of memory.")], ids=repr)
def test_the_very_exception_passes_and_no_wrap_is_left(error, added_later):
    trainer = build(None if added_later else TrainGuard(), raising(error))
    if added_later:
        trainer.add_callback(TrainGuard())
    assert crash_of(trainer) is error and not hasattr(error, "__notes__")
    assert Path("out/checkpoint-3/trainer_state.json").exists()
    assert wraps_on(trainer) == ([] if added_later else STANDING)


@pytest.mark.parametrize("added_later", [False, True])
def test_an_explained_crash_names_the_checkpoint_and_keeps_its_cause(added_later):
    trainer = build(None if added_later else TrainGuard(), lambda given: TOK.batch_decode(given.label_ids))
    if added_later:
        trainer.add_callback(TrainGuard())
    error = crash_of(trainer, TrainGuardError)
    assert kit.codes(error.findings) == ["metric-decodes-non-tokens"] and isinstance(error.__cause__, OverflowError)
    assert error.checkpoint == "out/checkpoint-3" and error.checkpoint in str(error)
    assert Report.load("out/_trainguard/trainguard-stop-3/report.json").errors


def test_padding_in_the_labels_is_not_blamed_for_another_crash():
    error = OverflowError("out of range integral type conversion attempted")
    assert crash_of(build(TrainGuard(), raising(error))) is error


def test_the_metric_that_cannot_be_stored_is_left_out_of_the_checkpoint():
    error = crash_of(build(TrainGuard(), lambda given: {"each": np.ones(2), "all": 1.0}), TrainGuardError)
    logged = hf.TrainerState.load_from_json(f"{error.checkpoint}/trainer_state.json").log_history[-1]
    assert "eval_all" in logged and "eval_each" not in logged


def test_the_weights_alone_are_written_where_saving_itself_is_broken(capsys):
    error = OSError("mine")
    trainer = build(TrainGuard(), save_steps=2)
    trainer.model.save_pretrained = raising(error)
    assert crash_of(trainer) is error
    folder, said = "out/_trainguard/trainguard-stop-2/weights-2", capsys.readouterr().err
    assert folder in said and "out/checkpoint-2 incomplete" in said
    assert kit.same_weights(kit.weights(hf.GPT2LMHeadModel.from_pretrained(folder)), kit.weights(trainer.model))


def test_an_adapter_alone_can_be_loaded_again():
    trainer = build(TrainGuard(), model=with_lora(), save_steps=2)
    trainer.model.save_pretrained = raising(OSError("mine"))
    crash_of(trainer, OSError)
    loaded = PeftModel.from_pretrained(kit.llama(TOK), "out/_trainguard/trainguard-stop-2/weights-2")
    assert kit.same_weights(kit.weights(loaded), kit.weights(trainer.model))


def test_a_save_that_fails_once_is_written_whole_elsewhere(capsys):
    class FailsOnce(hf.Trainer):
        def _save_rng_state(self, folder):
            if "_trainguard" not in folder:
                raise OSError("mine")
            super()._save_rng_state(folder)

    trainer = build(TrainGuard(), cls=FailsOnce, save_steps=2)
    crash_of(trainer, OSError)
    folder = "out/_trainguard/trainguard-stop-2/checkpoint-2"
    assert folder in capsys.readouterr().err and load_file(f"{folder}/model.safetensors")


def test_a_full_disk_is_said_and_hides_nothing(monkeypatch, capsys):
    error, full = LookupError("mine"), raising(OSError(errno.ENOSPC, "No space left on device"))
    monkeypatch.setattr(torch, "save", full)
    monkeypatch.setattr("trainguard.weights.write.save_file", full)
    assert crash_of(build(TrainGuard(), raising(error))) is error
    assert "Step 3 could not be saved" in capsys.readouterr().err and not list(Path("out").rglob("model*.safetensors"))


class EvaluatesAtStepTwo(hf.TrainerCallback):
    def __init__(self, trainer, catches):
        self.trainer, self.catches = trainer, catches

    def on_step_end(self, args, state, control, **kwargs):
        try:
            if state.global_step == 2:
                self.trainer.predict(self.trainer.eval_dataset)
        except LookupError:
            if not self.catches:
                raise


def test_a_callbacks_own_evaluation_is_rescued_unless_it_catches_the_crash():
    for catches in (True, False):
        trainer = build(TrainGuard(), raising(LookupError("mine")), eval_strategy="no", output_dir=str(catches))
        trainer.add_callback(EvaluatesAtStepTwo(trainer, catches))
        trainer.train() if catches else crash_of(trainer, LookupError)
        assert Path(f"{catches}/checkpoint-2").exists() != catches


@pytest.mark.parametrize(
    ("options", "settings", "error"),
    [
        ({"save_on_stop": False}, {}, LookupError()),
        ({}, {}, KeyboardInterrupt()),
    ],
    ids=["save_on_stop off", "interrupt"],
)
def test_nothing_is_written(options, settings, error):
    assert crash_of(build(TrainGuard(**options), raising(error), **settings), type(error)) is error
    assert not list(Path("out").iterdir())


def test_a_run_that_saves_no_checkpoints_keeps_its_weights():
    trainer = build(TrainGuard(), raising(LookupError("mine")), save_strategy="no")
    crash_of(trainer, LookupError)
    loaded = hf.GPT2LMHeadModel.from_pretrained("out/_trainguard/trainguard-stop-3/checkpoint-3")
    assert kit.same_weights(kit.weights(loaded), kit.weights(trainer.model))


@kit.needs("mid")
@pytest.mark.parametrize("added_later", [False, True])
def test_a_crash_in_the_middle_of_a_step_resumes_like_an_uninterrupted_run(added_later):
    def lose_the_server(loss, step):
        calls.append(step)
        if calls.count(4) == 2:
            raise ConnectionError("mine")
        return loss

    calls, settings = [], {"gradient_accumulation_steps": 2, "eval_strategy": "no"}
    whole = build(None, output_dir="whole", **settings)
    whole.train()
    crashing = build(None if added_later else TrainGuard(), cls=kit.loss_changed(lose_the_server), **settings)
    if added_later:
        crashing.add_callback(TrainGuard())
    crash_of(crashing, ConnectionError)
    resumed = build(None, **settings)
    resumed.train(resume_from_checkpoint="out/checkpoint-3")
    assert kit.same_weights(kit.weights(whole.model), kit.weights(resumed.model))


@kit.needs("mid")
def test_weights_that_are_a_step_ahead_of_the_count_are_not_offered_for_a_resume(capsys):
    class Late(hf.TrainerCallback):
        def on_optimizer_step(self, args, state, control, **kwargs):
            if state.global_step == 2:
                raise LookupError("mine")

    trainer = build(TrainGuard())
    trainer.add_callback(Late())
    crash_of(trainer, LookupError)
    assert "weights-2" in capsys.readouterr().err and not list(Path("out").rglob("checkpoint-*"))


def test_a_crash_in_a_later_callbacks_on_train_end_keeps_the_weights():
    trainer, uploader = build(TrainGuard(), save_strategy="no"), hf.TrainerCallback()
    uploader.on_train_end = raising(ConnectionError("mine"))
    trainer.add_callback(uploader)
    crash_of(trainer, ConnectionError)
    assert load_file("out/_trainguard/trainguard-stop-5/checkpoint-5/model.safetensors")


@pytest.mark.parametrize("swaps", [True, False])
def test_weights_that_a_crashed_evaluation_has_swapped_are_said_to_be(swaps, capsys):
    class Averaging(hf.Trainer):
        def evaluate(self, *args, **kwargs):
            for weight in self.model.parameters() if swaps else ():
                weight.data = weight.data * 0.9
            return super().evaluate(*args, **kwargs)

    crash_of(build(TrainGuard(), raising(LookupError("mine")), cls=Averaging), LookupError)
    assert ("the evaluation had changed the weights" in capsys.readouterr().err) == swaps


def test_a_crash_that_the_script_catches_leaves_a_later_guard_at_work():
    trainer = build(None, raising(LookupError("mine")), eval_strategy="no", cls=kit.nan_at(4))
    trainer.add_callback(TrainGuard())
    trainer.add_callback(EvaluatesAtStepTwo(trainer, catches=True))
    error = crash_of(trainer, TrainGuardError)
    assert (kit.codes(error.findings), error.checkpoint) == (["non-finite-loss"], "out/checkpoint-3")


def test_the_best_models_weights_are_not_saved_as_the_last_step(capsys):
    def getting_worse(given):
        return {"score": -trainer.state.global_step}

    class Uploader(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_save = control.should_evaluate = state.global_step == 2

        on_train_end = raising(ConnectionError("mine"))

    trainer = build(
        TrainGuard(), getting_worse, save_steps=3, load_best_model_at_end=True, metric_for_best_model="score"
    )
    trainer.add_callback(Uploader())
    crash_of(trainer, ConnectionError)
    assert "the best model is in out/checkpoint-2" in capsys.readouterr().err
    assert [path.name for path in Path("out").rglob("checkpoint-*")] == ["checkpoint-2"]


def test_a_weight_that_is_a_mask_is_no_reason_not_to_save():
    trainer = build(TrainGuard(), raising(LookupError("mine")))
    trainer.model.transitions = torch.nn.Parameter(torch.tensor([0.0, -torch.inf]))
    crash_of(trainer, LookupError)
    assert Path("out/checkpoint-3/model.safetensors").exists()
