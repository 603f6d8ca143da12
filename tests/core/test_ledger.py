"""One account from the constructor to the end, and a verdict that says what it covers."""

import pytest
import transformers as hf

import trainguard
from tests import kit
from trainguard import Coverage, Need, RowFacts, TrainGuard, audit, audit_data, check

TOK = kit.tokenizer()


def verdict(report):
    return str(report).splitlines()[0].removeprefix("trainguard: ")


def test_an_unused_guard_says_that_nothing_was_checked():
    report = TrainGuard().report
    assert (report.coverage, verdict(report)) == (Coverage.NOTHING, "nothing was checked")
    assert "no problem" not in report.to_html()


def test_only_a_full_check_says_that_there_is_no_problem():
    guard = TrainGuard(ignore=["double-bos"])
    kit.trainer(guard, max_steps=24, learning_rate=3e-2).train()
    assert guard.report.coverage is Coverage.FULL
    assert (
        verdict(guard.report)
        == f"{guard.report.scorecard}; no problem found; {len(guard.report.passed)} checks passed, 1 ignored"
    )


def test_an_unknown_objective_is_partly_checked():
    rows = [{"input_ids": one["input_ids"], "labels": 1} for one in kit.chat_rows(TOK)]
    guard, model = TrainGuard(), kit.bert(TOK, hf.BertForNextSentencePrediction)
    kit.trainer(guard, rows, model=model, collator=hf.DataCollatorWithPadding(TOK)).train()
    assert guard.report.coverage is Coverage.PARTIAL and "; partly checked: " in verdict(guard.report)


def test_a_crashed_check_is_named_in_the_verdict(own_checks):
    @check("brittle")
    def brittle(rows: RowFacts):
        raise KeyError

    report = audit(kit.trainer(None))
    assert report.crashed == ("brittle",) and verdict(report).endswith("; crashed: brittle")
    line = brittle.__code__.co_firstlineno + 2
    assert f"brittle: your check crashed at test_ledger.py:{line} (KeyError: )" in map(str, report.skipped)


def test_a_check_whose_need_is_not_met_is_skipped_and_not_passed(own_checks):
    long_rows = Need("long rows", lambda rows: "" if rows.counts.length.max() > 99 else "every row is short")

    @check("long-rows-odd", needs=[long_rows])
    def long_rows_odd(rows: RowFacts):
        return None

    short = audit(kit.trainer(None))
    assert "long-rows-odd: every row is short" in map(str, short.skipped) and "long-rows-odd" not in short.passed
    assert "long-rows-odd" in audit(kit.trainer(None, [kit.chat_row(TOK, kit.FILLER * 2, "Yes.")])).passed


def test_with_no_tokenizer_the_checks_of_text_are_skipped():
    rows = [{name: values[-12:] for name, values in one.items()} for one in kit.chat_rows(TOK)]
    report = audit(hf.Trainer(kit.llama(TOK), kit.arguments(), train_dataset=rows))
    assert "unfilled-placeholder: no tokenizer was given" in map(str, report.skipped)


def test_the_constructors_checks_stay_in_the_report_of_each_run():
    trainer = kit.kto(None, cls=trainguard.GuardedKTOTrainer)
    for _ in range(2):
        trainer.train()
        assert {"columns-missing", "non-finite-loss"} <= set(trainer.guard.report.passed)
    assert "columns-missing" in audit(trainer).passed and "non-finite-loss" not in audit(trainer).passed
    trainer.train_dataset = trainer.train_dataset.select(range(16))
    assert "columns-missing" not in audit(trainer).passed


def test_the_constructors_crashes_stay_too(monkeypatch):
    monkeypatch.setattr("trainguard.runtime.construction.read_raw", lambda *_: 1 / 0)
    trainer = kit.kto(None, cls=trainguard.GuardedKTOTrainer)
    trainer.train()
    assert trainer.guard.report.crashed == ("reading-the-raw-data",)


@pytest.mark.parametrize("rows", [1, 4])
def test_a_few_rows_do_not_pass_a_check_of_shares(rows):
    report = audit(kit.trainer(None, kit.chat_rows(TOK, 1) * rows))
    assert "rows-identical: there are too few rows to tell" in map(str, report.skipped)


def test_a_finding_holds_every_row_and_a_saved_report_the_first_hundred():
    rows = [{**one, "chosen": None} if index % 2 else one for index, one in enumerate(kit.pairs(kit.facts(300)))]
    report = audit_data(rows, kit.tokenizer())
    assert report.errors[0].rows == tuple(range(1, 300, 2)) and report.errors[0].places[-1] == "row 299"
    assert report.to_dict()["findings"][0]["rows"] == list(range(1, 200, 2))
