"""The ways in which Unsloth, Liger and DeepSpeed change a trainer, played on real trainers."""

import inspect
import sys
import types

import pytest
import torch
import transformers as hf
import trl

from tests import kit
from trainguard import GuardedTrainer, SFTGuardMixin, TrainGuard, TrainGuardError, audit

TOK = kit.tokenizer()


def own_loop(uses_training_step):
    """A replaced loop with no get_batch_samples, no clipping and no on_pre_optimizer_step."""

    def loop(self, batch_size=None, args=None, **_):
        self.create_optimizer_and_scheduler(args.max_steps)
        self.callback_handler.train_dataloader = loader = self.get_train_dataloader()
        self.state.max_steps, self.current_gradient_accumulation_steps = args.max_steps, 1
        self.callback_handler.on_train_begin(args, self.state, self.control)
        for _, batch in zip(range(args.max_steps), loader, strict=False):
            if uses_training_step:
                self.training_step(self.model, batch)
            else:
                self.compute_loss(self.model, batch).backward()
            self.optimizer.step()
            self.model.zero_grad()
            self.state.global_step += 1
            self.callback_handler.on_step_end(args, self.state, self.control)
        self.state.stateful_callbacks = {}
        self.callback_handler.callbacks[-2].on_train_end(args, self.state, self.control)

    return loop


@pytest.mark.parametrize("uses_training_step", [True, False])
def test_a_replaced_loop_still_stops_before_the_optimizer(uses_training_step, monkeypatch):
    trainer = kit.trainer(TrainGuard(), cls=kit.nan_at(2))
    monkeypatch.setattr(hf.Trainer, "_inner_training_loop", own_loop(uses_training_step))
    with pytest.raises(TrainGuardError) as caught:
        trainer.train()
    assert kit.codes(caught.value.findings) == ["non-finite-loss" if uses_training_step else "non-finite-gradients"]
    assert all(parameter.isfinite().all() for parameter in trainer.model.parameters())


def test_what_a_loop_bypasses_is_listed_as_skipped(monkeypatch):
    monkeypatch.setattr(hf.Trainer, "_inner_training_loop", own_loop(uses_training_step=False))
    guard = TrainGuard()
    kit.trainer(guard).train()
    reasons = {entry.code: entry.reason for entry in guard.report.skipped}
    assert "does not show the guard its loss" in reasons["non-finite-loss"]
    assert "does not call the methods that the guard watches" in reasons["token-id-out-of-range"]


def test_methods_that_are_patched_after_construction_take_effect(monkeypatch):
    trainer, calls, train = kit.trainer(TrainGuard()), [], hf.Trainer.train
    monkeypatch.setattr(hf.Trainer, "train", lambda self: calls.append("class") or train(self))
    step = trainer.training_step
    trainer.training_step = own = lambda *args: calls.append("instance") or step(*args)
    trainer.train()
    assert calls == ["class", "instance", "instance"] and trainer.training_step is own


@kit.needs("mid")
def test_a_swapped_class_that_is_no_subclass_of_trls(monkeypatch):
    """Unsloth runs TRL's source again under other names, behind constructors that pass their arguments on."""
    source = inspect.getsource(inspect.getmodule(trl.SFTTrainer)).replace(
        "class SFTTrainer(", "class _UnslothSFTTrainer("
    )
    module = types.ModuleType("UnslothSFTTrainer")
    module.__package__ = "trl.trainer"
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(source, vars(module))

    class UnslothTrainer(module._UnslothSFTTrainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)

    class Mine(SFTGuardMixin, UnslothTrainer):
        pass

    with pytest.raises(TrainGuardError, match="null-cells"):
        kit.sft(None, [{"text": "a"}, {"text": None}], cls=Mine)
    trainer = kit.sft(None, cls=Mine, extra={"responses_only": True}, packing=True, max_length=96)
    trainer.train()
    assert not kit.codes(trainer.guard.report.findings) and "labels-shifted-twice" in trainer.guard.report.passed


def test_a_patched_forward_that_returns_no_logits():
    """Liger and Unsloth fuse the head into the loss."""
    model, guard = kit.llama(TOK), TrainGuard()
    forward = model.forward
    model.forward = types.MethodType(
        lambda self, input_ids, labels, attention_mask=None, **_: {
            "loss": forward(input_ids, attention_mask, labels=labels).loss
        },
        model,
    )
    kit.trainer(guard, model=model).train()
    assert not guard.report.findings and {"loss-teaches-wrong-position", "non-finite-loss"} <= set(guard.report.passed)


def test_with_no_trainer_to_find_the_checks_before_step_one_still_run():
    trainer, guard = kit.trainer(None), TrainGuard()
    event = {"model": trainer.model, "processing_class": TOK, "train_dataloader": trainer.get_train_dataloader()}
    guard.on_train_begin(trainer.args, trainer.state, trainer.control, **event)
    assert "no-stop-token" in guard.report.passed and not guard.report.crashed
    assert "was not found" in {entry.code: entry.reason for entry in guard.report.skipped}["non-finite-loss"]


@pytest.mark.parametrize("cls", [hf.Trainer, GuardedTrainer])
def test_placeholder_and_packed_weights_give_no_false_error(cls):
    """ZeRO-3 leaves weights with no shape, and 4-bit layers pack theirs into a column of bytes."""
    trainer = kit.trainer(None, cls=cls)
    for parameter in trainer.model.model.parameters():
        parameter.data = torch.empty(0)
    trainer.model.model.embed_tokens.requires_grad_(False)
    trainer.model.lm_head.weight = torch.nn.Parameter(
        torch.zeros(len(TOK) * 8, 1, dtype=torch.uint8), requires_grad=False
    )
    report = audit(trainer)
    assert not report.findings and {"token-id-out-of-range", "label-out-of-range"} <= set(report.passed)
    assert not any(entry.crashed for entry in report.skipped)


@kit.needs("mid")
def test_labels_shifted_for_context_parallelism_give_no_false_error():
    def collate(rows):
        batch = hf.DataCollatorForSeq2Seq(TOK)(rows)
        shifted = torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)
        return {**batch, "labels": shifted, "shift_labels": shifted}

    guard = TrainGuard()
    kit.trainer(guard, collator=collate).train()
    assert not kit.codes(guard.report.findings) and "labels-shifted-twice" in guard.report.passed


def test_a_custom_loader_is_the_one_that_is_scanned():
    class Own(hf.Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(kit.masked(kit.chat_rows(TOK, 10)), 2, collate_fn=self.data_collator)

    with pytest.raises(TrainGuardError, match="all 10 rows"):
        kit.trainer(TrainGuard(), cls=Own).train()
