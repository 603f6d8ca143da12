"""With excerpts off, a marked string that stands in the data reaches no output."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers as hf

import trainguard
from tests import kit
from tests.checks.preference.test_rollouts import length, online
from tests.checks.raw_data.test_flawed_rows import KNOWN_ROLES
from tests.checks.scenarios import all_scenarios
from tests.cli.test_commands import MODEL, call
from trainguard import Report, RowFacts, TrainGuard, TrainGuardError, check

TOK = kit.tokenizer()
MARK = "ZEBRA"
# Every row that the kit makes holds one of these words, and no message does.
KIT_WORDS = r"\b(ship|docks|ferry|pier)\b"
# What the guard writes, beside a stop's checkpoint with its tokenizer.
TEXTS = ("report.json", "report.html")


def every_output(report, capsys):
    captured = capsys.readouterr()
    paths = [*Path().glob("out/_trainguard/**/*.*"), *Path().glob("out.trainguard/*")]
    written = [path.read_bytes().decode(errors="ignore") for path in paths if path.name in TEXTS]
    return "\n".join([captured.err, str(report), json.dumps(report.to_dict()), report.to_html(), *written])


@kit.needs("new")
@pytest.mark.slow
@pytest.mark.parametrize("scenario", [one for one in all_scenarios() if one.severity], ids=lambda one: one.path)
def test_no_scenario_quotes_a_row(scenario, capsys):
    if scenario.topic == "loop":  # these make their own guard
        Path("trainguard.toml").write_text("excerpts = false")
    report, _ = scenario.play(excerpts=False)
    # An audit has no such option, and its caller asks the report.
    is_audit = scenario.name in ("every_logit_of_a_large_eval_set", "two_packed_rows_under_flash_attention")
    if "read as " in str(report) or "rows.jsonl" in str(report) or is_audit:
        report = report.without_excerpts()
    assert report.findings and not re.search(KIT_WORDS, every_output(report, capsys))
    assert not [path for name in ("batch", "step") for path in Path().glob(f"out/_trainguard/**/{name}*.safetensors")]


def guarded_sft(guard, rows, **settings):
    return kit.sft(guard, rows, cls=trainguard.GuardedSFTTrainer, **settings)


def marked_chats(role="assistant", key="content"):
    return [{"messages": [{"role": "user", key: f"{MARK} {q}"}, {"role": role, key: a}]} for q, a, _ in kit.facts()]


def label_column_removed(guard):
    rows = [{**TOK(q), MARK: index % 2} for index, (q, _, _) in enumerate(kit.facts())]
    return kit.trainer(guard, rows, model=kit.bert(TOK), collator=hf.DataCollatorWithPadding(TOK))


def reward_argument(guard):
    trainer = online(guard, lambda completions, solutions, **_: length(completions))
    trainer.train_dataset = trainer.train_dataset.rename_column("solution", f"solutions{MARK}")
    return trainer


def crashing_check(guard):
    @check("reads-a-cell")
    def reads_a_cell(rows: RowFacts):
        float(MARK)

    return kit.trainer(guard)


def nan_in_a_named_input(guard):
    class Weighted(hf.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            return model(input_ids=inputs["input_ids"], labels=inputs["labels"]).loss * inputs[MARK].sum()

    pad = hf.DataCollatorForSeq2Seq(TOK)
    return kit.trainer(guard, cls=Weighted, collator=lambda rows: {**pad(rows), MARK: torch.tensor([torch.nan])})


def loss_outside_a_run(guard):
    rows = kit.masked([kit.chat_row(TOK, MARK, MARK)])
    trainer = kit.trainer(guard, rows, cls=trainguard.GuardedTrainer)
    trainer.compute_loss(trainer.model, trainer.data_collator(rows))


RUNS = {
    "raw columns": lambda guard: guarded_sft(guard, [{f"text of {MARK}": "a"}]),
    "columns that are no input": lambda guard: kit.trainer(guard, [{MARK: "a"}] * 4),
    "a removed label column": label_column_removed,
    "message keys": lambda guard: guarded_sft(guard, marked_chats(key=f"content{MARK}")),
    "roles": lambda guard: kit.sft(guard, marked_chats(role=MARK), tok=kit.tokenizer(chat_template=KNOWN_ROLES)),
    "a wrong marker": lambda guard: guarded_sft(guard, marked_chats(), extra={"response_marker": "### Answer:"}),
    "a reward's argument": reward_argument,
    "a check's exception": crashing_check,
    "a batch key": nan_in_a_named_input,
    "compute_loss outside a run": loss_outside_a_run,
}


@kit.needs("mid")
@pytest.mark.parametrize("excerpts", [True, False])
@pytest.mark.parametrize("name", RUNS)
def test_names_and_exceptions_are_quoted_only_with_excerpts_on(name, excerpts, capsys, own_checks):
    guard, stop = TrainGuard(excerpts=excerpts), ""
    try:
        RUNS[name](guard).train()
        report = guard.report
    except TrainGuardError as error:
        report, stop = error.report, f"{error} {error!r}"
    assert (MARK in stop + every_output(report, capsys)) == excerpts
    assert MARK not in str(Report.from_dict(report.to_dict()).without_excerpts())


STRICT = "{{ raise_exception(messages[0]['content']) }}"
FILES = {
    "no header": ("a.csv", f"Patient {MARK} is ill,Refer them\nAnother is well,Send home\n", []),
    "a mapping that fails": ("a.csv", f"{MARK},b\n1,2\n", ["--column", "prompt=query"]),
    "keyed by speaker": ("a.jsonl", json.dumps({"messages": [{MARK: "Hello"}]}), []),
    "a template that raises": ("a.jsonl", json.dumps(marked_chats()[0]), ["--chat-template", "strict.jinja"]),
}


@pytest.mark.parametrize("name", FILES)
def test_the_command_line_quotes_no_file_with_no_excerpts(name):
    path, content, flags = FILES[name]
    Path(path).write_text(content)
    Path("strict.jinja").write_text(STRICT)
    assert MARK in call("check", path, *MODEL, *flags).output
    for output in ([], ["--json"], ["--html", "page.html"]):
        assert MARK not in call("check", path, *MODEL, *flags, *output, "--no-excerpts").output
    assert not Path("page.html").exists() or MARK not in Path("page.html").read_text()


@pytest.mark.parametrize("save_excerpts", [False, True])
def test_a_finished_run_leaves_rows_on_disk_only_on_request(save_excerpts, capsys):
    tok = kit.tokenizer()
    rows = [kit.chat_row(tok, f"{MARK} {question}", answer, end="") for question, answer, _ in kit.facts()]
    kit.trainer(TrainGuard(save_excerpts=save_excerpts), rows).train()
    assert MARK in capsys.readouterr().err
    assert any(MARK.encode() in path.read_bytes() for path in Path().rglob("*") if path.is_file()) == save_excerpts
    assert Report.load("out/_trainguard/report.json").warnings[0].rows
