"""`trainguard run`: commands, child processes, dry runs, and what it says it did not check."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests import kit
from tests.cli.test_commands import ROOT, call
from tests.data_files.test_reading import saved

RUN = [sys.executable, "-m", "trainguard", "run"]
pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="uses sh, signals and /proc")]


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    # multiprocessing puts its sockets there, and the path of a socket must be short.
    temporary = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    Path("temporary").symlink_to(temporary.name)
    monkeypatch.setenv("TMPDIR", temporary.name)
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setenv("PYTHONPATH", ROOT)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PATH", os.pathsep.join([str(tmp_path / "bin"), str(Path(sys.executable).parent), os.defpath]))
    yield
    assert not list(Path("temporary").glob("trainguard-run-*"))
    assert os.environ["PYTHONPATH"].endswith(ROOT) and "TRAINGUARD_LAUNCH" not in os.environ
    temporary.cleanup()


def run(*arguments):
    """The exit status and all output. The pipe closes only when every process has ended."""
    done = subprocess.run([*RUN, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=300)
    return done.returncode, done.stdout


def command(name, lines):
    Path(saved(f"bin/{name}", "#!/bin/sh\n" + lines)).chmod(0o755)
    return name


SPAWNING = """
import multiprocessing, sys

def train():
    assert not {"torch", "transformers", "trainguard"} & set(sys.modules)
    from tests import kit
    kit.trainer(None, learning_rate=0.0).train()
    kit.trainer(None, warmup_steps=99).train()

if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=train)
    child.start()
    child.join()
"""


def test_options_reach_a_grandchild_and_its_stop_comes_back_through_a_launcher_that_hides_it():
    saved("train.py", SPAWNING)
    options = ["--ignore", "learning-rate-zero", "--fail-on", "warning", "--html", "page.html"]
    status, output = run(*options, command("launcher", 'python "$1"; exit 0'), "train.py")
    assert status == 1 and output.count("[warmup-covers-run]") == 1 and "[learning-rate-zero]" not in output, output
    assert "warmup-covers-run" in Path("page.html").read_text()


@kit.needs("mid")
def test_a_dry_run_ends_both_ranks_and_the_shell_above_them():
    saved("train.py", "from tests import kit\ntry:\n    kit.trainer(None).train()\nfinally:\n    open('saved', 'w')")
    ranks = "--nnodes=1 --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    saved("job.sh", f"python -m torch.distributed.run {ranks} train.py\ntouch uploaded")
    status, output = run("--dry-run", "--html", "page.html", "job.sh")
    assert status == 0 and "the dry run ended before step 1" in output and "Traceback" not in output, output
    assert Path("page.html").exists() and not Path("saved").exists() and not Path("uploaded").exists()


PLAIN_LOOP = """
import sys, time, torch
weight = torch.ones(1, requires_grad=True)
weight.sum().backward()
time.sleep(float(sys.argv[1]))
torch.optim.SGD([weight], lr=1.0).step()
open("trained", "w")
"""
# An environment in which the guard's imports fail.
OTHER_TRANSFORMERS = "from transformers.trainer import Trainer\nTrainer()\nopen('trained', 'w')"


@pytest.mark.parametrize(
    ("child", "says"),
    [
        ("python loop.py 0", "an optimizer was not checked"),
        ("PYTHONPATH=. python loop.py 60", "python loop.py was not checked: it loaded torch without the guard"),
        ("python other/train.py", "trainguard does not load in"),
    ],
)
def test_a_dry_run_ends_a_child_that_it_cannot_check_and_the_script_above_it(child, says):
    saved("loop.py", PLAIN_LOOP)
    saved("other/train.py", OTHER_TRANSFORMERS)
    saved("other/transformers/__init__.py", "")
    saved("other/transformers/trainer.py", "class Trainer: pass")
    status, output = run("--dry-run", saved("parent.py", f"import os\nos.system({child!r})\nopen('went-on', 'w')"))
    assert status == 2 and says in output, output
    assert not Path("trained").exists() and not Path("went-on").exists()


def test_an_unrelated_child_keeps_its_own_sitecustomize_and_its_exit_status(monkeypatch):
    saved("site/sitecustomize.py", "IS_OWN = True")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([os.path.abspath("site"), ROOT]))
    child = "import sys, sitecustomize; sys.exit(7 * sitecustomize.IS_OWN + ('trainguard' in sys.modules))"
    assert call("run", "python", "-c", child).exit_code == 7
    result = call("run", "python", "-c", "")
    assert result.exit_code == 2 and "nothing was checked" in result.output


def test_a_script_is_the_first_to_import_torch():
    script = saved("a.py", "import sys\nsys.exit(7 + len({'torch', 'transformers'} & set(sys.modules)))")
    assert run("--ignore", "double-bos", script)[0] == 7


@pytest.mark.parametrize("script", ["train.py", "python train.py"])
def test_a_dry_run_lets_no_finally_block_save_over_a_trained_model(script):
    saved("train.py", "from tests import kit\ntry:\n    kit.trainer(None).train()\nfinally:\n    open('saved', 'w')")
    status, output = run("--dry-run", *script.split())
    assert status == 0 and "the dry run ended before step 1" in output and not Path("saved").exists(), output


@pytest.mark.parametrize(
    ("outer", "inner", "status", "files"),
    [
        ("--ignore learning-rate-zero", "--ignore double-bos", 0, {"trained", "went-on"}),
        ("--fail-on error", "--fail-on never", 1, {"went-on"}),
        ("--dry-run", "--ignore learning-rate-zero", 0, set()),
        ("--ignore learning-rate-zero", "--dry-run", 0, {"went-on"}),
    ],
)
def test_a_launch_inside_another_obeys_both_and_reports_to_both(outer, inner, status, files):
    saved("train.py", "from tests import kit\nkit.trainer(None, learning_rate=0.0).train()\nopen('trained', 'w')")
    saved("job.sh", f"python -m trainguard run --html inner.html {inner} train.py\ntouch went-on")
    given, output = run("--html", "outer.html", *outer.split(), "job.sh")
    assert given == status and {name for name in ("trained", "went-on") if Path(name).exists()} == files, output
    assert Path("outer.html").exists() and Path("inner.html").exists() == bool(files)
    # In the dry run the inner launch is killed, and its folder goes a moment later.
    for _ in range(600):
        time.sleep(0.1 * bool(list(Path("temporary").glob("trainguard-run-*"))))


def test_a_stop_that_comes_from_no_trainer_is_reported():
    status, output = run(saved("a.py", "import trainguard\ntrainguard.masked_mean([float('nan')], [1])"))
    assert status == 1 and output.count("error[") == 1 and "Traceback" not in output, output


STARTS_A_WORKER = """
import subprocess, sys, transformers
from tests import kit

def work(*_, **__):
    subprocess.run([sys.executable, "-I", "-c", "import time, torch; time.sleep(4)"])

trainer = kit.trainer(None, max_steps=1)
trainer.add_callback(type("Compiles", (transformers.TrainerCallback,), {"on_step_end": work})())
trainer.train()
"""


@pytest.mark.parametrize(("ending", "is_named"), [("", False), ("work()", True)])
def test_a_process_without_the_guard_is_named_unless_it_works_for_a_running_trainer(ending, is_named):
    status, output = run(saved("train.py", STARTS_A_WORKER + ending))
    assert status == 0 and ("it loaded torch without the guard" in output) == is_named, output


TRAINERS = """
import torch, transformers
from tests import kit
from trainguard import TrainGuard

class Manual(transformers.Trainer):
    def train(self):
        for batch in self.get_train_dataloader():
            self.model(**batch).loss.backward()
            self.update()
        open("trained", "w")

    def update(self):
        for weight in self.model.parameters():
            weight.data -= 1e-3 * weight.grad

class OwnLoop(Manual):
    def update(self):
        torch.optim.SGD(self.model.parameters(), lr=1e-3).step()

class ForeignTrainer:
    def fit(self):
        torch.optim.SGD([torch.ones(1)], lr=1.0).step()

def train(trainer):
    trainer.train()
    open("trained", "w")

def stripped(trainer):
    trainer.callback_handler.callbacks = [transformers.DefaultFlowCallback()]
    return trainer

def mute(trainer):
    trainer.callback_handler.on_train_begin = lambda args, state, control: control
    return trainer

def with_own_guard(trainer, **options):
    trainer.add_callback(TrainGuard(**options))
    return trainer

"""


@pytest.mark.parametrize(
    ("script", "status", "says"),
    [
        ("train(kit.trainer(TrainGuard()))", 0, "the dry run ended before step 1"),
        ("train(stripped(kit.trainer(None)))", 0, "the dry run ended before step 1"),
        ("train(stripped(kit.trainer(None, learning_rate=0.0)))", 1, "error[learning-rate-zero]"),
        ("train(with_own_guard(kit.trainer(None, learning_rate=0.0), ignore=['learning-rate-zero']))", 0, "ended"),
        ("train(mute(kit.trainer(None)))", 2, "without calling its callbacks"),
        ("kit.trainer(None, cls=Manual).train()", 2, "Manual was not checked"),
        ("later = kit.trainer(None); train(kit.trainer(None))", 0, "not checked: the dry run ended before its turn"),
    ],
)
def test_a_dry_run_never_trains(script, status, says):
    result = call("run", "--dry-run", saved("train.py", TRAINERS + script))
    assert result.exit_code == status and says in result.output and not Path("trained").exists(), result.output


@pytest.mark.parametrize(
    ("script", "status", "says"),
    [
        ("kit.trainer(None, cls=OwnLoop).train()", 2, "OwnLoop was not checked: it trains outside"),
        ("train(kit.trainer(None)); ForeignTrainer().fit()", 0, "ForeignTrainer was not checked"),
        ("kit.trainer(None); train(kit.trainer(None))", 0, "Trainer was built and not checked: it never ran"),
        ("train(kit.trainer(None)); torch.optim.SGD([torch.ones(1)], lr=1.0).step()", 0, None),
    ],
)
def test_a_real_run_trains_and_names_what_it_did_not_check(script, status, says):
    result = call("run", saved("train.py", TRAINERS + script))
    assert result.exit_code == status and Path("trained").exists(), result.output
    assert result.output.count("not checked:") == bool(says) and (says or "") in result.output
