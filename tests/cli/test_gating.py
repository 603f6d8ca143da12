"""What CI relies on: the exit status, and JSON alone on standard output."""

import json
import os
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from tests import kit
from tests.cli.test_commands import MODEL, call
from tests.data_files.test_reading import as_lines, saved
from trainguard import Report
from trainguard.cli import app

START = "from tests import kit\nfrom trainguard import GuardedTrainer, TrainGuard\n"
BROKEN = "kit.trainer({}, learning_rate=0.0).train()"
DOUBTFUL = "kit.trainer({}, warmup_steps=99).train()"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "flags", "script", "status", "is_stopped"),
    [
        ("", ["--fail-on", "never"], BROKEN.format(None), 0, False),
        ("", ["--fail-on", "never"], BROKEN.format("TrainGuard(fail_on='error')"), 0, False),
        ("", ["--fail-on", "error"], BROKEN.format("TrainGuard(fail_on='never')"), 1, True),
        ("", [], BROKEN.format("TrainGuard(fail_on='never')"), 1, False),
        ("", ["--ignore", "learning-rate-zero"], BROKEN.format("TrainGuard()"), 0, False),
        ("", ["--fail-on", "warning"], DOUBTFUL.format("None, cls=GuardedTrainer"), 1, True),
        ('fail-on = "warning"', [], DOUBTFUL.format(None), 1, True),
        ('fail-on = "warning"', [], DOUBTFUL.format("TrainGuard(fail_on='error')"), 1, False),
        ('fail-on = "warning"', ["--fail-on", "error"], DOUBTFUL.format(None), 0, False),
        ("", [], BROKEN.format("TrainGuard(fail_on='never')") + "; kit.trainer(None).train()", 1, False),
    ],
)
def test_flags_win_over_the_scripts_guard_and_that_over_the_file(settings, flags, script, status, is_stopped):
    saved("trainguard.toml", settings)
    result = call("run", "--json", *flags, saved("train.py", START + script))
    printed = json.loads(result.stdout)
    assert (result.exit_code, printed["stopped"]) == (status, is_stopped)
    assert bool(kit.codes(Report.from_dict(printed).findings)) == ("--ignore" not in flags)


@pytest.mark.slow
def test_json_is_printed_when_nothing_trains():
    result = call("run", "--json", saved("idle.py", START + "kit.trainer(None)"))
    printed = json.loads(result.stdout)
    assert result.exit_code == 2 and not printed["trainers"] and "built and not checked" in printed["not_checked"][0]


@pytest.mark.slow
def test_the_json_follows_a_scripts_crash():
    result = call("run", "--json", saved("train.py", START + "kit.trainer(None).train(); raise EOFError"))
    printed = json.loads(result.stdout)
    assert result.exit_code == 1 and [one["state"] for one in printed["trainers"]] == ["finished"]
    assert printed["command_failed"] and result.stderr.endswith("EOFError\n")


@pytest.mark.slow
def test_a_child_in_another_folder_obeys_the_settings_and_prints_nothing_into_the_json(tmp_path_factory):
    path = Path(saved("trainguard.toml", 'checks = ["rules"]')).absolute()
    saved(
        "rules.py",
        "from trainguard import Problem, RowFacts, check\n"
        "@check('ours', 'error')\ndef ours(rows: RowFacts): return Problem('no')",
    )
    child = [sys.executable, "-c", "print('child'); from tests import kit; kit.trainer(None).train()"]
    elsewhere = str(tmp_path_factory.mktemp("elsewhere"))
    parent = f"import atexit, subprocess\natexit.register(print, 'late')\nsubprocess.run({child}, cwd={elsewhere!r})"
    done = subprocess.run(
        [sys.executable, "-m", "trainguard", "run", "--json", saved("parent.py", parent)],
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])},
        capture_output=True,
        text=True,
    )
    report = Report.from_dict(json.loads(done.stdout))
    assert done.returncode == 1 and kit.codes(report.findings) == ["ours"] and str(path) in report.summary[-1]
    assert "child" in done.stderr and "late" in done.stderr


@pytest.mark.parametrize(
    "command",
    [["check", "chats.jsonl", *MODEL], pytest.param(["run", "train.py"], marks=pytest.mark.slow)],
    ids=["check", "run"],
)
@pytest.mark.parametrize(
    ("flags", "status", "is_said"),
    [([], 2, True), (["--json"], 2, True), (["--fail-on", "never"], 0, True), (["--ignore", "buggy"], 0, False)],
)
def test_a_crashed_check_never_exits_0_in_silence(command, flags, status, is_said, own_checks, monkeypatch):
    saved("trainguard.toml", 'checks = ["buggy_rules"]')
    saved(
        "buggy_rules.py",
        "from trainguard import RowFacts, check\n@check('buggy')\ndef buggy(rows: RowFacts): raise KeyError",
    )
    monkeypatch.setenv("TRAINGUARD_SETTINGS", "trainguard.toml")
    monkeypatch.delitem(sys.modules, "buggy_rules", raising=False)
    saved("chats.jsonl", as_lines(kit.chats()))
    saved("train.py", START + "kit.trainer(TrainGuard(quiet=True)).train()")
    result = call(command[0], *flags, *command[1:])
    assert result.exit_code == status and ("these crashed: buggy" in result.stderr) == is_said
    assert ("KeyError" in result.stderr) or "--json" not in flags


@pytest.mark.parametrize("command", [["check"], ["check", "--json"], ["clean", "-o", "clean.jsonl"]], ids=" ".join)
def test_a_reader_that_leaves_early_costs_neither_the_page_nor_the_status(command):
    reader, writer = os.pipe()
    os.close(reader)
    chats = saved("chats.jsonl", as_lines(kit.chats()))
    with open(writer, "w") as closed_pipe, redirect_stdout(closed_pipe), pytest.raises(SystemExit) as ending:
        app([*command, chats, *map(str, MODEL), "--html", "report.html"])
    assert ending.value.code == 0 and "checks passed" in Path("report.html").read_text()
