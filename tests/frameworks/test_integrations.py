"""Findings in the real TensorBoard and W&B, which write only to the test's folder."""

import json
import os
import struct
from pathlib import Path

import pytest

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true", WANDB_CONSOLE="off")
wandb = pytest.importorskip("wandb")
events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

from tests import kit  # noqa: E402
from trainguard import Problem, StepFacts, TrainGuard, TrainGuardError, check  # noqa: E402

BOTH = ["tensorboard", "wandb"]


@pytest.fixture(autouse=True)
def in_this_folder(monkeypatch, tmp_path):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    # W&B would otherwise probe the machine for its system metrics.
    wandb.setup(wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True))
    yield
    wandb.teardown()


def board(folder="out"):
    """TensorBoard's texts and numbers, each by tag, as (step, value)."""
    (logs,) = {path.parent for path in Path(folder).rglob("events.out.*")}
    read = events.EventAccumulator(str(logs)).Reload()
    texts = {
        tag.removesuffix("/text_summary"): [
            (one.step, one.tensor_proto.string_val[0].decode()) for one in read.Tensors(tag)
        ]
        for tag in read.Tags()["tensors"]
    }
    return texts, {tag: [(one.step, one.value) for one in read.Scalars(tag)] for tag in read.Tags()["scalars"]}


def finished_run():
    """The summary, and the records that `wandb sync` would upload. They are stored as a LevelDB log."""
    summary, folder = dict(wandb.run.summary), Path(wandb.run.dir).parent
    wandb.finish()
    stored, records, pieces, at = next(folder.glob("*.wandb")).read_bytes(), [], b"", 7
    while at + 7 <= len(stored):
        if (room := -at % 32768) in range(1, 7):
            at += room
            continue
        _, size, kind = struct.unpack_from("<IHB", stored, at)
        pieces, at = pieces + stored[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole record, or its last piece
            records.append(wandb.proto.wandb_internal_pb2.Record.FromString(pieces))
            pieces = b""
    return summary, records


def alerts(records):
    return [record.alert for record in records if record.HasField("alert")]


def history(records):
    rows = [record.history.item for record in records if record.HasField("history")]
    named = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in row} for row in rows]
    return [{key: value for key, value in row.items() if key not in ("_runtime", "_timestamp")} for row in named]


def test_warnings_arrive_and_the_trainers_own_logs_are_unchanged(own_checks):
    @check("at-the-end")
    def at_the_end(step: StepFacts):
        return Problem("found after TensorBoard's writer has closed") if step.is_last else None

    runs = []
    for guard, folder in ((None, "plain"), (TrainGuard(), "out")):
        trainer = kit.trainer(guard, report_to=BOTH, warmup_steps=99, output_dir=folder)
        trainer.train()
        (texts, numbers), (summary, records) = board(folder), finished_run()
        logged = [sorted(entry) for entry in trainer.state.log_history]
        runs.append((kit.weights(trainer.model), sorted(numbers), numbers["train/loss"], history(records), logged))
    assert kit.same_weights(runs[0][0], runs[1][0]) and runs[0][1:] == runs[1][1:] and len(runs[0][3]) == 3

    ((step, text),) = texts["trainguard/warmup-covers-run"]
    assert step == 0 and guard.report.warnings[0].fix in text
    assert [step for step, _ in texts["trainguard/at-the-end"]] == [2]
    assert f"finished: {guard.report.scorecard}; 2 warnings found" in texts["trainguard/verdict"][-1][1]
    assert (summary["trainguard/errors"], summary["trainguard/warnings"]) == (0, 2)
    assert "warning[at-the-end]" in summary["trainguard/findings"] and not alerts(records)


@pytest.mark.parametrize(
    ("parts", "step"),
    [
        (lambda: {"rows": kit.masked(kit.chat_rows(kit.tokenizer()))}, 0),
        (lambda: {"cls": kit.nan_at(2)}, 1),
    ],
    ids=["before step 1", "in mid-run"],
)
def test_a_stop_raises_one_alert_and_no_row_leaves_the_machine(parts, step):
    with pytest.raises(TrainGuardError) as caught:
        kit.trainer(TrainGuard(), report_to=BOTH, **parts()).train()
    (finding,), (texts, _), (summary, records) = caught.value.findings, board(), finished_run()
    (alert,) = alerts(records)
    assert alert.level == "ERROR" and finding.code in alert.title and finding.fix in alert.text
    assert texts[f"trainguard/{finding.code}"][0][0] == step
    assert summary["trainguard/verdict"].startswith("stopped: 1 error found")
    assert "ship" not in str(records) + str(texts) and (step or "ship" in str(finding))


def test_nothing_is_sent_unless_the_trainer_reports_there_and_the_guard_may():
    wandb.init()
    kit.trainer(TrainGuard(), warmup_steps=99, output_dir="unreported").train()
    kit.trainer(TrainGuard(trackers=False), warmup_steps=99, report_to=BOTH).train()
    assert not [name for name in (*board()[0], *finished_run()[0]) if "trainguard" in name]


def test_a_tracker_that_fails_hides_no_stop(monkeypatch, capsys):
    def refuse(*_, **__):
        raise ConnectionError("down")

    monkeypatch.setattr(wandb.Run, "alert", refuse)
    with pytest.raises(TrainGuardError, match="learning-rate-zero"):
        kit.trainer(TrainGuard(), report_to=BOTH, learning_rate=0.0).train()
    assert "W&B did not take the findings: ConnectionError" in capsys.readouterr().err
