"""The settings file: how it is found, what it refuses, and what it rules."""

import json
import os
import pickle
import signal
import sys
from pathlib import Path

import pytest
import transformers as hf

import trainguard
from tests import kit
from tests.checks.token_files import test_token_files as token_files
from tests.cli.test_commands import MODEL, call
from tests.data_files.test_reading import as_lines, saved
from trainguard import Problem, RowFacts, TrainGuard, TrainGuardError, audit, audit_data, check
from trainguard.core.registry import all_checks
from trainguard.core.settings import load_options
from trainguard.core.settings.options import Options

TOK = kit.tokenizer()
HOUSE_RULES = '''
from trainguard import Problem, RowFacts, check, row_excerpt, trained_text

@check("answers-name-days", "error")
def answers_name_days(rows: RowFacts):
    """Our answers give dates."""
    found = [index for index in range(len(rows)) if "days" in trained_text(rows, index)]
    if found:
        return Problem("answers count days", rows=rows.numbers[found], excerpts=[row_excerpt(rows, found[0])])
'''


def settings(text):
    return Path(saved("trainguard.toml", text)).absolute()


@pytest.fixture
def house_rules(own_checks):
    saved("tools/house_rules.py", HOUSE_RULES)
    yield
    for name in ("house_rules", "tools", "tools.house_rules"):
        sys.modules.pop(name, None)


def test_the_nearest_file_wins_and_files_are_not_merged(monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(Path("home").absolute()))
    top = Path.cwd()
    saved("project/job/pyproject.toml", '[project]\ndependencies = ["trainguard"]')
    saved("project/job/deep/pyproject.toml", "not = = toml")
    monkeypatch.chdir("project/job/deep")
    assert load_options() == Options()
    nearer_and_nearer = [
        ("home/trainguard/trainguard.toml", "quiet = true\n"),
        ("trainguard.toml", ""),
        ("project/pyproject.toml", "[tool.trainguard]\n"),
        ("project/trainguard.toml", "\ufeff"),
        ("project/.trainguard.toml", ""),
    ]
    for number, (name, start) in enumerate(nearer_and_nearer):
        saved(str(top / name), f"{start}skip-steps = {number}")
        assert load_options() == Options(quiet=number == 0, skip_steps=number, settings_file=str(top / name))
    monkeypatch.setenv("TRAINGUARD_SETTINGS", str(top / "trainguard.toml"))
    assert load_options().skip_steps == 1
    monkeypatch.setenv("TRAINGUARD_SETTINGS", "gone.toml")
    with pytest.raises(ValueError, match="no such file"):
        TrainGuard()


@pytest.mark.parametrize("marker", [".git/HEAD", ".git"], ids=["clone", "worktree"])
def test_the_search_stops_at_the_root_of_the_repository(marker, monkeypatch):
    settings("skip-steps = 1")
    saved(f"project/{marker}", "")
    Path("project/job").mkdir()
    monkeypatch.chdir("project/job")
    assert load_options() == Options()
    saved("../trainguard.toml", "skip-steps = 2")
    assert load_options().skip_steps == 2


as_root = pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="only root can give a file away")


@as_root
@pytest.mark.parametrize("kind", ["file", "broken file", "link"])
def test_another_users_file_is_named_once_and_not_read(kind, monkeypatch, capsys):
    path = Path("trainguard.toml").absolute()
    if kind == "link":
        path.symlink_to(saved("mine.toml", "skip-steps = 1"))
    else:
        path.write_text("skip-steps = 1" if kind == "file" else "= =")
    for name in (path, saved("job/pyproject.toml", '[project]\ndependencies = ["trainguard"]')):
        os.lchown(name, 4321, 4321)
    monkeypatch.chdir("job")
    assert load_options() == load_options() == Options()
    (said,) = capsys.readouterr().err.splitlines()
    assert str(path) in said and "TRAINGUARD_SETTINGS" in said
    path.write_text("skip-steps = 1")
    monkeypatch.setenv("TRAINGUARD_SETTINGS", str(path))
    assert load_options().skip_steps == 1


@as_root
@pytest.mark.parametrize(("marker", "working_folder"), [(".git/HEAD", "checkout/made-by-root"), ("a.py", "checkout")])
def test_root_in_a_container_obeys_the_checkout_of_a_user(marker, working_folder, monkeypatch, capsys):
    saved(f"checkout/{marker}", "")
    Path("checkout/made-by-root").mkdir()
    for name in ("checkout", saved("checkout/trainguard.toml", "skip-steps = 1")):
        os.chown(name, 4321, 4321)
    monkeypatch.chdir(working_folder)
    assert load_options().skip_steps == 1 and not capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ('fail_on = "never"', "unknown key 'fail_on'; did you mean 'fail-on'"),
        ('fail-on = "warn"', 'fail-on is "error", "warning" or "never", not \'warn\''),
        ('ignore = ["double-boss"]', "did you mean 'double-bos'"),
        ('ignore = "double-bos"', "ignore is a list"),
        ('[severity]\nno-step = "info"', "did you mean 'no-steps'"),
        ('[severity]\nno-steps = "off"', "the severity of no-steps is"),
        ("[severity]\nquiet = true", "move it above"),
        ('quiet = "false"', "quiet is true or false"),
        ("skip-steps = true", "a whole number"),
        ("skip-steps = -1", "skip-steps cannot be negative"),
        ("scan-seconds = nan", "scan-seconds must be above 0"),
        ("[tool.trainguard]\nquiet = true", "at the top of this file"),
        ("quiet = ", "cannot be read as TOML"),
        ('checks = ["nowhere"]', "No module named 'nowhere'"),
        ('checks = ["nowhere.py"]', "no such file"),
        ('checks = ["os.py"]', "another module is named os"),
        ('checks = ["exits.py"]', "cannot be loaded: SystemExit"),
        ('checks = ["string"]', "there is no check in string"),
    ],
)
def test_a_bad_file_is_refused_by_name(text, says):
    path = settings(text)
    saved("os.py", "")
    saved("exits.py", "raise SystemExit(0)")
    with pytest.raises(ValueError) as caught:
        TrainGuard()
    assert str(caught.value).startswith(f"{path}: ") and says in str(caught.value)
    for command in (["explain"], ["doctor", "."], ["run", "os.py"], ["show", "os.py", *MODEL]):
        result = call(command[0], "--settings", path, *command[1:])
        assert result.exit_code == 2 and says in result.output


@pytest.mark.parametrize("heading", ["tool.train-guard", "tool.TrainGuard", "trainguard"])
def test_a_misspelled_table_is_refused(heading):
    saved("pyproject.toml", f"[{heading}]\nquiet = true")
    with pytest.raises(ValueError, match=f"{heading}.; did you mean"):
        load_options()


def test_an_argument_wins_even_at_its_default_and_ignores_add_up():
    settings('fail-on = "never"\nquiet = true\nscan-seconds = 5\nignore = ["double-bos"]')
    options = TrainGuard(fail_on="error", ignore=["no-steps"]).options
    assert (options.fail_on, options.quiet, options.scan_seconds) == ("error", True, 5)
    assert options.ignore == {"double-bos", "no-steps"}
    with pytest.raises(TypeError, match="failon"):
        TrainGuard(failon="never")


def test_the_file_rules_a_guarded_trainer_and_the_summary_names_it(capsys):
    path = settings('ignore = ["learning-rate-zero"]')
    trainer = kit.trainer(None, cls=trainguard.GuardedTrainer, learning_rate=0.0)
    trainer.train()
    assert trainer.guard.report.ok and f"settings from {path}" in capsys.readouterr().err


def test_a_raised_severity_stops_the_run():
    path = settings('severity.warmup-covers-run = "error"')
    with pytest.raises(TrainGuardError, match=r"error\[warmup-covers-run\]") as caught:
        kit.trainer(TrainGuard(), warmup_steps=99).train()
    assert str(path) in str(caught.value)


def test_a_lowered_severity_lets_the_run_go_on_and_its_symptoms_stay_quiet(own_checks):
    @check("cause", "error", explains=["symptom"])
    def cause(schedule: trainguard.ScheduleFacts):
        return Problem("before step 1")

    @check("symptom", "error")
    def symptom(step: trainguard.StepFacts):
        return Problem("in each step")

    settings('severity.cause = "warning"')
    kit.trainer(guard := TrainGuard()).train()
    assert [(one.code, one.severity) for one in guard.report.findings if one.severity.weight] == [("cause", "warning")]


@pytest.mark.parametrize("entry", ["tools.house_rules", "tools/house_rules.py"])
def test_the_teams_checks_run_in_the_callback_and_the_commands(entry, house_rules, monkeypatch):
    settings(f'checks = ["{entry}"]\nseverity.answers-name-days = "warning"')
    saved("below/chats.jsonl", as_lines(kit.chats()))
    monkeypatch.chdir("below")
    kit.trainer(guard := TrainGuard()).train()
    assert kit.codes(guard.report.warnings) == ["answers-name-days"] and len(guard.report.warnings[0].rows) == 24
    result = call("check", "chats.jsonl", *MODEL, "--fail-on", "warning")
    assert result.exit_code == 1 and "warning[answers-name-days]" in result.stdout
    assert call("check", "chats.jsonl", *MODEL, "--fail-on", "warning", "--ignore", "answers-name-days").exit_code == 0
    explained = call("explain", "answers-name-days").stdout
    assert "Our answers give dates" in explained and "sets its severity to warning" in explained


READING_COMMANDS = [
    ["check", "chats.jsonl", *MODEL],
    ["show", "chats.jsonl", *MODEL],
    ["clean", "chats.jsonl", *MODEL, "-o", "clean.jsonl", "--overwrite"],
    ["tokens", "ids.bin", "--sequence-length", 8, "--global-batch-size", 2],
    ["doctor", "."],
    ["explain"],
]


@pytest.mark.parametrize("command", READING_COMMANDS, ids=lambda command: command[0])
def test_a_command_that_reads_data_imports_checks_only_from_a_named_file(command, house_rules):
    saved("chats.jsonl", as_lines(kit.chats()))
    path = settings('checks = ["tools/house_rules.py"]')
    refused = call(*command)
    assert refused.exit_code == 2 and "tools/house_rules.py" in refused.stderr and "--settings" in refused.stderr
    assert "asks to run" not in call(*command, "--settings", os.devnull).output
    assert "house_rules" not in sys.modules
    assert "asks to run" not in call(*command, "--settings", path).output
    assert "house_rules" in sys.modules and "TRAINGUARD_SETTINGS" not in os.environ


@pytest.mark.parametrize("way", ["variable", "own folder"])
def test_the_user_may_choose_a_file_once_for_all_commands(way, house_rules, monkeypatch):
    path = saved(".config/trainguard/trainguard.toml", 'checks = ["../../tools/house_rules.py"]')
    if way == "variable":
        monkeypatch.setenv("XDG_CONFIG_HOME", "elsewhere")
        monkeypatch.setenv("TRAINGUARD_SETTINGS", path)
    assert "answers-name-days" in call("explain").stdout


def test_a_pickled_guard_brings_the_teams_checks_to_a_new_process(house_rules):
    settings('checks = ["tools/house_rules.py"]')
    pickled = pickle.dumps(TrainGuard())
    del sys.modules["house_rules"], all_checks()["answers-name-days"]
    with pytest.raises(TrainGuardError, match="answers-name-days"):
        kit.trainer(pickle.loads(pickled)).train()


def test_a_check_reads_a_rows_text(own_checks):
    read = []

    @check("reads-text")
    def reads_text(rows: RowFacts):
        read.append((trainguard.input_text(rows, 1), trainguard.trained_text(rows, 1)))

    question, answer, _ = kit.facts()[1]
    audit(kit.trainer(None))
    asked = kit.render(TOK, [kit.user(question)], add_generation_prompt=True)
    assert read.pop() == (f"{asked}{answer}<|im_end|>", f"{answer}<|im_end|>")
    pairs = [{"input_ids": kit.ids(TOK, one), "labels": kit.ids(TOK, other)} for one, other, _ in kit.facts()]
    audit(kit.trainer(None, pairs, model=kit.t5(TOK), cls=hf.Seq2SeqTrainer))
    assert read.pop() == (question, answer)


def test_a_check_that_reads_text_is_skipped_without_a_tokenizer(own_checks):
    @check("reads-text", batches=True)
    def reads_text(rows: RowFacts):
        trainguard.input_text(rows, 0)

    report = trainguard.audit_batch({"input_ids": [[5, 6], [7, 8]]}, kit.llama(TOK))
    assert "no tokenizer" in {entry.code: entry.reason for entry in report.skipped}["reads-text"]


@pytest.mark.parametrize(
    ("body", "says"),
    [
        (lambda rows: sys.exit(0), "called sys.exit"),
        (lambda rows: True, "a Problem or None, not bool"),
        (lambda rows: Problem("long", evidence=rows.counts.length.max()), "evidence is a string"),
        (lambda rows: Problem("long", excerpts=[trainguard.input_text(rows, 0)]), "row_excerpt"),
        (lambda rows: Problem("long", edits={"max_length": 9}), "Edit("),
        (lambda rows: Problem("long", edits=[trainguard.Edit("max_length", rows.counts.length.max())]), "JSON"),
        (lambda rows: Problem("long", rows=rows.counts.length > 9), "not a mask"),
    ],
)
def test_a_slip_in_a_check_is_a_named_crash_and_the_run_keeps_its_report(body, says, own_checks, capsys):
    @check("ours")
    def ours(rows: RowFacts):
        return body(rows)

    kit.trainer(TrainGuard(quiet=True)).train()
    (line,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("trainguard")]
    assert "skipped ours" in line and says in line
    assert trainguard.Report.load("out/_trainguard/report.json").crashed == ("ours",)


def test_a_signal_handler_may_end_the_process_during_a_check(own_checks):
    @check("ours")
    def ours(rows: RowFacts):
        signal.raise_signal(signal.SIGTERM)

    earlier = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        with pytest.raises(SystemExit, match="143"):
            audit(kit.trainer(None))
    finally:
        signal.signal(signal.SIGTERM, earlier)


def test_the_file_rules_check_and_clean_and_a_flag_wins():
    path = settings('fail-on = "never"\nexcerpts = false')
    data = saved("chats.jsonl", as_lines(kit.chats()))
    result = call("check", data, *MODEL, "--max-length", 8)
    assert result.exit_code == 0 and f"settings from {path}" in result.stdout and "ship" not in result.output
    assert call("check", data, *MODEL, "--max-length", 8, "--fail-on", "error").exit_code == 1
    assert not audit_data(data, TOK, max_length=8).errors[0].excerpts

    data = saved("one-bad.jsonl", as_lines([*kit.chats(), {"messages": [kit.user("Anyone?")]}]))
    result = call("clean", data, *MODEL, "-o", "first.jsonl", "--fail-on", "error", "--json")
    (rejected,) = json.loads(result.stdout)["rejected"]
    assert result.exit_code == 0
    settings(f'severity.{rejected["code"]} = "error"')
    assert call("clean", data, *MODEL, "-o", "second.jsonl").exit_code == 1


def test_the_file_rules_tokens_and_doctor():
    tokens = ["tokens", token_files.raw(token_files.tokens()), "--sequence-length", 8, "--global-batch-size", 10**6]
    (code,) = [
        one["code"] for one in json.loads(call(*tokens, "--json").stdout)["findings"] if one["severity"] == "error"
    ]
    kit.trainer(None, save_strategy="steps", save_steps=1).train()
    Path("out/checkpoint-2/model.safetensors").write_bytes(b"cut")
    found = json.loads(call("doctor", "out", "--json").stdout)["findings"][0]["code"]
    settings(f'fail-on = "warning"\nignore = ["{code}"]')
    assert (call(*tokens).exit_code, call("doctor", "out").exit_code) == (0, 1)
    settings(f'fail-on = "warning"\nseverity.{found} = "info"')
    assert (call(*tokens).exit_code, call("doctor", "out").exit_code) == (1, 0)
