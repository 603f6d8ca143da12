"""guard_loop on two real DDP ranks. One launch plays all loops, which also shows that the ranks stay in step."""

import json

import pytest

from tests.runtime.test_ranks import launch
from trainguard import Report

pytestmark = [pytest.mark.slow, pytest.mark.newest_only, pytest.mark.xdist_group("own-loop-ranks")]
HEALTHY = ["healthy", "healthy-uneven"]
FAULTS = {
    "bad-id": "token-id-out-of-range",
    "bad-label": "label-out-of-range",
    "nan-loss": "non-finite-loss",
    "no-step": "optimizer-never-steps",
}
WARNINGS = {"bypasses-ddp": "replicas-diverge", "loader-not-split": "ranks-repeat-rows"}


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    output, status = launch(folder, "-m", "tests.runtime.two_ranks_own_loop", *FAULTS, *WARNINGS, *HEALTHY)
    assert status == 0, output[-6000:]
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in (0, 1)], folder


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_loop_has_identical_weights(played, name):
    for rank in played[0]:
        assert (rank[name]["error"], rank[name]["findings"], rank[name]["crashed"]) == (None, [], [])
        assert rank[name]["weights"] == rank[name]["unguarded"]
        assert "replicas-diverge" in rank["healthy"]["passed"]


@pytest.mark.parametrize("name", FAULTS)
def test_the_ranks_stop_together(played, name):
    (first, second), folder = played
    assert first[name]["error"] == second[name]["error"] and FAULTS[name] in first[name]["error"]
    assert first[name]["weights"] == second[name]["weights"] and not first[name]["crashed"]
    (report,) = [*folder.glob(f"{name}/_trainguard/report.json"), *folder.glob(f"{name}.trainguard/report.json")]
    assert Report.load(report).run.outcome == "stopped"


@pytest.mark.parametrize("name", WARNINGS)
def test_the_ranks_are_compared(played, name):
    assert [rank[name]["findings"] for rank in played[0]] == [[WARNINGS[name]]] * 2


def test_the_block_may_end_the_process_group(played):
    ranks, folder = played
    assert [(rank["group-ended"]["findings"], rank["group-ended"]["crashed"]) for rank in ranks] == [([], [])] * 2
    (report,) = folder.glob("group-ended*/**/report.json")
    assert Report.load(report).run.outcome == "finished"
