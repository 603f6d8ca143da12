"""What a run leaves for verify: through resumes, stops and reruns, as stored data, and on the command line."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from tests import kit
from tests.checks.shipping import runs
from tests.checks.shipping.runs import TOK, adapted, base, saved
from tests.cli.test_commands import call
from trainguard import Report, TrainGuard, TrainGuardError, audit_run, guard_loop, verify
from trainguard.checks.shipping.fingerprint import Fingerprint

FILE = Path("out/_trainguard/fingerprint.dat")
SAVES = {"save_strategy": "steps", "save_steps": 2}
EXAMPLE = Path(__file__).parents[2] / "data/fingerprint-v1"


def codes(shipped, run="out"):
    return kit.codes(verify(shipped, run=run).findings)


def test_a_run_ends_with_the_command_and_its_report_shows_it(capsys):
    runs.fit(kit.llama(TOK), guard=TrainGuard(), output_dir="my run")
    command = "trainguard verify MODEL_FOLDER --run 'my run'"
    assert command in capsys.readouterr().err
    assert Report.load("my run/_trainguard/report.json").verify_command == command
    assert "trainguard verify MODEL_FOLDER" in Path("my run/_trainguard/report.html").read_text()


def test_without_a_report_there_is_no_fingerprint():
    runs.fit(kit.llama(TOK), guard=(guard := TrainGuard(save_report=False)))
    assert not guard.report.verify_command and not Path("out/_trainguard").exists()
    result = call("verify", "final", "--run", "out")
    assert result.exit_code == 2 and "save_report=False" in result.stderr


@pytest.mark.slow
@kit.needs("mid")
@pytest.mark.parametrize("output_dir", ["out", "elsewhere"])
def test_it_survives_a_resume_and_the_rotation_of_checkpoints(output_dir):
    runs.full()
    shutil.copytree("out/checkpoint-2", "early")
    runs.fit(base(), resume="out/checkpoint-4", max_steps=8, save_total_limit=1, output_dir=output_dir, **SAVES)
    assert codes("final", output_dir) == []
    assert codes("base", output_dir) == ["shipped-untrained"]
    assert "checkpoint-2" in verify("early", run=output_dir).warnings[0].message


@pytest.mark.slow
def test_a_stop_records_the_step_that_it_saves():
    with pytest.raises(TrainGuardError) as stop:
        runs.fit(kit.llama(TOK), guard=TrainGuard(quiet=True), cls=kit.nan_at(4), **SAVES)
    report = verify(stop.value.checkpoint, run="out")
    assert not report.findings and "was last saved at step 3" in report.summary[0]


@pytest.mark.slow
def test_a_second_run_in_the_same_output_dir_tells_the_first_ones_model():
    runs.full()
    os.rename("final", "first")
    runs.fit(base(), kit.chat_rows(TOK, seed=3), learning_rate=3e-3)
    assert codes("final") == []
    (finding,) = verify("first", run="out").findings
    assert "previous run" in finding.message
    assert codes("first", FILE.with_name("fingerprint-previous.dat")) == []


@pytest.mark.slow
def test_the_best_checkpoint_may_be_what_a_run_ends_with():
    strategy = "eval_strategy" if hasattr(hf.TrainingArguments, "eval_strategy") else "evaluation_strategy"
    settings = {strategy: "steps", "eval_steps": 2, "metric_for_best_model": "loss", "greater_is_better": True, **SAVES}
    runs.fit(kit.llama(TOK), held_out=kit.chat_rows(TOK, 4, seed=1), load_best_model_at_end=True, **settings)
    assert codes("final") == codes("out/checkpoint-2") == []
    assert "the best one, of step 2" in verify("out/checkpoint-6", run="out").warnings[0].message


def test_it_stays_small_however_many_saves_there_are():
    runs.full()
    fingerprint = Fingerprint.read(FILE)
    for step in range(7, 1200):
        fingerprint = replace(fingerprint, step=step, best_step=4).with_save()
    fingerprint.write(FILE)
    assert FILE.stat().st_size < 2 * 2**20 and len(fingerprint.saved_steps) > 250
    assert "checkpoint-4" in verify("out/checkpoint-4", run="out").findings[0].message


def test_a_stored_fingerprint_of_version_1_opens():
    report = verify(EXAMPLE / "adapter", run=EXAMPLE / "fingerprint.dat")
    assert not report.findings and report.figures["kept"] == pytest.approx(1, abs=1e-3)
    stored = Fingerprint.read(EXAMPLE / "fingerprint.dat")
    assert (stored.saved_steps, stored.format.stop_tokens) == ([2, 4], {"2": "<|im_end|>"})
    assert stored.tokenizer.generation_prompt == "<|im_end|>\n<|im_start|>assistant\n"
    shutil.copytree(EXAMPLE / "adapter", "adapter")
    TOK.save_pretrained("adapter")
    assert codes(runs.edit("adapter/adapter_config.json", lora_alpha=16), EXAMPLE) == ["shipped-update-scaled"]


def rewrite(**changes):
    with safe_open(FILE, "np") as file:
        metadata = file.metadata()
    save_file({key: np.array(values) for key, values in load_file(FILE).items()}, FILE, {**metadata, **changes})


@pytest.mark.parametrize(
    ("spoil", "says"),
    [
        (lambda: FILE.write_bytes(FILE.read_bytes()[:-100]), "cut or damaged"),
        (lambda: FILE.write_bytes(b""), "cut or damaged"),
        (lambda: FILE.write_bytes(FILE.read_bytes()[:-4] + b"flip"), "checksum"),
        (lambda: rewrite(version="2"), "format version 2"),
        (lambda: shutil.copy("final/model.safetensors", FILE), "no trainguard fingerprint"),
        (lambda: FILE.unlink(), "nothing to compare with"),
        (lambda: shutil.rmtree("final"), "no such folder"),
        (lambda: os.remove("final/model.safetensors"), "holds no model"),
    ],
)
def test_what_cannot_be_judged_is_status_2(spoil, says):
    runs.full()
    spoil()
    result = call("verify", "final", "--run", "out")
    assert result.exit_code == 2 and says in result.stderr and not result.stdout


class Opens:
    def __reduce__(self):
        return open, ("was-run", "w")


def test_nothing_is_unpickled_and_no_code_of_the_folder_runs():
    runs.full()
    os.remove("final/model.safetensors")
    torch.save({"weight": Opens()}, "final/pytorch_model.bin")
    Path("final/own.py").write_text("open('was-run', 'w')")
    runs.edit("final/config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})
    runs.edit("final/tokenizer_config.json", tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", "own.Own"]})
    result = call("verify", "final", "--run", "out")
    assert result.exit_code == 2 and "never unpickled" in result.stdout
    assert call("verify", "final", "--run", "out", "--generate").exit_code == 2
    assert not os.path.exists("was-run")


def test_the_commands_status_and_json():
    runs.lora()
    assert call("verify", "final", "--run", "out").exit_code == 0
    assert call("verify", "base", "--run", "out").exit_code == 1
    arguments = ("verify", saved(adapted().merge_and_unload(), None), "--run", "out", "--fail-on", "warning", "--json")
    result = call(*arguments)
    assert result.exit_code == 1 and json.loads(result.stdout)["findings"][0]["code"] == "shipped-tokenizer-differs"
    assert call(*arguments, "--tokenizer", "base").exit_code == 0


def test_doctor_verifies_the_final_model_that_it_recommends():
    runs.lora()
    saved(adapted().merge_and_unload(), None, "out/final")
    assert kit.codes(audit_run("out").findings) == ["shipped-tokenizer-differs"]
    TOK.save_pretrained("out/final")
    report = audit_run("out")
    assert not kit.codes(report.findings) and "shipped-untrained" in report.passed
    assert any(line.startswith("keep the final model") for line in report.summary)
    saved(base(), TOK, "out/final")
    report = audit_run("out")
    assert kit.codes(report.findings) == ["shipped-untrained"] and report.figures["keep_step"] == 6
    assert any(line.startswith("keep checkpoint-6") for line in report.summary)


def test_doctor_does_not_judge_a_run_by_another_ones_fingerprint():
    runs.full()
    trainer = kit.trainer(None, model=base(), max_steps=6, learning_rate=1e-2, **SAVES)
    trainer.train()
    trainer.save_model()
    report = audit_run("out")
    assert not kit.codes(report.findings) and "is another run's" in str(report)


def test_a_loop_of_the_users_own_leaves_one_too():
    runs.save_base()
    model = base().train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    loader = torch.utils.data.DataLoader(kit.chat_rows(TOK), 4, collate_fn=hf.DataCollatorForSeq2Seq(TOK))
    with guard_loop(model, optimizer, loader, tokenizer=TOK, output_dir="out") as guard:
        for batch in loader:
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert guard.report.verify_command and not guard.report.crashed
    report = verify(saved(model), run="out", prompt=[kit.user("When?")])
    assert not report.findings and {"shipped-stop-token-lost", "prompt-not-as-trained"} <= set(report.passed)
    assert codes("base") == ["shipped-untrained"]
