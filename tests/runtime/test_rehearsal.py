"""A rehearsal leaves the run as it was."""

import json
import multiprocessing
import os
import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from peft import get_peft_model

from tests import kit
from tests.checks.preference.test_rollouts import online
from tests.cli.test_commands import call
from tests.data_files.test_reading import saved
from tests.runtime.test_no_harm import SETUPS, TOK, Augmented, assert_same, build, explode, outcome
from tests.runtime.test_rescue import raising
from trainguard import TrainGuard, TrainGuardError

pytestmark = pytest.mark.slow

EVALUATES = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 2}
SAVES = {"save_strategy": "steps", "save_steps": 2}
REHEARSED = {"evaluation-crashes", "saving-crashes"}


def random_metric(given):
    return {"noise": torch.rand(()).item(), "rows": len(given.label_ids)}


def evaluated(guard, setup="dropout", metrics=random_metric, **settings):
    parts = {"held_out": kit.chat_rows(TOK, 6, 1), "extra": {"compute_metrics": metrics}, **EVALUATES, **SAVES}
    return build(guard, setup, **{**parts, **settings})


def files(folder):
    """All but the run's report. Whatever else is in its folder, a rehearsal has left there."""
    found = {str(path.relative_to(folder)) for path in Path(folder).rglob("*")}
    if "_trainguard/report.json" in found:
        found = {
            name
            for name in found
            if not re.fullmatch(r"_trainguard(/report.*|/fingerprint.*|/.gitignore|/earlier.*)?", name)
        }
    return sorted(found)


def assert_unchanged(make, passed=REHEARSED):
    guard = TrainGuard(rehearse=True)
    hf.set_seed(0)
    plain = outcome(make(None, output_dir="plain"))
    hf.set_seed(0)
    assert_same(plain, outcome(make(guard)))
    assert passed <= set(guard.report.passed) and not guard.report.crashed and not kit.codes(guard.report.findings)
    assert files("out") == files("plain")


@pytest.mark.parametrize("setup", [name for name in SETUPS if "stream" not in name and "evaluation" not in name])
def test_weights_logs_generators_and_files_are_identical(setup):
    assert_unchanged(lambda guard, **settings: evaluated(guard, setup, **settings))


@pytest.mark.parametrize("held_out", [Augmented, lambda: kit.stream(kit.chat_rows(TOK, 6, 1))], ids=["own", "stream"])
def test_other_kinds_of_eval_set(held_out):
    assert_unchanged(lambda guard, **settings: evaluated(guard, held_out=held_out(), **settings))


def test_an_eval_set_that_can_be_read_once_is_left_alone():
    def make(guard, **settings):
        return evaluated(guard, held_out=kit.OneShot(kit.chat_rows(TOK, 6, 1)), max_steps=2, **settings)

    assert_unchanged(make, passed={"saving-crashes"})


def preference(make, rows):
    def with_eval_set(guard, **settings):
        return make(guard, extra={"eval_dataset": kit.table(rows)}, **settings)

    return with_eval_set


@kit.needs("mid")
@pytest.mark.parametrize(
    "make",
    [
        lambda guard, **settings: kit.sft(guard, held_out=kit.chats(6, 1), **settings),
        lambda guard, **settings: kit.sft(
            guard, held_out=kit.chats(6, 1), extra={"peft_config": kit.lora()}, **settings
        ),
        preference(kit.dpo, kit.pairs(kit.facts(6, 1))),
    ],
    ids=["SFT", "SFT with LoRA", "DPO"],
)
def test_trls_stored_metrics_are_identical(make):
    assert_unchanged(lambda guard, **settings: make(guard, **EVALUATES, **SAVES, **settings))


@kit.needs("mid")
def test_online_training_is_identical():
    def make(guard, **settings):
        trainer = online(guard, **SAVES, **settings)
        trainer.eval_dataset = trainer.train_dataset.select(range(2))
        return trainer

    assert_unchanged(make)


@kit.needs("mid")
def test_a_resumed_run_is_identical_and_keeps_its_checkpoints():
    settings = {"load_best_model_at_end": True, "save_total_limit": 2}
    runs = []
    for guard, folder in ((None, "plain"), (TrainGuard(rehearse=True), "out")):
        evaluated(None, output_dir=folder, **settings).train()
        resumed = evaluated(guard, output_dir=folder, max_steps=6, **settings)
        runs.append(outcome(resumed, resume_from_checkpoint=True))
    assert_same(*runs)
    assert files("out") == files("plain")


def test_callbacks_see_nothing_and_the_metric_sees_two_batches():
    events, sizes = [], []

    class Listens(hf.TrainerCallback):
        def on_log(self, args, state, control, **kwargs):
            events.append(state.global_step)

        on_evaluate = on_save = on_prediction_step = on_log

    trainer = evaluated(TrainGuard(rehearse=True), metrics=lambda given: sizes.append(len(given.label_ids)) or {})
    trainer.add_callback(Listens())
    trainer.train()
    assert sizes == [4, 6, 6] and 0 not in events


def test_dynamic_rope_forgets_a_long_eval_row():
    def make(guard, **settings):
        model = kit.llama(TOK, max_position_embeddings=8, rope_scaling={"type": "dynamic", "factor": 2.0})
        held_out = [kit.row(kit.ids(TOK, kit.FILLER), kit.ids(TOK, "Yes.<|im_end|>"))]
        return kit.trainer(guard, model=get_peft_model(model, kit.lora()), held_out=held_out, **settings)

    assert_unchanged(make)


def test_a_crash_stops_before_step_one_with_its_cause_and_leaves_no_file():
    error = LookupError("my private text")
    trainer = evaluated(TrainGuard(rehearse=True, excerpts=False), metrics=raising(error))
    with pytest.raises(TrainGuardError, match="evaluation-crashes") as caught:
        trainer.train()
    assert caught.value.__cause__ is error and "private" not in str(caught.value)
    assert trainer.state.global_step == 0 and not files("out")


def test_a_metric_that_needs_a_later_callback_is_only_a_warning():
    class Starts(hf.TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            self.scale = 1.0

    guard, later = TrainGuard(rehearse=True), Starts()
    trainer = evaluated(guard, metrics=lambda given: {"scale": later.scale})
    trainer.add_callback(later)
    assert trainer.train().global_step == 4 and guard.report.ok


@pytest.mark.parametrize("part", ["first_rows", "load_in_a_child", "sandboxed"])
def test_a_crash_in_the_rehearsals_own_code_is_recorded_and_training_goes_on(part, monkeypatch):
    monkeypatch.setattr(f"trainguard.runtime.rehearsal.{part}", explode)
    guard = TrainGuard(rehearse=True)
    assert_same(outcome(evaluated(None)), outcome(evaluated(guard)))
    assert guard.report.crashed == ("rehearsing",) and guard.report.ok


@pytest.mark.parametrize(("metric", "status"), [("{}", 0), ("given.labels", 1)])
def test_the_run_command_rehearses_in_a_dry_run(metric, status):
    script = (
        f"from tests.runtime.test_rehearsal import evaluated\nevaluated(None, metrics=lambda given: {metric}).train()"
    )
    result = call("run", "--dry-run", "--rehearse", saved("train.py", script))
    assert result.exit_code == status and ("error[evaluation-crashes]" in result.output) == bool(status)
    assert not files("out")


def test_a_metric_that_reads_what_the_collator_noted_is_no_crash():
    noted, pad = [], hf.DataCollatorForSeq2Seq(TOK)

    def collate(rows):
        noted.append(len(rows))
        return pad(rows)

    guard = TrainGuard(rehearse=True)
    evaluated(guard, metrics=lambda given: {"rows": noted[-1]}, collator=collate).train()
    assert "evaluation-crashes" in guard.report.passed


@pytest.mark.parametrize("needs", ["threads", "processes"])
def test_a_collator_that_cannot_run_in_a_fork_is_left_alone(needs):
    pad, guard = hf.DataCollatorForSeq2Seq(TOK), TrainGuard(rehearse=True, scan_seconds=0.5)

    def collate(rows):
        if needs == "threads":
            return pad(threads.submit(list, rows).result())
        with multiprocessing.Pool(1) as processes:
            return pad(processes.map(dict, rows))

    with ThreadPoolExecutor(1) as threads:
        threads.submit(int).result()
        assert evaluated(guard, collator=collate).train().global_step == 4
    assert not kit.codes(guard.report.findings) and "evaluation-crashes" in {one.code for one in guard.report.skipped}


class Temperature:
    value = 2.0


class Stateful(torch.nn.Module):
    """Each of its passes, also in eval mode, changes every kind of state that a module can keep."""

    def __init__(self):
        super().__init__()
        self.calls, self.history, self.temperature = 0, [], Temperature()
        self.mean, self.counts = torch.zeros(()), np.ones(1)
        self.generators = [torch.Generator().manual_seed(0), np.random.default_rng(0), random.Random(0)]
        self.codebook = torch.nn.Parameter(torch.zeros(16), requires_grad=False)
        self.register_buffer("queue", torch.zeros(2**17, 16))

    def forward(self, hidden):
        self.calls += 1
        self.history.append(self.calls)
        self.temperature.value *= 0.9
        self.counts += 1
        for state in (self.mean, self.codebook.data, self.queue[0]):
            state.add_(hidden.detach().abs().mean())
        noise = torch.rand((), generator=self.generators[0]) + self.generators[1].random() + self.generators[2].random()
        scale = self.calls + len(self.history) + self.temperature.value + self.counts[0] + noise
        return hidden * (1 + scale / 100) + (self.mean + self.codebook + self.queue[0]) / 100


def test_a_module_that_keeps_state_trains_the_same():
    def make(guard, **settings):
        trainer = evaluated(guard, save_strategy="no", **settings)
        trainer.model.transformer.ln_f = torch.nn.Sequential(trainer.model.transformer.ln_f, Stateful())
        return trainer

    assert_unchanged(make)


@pytest.mark.parametrize("mode", ["rb", "r+b"])
def test_the_offset_of_an_open_eval_file_stays(mode):
    class Lines(torch.utils.data.Dataset):
        def __init__(self, file):
            self.file = file

        def __len__(self):
            return 6

        def __getitem__(self, index):
            return json.loads(self.file.readline())

    saved("eval.jsonl", "".join(json.dumps(row) + "\n" for row in kit.chat_rows(TOK, 200, 1)))
    with open("eval.jsonl", mode, buffering=0) as file:
        trainer = evaluated(guard := TrainGuard(rehearse=True), eval_strategy="no")
        trainer.eval_dataset = Lines(file)
        trainer.train()
        assert file.tell() == 0 and "evaluation-crashes" in guard.report.passed


def test_only_the_scratch_of_a_dead_rehearsal_is_removed():
    dead, alive = (f"out/_trainguard/rehearsal-{process}" for process in (2**22 + 1, os.getppid()))
    for folder in (dead, alive):
        saved(f"{folder}/checkpoint-0/model.safetensors", "")
    build(TrainGuard()).train()
    assert not os.path.exists(dead) and os.path.exists(alive)


def test_a_model_that_holds_an_iterator_is_not_evaluated():
    def make(guard, **settings):
        trainer = evaluated(guard, save_strategy="no", **settings)
        norm = trainer.model.transformer.ln_f
        norm.scales = (1 + count / 100 for count in range(999))
        norm.register_forward_hook(lambda module, _, hidden: hidden * next(module.scales))
        return trainer

    assert_unchanged(make, passed={"saving-crashes"})


@kit.needs("new")
def test_hooks_that_transformers_installs_on_first_use_are_installed_once():
    class Distilling(hf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            output = model(**inputs, output_hidden_states=True)
            loss = output.loss + torch.stack(output.hidden_states).square().sum() / 100
            return (loss, {"logits": output.logits}) if return_outputs else loss

    assert_unchanged(lambda guard, **settings: evaluated(guard, cls=Distilling, **settings))


def test_a_model_that_replaces_its_layers_for_short_rows_keeps_them():
    def make(guard, **settings):
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        # Its sparse attention takes rows of over 144 tokens, and the rehearsal's are shorter.
        config = hf.BigBirdConfig(vocab_size=len(TOK), block_size=16, num_random_blocks=2, **sizes)
        rows = [
            {"input_ids": kit.ids(TOK, q + kit.FILLER * 2)[:160], "labels": i % 2}
            for i, (q, _, _) in enumerate(kit.facts())
        ]
        model, collator = hf.BigBirdForSequenceClassification(config), hf.DataCollatorWithPadding(TOK)
        return kit.trainer(guard, rows, model=model, collator=collator, gradient_checkpointing=True, **settings)

    assert_unchanged(make, passed={"gradient-differs"})


class RunningScale:
    def __init__(self):
        self.calls = 0

    def __call__(self, output, labels, num_items_in_batch=None):
        self.calls += 1
        return torch.nn.functional.cross_entropy(output.logits[:, :-1].transpose(1, 2), labels[:, 1:]) / self.calls


@kit.needs("mid")
def test_a_loss_object_that_keeps_state_trains_the_same():
    def make(guard, **settings):
        return kit.trainer(guard, extra={"compute_loss_func": RunningScale()}, **settings)

    assert_unchanged(make, passed={"gradient-differs"})


def test_an_iterator_on_the_trainer_is_left_alone():
    class Replaying(hf.Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) * next(self.factors)

    def make(guard, **settings):
        trainer = kit.trainer(guard, cls=Replaying, **settings)
        trainer.factors = iter([1.0, 0.9])
        return trainer

    assert_unchanged(make, passed={"saving-crashes"})
