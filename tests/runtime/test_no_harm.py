"""A healthy run is the same run, bit for bit, and the guard's own failures stay its own."""

import copy
import gc
import os
import pickle
import random
import tracemalloc
import weakref
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import transformers as hf

import trainguard
from tests import kit
from tests.checks.preference.test_rollouts import online
from trainguard import GuardedTrainer, TrainGuard, audit
from trainguard.core.registry import all_checks
from trainguard.runtime.wraps import Wrap

pytestmark = pytest.mark.slow

TOK = kit.tokenizer()
PAD = hf.DataCollatorForSeq2Seq(TOK)
STANDING = ["_hp_search_setup", "_inner_training_loop", "evaluation_loop"]
TIMINGS = ("runtime", "per_second", "step_time")


def outcome(trainer, **options):
    trainer.train(**options)
    logs = [
        {name: repr(value) for name, value in entry.items() if not any(word in name for word in TIMINGS)}
        for entry in trainer.state.log_history
    ]
    return kit.weights(trainer.model), logs, torch.get_rng_state().tolist()


def assert_same(first, second):
    assert kit.same_weights(first[0], second[0])
    assert first[1:] == second[1:]


def noisy(draw):
    """A collator that changes one prompt token in each row."""
    return lambda rows: PAD(
        [{**one, "input_ids": [one["input_ids"][0], 10 + int(draw() * 99), *one["input_ids"][2:]]} for one in rows]
    )


def from_iterator():
    numbers = iter(np.linspace(0, 1, 999))
    return noisy(lambda: next(numbers))


def editing(rows):
    for one in rows:
        one["input_ids"][1] += 1
    return PAD(rows)


class Counting:
    calls = 0

    def __call__(self, rows):
        self.calls += 1
        return noisy(lambda: self.calls % 7 / 7)(rows)


class Augmented(torch.utils.data.Dataset):
    def __init__(self):
        self.rows, self.rng = kit.chat_rows(TOK), np.random.default_rng(0)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        one = self.rows[index]
        return {**one, "input_ids": [int(self.rng.integers(10, 99)), *one["input_ids"][1:]]}


class SelfEditing(Augmented):
    def __getitem__(self, index):
        self.rows[index]["input_ids"][1] += 1
        return self.rows[index]


def transformed():
    rng = random.Random(0)
    return kit.table(kit.chat_rows(TOK)).with_transform(
        lambda batch: {**batch, "input_ids": [[rng.randint(10, 99), *ids[1:]] for ids in batch["input_ids"]]}
    )


SETUPS = {
    "dropout": dict,
    "global generators": lambda: {
        "collator": noisy(lambda: (random.random() + np.random.rand() + torch.rand(()).item()) / 3)
    },
    "generator in a closure": lambda: {"collator": noisy(random.Random(1).random)},
    "torch generator in a partial": lambda: {
        "collator": noisy(partial(torch.rand, (), generator=torch.Generator().manual_seed(1)))
    },
    "iterator in a closure": lambda: {"collator": from_iterator()},
    "counting collator": lambda: {"collator": Counting()},
    "collator that edits rows": lambda: {"collator": editing, "as_table": False, "remove_unused_columns": False},
    "dataset with a generator": lambda: {"rows": Augmented()},
    "dataset that edits itself": lambda: {"rows": SelfEditing()},
    "lazy transform": lambda: {"rows": transformed()},
    "workers": lambda: {
        "collator": noisy(random.random),
        "dataloader_num_workers": 1,
        "dataloader_persistent_workers": True,
    },
    "stream": lambda: {"rows": kit.stream(kit.chat_rows(TOK))},
    "one-shot stream": lambda: {"rows": kit.OneShot(kit.chat_rows(TOK))},
    "accumulation and evaluation": lambda: {
        "gradient_accumulation_steps": 5,
        "held_out": kit.chat_rows(TOK, 4, 1),
        "eval_strategy": "steps",
        "eval_steps": 2,
    },
    "no clipping": lambda: {"max_grad_norm": 0},
}


def build(guard, setup="dropout", **settings):
    return kit.trainer(guard, model=kit.gpt2(TOK), **{"max_steps": 4, **SETUPS[setup](), **settings})


@pytest.mark.parametrize("setup", SETUPS)
def test_weights_logs_and_generators_are_identical(setup):
    plain, guard = outcome(build(None, setup)), TrainGuard()
    assert_same(plain, outcome(build(guard, setup)))
    assert_same(plain, outcome(build(None, setup, cls=GuardedTrainer)))
    assert not kit.codes(guard.report.findings) and not any(entry.crashed for entry in guard.report.skipped)


@kit.needs("mid")
def test_masked_lm_collator_with_its_own_seed():
    def run(guard):
        collator = hf.DataCollatorForLanguageModeling(TOK, seed=3)
        return outcome(
            kit.trainer(
                guard,
                [TOK(q + a) for q, a, _ in kit.facts()],
                model=kit.bert(TOK, hf.BertForMaskedLM),
                collator=collator,
            )
        )

    assert_same(run(None), run(TrainGuard()))


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("KTO", kit.kto),
        pytest.param("DPO", kit.dpo, marks=kit.needs("mid")),
        pytest.param("SFT", kit.sft, marks=kit.needs("mid")),
        pytest.param("GRPO", online, marks=kit.needs("mid")),
    ],
)
def test_trl_trainers_are_identical(name, make):
    def run(guard, **options):
        hf.set_seed(0)
        return outcome(make(guard, **options))

    plain = run(None)
    assert_same(plain, run(TrainGuard()))
    assert_same(plain, run(None, cls=getattr(trainguard, f"Guarded{name}Trainer")))


@kit.needs("mid")
def test_resume_is_identical():
    build(None, save_strategy="steps", save_steps=2).train()
    resume = {"resume_from_checkpoint": "out/checkpoint-2"}
    assert_same(outcome(build(None), **resume), outcome(build(TrainGuard()), **resume))


def test_audit_and_show_change_nothing():
    plain, audited = outcome(build(None, "generator in a closure")), build(None, "generator in a closure")
    assert audit(audited).ok and trainguard.show(audited).spans
    assert_same(plain, outcome(audited))


def test_the_tokenizer_keeps_its_saved_settings():
    tok, rows = kit.tokenizer(), kit.chat_rows(TOK)
    tok("x", truncation=True, max_length=9, padding="max_length")
    before = tok.backend_tokenizer.to_str()
    kit.trainer(TrainGuard(), rows, tok=tok).train()
    assert tok.backend_tokenizer.to_str() == before


@kit.needs("mid")
@mock.patch.dict(os.environ)  # TrainingArguments passes the backend on through the environment
@pytest.mark.parametrize("asked_by", ["TrainingArguments", "accelerate launch"])
def test_compile_gains_no_graph_or_break(asked_by):
    compiling = {}
    if asked_by == "TrainingArguments":
        compiling = {"torch_compile": True, "torch_compile_backend": "eager"}
    else:
        os.environ["ACCELERATE_DYNAMO_BACKEND"] = "eager"

    def run(guard, **settings):
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        collator = hf.DataCollatorForSeq2Seq(TOK, padding="max_length", max_length=48)
        result = outcome(kit.trainer(guard, collator=collator, **compiling, **settings))
        counters = torch._dynamo.utils.counters
        return *result, counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())

    plain = run(None)
    assert plain[3] > 0
    assert_same(plain, run(TrainGuard()))
    assert_same(plain, run(None, cls=GuardedTrainer))


def explode(*args, **kwargs):
    raise KeyError("injected")


def test_a_crash_in_every_check_is_recorded_and_training_goes_on(monkeypatch):
    for code, check in all_checks().items():
        monkeypatch.setitem(all_checks(), code, replace(check, function=explode))
    guard = TrainGuard()
    assert_same(outcome(build(None)), outcome(build(guard)))
    assert not guard.report.passed and not guard.report.findings
    assert (
        "injected" in {entry.code: entry.reason for entry in guard.report.skipped if entry.crashed}["non-finite-loss"]
    )


@pytest.mark.parametrize(
    "target",
    [
        "runtime.watch.read_setup",
        "checks.optimizer.watch.read_schedule",
        "runtime.watchers.datasets.train_split",
        "scan.rows.scanner.Scanner.scan",
        "runtime.watchers.steps.StepHistory.read",
        "runtime.last_good_step.LastGoodStep.mark",
        "core.overview.Overview.read",
        "checks.optimizer.watch.read_parameters",
        "runtime.watchers.datasets.open_source",
        "runtime.watchers.batches.facts_of_batch",
        "checks.generation.watch._watch_generation",
    ],
)
def test_a_crash_in_a_reader_is_recorded_and_training_goes_on(target, monkeypatch, capsys):
    monkeypatch.setattr(f"trainguard.{target}", explode)
    guard = TrainGuard()
    assert_same(outcome(build(None)), outcome(build(guard)))
    assert any(entry.crashed and "injected" in entry.reason for entry in guard.report.skipped)
    assert "injected" in capsys.readouterr().err


def wraps_on(trainer):
    owners = (trainer, trainer.accelerator, trainer.optimizer or trainer.args, *trainer.model.modules())
    hooks = [
        hook for module in trainer.model.modules() for hook in (*module._forward_hooks, *module._forward_pre_hooks)
    ]
    return [name for owner in owners for name, value in vars(owner).items() if isinstance(value, Wrap)] + hooks


@pytest.mark.parametrize("added_later", [False, True])
@pytest.mark.parametrize(
    "error",
    [None, KeyboardInterrupt(), torch.OutOfMemoryError("CUDA out of memory."), ZeroDivisionError("mine")],
    ids=repr,
)
def test_other_errors_pass_untouched_and_no_wrap_is_left(error, added_later):
    def fail(loss, step):
        if step == 2 and error:
            raise error
        return loss

    trainer = build(None if added_later else TrainGuard(), cls=kit.loss_changed(fail))
    if added_later:
        trainer.add_callback(TrainGuard())
    before, caught = wraps_on(trainer), None
    try:
        trainer.train()
    except BaseException as raised:
        caught = raised
    assert caught is error and getattr(caught, "__cause__", None) is None
    assert wraps_on(trainer) == before == ([] if added_later else STANDING)


@pytest.mark.parametrize("added_later", [False, True])
def test_auto_find_batch_size_still_works(added_later):
    class Cramped(hf.Trainer):
        def training_step(self, model, inputs, *args):
            if len(inputs["input_ids"]) > 2:
                raise RuntimeError("CUDA out of memory.")
            return super().training_step(model, inputs, *args)

    guard, settings = TrainGuard(), {"cls": Cramped, "auto_find_batch_size": True, "per_device_train_batch_size": 4}
    trainer = build(None if added_later else guard, **settings)
    if added_later:
        trainer.add_callback(guard)
    guarded = outcome(trainer)
    assert trainer._train_batch_size == 2 and "non-finite-loss" in guard.report.passed
    assert_same(outcome(build(None, **settings)), guarded)


def test_training_twice_and_one_guard_on_two_trainers():
    guard = TrainGuard()
    broken, healthy = kit.trainer(guard, kit.masked(kit.chat_rows(TOK))), build(guard)
    with pytest.raises(trainguard.TrainGuardError):
        broken.train()
    for _ in range(2):
        assert healthy.train().global_step == 4
        assert not guard.report.findings and wraps_on(healthy) == STANDING
    broken.train_dataset = kit.table(kit.chat_rows(TOK))
    assert broken.train().global_step == 2


def test_model_init_is_judged_on_the_model_that_trains():
    sizes = iter([300, len(TOK)])

    def make(callbacks, init):
        return hf.Trainer(
            args=kit.arguments(),
            data_collator=PAD,
            train_dataset=kit.chat_rows(TOK),
            model_init=init,
            callbacks=callbacks,
        )

    guarded = outcome(make([TrainGuard()], lambda: kit.llama(TOK, vocab_size=next(sizes))))
    assert_same(outcome(make([], lambda: kit.llama(TOK))), guarded)


def test_evaluating_alone():
    def loss(guard, cls):
        return kit.trainer(guard, [], cls=cls, held_out=kit.chat_rows(TOK)).evaluate()["eval_loss"]

    assert loss(None, hf.Trainer) == loss(TrainGuard(), hf.Trainer) == loss(None, GuardedTrainer)


def test_the_model_can_be_copied_and_pickled_in_mid_run():
    copies = []

    class Averager(hf.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            copies.extend([copy.deepcopy(model), pickle.loads(pickle.dumps(model))])

    trainer = build(TrainGuard(), max_steps=1)
    trainer.add_callback(Averager())
    trainer.train()
    assert [one.generate.__self__ for one in copies] == copies and len(copies) == 2


def test_memory_does_not_grow_with_the_steps():
    held = {}

    class Meter(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step in (700, 1400):
                gc.collect()
                traces = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/trainguard/*")])
                held[state.global_step] = sum(stat.size for stat in traces.statistics("filename"))

    class Bias(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(len(TOK), 1)

        def forward(self, input_ids, labels):
            return {"loss": self.table(input_ids).square().mean()}

    rows = kit.OneShot({"input_ids": [9, step % 99], "labels": [9, 9]} for step in range(9999))
    trainer = hf.Trainer(
        Bias(),
        kit.arguments(max_steps=1400, logging_strategy="no", optim="sgd"),
        train_dataset=rows,
        callbacks=[TrainGuard(), Meter()],
    )
    tracemalloc.start()
    try:
        trainer.train()
    finally:
        tracemalloc.stop()
    assert held[1400] <= held[700] + 8000


@pytest.mark.parametrize(
    "error",
    [
        TypeError("'NoneType' has no str"),
        IndexError("list index out of range"),
        ValueError("wrong size on this device"),
    ],
    ids=repr,
)
def test_a_users_own_crash_is_not_blamed_on_a_finding_with_like_words(error):
    class Own(hf.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            raise error

    rows = [{**TOK(q), "label": torch.nan if index % 2 else 0.5} for index, (q, _, _) in enumerate(kit.facts())]
    scores = {"model": kit.bert(TOK, num_labels=1), "collator": hf.DataCollatorWithPadding(TOK)}
    minus_one = [{**one, "labels": [max(label, -1) for label in one["labels"]]} for one in kit.chat_rows(TOK)]
    for settings in ({"rows": rows, **scores}, {"rows": minus_one}):
        guard = TrainGuard()
        with pytest.raises(type(error)) as caught:
            kit.trainer(guard, cls=Own, per_device_train_batch_size=24, **settings).train()
        assert caught.value is error and guard.report.findings and guard.report.ok


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("cls", [hf.Trainer, GuardedTrainer])
def test_a_deleted_trainer_frees_its_model_without_a_collection(cls, trains):
    def is_freed(guard, cls):
        trainer = build(guard, cls=cls)
        if trains:
            trainer.train()
        model = weakref.ref(trainer.model)
        gc.collect()
        gc.disable()
        try:
            del trainer
            return model() is None
        finally:
            gc.enable()

    is_freed(None, hf.Trainer)  # a first run may leave frames behind in what it imports
    assert is_freed(TrainGuard(), cls) == is_freed(None, hf.Trainer)


def test_a_shallow_copy_of_a_trainer_is_the_one_that_trains():
    guard = TrainGuard()
    original = build(guard)
    twin = copy.copy(original)
    twin.args = copy.copy(original.args)
    twin.args.max_steps = 3
    assert (twin.train().global_step, original.state.global_step) == (3, 0)
    assert "non-finite-loss" in guard.report.passed


def test_a_log_that_has_only_write_and_flush(monkeypatch):
    written = []
    monkeypatch.setattr("sys.stderr", SimpleNamespace(write=written.append, flush=lambda: None))
    assert build(TrainGuard()).train().global_step == 4
    assert "after step 4" in "".join(written)
