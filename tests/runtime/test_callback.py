"""Options, output, and the kinds of dataset that the scan reads."""

import itertools
import pickle
import subprocess
import sys
from types import SimpleNamespace

import datasets
import pytest
import torch
import transformers as hf

import trainguard
from tests import kit
from trainguard import Problem, RowFacts, TrainGuard, TrainGuardError, audit, check, show

TOK = kit.tokenizer()


def rows_with_bad_id(index=13):
    rows = kit.chat_rows(TOK, 60)
    rows[index]["input_ids"][2] = 9999
    return rows


class Indexed(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {name: torch.tensor(values) for name, values in self.rows[index].items()}


SHAPES = {
    "table": lambda data: data,
    "shuffled": lambda data: data.shuffle(seed=1),
    "filtered": lambda data: data.filter(lambda _, index: index % 3, with_indices=True),
    "sliced": lambda data: data.select(range(10, 30)),
    "sparse selection": lambda data: data.select([40, 13, 2]),
    "concatenated": lambda data: datasets.concatenate_datasets(
        [data.select(range(at, at + 5)) for at in range(0, 60, 5)]
    ),
    "torch format": lambda data: data.with_format("torch"),
    "narrow integers": lambda data: data.cast_column("input_ids", datasets.Sequence(datasets.Value("uint16"))),
    "list": lambda data: data.to_list(),
    "torch dataset": lambda data: Indexed(data.to_list()),
    "torch subset": lambda data: torch.utils.data.Subset(Indexed(data.to_list()), range(5, 50)),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_row_is_scanned_and_named_by_its_own_number(shape):
    data = SHAPES[shape](kit.table(rows_with_bad_id()))
    (finding,) = audit(kit.trainer(None, data, as_table=False)).findings
    assert finding.code == "token-id-out-of-range" and f"among {len(data)} rows" in finding.where
    assert [9999 in data[row]["input_ids"] for row in finding.rows] == [True]


def test_a_row_that_was_filtered_out_is_not_judged():
    data = kit.table(rows_with_bad_id()).filter(lambda one: 9999 not in one["input_ids"])
    assert not audit(kit.trainer(None, data)).findings


def test_each_eval_set_is_scanned():
    trainer = kit.trainer(None, kit.chat_rows(TOK, seed=5), held_out=kit.chat_rows(TOK, 4), eval_strategy="steps")
    trainer.eval_dataset = {"fine": trainer.eval_dataset, "hard": kit.table(rows_with_bad_id())}
    (finding,) = audit(trainer).errors
    assert finding.where.startswith('eval_dataset["hard"]') and finding.rows == (13,)


def test_a_slow_dataset_is_sampled_and_says_so(monkeypatch):
    # On this clock each row takes a second, and half of scan_seconds goes to reading the rows.
    clock = SimpleNamespace(monotonic=itertools.count().__next__)
    monkeypatch.setattr("trainguard.scan.isolation.forked.time", clock)
    report = audit(kit.trainer(TrainGuard(scan_seconds=604), Indexed(kit.chat_rows(TOK, 400))))
    assert "a sample of 300 rows" in report.summary[0] and "300 of 400" in report.skipped[-1].reason


def test_a_collator_that_repairs_unusual_rows_is_believed():
    def collate(rows):
        return hf.DataCollatorForSeq2Seq(TOK)(
            [{**one, "input_ids": [token % len(TOK) for token in one["input_ids"]]} for one in rows]
        )

    assert not audit(kit.trainer(None, rows_with_bad_id(), collator=collate)).findings


def test_a_stream_is_listed_as_skipped_and_not_as_passed():
    report = audit(kit.trainer(None, kit.stream(rows_with_bad_id())))
    assert report.ok and "token-id-out-of-range" not in report.passed
    assert "is a stream" in {entry.code: entry.reason for entry in report.skipped}["token-id-out-of-range"]


def test_an_unknown_objective_gets_the_generic_checks_and_a_note():
    rows = [{"input_ids": one["input_ids"], "labels": 1} for one in rows_with_bad_id()]
    report = audit(
        kit.trainer(
            None, rows, model=kit.bert(TOK, hf.BertForNextSentencePrediction), collator=hf.DataCollatorWithPadding(TOK)
        )
    )
    assert kit.codes(report.findings) == ["token-id-out-of-range"]
    assert "is unknown" in {entry.code: entry.reason for entry in report.skipped}["no-supervised-tokens"]


@pytest.mark.parametrize("as_class", [False, True])
def test_add_callback(as_class):
    trainer = kit.trainer(None, rows_with_bad_id())
    trainer.add_callback(TrainGuard if as_class else TrainGuard())
    with pytest.raises(TrainGuardError, match="row 13"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_a_healthy_run_prints_a_few_lines(capsys):
    kit.trainer(TrainGuard()).train()
    lines = [line for line in capsys.readouterr().err.splitlines() if line.startswith(("trainguard", "  "))]
    assert len(lines) == 6 and "24 rows" in lines[1] and "% trained" in lines[1] and "checks passed" in lines[0]
    assert "\x1b" not in "".join(lines)
    kit.trainer(TrainGuard(quiet=True)).train()
    assert "trainguard" not in capsys.readouterr().err


def test_a_warning_prints_once_and_again_at_the_end(capsys):
    kit.trainer(TrainGuard(quiet=True), warmup_steps=99).train()
    assert capsys.readouterr().err.count("warning[warmup-covers-run]") == 2


def test_fail_on():
    with pytest.raises(TrainGuardError, match="warmup-covers-run"):
        kit.trainer(TrainGuard(fail_on="warning"), warmup_steps=99).train()
    guard = TrainGuard(fail_on="never")
    assert kit.trainer(guard, learning_rate=0.0).train().global_step == 2
    assert not guard.report.ok
    with pytest.raises(IndexError):
        kit.trainer(guard, kit.stream(rows_with_bad_id(0))).train()


def test_ignoring_a_cause_silences_its_symptoms():
    guard = TrainGuard(ignore=["response-marker-not-found"])
    assert kit.trainer(guard, kit.masked(kit.chat_rows(TOK)), max_steps=10).train().global_step == 10
    assert not guard.report.findings and "response-marker-not-found: ignored on request" in map(
        str, guard.report.skipped
    )


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"ignore": ["kto-one-clas"]}, "did you mean 'kto-one-class'"),
        ({"fail_on": "info"}, "fail_on"),
        ({"scan_seconds": 0}, "above 0"),
        ({"skip_steps": -1}, "cannot be negative"),
    ],
)
def test_bad_options_are_refused(options, says):
    with pytest.raises(ValueError, match=says):
        TrainGuard(**options)


def test_the_error_and_the_guard_can_be_pickled():
    guard = TrainGuard(ignore="no-steps")
    with pytest.raises(TrainGuardError) as caught:
        kit.trainer(guard, rows_with_bad_id()).train()
    again = pickle.loads(pickle.dumps(caught.value))
    assert (str(again), again.findings, again.report) == (str(caught.value), caught.value.findings, guard.report)
    assert pickle.loads(pickle.dumps(guard)).options == guard.options


def test_a_crash_before_the_first_event_is_explained_and_chained():
    with pytest.raises(TrainGuardError, match="no-steps") as caught:
        kit.trainer(TrainGuard(), kit.table(kit.chat_rows(TOK)).select([])).train()
    assert isinstance(caught.value.__cause__, ValueError)


def test_a_crash_that_the_findings_do_not_explain_passes():
    with pytest.raises(ValueError, match="checkpoint"):
        kit.trainer(TrainGuard(), rows_with_bad_id()).train(resume_from_checkpoint=True)


def test_a_users_check_runs_like_any_other(own_checks):
    @check("rows-too-short", "error")
    def rows_too_short(rows: RowFacts):
        return Problem("short rows", "cause", "fix", rows=rows.numbers[rows.counts.length < 99])

    assert audit(kit.trainer(None)).errors[0].rows == tuple(range(24))
    assert audit(kit.trainer(None), ignore=["rows-too-short"]).ok


def test_a_malformed_check_is_refused(own_checks):
    with pytest.raises(ValueError, match="kebab-case"):
        check("Too Short")
    with pytest.raises(TypeError, match="rows: RowFacts"):
        check("too-short")(lambda rows: None)
    with pytest.raises(ValueError, match="is taken"):
        check("no-steps")(lambda rows: None)


@kit.needs("mid")
def test_show_tells_trained_masked_padded_and_truncated_text_apart():
    answer = "船は三日後に着きます 🚢"
    rows = [{"prompt": [kit.user("When?")], "completion": [kit.assistant(text)]} for text in (answer, kit.FILLER)]
    trainer = kit.sft(None, rows, max_length=64)
    short, long = ({span.role: span.text for span in show(trainer, row).spans} for row in (0, 1))
    assert (
        short["trained"] == answer + "<|im_end|>\n"
        and short["masked"].endswith(kit.MARKER)
        and "<|pad|>" in short["padded"]
    )
    assert long["trained"] + long["truncated"] == kit.FILLER + "<|im_end|>\n"
    with pytest.raises(IndexError, match="0 to 1"):
        show(trainer, 2)


def test_importing_the_package_and_asking_for_help_load_neither_torch_nor_trl():
    code = (
        "import sys, trainguard, trainguard.cli\ntry: trainguard.cli.main()\nexcept SystemExit: "
        "print({'torch', 'trl'} & set(sys.modules))"
    )
    output = subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True, check=True).stdout
    assert "explain" in output and output.endswith("set()\n")


@kit.needs("mid")
def test_every_public_name_loads():
    assert all(getattr(trainguard, name) is not None for name in trainguard.__all__)
