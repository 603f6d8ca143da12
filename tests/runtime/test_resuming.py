"""A resume is stopped only where Trainer would crash, and is told which checkpoint and which rows to go on with."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from peft import get_peft_model

from tests import kit
from tests.checks.scenarios.resuming import CHECKPOINT, SETTINGS, first_run, resume
from tests.checks.scenarios.saving import llama
from trainguard import TrainGuard, TrainGuardError

pytestmark = kit.needs("mid")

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
