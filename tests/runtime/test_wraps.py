"""A script cannot tell a wrapped trainer, model or loader from a plain one."""

import copy
import functools
import inspect
import pickle
from unittest import mock

import pytest
import torch
import transformers as hf

from tests import kit
from trainguard import TrainGuard, TrainGuardError

TOK = kit.tokenizer()
EVALUATING = {"held_out": kit.chat_rows(TOK, 4, 1), "eval_strategy": "steps", "eval_steps": 2}
WRAPPED = ["training_step", "prediction_step", "evaluation_loop", "_inner_training_loop", "evaluate"]


class At(hf.TrainerCallback):
    def __init__(self, event, act):
        setattr(self, event, lambda args, state, control, **given: act(**given) and None)


def assert_trains_quietly(trainer, guard):
    assert trainer.train().global_step == 2
    assert not kit.codes(guard.report.findings) and not guard.report.crashed


@pytest.mark.parametrize("name", WRAPPED)
def test_a_spy_on_the_class_is_called(name):
    trainer = kit.trainer(guard := TrainGuard(), **EVALUATING)
    with mock.patch.object(hf.Trainer, name, wraps=getattr(trainer, name)) as spy:
        assert_trains_quietly(trainer, guard)
    assert spy.called


def test_a_spy_that_is_put_on_in_mid_run_is_called(monkeypatch):
    trainer, spy = kit.trainer(guard := TrainGuard()), mock.Mock()

    def put_on(**_):
        spy.side_effect = trainer.training_step
        monkeypatch.setattr(hf.Trainer, "training_step", spy)

    trainer.add_callback(At("on_train_begin", put_on))
    assert_trains_quietly(trainer, guard)
    assert spy.call_count == 2


@pytest.mark.parametrize("unbound", [staticmethod, lambda method: mock.Mock(side_effect=method)])
def test_a_method_that_takes_no_self_is_given_none(unbound):
    class Own(hf.Trainer):
        pass

    trainer = kit.trainer(guard := TrainGuard(), cls=Own)
    Own.training_step = unbound(functools.partial(hf.Trainer.training_step, trainer))
    assert_trains_quietly(trainer, guard)


def test_arguments_may_be_renamed_and_passed_by_name():
    class Renamed(hf.Trainer):
        def prediction_step(self, net, batch, *args, **kwargs):
            return super().prediction_step(net, batch, *args, **kwargs)

    def evaluate_one(model, **_):
        assert list(inspect.signature(trainer.prediction_step).parameters)[:2] == ["net", "batch"]
        trainer.prediction_step(net=model, batch=batch, prediction_loss_only=True)
        trainer.accelerator.backward(loss=torch.zeros((), requires_grad=True))

    trainer = kit.trainer(guard := TrainGuard(), cls=Renamed)
    batch = trainer.data_collator(kit.chat_rows(TOK, 2))
    trainer.add_callback(At("on_step_begin", evaluate_one))
    assert_trains_quietly(trainer, guard)
    batch["input_ids"][0, 0] = 9999
    with pytest.raises(TrainGuardError, match="token-id-out-of-range"):
        trainer.train()


@pytest.mark.parametrize("workers", [0, 1])
def test_the_loader_and_its_sampler_can_be_pickled_in_mid_run(workers):
    def save(train_dataloader, **_):
        sampler = train_dataloader.batch_sampler
        assert type(sampler) is type(pickle.loads(pickle.dumps(sampler))) is torch.utils.data.BatchSampler
        assert b"trainguard" not in pickle.dumps(getattr(train_dataloader, "base_dataloader", sampler))

    trainer = kit.trainer(guard := TrainGuard(), dataloader_num_workers=workers)
    trainer.data_collator = hf.default_data_collator
    trainer.train_dataset = kit.table(
        [kit.row([9, 10 + number], [40 + number, TOK.eos_token_id]) for number in range(24)]
    )
    trainer.add_callback(At("on_step_end", save))
    assert_trains_quietly(trainer, guard)


@pytest.mark.parametrize("make_copy", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_teacher_that_is_copied_inside_the_first_pass_is_a_plain_model(make_copy):
    class Distilling(hf.Trainer):
        teacher = None

        def compute_loss(self, model, inputs, *args, **kwargs):
            if self.teacher is None:
                self.teacher = make_copy(self.model)
            self.teacher(**inputs)
            return super().compute_loss(model, inputs, *args, **kwargs)

    trainer = kit.trainer(guard := TrainGuard(), cls=Distilling)
    assert_trains_quietly(trainer, guard)
    saved = pickle.dumps(trainer.teacher)
    assert make_copy is not copy.deepcopy or b"trainguard" not in saved
    assert pickle.loads(saved).generate(torch.tensor([[9]]), max_new_tokens=2).shape[0] == 1


@kit.needs("mid")
def test_a_batch_that_the_trainers_own_fetch_drops_is_not_judged():
    class Filtering(hf.Trainer):
        def get_batch_samples(self, batches, *args, **kwargs):
            good = (batch for batch in batches if batch["input_ids"].max() < limit)
            return super().get_batch_samples(good, *args, **kwargs)

    rows, limit = kit.chat_rows(TOK), len(TOK)
    rows[0]["input_ids"][1] = 9999
    assert_trains_quietly(kit.trainer(guard := TrainGuard(), kit.stream(rows), cls=Filtering), guard)
    limit = 10_000
    with pytest.raises(TrainGuardError, match="token-id-out-of-range"):
        kit.trainer(TrainGuard(), kit.stream(rows), cls=Filtering).train()


@kit.needs("new")
def test_batches_that_a_callback_fetches_for_itself_are_not_judged():
    def fetch(**_):
        other = iter([{"input_ids": torch.tensor([[9999]]), "labels": torch.tensor([[9999]])}])
        assert len(trainer.get_batch_samples(epoch_iterator=other, num_batches=1, device="cpu")[0]) == 1

    trainer = kit.trainer(guard := TrainGuard())
    trainer.add_callback(At("on_step_end", fetch))
    assert_trains_quietly(trainer, guard)
