import json
import math
import pickle
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import kit
from tests.checks.doctor.test_saved_runs import judged, train, with_adapter
from tests.checks.learning.test_curve import coin_flips, evaluated, overfitting
from tests.checks.loss.test_first_predictions import pretrained_language_model
from tests.cli.test_commands import call
from trainguard import Coverage, audit_run

NAN = math.nan


def log_of(losses, norms=None, every=10, **others):
    history = [
        {"step": every * (index + 1), "loss": loss, "learning_rate": 1e-4, **others}
        for index, loss in enumerate(losses)
    ]
    for record, norm in zip(history, norms or (), strict=False):
        record["grad_norm"] = norm
    Path("trainer_state.json").write_text(json.dumps({"global_step": every * len(losses), "log_history": history}))
    return [(one.code, one.severity) for one in audit_run(".").findings if one.severity != "info"]


def files_of(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).rglob("*") if path.is_file()}


def test_it_changes_nothing_and_unpickles_nothing(monkeypatch):
    train(cls=kit.nan_at(10))
    before = files_of("out")
    for module, name in ((torch, "load"), (pickle, "load"), (pickle, "loads"), (pickle, "Unpickler")):
        monkeypatch.setattr(module, name, None)
    report = audit_run("out")
    assert report.figures["keep_step"] == 8 and not report.crashed
    assert files_of("out") == before


def test_a_checkpoint_or_its_log_stands_for_the_run_up_to_there():
    train(cls=kit.nan_at(10))
    assert audit_run("out/checkpoint-8").ok and audit_run("out/checkpoint-8/trainer_state.json").ok
    assert "keep checkpoint-8" in audit_run("out/checkpoint-12").errors[0].fix
    shutil.copy("out/checkpoint-12/trainer_state.json", "state (1).json")
    assert kit.codes(audit_run("state (1).json").findings) == ["log-not-finite"]


def test_the_best_checkpoint_is_kept_after_the_folder_has_moved():
    settings = {"save_strategy": "steps", "save_steps": 5, "load_best_model_at_end": True}
    trainer = evaluated(None, coin_flips(16), coin_flips(32, seed=1), **settings)
    trainer.train()
    Path("out").rename("elsewhere")
    assert trainer.state.best_model_checkpoint.endswith(f"-{audit_run('elsewhere').figures['keep_step']}")


def test_the_checkpoint_before_a_climb_is_kept():
    cls = kit.loss_changed(lambda loss, step: loss * (30 if step > 25 else 1))
    report = judged(model=pretrained_language_model(), cls=cls, max_steps=40, save_steps=10, learning_rate=1e-5)
    assert kit.codes(report.findings) == ["loss-climbs"] and report.figures["keep_step"] == 20


@pytest.mark.parametrize("is_readable", [True, False])
def test_pickled_weights_are_judged_if_they_hold_only_tensors(is_readable):
    train(cls=kit.nan_at(10))
    for path in Path("out").glob("*/model.safetensors"):
        torch.save({**load_file(path), "origin": None if is_readable else path}, path.with_name("pytorch_model.bin"))
        path.unlink()
    report = audit_run("out")
    assert kit.codes(report.findings) == ["saved-weights-not-finite" if is_readable else "log-not-finite"]
    assert is_readable or report.coverage is Coverage.PARTIAL
    assert "keep checkpoint-8" in report.summary[-1] and ("by the log alone" in report.summary[-1]) != is_readable


@pytest.mark.parametrize(
    ("key", "value", "is_ok"), [("mask", -math.inf, True), ("mask", NAN, False), ("a.weight", math.inf, False)]
)
def test_weights_with_no_log(key, value, is_ok):
    save_file({key: torch.tensor([1.0, value]), "ids": torch.arange(3)}, "model.safetensors")
    report = audit_run(".")
    assert report.ok == is_ok and "log-not-finite" in {entry.code for entry in report.skipped}


@pytest.mark.parametrize("tensors", [{}, {"a.lora_B.weight": torch.zeros(0)}])
def test_a_final_adapter_that_is_empty(tensors):
    train(model=with_adapter())
    save_file(tensors, "out/adapter_model.safetensors")
    (found,) = audit_run("out").errors
    assert found.code == "checkpoint-damaged" and "keep checkpoint-12" in found.fix


@pytest.mark.parametrize(
    ("losses", "norms", "others", "expected"),
    [
        ([2, 1.5, 0, 0], [1, 1, "nan", "nan"], {}, [("log-not-finite", "error")]),
        ([2, 1.5, NAN, NAN], None, {}, [("log-not-finite", "error")]),
        ([2, 1.5, 0, 0], None, {}, [("log-not-finite", "warning")]),
        ([2, 1.5, 1.4, 1.3], [math.inf, NAN, 1, 1], {}, []),
        ([2, 0.3, 0.01, 0.0001, 0, 0, 0], [2, 1, 0.1, 1e-3, 1e-4, 1e-4, 1e-5], {}, []),
        ([2, 0.3, 0.01, 0.0001, 0, 0, 0], None, {}, []),
        ([0, 0, 0, 0], [1, 1, 1, 0], {"reward": 1}, []),
        ([0, 0, 0, 0], [0, 0, 0, 0], {"reward": 1}, [("log-shows-no-learning", "error")]),
        ([0.6931] * 6, [1] * 6, {"rewards/accuracies": 0}, [("log-shows-no-learning", "warning")]),
        ([2, 1.6, 1.4, 1.3, 3, 7, 7.2, 7.1, 7], [1] * 9, {}, [("loss-climbs", "warning")]),
        ([2, 1.6, 1.4, 9, 1.4, 1.3, 1.2], [1] * 7, {}, []),
        ([2, 1.5, 1, 0.5], [0] * 4, {}, []),
        ([0.5, 0.2, 0.02, 0, 0, 0], [1, 1, 0.1, 0, 0, 0], {}, []),
        ([4e-5, 3.6e-5, 3.3e-5, 3e-5, 2.8e-5], [1] * 5, {}, []),
    ],
)
def test_logs(losses, norms, others, expected):
    assert log_of(losses, norms, **others) == expected


@pytest.mark.parametrize("seed", range(5))
def test_any_log_is_judged_or_refused(seed):
    rng = random.Random(seed)
    values = [0, 1, 2.5, -3, 1e30, 1e308, 10**400, NAN, math.inf, None, "nan", "text", [], {}, True]
    keys = ["step", "step", "loss", "grad_norm", "learning_rate", "eval_loss", "eval_a_loss", "reward"]
    for _ in range(40):
        history = [
            {"step": step, **{key: rng.choice(values) for key in rng.sample(keys, 3)}}
            for step in range(rng.randrange(40))
        ]
        state = {key: rng.choice(values) for key in ("global_step", "max_steps", "best_model_checkpoint")}
        Path("trainer_state.json").write_text(json.dumps({**state, "log_history": history}))
        report = audit_run(".")
        assert not report.crashed, report.skipped
        assert report.to_html() and json.dumps(report.to_dict(), allow_nan=False)


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (None, "holds no trainer_state.json"),
        ('{"log_hist', "cut or damaged"),
        ("", "cut or damaged"),
        ("{}", "no log_history"),
    ],
)
def test_the_command_refuses_what_it_cannot_read(content, says):
    Path("run").mkdir()
    if content is not None:
        Path("run/trainer_state.json").write_text(content)
    result = call("doctor", "run")
    assert result.exit_code == 2 and says in " ".join(result.output.split())


def test_a_folder_of_runs_names_them():
    train(output_dir="runs/first", max_steps=4)
    with pytest.raises(ValueError, match="try runs/first"):
        audit_run("runs")


def test_the_command():
    train()
    assert call("doctor", "out").exit_code == 0
    Path("out/checkpoint-4/model.safetensors").write_bytes(b"cut")
    result = call("doctor", "out", "--json", "--html", "page.html")
    assert result.exit_code == 0 and json.loads(result.stdout)["findings"][0]["code"] == "checkpoint-damaged"
    assert "keep checkpoint-12" in Path("page.html").read_text()
    assert call("doctor", "out", "--fail-on", "warning").exit_code == 1
    assert call("doctor", "out", "--fail-on", "warning", "--ignore", "checkpoint-damaged").exit_code == 0


def zero_the_end(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("config.json", lambda path: path.write_text('{"archi')),
        ("tokenizer.json", lambda path: path.write_text("")),
        ("rng_state.pth", lambda path: path.write_bytes(path.read_bytes()[:500])),
        ("model.safetensors", zero_the_end),
        ("model.safetensors", Path.unlink),
        ("model.safetensors", lambda path: path.rename(path.with_name("model-00001-of-00002.safetensors"))),
        ("rng_state_0.pth", lambda path: path.symlink_to("gone")),
    ],
)
def test_damage_to_the_latest_checkpoint(name, damage):
    train(max_steps=8)
    damage(Path("out/checkpoint-8") / name)
    report = audit_run("out")
    assert kit.codes(report.errors) == ["checkpoint-damaged"] and report.figures["keep_step"] == 4


@kit.needs("mid")
def test_the_final_model_of_a_run_that_was_resumed_is_not_the_latest():
    first = train(max_steps=4)
    first.save_model(), first.save_state()
    kit.trainer(None, max_steps=8, save_strategy="steps", save_steps=4).train(resume_from_checkpoint=True)
    assert audit_run("out").figures["keep_step"] == 8


@pytest.mark.parametrize("rate", [0.0, 2.0])
def test_no_checkpoint_of_a_useless_run_is_called_good(rate):
    report = judged(model=pretrained_language_model(), learning_rate=rate, max_steps=16)
    assert "keep_step" not in report.figures and report.summary[-1] == "no checkpoint is worth keeping"


@pytest.mark.slow
def test_the_only_checkpoint_left_is_not_called_the_best():
    overfitting(None, save_total_limit=1).train()
    (line,) = (line for line in audit_run("out").summary if line.startswith("keep"))
    assert "of those that are left" in line and "had a lower eval_loss" in line and "no checkpoint of it" in line
    overfitting(None, output_dir="whole").train()
    assert "had a lower" not in str(audit_run("whole"))


def test_a_best_checkpoint_that_was_deleted_is_named():
    train()
    state = Path("out/checkpoint-12/trainer_state.json")
    state.write_text(json.dumps({**json.loads(state.read_text()), "best_model_checkpoint": "out/checkpoint-4"}))
    shutil.rmtree("out/checkpoint-4")
    assert "checkpoint-4 was the best by the run's own metric, and is gone" in str(audit_run("out"))
