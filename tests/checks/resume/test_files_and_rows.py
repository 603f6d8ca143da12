"""A resume is stopped only where Trainer would crash, and is told which checkpoint and which rows to go on with."""

import os
import random
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import transformers as hf
from peft import get_peft_model

from tests import kit
from tests.checks.resume.test_resuming import CHECKPOINT, SETTINGS, first_run, resume
from tests.checks.saving.test_saving import llama
from trainguard import TrainGuard, TrainGuardError
from trainguard.checks.resume import fingerprint
from trainguard.scan.isolation.forked import TimeBudget

pytestmark = [kit.needs("mid"), pytest.mark.slow]

DAMAGE = {
    "missing": os.unlink,
    "empty": lambda path: os.truncate(path, 0),
    "cut": lambda path: os.truncate(path, os.path.getsize(path) // 2),
}
MODELS = {"whole": llama, "adapter": lambda: get_peft_model(llama(), kit.lora())}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_any_file_names_the_last_whole_checkpoint_and_stops_only_a_doomed_resume(damage, model):
    first_run(model=MODELS[model](), max_steps=4)
    shutil.copytree("out", "sound")
    for name in sorted(set(os.listdir(CHECKPOINT)) - {"README.md", "chat_template.jinja"}):
        shutil.rmtree("out")
        shutil.copytree("sound", "out")
        DAMAGE[damage](Path(CHECKPOINT, name))
        settings = {"model": MODELS[model](), "max_steps": 5, "save_strategy": "no"}
        guard, is_stopped = TrainGuard(), True
        with suppress(TrainGuardError):
            resume(guard, True, **settings)
            is_stopped = False
        assert [one for one in guard.report.findings if '"out/checkpoint-2"' in one.fix], name
        if is_stopped:
            with pytest.raises(Exception):  # noqa: B017 (each library raises its own)
                resume(None, True, **settings)


def test_a_run_killed_in_its_first_save_is_told_to_start_again():
    Path("out/checkpoint-2").mkdir(parents=True)
    with pytest.raises(TrainGuardError, match="without resume_from_checkpoint"):
        resume(TrainGuard(), True)


def test_a_folder_that_does_not_exist_is_left_to_trainer():
    with pytest.raises(ValueError, match="valid checkpoint") as raised:
        resume(TrainGuard(), "nowhere")
    assert not isinstance(raised.value, TrainGuardError)


@pytest.mark.parametrize("length", [{"max_steps": 6}, {"max_steps": -1, "num_train_epochs": 1}], ids=str)
def test_a_requeued_job_that_has_finished_exports_what_it_would_without_the_guard(length):
    first_run(**length)
    exports = []
    for guard in (None, TrainGuard()):
        trainer = kit.trainer(guard, **{**SETTINGS, **length, "save_strategy": "no"})
        trainer.train(resume_from_checkpoint=True)
        trainer.save_model("export")
        exports.append(Path("export/model.safetensors").read_bytes())
    assert exports[0] == exports[1] and kit.codes(guard.report.findings) == ["resume-has-no-steps"]


TOK = kit.tokenizer()
ROWS, OTHERS = kit.chat_rows(TOK), kit.chat_rows(TOK, seed=1)
# Unlike the global generators, it is not seeded by Trainer.
CHANCE = random.Random(0)


class Own(torch.utils.data.Dataset):
    def __init__(self, rows, change=dict):
        self.rows, self.change = rows, change

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.change(self.rows[index])


def with_noise(row):
    return {**row, "input_ids": [CHANCE.randrange(10, 400), *row["input_ids"][1:]]}


def noisy_table(rows):
    def transform(batch):
        return {**batch, "input_ids": [with_noise({"input_ids": ids})["input_ids"] for ids in batch["input_ids"]]}

    return kit.table(rows).with_transform(transform)


def verdict(checkpoint=CHECKPOINT, **settings):
    guard = TrainGuard()
    resume(guard, checkpoint, **settings)
    assert not guard.report.crashed
    return next((one.severity for one in guard.report.findings if one.code == "resume-changes-data"), None)


CONTAINERS = {
    "table": kit.table,
    "list": list,
    "own": Own,
    "random-own": lambda rows: Own(rows, with_noise),
    "random-transform": noisy_table,
    "seeded-shuffle": lambda rows: kit.table(rows).shuffle(seed=3),
    "new-ids": lambda rows: kit.table([{**row, "id": CHANCE.random()} for row in rows]),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_the_same_rows_built_again_are_quiet_and_other_rows_are_not(container):
    build = CONTAINERS[container]
    first_run(TrainGuard(), rows=build(ROWS), as_table=False)
    assert verdict(rows=build(ROWS), as_table=False) is None
    assert verdict(rows=build(OTHERS), as_table=False) == "warning"


def test_a_random_collator_is_no_change_of_data():
    def settings():
        texts = [{"input_ids": row["input_ids"]} for row in ROWS]
        collator = hf.DataCollatorForLanguageModeling(TOK, mlm_probability=0.5, seed=CHANCE.randrange(1, 99))
        return {"rows": texts, "model": kit.bert(TOK, hf.BertForMaskedLM), "collator": collator}

    first_run(TrainGuard(), **settings())
    assert verdict(**settings()) is None


@pytest.mark.parametrize("rows", [ROWS[::-1], [OTHERS[0], *ROWS[1:]]], ids=["reordered", "repaired"])
def test_another_order_or_a_repaired_row_is_info(rows):
    first_run(TrainGuard())
    assert verdict(rows=rows) == "info"


def test_each_checkpoint_is_compared_with_the_run_that_wrote_it():
    first_run(TrainGuard())
    assert verdict(rows=OTHERS) == "warning"
    assert verdict("out/checkpoint-6", rows=OTHERS, max_steps=8, output_dir="second") is None
    assert verdict("second/checkpoint-8", max_steps=10, output_dir="third") == "warning"
    assert verdict("out/checkpoint-2", save_strategy="no") is None
    first_run(None, rows=OTHERS)
    assert verdict(rows=OTHERS) is None


def test_the_checkpoint_of_a_stop_knows_its_rows_too():
    with pytest.raises(TrainGuardError) as stop:
        first_run(TrainGuard(), cls=kit.nan_at(4))
    assert verdict(stop.value.checkpoint, rows=OTHERS) == "warning"


def test_nothing_is_noted_without_a_report():
    first_run(TrainGuard(save_report=False))
    assert not Path("out/_trainguard").exists()


def test_a_large_table_is_told_by_a_sample(monkeypatch):
    monkeypatch.setattr(fingerprint, "_TABLE_ROWS", 10)
    first, same, other = (
        fingerprint.fingerprint_of(kit.table(kit.chat_rows(TOK, 200, seed)), TimeBudget(0)) for seed in (0, 0, 1)
    )
    assert first.is_sample and first == same and other.share_not_in(first) > 0.9


@pytest.mark.slow
def test_the_fingerprint_is_the_same_in_another_process():
    rows = kit.chats(4)
    code = f"from {fingerprint.__name__} import fingerprint_of; print(fingerprint_of({rows!r}, None))"
    root = {"PYTHONPATH": str(Path(__file__).parents[3]), "PYTHONHASHSEED": "1"}
    printed = subprocess.check_output([sys.executable, "-c", code], env={**os.environ, **root}, text=True)
    assert printed.strip() == str(fingerprint.fingerprint_of(rows, None)) != "None"
