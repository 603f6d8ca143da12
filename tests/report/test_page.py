"""The report page of a run: its order, its curves, and the checkpoint to keep."""

import json
import re
from pathlib import Path

import pytest

from tests import kit
from tests.checks.learning.test_curve import overfitting
from tests.checks.learning.test_results import EVALUATED, classify, notes
from tests.checks.learning.test_scorecard import logged, trained
from tests.checks.preference.test_rollouts import online
from trainguard import Report, TrainGuard, TrainGuardError, audit_run
from trainguard.core.overview import Overview


def curves(report):
    return {chart.title: list(chart.y) for chart in report.charts if chart.kind == "line"}


def test_the_page_leads_with_the_result_and_draws_each_measure_against_its_baseline():
    extra = {"compute_metrics": lambda _: {"f1": 0.5, "f1_Patient7": 0.5}}
    report, trainer = trained(classify, held_out=notes(96, 1), extra=extra, **EVALUATED)
    page, drawn = Path("out/_trainguard/report.html").read_text(), curves(report)

    assert list(drawn) == ["train loss", "eval loss", "eval f1", "eval accuracy"] and "Patient7" not in page
    assert drawn["eval loss"] == logged(trainer, "eval_loss")
    assert page.count('<line class="baseline"') == 3
    parts = ["trainguard: learned</h1>", "<table>", "Keep the final weights, of step 48", "<polyline", "<details>"]
    assert sorted(parts, key=page.index) == parts and report.passed[0] in page.partition("<details>")[2]
    assert Report.from_dict(json.loads(json.dumps(report.to_dict()))).keep == report.keep


def test_the_page_of_a_stop_leads_with_the_error_and_names_the_checkpoint():
    with pytest.raises(TrainGuardError) as stop:
        kit.trainer(TrainGuard(), cls=kit.nan_at(3), max_steps=4, save_strategy="steps").train()
    page = Path("out/_trainguard/report.html").read_text()
    assert page.index("error[non-finite-loss]") < page.index("Keep checkpoint-2,")
    assert stop.value.checkpoint == "out/checkpoint-2"


@pytest.mark.slow
def test_a_run_that_overfits_names_the_checkpoint_that_doctor_does():
    report, trainer = trained(overfitting)
    losses = logged(trainer, "eval_loss")
    step = next(entry["step"] for entry in trainer.state.log_history if entry.get("eval_loss") == min(losses))
    assert report.keep == f"keep checkpoint-{step}, the one with the lowest eval_loss"
    saved = audit_run("out")
    assert f"checkpoint-{step}" in saved.keep and curves(saved)["eval loss"] == losses


@kit.needs("mid")
@pytest.mark.slow
def test_each_reward_has_a_curve_and_its_name_stays_text():
    def marked_up(completions, **_):
        return [float(len(text)) for text in completions]

    marked_up.__name__ = "<b>long"
    report, trainer = trained(online, marked_up, per_device_train_batch_size=4, max_steps=3)
    assert curves(report)["reward <b>long"] == pytest.approx(logged(trainer, "reward"))
    assert re.findall("<figcaption>([^<]*)", report.to_html())[0] == "reward" and "<b>" not in report.to_html()


@pytest.mark.parametrize("steps", [160, 161, 1000, 20_001])
def test_a_long_curve_keeps_its_size_its_level_and_its_last_step(steps):
    overview = Overview()
    for step in range(1, steps + 1):
        overview.plot("train loss", step, float(step))
    (chart,) = overview.fill(Report(), "").charts
    assert 80 < len(chart.x) <= 160 and chart.x[-1] == steps
    means = [(after + 1 + last) / 2 for after, last in zip((0, *chart.x), chart.x, strict=False)]
    assert list(chart.y) == pytest.approx(means)
