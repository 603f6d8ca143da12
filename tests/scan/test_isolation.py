"""A user's code that is run early leaves no trace, or is not run."""

import gc
import multiprocessing
import os
import random
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pytest
import torch
import transformers as hf

from tests import kit
from trainguard import TrainGuard, TrainGuardError, audit, show
from trainguard.scan import python_sources
from trainguard.scan.isolation.forked import TimeBudget, run_forked

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux can confine a forked process"),
    pytest.mark.slow,
]

TOK = kit.tokenizer()
PAD = hf.DataCollatorForSeq2Seq(TOK)
ROW_CHECK = "token-id-out-of-range"


class Calling(torch.utils.data.Dataset):
    """Healthy rows. Reading one calls `effect` first."""

    def __init__(self, effect=lambda: None, rows=None):
        self.effect, self.rows = effect, rows or kit.chat_rows(TOK)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.effect()
        return self.rows[index]


def why_unread(data, collator=None, **options):
    """Why the rows were left to the live checks, or None if they were all read."""
    report = audit(kit.trainer(TrainGuard(**options), data, collator=collator, as_table=False))
    assert not kit.codes(report.findings) and not any(entry.crashed for entry in report.skipped)
    if ROW_CHECK in report.passed:
        return None
    return {entry.code: entry.reason for entry in report.skipped}[ROW_CHECK]


def forgiving(effect):
    """As in a dataset that falls back on another row when one fails to load."""

    def attempt():
        with suppress(Exception):
            effect()

    return attempt


@pytest.fixture(autouse=True)
def no_child_is_left():
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


def test_a_dataset_that_edits_a_large_tensor_trains_the_same():
    class Noising(Calling):
        def __init__(self):
            super().__init__()
            self.noise = torch.full((1000,), 10)

        def __getitem__(self, index):
            self.noise[index] += random.randint(1, 9)
            row = self.rows[index]
            return {**row, "input_ids": [int(self.noise[index]), *row["input_ids"][1:]]}

    def trained(guard):
        trainer = kit.trainer(guard, Noising())
        trainer.train()
        return kit.weights(trainer.model)

    assert why_unread(Noising()) is None
    assert kit.same_weights(trained(None), trained(TrainGuard()))


def test_a_collator_may_pop_from_a_row_that_is_probed_twice():
    def collate(rows):
        return PAD([{"labels": row.pop("labels"), **row} for row in rows])

    report = audit(kit.trainer(None, Calling(), collator=collate, remove_unused_columns=False))
    assert not [entry for entry in report.skipped if "KeyError" in entry.reason] and ROW_CHECK in report.passed


def test_an_open_file_is_read_from_its_offset_and_keeps_it():
    Path("letters").write_bytes(b"a" + b"b" * 999)
    with open("letters", "rb", buffering=0) as letters:

        def read():
            assert letters.read(1) == b"b"

        letters.seek(1)
        assert why_unread(Calling(read)) is None and letters.tell() == 1


def test_an_open_log_and_the_terminal_get_nothing(capfd):
    with open("log", "w") as log:
        log.write("mine")

        def chatter():
            print("chatter", file=log, flush=True)
            print("chatter")
            os.write(2, b"chatter")

        assert why_unread(Calling(chatter)) is None
    assert Path("log").read_text() == "mine" and "chatter" not in "".join(capfd.readouterr())


def test_a_file_open_for_update_is_not_written():
    Path("state").write_bytes(b"old")
    with open("state", "r+b", buffering=0) as state:
        assert "raised OSError" in why_unread(Calling(lambda: state.write(b"new")))
    assert Path("state").read_bytes() == b"old"


SHARED_COUNTERS = {
    "tensor": lambda: torch.zeros(1).share_memory_(),
    "multiprocessing": lambda: multiprocessing.RawArray("i", 1),
    "memmap": lambda: np.memmap("counter", np.int32, "w+", shape=1),
}


@pytest.mark.parametrize("kind", SHARED_COUNTERS)
def test_shared_memory_can_be_read_and_not_written(kind):
    counter = SHARED_COUNTERS[kind]()

    def count():
        counter[0] += 1

    assert why_unread(Calling(lambda: counter[0])) is None
    assert "shared memory" in why_unread(Calling(count)) and counter[0] == 0


FILE_CHANGES = {
    "create": (lambda: Path("data/new").write_text("x"), "writes to a file"),
    "overwrite": (lambda: Path("data/kept").write_text("x"), "writes to a file"),
    "remove": (lambda: os.remove("data/kept"), "changes a file"),
    "rename": (lambda: os.rename("data/kept", "data/moved"), "changes a file"),
    "folder": (lambda: os.mkdir("data/cache"), "makes a folder"),
    "process": (lambda: subprocess.run(["touch", "data/new"]), "starts or signals a process"),
}


@pytest.mark.parametrize("change", FILE_CHANGES)
def test_no_file_changes_even_if_the_dataset_catches_errors(change):
    effect, reason = FILE_CHANGES[change]
    os.mkdir("data")
    Path("data/kept").write_text("kept")
    assert reason in why_unread(Calling(forgiving(effect)))
    assert os.listdir("data") == ["kept"] and Path("data/kept").read_text() == "kept"


def test_compiled_code_writes_nothing():
    def write():
        with pa.OSFile("native", "w") as file:
            file.write(b"x")

    assert why_unread(Calling(write))
    assert not Path("native").exists() or not Path("native").read_bytes()


@pytest.mark.parametrize("use", [lambda end: end.recv(1), lambda end: end.send(b"x")], ids=["read", "write"])
def test_an_open_socket_is_left_alone(use):
    near, far = socket.socketpair()
    with near, far:
        far.send(b"queued")
        assert "a socket" in why_unread(Calling(forgiving(lambda: use(near))))
        near.send(b"mine")
        assert (near.recv(99), far.recv(99)) == (b"queued", b"mine")


def test_no_connection_is_made():
    def connect():
        with socket.socket(socket.AF_UNIX) as client:
            client.connect("server")

    with socket.socket(socket.AF_UNIX) as server:
        server.bind("server")
        server.listen()
        assert "network" in why_unread(Calling(forgiving(connect)))


def test_a_collective_is_refused_and_does_not_wait(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        with pytest.raises(Exception, match="other ranks"):
            list(run_forked(lambda: [torch.distributed.all_reduce(torch.ones(1))], TimeBudget(60)))
    finally:
        torch.distributed.destroy_process_group()


def test_the_parents_garbage_is_not_finalized_in_the_child():
    gc.disable()
    try:
        cycle = [tempfile.TemporaryDirectory(dir=".")]
        cycle.append(cycle)
        del cycle
        assert len(list(run_forked(lambda: [gc.collect()], TimeBudget(60)))) == len(os.listdir()) == 1
    finally:
        gc.enable()


def test_the_child_draws_what_the_parent_would():
    assert list(run_forked(lambda: [random.random()], TimeBudget(60))) == [random.random()]


def hang(*_):
    threading.Event().wait()


def test_a_dataset_or_collator_that_hangs_is_killed():
    assert "scan_seconds" in why_unread(Calling(hang), scan_seconds=0.1)
    assert "scan_seconds" in why_unread(kit.chat_rows(TOK), hang, scan_seconds=0.1)


def test_an_interrupt_ends_the_child():
    def produce():
        yield os.getpid()
        hang()

    results = run_forked(produce, TimeBudget(60))
    child = next(results)
    with pytest.raises(KeyboardInterrupt):
        results.throw(KeyboardInterrupt())
    assert not psutil.pid_exists(child)


def test_a_dataset_that_kills_its_process_is_a_skip():
    assert "ended the forked process" in why_unread(Calling(lambda: signal.raise_signal(signal.SIGTERM)))


def test_a_skip_reason_names_the_exception_and_not_its_text():
    reason = why_unread(Calling(lambda: int("private")), ignore=["loading-crashes"])
    assert "ValueError" in reason and "private" not in reason


def test_a_snapshot_holds_no_images_and_stops_at_its_bound(monkeypatch):
    monkeypatch.setattr(python_sources, "MAX_SNAPSHOT_BYTES", 1)
    rows = [{"pixel_values": torch.zeros(3, 32, 32), "input_ids": [5] * 100}] * 1000
    source = python_sources.open_source(Calling(rows=rows), TimeBudget(600))
    assert (len(source), source.total) == (256, 1000) and np.diff(source.numbers).max() < 12
    assert source.cells(0)["pixel_values"] is ... and len(source.cells(0)["input_ids"]) == 100


def test_show_reads_a_torch_datasets_row():
    rows = kit.chat_rows(TOK)
    assert str(show(kit.trainer(None, Calling(rows=rows)), 23)) == str(show(kit.trainer(None, rows), 23))


def test_with_no_fork_only_stock_code_runs_early(monkeypatch):
    monkeypatch.delattr(os, "fork")
    rows, calls = kit.chat_rows(TOK), []

    class Subclass(hf.DataCollatorForSeq2Seq):
        pass

    assert why_unread(rows) is None and why_unread(kit.table(rows)) is None
    assert why_unread(rows, hf.DataCollatorForSeq2Seq(TOK, kit.llama(TOK))) is None
    assert "this platform" in why_unread(Calling(lambda: calls.append("row")))
    assert "this platform" in why_unread(rows, calls.append)
    assert "this platform" in why_unread(rows, Subclass(TOK))
    assert not calls


def test_stored_ids_are_not_blamed_where_the_collator_was_not_run(monkeypatch):
    monkeypatch.delattr(os, "fork")
    rows = [{**row, "input_ids": [9999, *row["input_ids"][1:]]} for row in kit.chat_rows(TOK)]

    def repair(batch):
        return PAD([{**row, "input_ids": [9, *row["input_ids"][1:]]} for row in batch])

    assert "this platform" in why_unread(rows, repair)


class WithFallback(Calling):
    """Gives a dummy for each of its `fragile` rows that cannot be read. It also adds noise from its own generator."""

    def __init__(self, effect, fragile=range(24), rows=None):
        super().__init__(effect, rows)
        self.fragile, self.noise = fragile, random.Random(0)

    def __getitem__(self, index):
        try:
            row = super().__getitem__(index) if index in self.fragile else self.rows[index]
        except Exception:
            return {"input_ids": [9999] * 8, "labels": [-100] * 8}
        return {**row, "input_ids": [self.noise.randrange(9, 99), *row["input_ids"][1:]]}


def read_a_database():
    """Even to read, SQLite makes files beside a database in WAL mode. Compiled code does, so Python sees nothing."""
    with closing(sqlite3.connect("rows.db")) as database:
        database.execute("select * from rows").fetchall()


@pytest.mark.parametrize("fragile", [range(24), [7]], ids=["every row", "one row"])
def test_a_dummy_row_that_only_the_confinement_causes_is_no_finding(fragile):
    with closing(sqlite3.connect("rows.db")) as database:
        database.executescript("pragma journal_mode=wal; create table rows (cells)")
    guard = TrainGuard()
    runs = [kit.trainer(one, WithFallback(read_a_database, fragile), as_table=False) for one in (guard, None)]
    for trainer in runs:
        trainer.train()
    assert kit.same_weights(*(kit.weights(trainer.model) for trainer in runs))
    assert not guard.report.findings and not guard.report.crashed and ROW_CHECK in guard.report.passed


def test_a_dummy_row_that_any_fork_causes_stops_no_run():
    parent = os.getpid()

    def use_the_gpu():
        if os.getpid() != parent:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")

    kit.trainer(guard := TrainGuard(), WithFallback(use_the_gpu), as_table=False).train()
    assert not guard.report.findings and not guard.report.crashed


def test_a_dummy_row_that_training_would_get_too_stops_the_run_before_step_one():
    with pytest.raises(TrainGuardError, match="before step 1") as stop:
        kit.trainer(TrainGuard(), WithFallback(Path("lost.jpg").read_bytes, [7]), as_table=False).train()
    assert stop.value.findings[0].rows == (7,)
