"""Real two-process gloo runs on loopback. One launch plays them all, which also shows that training can go on."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests import kit
from tests.checks import snapshots
from trainguard import Report

pytestmark = [kit.needs("mid"), pytest.mark.slow, pytest.mark.xdist_group("ranks")]
HEALTHY = [
    "healthy",
    "healthy-stream",
    "healthy-uneven-streams",
    "healthy-redraw",
    "healthy-remade-batches",
    "healthy-other-options",
    "healthy-mixin",
    "healthy-tiny-dataset",
    *(["fsdp-healthy"] if kit.has_stack("new") else []),
    # Last, since the ranks then count their guarded runs differently.
    "healthy-guard-on-one-rank",
]
FAULTS = {
    "bad-id": "token-id-out-of-range",
    "bad-id-stream": "token-id-out-of-range",
    "nan-loss": "non-finite-loss",
    "collator-crash": "rank-crashed",
    "private-collator-crash": "rank-crashed",
    **({"fsdp-nan-loss": "non-finite-loss", "fsdp-bad-id": "token-id-out-of-range"} if kit.has_stack("new") else {}),
}
SKIPS = {"skipped-id": "token-id-out-of-range", "skipped-loss": "non-finite-loss"}

# The code of each run's warning, and some words of its cause.
WARNINGS = {
    "forward-bypasses-ddp": ("replicas-diverge", "self.model"),
    "edit-on-first-rank": ("replicas-diverge", "code on some ranks"),
    "loader-not-split": ("ranks-repeat-rows", "get_train_dataloader"),
    "workers-repeat": ("workers-repeat-rows", "each worker"),
}
COMPARISONS = {"replicas-diverge", "ranks-repeat-rows"}


def launch(folder, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", *arguments]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(Path(__file__).parents[2])}
    options = {"cwd": folder, "env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            return process.communicate(timeout=300)[0], process.returncode
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGTERM)
            pytest.fail(f"the ranks hung:\n{process.communicate()[0][-4000:]}")


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    runs = ["bad-row", "healthy-without-gloo", "guard-crashes", "lone-stop", *WARNINGS, *SKIPS, *FAULTS, *HEALTHY]
    output, status = launch(folder, "-m", "tests.runtime.two_ranks", *runs)
    assert status == 0, output[-6000:]
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in (0, 1)], output, folder


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_has_identical_weights(played, name):
    for rank in played[0]:
        assert (rank[name]["error"], rank[name]["findings"], rank[name]["crashed"]) == (None, [], [])
        assert rank[name]["weights"] == rank[name]["unguarded"]


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_on_one_rank_raises_the_same_error_on_both(played, name):
    first, second = (rank[name] for rank in played[0])
    assert first["error"] == second["error"] and "rank 1" in first["error"]
    assert first["findings"] == [FAULTS[name]] and first["finite"] and second["finite"]
    assert not first["crashed"] and not second["crashed"]


@pytest.mark.parametrize("name", SKIPS)
def test_a_bad_step_on_one_rank_is_skipped_on_both(played, name):
    first, second = (rank[name] for rank in played[0])
    assert (first["error"], first["findings"], first["finite"]) == (None, [SKIPS[name]], True)
    assert first["weights"] == second["weights"] != played[0][0]["healthy"]["weights"]


@pytest.mark.parametrize("name", WARNINGS)
def test_ranks_that_differ_or_repeat_each_other_are_named_once(played, name):
    first, second = (rank[name] for rank in played[0])
    code, words = WARNINGS[name]
    assert (first["error"], first["findings"], first["crashed"]) == (None, [code], [])
    assert first["texts"] == second["texts"] and words in first["texts"][0]


@pytest.mark.parametrize("name", ["forward-bypasses-ddp", "loader-not-split"])
def test_the_text_of_a_comparison_between_ranks(played, name, assert_snapshot):
    code, _ = WARNINGS[name]
    assert_snapshot(snapshots.OF_TWO_RANKS[code], played[0][0][name]["texts"])


@pytest.mark.parametrize("name", ["healthy", "healthy-stream", "healthy-tiny-dataset"])
def test_healthy_ranks_are_compared_and_pass(played, name):
    assert set(played[0][0][name]["passed"]) >= COMPARISONS


@kit.needs("new")
def test_shards_are_watched_and_never_compared(played):
    for rank in played[0]:
        assert "replicas-diverge" in rank["fsdp-healthy"]["skipped"]
        assert {"updates-vanish", "weights-not-updated"} <= set(rank["fsdp-healthy"]["passed"])


@pytest.mark.parametrize("name", ["guard-crashes", "healthy-guard-on-one-rank"])
def test_a_rank_that_cannot_be_read_leaves_the_comparisons_skipped(played, name):
    first = played[0][0][name]
    assert set(first["skipped"]) >= COMPARISONS and first["weights"] == played[0][0]["healthy"]["weights"]


@pytest.mark.parametrize(("name", "outcome"), [("healthy-stream", "finished"), ("nan-loss", "stopped")])
def test_one_rank_writes_the_runs_report(played, name, outcome):
    folder = played[2] / name / "_trainguard"
    run = Report.load(folder / "report.json").run
    # A second writer would have taken the first one's report for an earlier run's.
    assert (run.outcome, run.settings["world_size"]) == (outcome, 2) and not (folder / "earlier").exists()


def test_the_report_of_a_rank_that_stops_alone_outlasts_the_first_ranks_crash(played):
    first, second = (rank["lone-stop"] for rank in played[0])
    report = Report.load(played[2] / "lone-stop/_trainguard/report.json")
    assert (report.run.outcome, report.run.step, first["error"]) == ("stopped", 2, None)
    assert report.errors[0].message in second["error"]


def test_a_rank_that_stops_alone_writes_the_weights(played):
    folder = "lone-stop/_trainguard/trainguard-stop-2/weights-2"
    assert folder in played[0][1]["lone-stop"]["error"] and (played[2] / folder / "model.safetensors").exists()


def test_the_scan_is_sharded_and_its_finding_is_shared(played):
    first, second = (rank["bad-row"] for rank in played[0])
    assert first["largest_scan"] == second["largest_scan"] == 24
    assert first["error"] == second["error"] and "row 40" in first["error"] and "among 48 rows" in first["error"]


def test_the_crashed_rank_keeps_its_own_exception(played, assert_snapshot):
    assert_snapshot(snapshots.OF_TWO_RANKS["rank-crashed"], [played[0][0]["collator-crash"]["error"].split("\n\n")[1]])
    assert [rank["collator-crash"]["cause"] for rank in played[0]] == ["None", "KeyError('lost column')"]


@pytest.mark.parametrize("name", [name for name in FAULTS if "nan" in name])
def test_a_stop_writes_one_checkpoint_with_every_ranks_state(played, name):
    folder = played[2] / name
    assert played[0][0][name]["checkpoint"] == f"{name}/checkpoint-2"
    # transformers cannot save the optimizer of a model that is sharded at load time.
    expected = {"model.safetensors"} | (set() if "fsdp" in name else {"rng_state_0.pth", "rng_state_1.pth"})
    assert expected <= {path.name for path in folder.glob("checkpoint-2/*")}
    assert (folder / "_trainguard/trainguard-stop-2/batch-rank1.safetensors").exists()


def test_a_crashed_ranks_exception_is_not_quoted_with_excerpts_off(played):
    saved = (played[2] / "private-collator-crash/_trainguard/trainguard-stop-1/report.json").read_text()
    assert "lost column" not in saved + played[0][0]["private-collator-crash"]["error"]


def test_a_guard_on_one_rank_says_that_it_judges_alone(played):
    assert played[1].count("not every rank has a guard, so each judges alone") == 1


def test_guards_with_other_options_name_them_and_judge_alone(played):
    assert "the ranks' guards differ in rehearse, so each judges alone" in played[1]


def test_ranks_that_cannot_be_joined_know_that_each_is_alone(played):
    run = played[0][0]["healthy-without-gloo"]
    assert "ranks-stop-together" in run["skipped"] and run["weights"] == run["unguarded"]


def test_only_rank_zero_prints(played):
    """But for the two runs in which both ranks have a guard and judge alone."""
    assert played[1].count("(after step 4)") == len([*HEALTHY, *SKIPS, *WARNINGS, "guard-crashes"]) + 3


@kit.needs("new")
def test_the_run_command_under_torchrun(tmp_path):
    script = (
        "import os\nfrom tests import kit\nkit.trainer(None, cls=kit.nan_at(2 * int(os.environ['RANK']))).train()\n"
    )
    (tmp_path / "train.py").write_text(script)
    output, status = launch(tmp_path, "-m", "trainguard", "run", "train.py")
    assert status == 1 and "error[non-finite-loss]" in output and "rank 1" in output
