"""The rescue and the rehearsal in real two-process runs."""

import json

import pytest
import transformers as hf

from tests import kit
from tests.runtime.test_ranks import launch

pytestmark = [kit.needs("mid"), pytest.mark.slow, pytest.mark.xdist_group("ranks-evaluating")]
SCRIPT = "tests.runtime.two_ranks_evaluating"
RESCUED = {
    "metric-crashes": "LookupError('mine')",
    "metric-decodes-padding": ["metric-decodes-non-tokens"],
    "best-metric-missing": ["best-metric-missing"],
}
REHEARSED = {"rehearsed-crash": ["evaluation-crashes"], "rehearsed-save-crash": ["saving-crashes"]}


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    output, status = launch(folder, "-m", SCRIPT, *RESCUED, *REHEARSED, "metric-and-save-crash", "healthy-rehearsed")
    assert status == 0, output[-6000:]
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in (0, 1)], output, folder


@pytest.mark.parametrize("name", RESCUED)
def test_a_crash_on_every_rank_writes_one_whole_checkpoint(played, name):
    ranks, _, folder = played
    assert [(rank[name]["error"], rank[name]["crashed"]) for rank in ranks] == [(RESCUED[name], [])] * 2
    written = {path.name for path in (folder / name / "checkpoint-2").iterdir()}
    assert {"model.safetensors", "optimizer.pt", "rng_state_0.pth", "rng_state_1.pth"} <= written


def test_the_place_is_said_once(played):
    assert played[1].count("resume_from_checkpoint='metric-crashes/checkpoint-2'") == 1
    assert {rank["metric-decodes-padding"]["checkpoint"] for rank in played[0]} == {
        "metric-decodes-padding/checkpoint-2"
    }


def test_a_rescue_that_cannot_save_on_the_first_rank_does_not_hang_the_second(played):
    assert {rank["metric-and-save-crash"]["error"] for rank in played[0]} == {"LookupError('mine')"}
    assert (played[2] / "metric-and-save-crash/_trainguard/trainguard-stop-2/weights-2/model.safetensors").exists()


@pytest.mark.parametrize("name", REHEARSED)
def test_a_rehearsal_stops_both_ranks_before_step_one(played, name):
    assert [(rank[name]["error"], rank[name]["step"]) for rank in played[0]] == [(REHEARSED[name], 0)] * 2
    assert not list((played[2] / name).rglob("*.*"))


def test_a_rehearsed_run_has_identical_weights(played):
    for run in (rank["healthy-rehearsed"] for rank in played[0]):
        assert run["weights"] == run["unguarded"] and {"evaluation-crashes", "saving-crashes"} <= set(run["passed"])


def test_a_rank_that_crashes_alone_writes_the_weights_and_ends_the_run(tmp_path):
    output, status = launch(tmp_path, "-m", SCRIPT, "lone-crash")
    folder = "lone-crash/_trainguard/trainguard-stop-2/weights-2"
    assert status != 0 and "LookupError: mine" in output and folder in output
    assert hf.AutoModelForCausalLM.from_pretrained(tmp_path / folder)
