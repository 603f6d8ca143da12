"""Edits, and the one value that a report gives for a setting. The scenarios test that each edit mends its run."""

from dataclasses import replace

import pytest
import transformers as hf

from tests import kit
from trainguard import Edit, Finding, Severity, TrainGuard, TrainGuardError, audit
from trainguard.core.hits import Hit
from trainguard.core.ledger import Ledger

TOK = kit.tokenizer()


def completions(count, prompt="", answer="", seed=0):
    return [{"prompt": prompt + q, "completion": f" {a}{answer}"} for q, a, _ in kit.facts(count, seed)]


def only_value(findings, setting):
    (value,) = {edit.value for finding in findings for edit in finding.edits if edit.setting == setting}
    assert all(f"{setting}={value}" in finding.fix for finding in findings if finding.edits)
    return value


@kit.needs("new")
def test_dropped_rows_and_cut_answers_get_one_max_length():
    rows = completions(12, prompt=kit.FILLER) + completions(12, answer=kit.FILLER * 2, seed=1)
    findings = audit(kit.sft(None, rows, max_length=64)).findings
    assert sorted(kit.codes(findings)) == ["rows-dropped", "stop-token-truncated"]
    assert not audit(kit.sft(None, rows, max_length=only_value(findings, "max_length"))).findings


@kit.needs("mid")
def test_the_max_length_of_a_stop_suits_the_eval_set_too():
    def run(**settings):
        rows, held_out = completions(16), completions(8, prompt=kit.FILLER, seed=1)
        guard = TrainGuard()
        kit.sft(guard, rows, held_out=held_out, eval_strategy="steps", eval_steps=2, **settings).train()
        return guard.report

    with pytest.raises(TrainGuardError) as stop:
        run(max_length=4)
    assert "eval_dataset needs that value" in stop.value.findings[0].fix
    value = only_value([*stop.value.findings, *stop.value.report.findings], "max_length")
    assert not run(max_length=value).findings


@pytest.mark.skipif(kit.STACK != "mid", reason="only this TRL cuts DPO's answers by a setting of their own")
def test_answers_that_dpo_cuts_by_themselves_are_told_that_setting():
    rows = kit.pairs([(q, good + kit.FILLER, bad + kit.FILLER) for q, good, bad in kit.facts()])
    (finding,) = audit(kit.dpo(None, rows, max_completion_length=20)).findings
    assert finding.edits == (Edit("max_completion_length", None),)
    assert not audit(kit.dpo(None, rows, max_completion_length=None)).findings


def test_num_labels_suits_the_eval_set_too():
    def rows(classes, seed):
        return [{**TOK(q), "label": index % classes} for index, (q, _, _) in enumerate(kit.facts(seed=seed))]

    settings = {"collator": hf.DataCollatorWithPadding(TOK), "eval_strategy": "steps"}
    built = kit.trainer(None, rows(3, seed=0), held_out=rows(5, seed=1), model=kit.bert(TOK), **settings)
    assert only_value(audit(built).findings, "num_labels") == 5


def recorded(*findings):
    ledger = Ledger()
    ledger.record([Hit(finding) for finding in findings])
    return ledger.report().findings


WARMUP = Finding("warmup-covers-run", Severity.WARNING, "", fix="set max_steps=9", edits=(Edit("max_steps", 9),))
STREAM = Finding("stream-exhausted", Severity.ERROR, "", fix="set max_steps=4", edits=(Edit("max_steps", 4),))


def test_the_most_severe_finding_decides_a_value_that_is_no_minimum():
    assert only_value(recorded(WARMUP, STREAM), "max_steps") == 4


def test_a_setting_of_another_object_keeps_its_value():
    other = replace(WARMUP, fix="set model.generation_config.max_steps=9")
    assert recorded(other, STREAM) == (STREAM, other)


def test_an_edit_reads_as_python_and_can_be_hashed():
    edit = Edit("eos_token_id", [3, 2])
    assert str(edit) == "eos_token_id=[3, 2]" and edit in {Edit("eos_token_id", [3, 2])}
