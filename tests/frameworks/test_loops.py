"""guard_loop around the real OLMo, MMEngine, Accelerate and Lightning. `tests/run loops` installs them."""

from contextlib import contextmanager, nullcontext
from functools import partial

import pytest

pytest.importorskip("olmo")

import lightning
import numpy as np
import olmo.config
import olmo.train
import torch
from accelerate import Accelerator
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.runner import Runner
from olmo.data import build_train_dataloader
from olmo.optim import build_optimizer, build_scheduler
from transformers import LlamaForCausalLM, set_seed

from tests import kit
from tests.loop_kit import language_model
from trainguard import TrainGuardError, guard_loop

STEPS = ("non-finite-loss", "non-finite-gradients", "gradients-never-cleared", "updates-vanish")


def assert_healthy(train, *passed):
    """`train(guard)` builds a run, trains it inside `guard(...)`, and returns its model."""
    reports = []

    def guard(*parts, **options):
        return kept(guard_loop(*parts, **options), reports)

    set_seed(0)
    unguarded = kit.weights(train(lambda *_, **__: nullcontext()))
    set_seed(0)
    assert kit.same_weights(kit.weights(train(guard)), unguarded)
    (report,) = reports
    assert not kit.codes(report.findings) and not report.crashed, str(report)
    assert [code for code in (*STEPS, *passed) if code not in report.passed] == [], str(report)
    assert report.scorecard.step == report.run.step > 0


@contextmanager
def kept(block, reports):
    with block as guard:
        yield
    reports.append(guard.report)


def assert_stops(code, train):
    with pytest.raises(TrainGuardError) as stop:
        train(guard_loop)
    assert kit.codes(stop.value.report.findings) == [code] and not stop.value.report.crashed, str(stop.value.report)
    return stop.value


# OLMo


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    """OLMo's trainer needs one, even of a single process."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def train_olmo(guard, tokens):
    (np.arange(tokens) % 61 + 2).astype(np.uint16).tofile("tokens.npy")
    settings = olmo.config
    config = settings.TrainConfig(
        model=settings.ModelConfig(
            d_model=16, n_heads=2, n_layers=1, max_sequence_length=16, vocab_size=64, embedding_size=128,
            eos_token_id=0, pad_token_id=1, rope=True, init_device="cpu",
        ),
        optimizer=settings.OptimizerConfig(learning_rate=1e-2),
        scheduler=settings.SchedulerConfig(t_warmup=2),
        data=settings.DataConfig(paths=["tokens.npy"], drop_last=True),
        distributed_strategy=settings.DistributedStrategy.ddp,
        ddp=settings.DDPConfig(),
        global_train_batch_size=8, device_train_batch_size=8, device_train_microbatch_size=4, max_duration=16,
        stop_at=16, save_folder="run", save_overwrite=True, save_num_checkpoints_to_keep=0, save_data_indices=False,
        save_num_unsharded_checkpoints_to_keep=0, gen1_gc_interval=None, precision="fp32",
    )  # fmt: skip
    model, loader = olmo.OLMo(config.model), build_train_dataloader(config)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = build_optimizer(config, wrapped)
    trainer = olmo.train.Trainer(
        config, model, wrapped, optimizer, build_scheduler(config), loader, torch.device("cpu"), []
    )
    with guard(trainer.dist_model, trainer.optim, trainer.train_loader):
        trainer.fit()
    return model


def test_olmo_healthy(process_group):
    assert_healthy(partial(train_olmo, tokens=4096), "no-steps", "token-id-out-of-range", "loss-teaches-wrong-position")


def test_olmo_with_too_few_tokens_for_one_batch(process_group):
    with pytest.raises(ZeroDivisionError):
        train_olmo(lambda *_: nullcontext(), tokens=100)
    stop = assert_stops("no-steps", partial(train_olmo, tokens=100))
    assert "6 rows, where one batch needs 8" in str(stop) and "global_train_batch_size" in str(stop)
    assert stop.__cause__ is None


# MMEngine, with a model and a hook as XTuner has them


class Finetune(BaseModel):
    def __init__(self, llm):
        super().__init__()
        self.llm = llm

    def forward(self, data, data_samples=None, mode="loss"):
        return {"loss": self.llm(**data).loss}


class Chat(Hook):
    def before_train(self, runner):
        self.after_train_iter(runner, 0)

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if batch_idx % 6 == 0:
            llm = runner.model.llm.eval()
            llm.generate(inputs_embeds=llm.get_input_embeddings()(torch.tensor([[5, 6, 7]])), max_new_tokens=3)
            llm.train()


class WrittenForAnotherVersion(LlamaForCausalLM):
    """Remote code that uses the embeddings only where there is no cache, which generate() now makes first."""

    def prepare_inputs_for_generation(self, input_ids, inputs_embeds=None, **kwargs):
        cache = kwargs.get("past_key_values", kwargs.get("cache"))
        return {"inputs_embeds": inputs_embeds} if cache is None else {"input_ids": input_ids[:, -1:]}


def train_mmengine(guard, cls=LlamaForCausalLM, change=lambda labels: labels):
    def edit(batch):
        return {"data": {**batch, "labels": change(batch["labels"])}}

    parts = language_model(make=partial(kit.llama, cls=cls, attention_dropout=0.1), edit=edit)
    runner = Runner(
        Finetune(parts.model),
        "run",
        train_dataloader=parts.loader,
        train_cfg={"by_epoch": True, "max_epochs": 2},
        optim_wrapper={"optimizer": {"type": "AdamW", "lr": 1e-2}, "accumulative_counts": 2},
        param_scheduler={"type": "LinearLR", "start_factor": 0.1, "by_epoch": False, "end": 4},
        default_hooks={"checkpoint": None},
        custom_hooks=[Chat()],
        randomness={"seed": 0},
    )
    with guard(runner.model, None, runner.train_dataloader, tokenizer=parts.tokenizer):
        runner.train()
    return parts.model


def test_mmengine_healthy():
    assert_healthy(train_mmengine, "labels-shifted-twice", "generation-input-empty")


def test_mmengine_with_labels_that_are_shifted_twice():
    assert_stops("labels-shifted-twice", partial(train_mmengine, change=lambda labels: labels.roll(-1, 1)))


def test_mmengine_with_a_hook_that_generates_from_an_empty_input():
    assert_stops("generation-input-empty", partial(train_mmengine, cls=WrittenForAnotherVersion))


# Accelerate


def train_accelerate(guard, clears=True):
    parts, accelerator = language_model(), Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, optimizer, loader = accelerator.prepare(parts.model, parts.optimizer, parts.loader)
    with guard(model, optimizer, loader, tokenizer=parts.tokenizer):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                optimizer.step()
                if clears:
                    optimizer.zero_grad()
    return model


def test_accelerate_healthy():
    assert_healthy(train_accelerate, "labels-shifted-twice", "stop-token-masked")


def test_accelerate_with_no_zero_grad():
    assert_stops("gradients-never-cleared", partial(train_accelerate, clears=False))


# Lightning


class Module(lightning.LightningModule):
    def __init__(self, model, shift):
        super().__init__()
        self.model, self.shift = model, shift

    def training_step(self, batch):
        logits, labels = self.model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits, batch["labels"]
        logits, labels = logits[:, : logits.shape[1] - self.shift], labels[:, self.shift :]
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    def validation_step(self, batch):
        self.log("loss", self.model(**batch).loss, batch_size=2)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 1e-2)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def train_lightning(guard, shift=1):
    parts = language_model(edit=dict)
    module = Module(parts.model, shift)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
    )
    with guard(module, None, parts.loader, tokenizer=parts.tokenizer):
        trainer.fit(module, parts.loader, language_model(edit=dict).loader)
    return module


def test_lightning_healthy():
    assert_healthy(train_lightning, "loss-teaches-wrong-position", "scheduler-out-of-step", "stop-token-masked")


def test_lightning_with_a_loss_that_does_not_shift():
    assert_stops("loss-teaches-wrong-position", partial(train_lightning, shift=0))
