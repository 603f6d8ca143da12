"""`trainguard run`: commands, child processes, dry runs, and what it says it did not check."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from tests import kit
from tests.adapters.test_data_files import saved
from tests.cli.test_commands import call
from trainguard.runtime import descendants

ROOT = str(Path(__file__).parents[2])
RUN = [sys.executable, "-m", "trainguard", "run"]
pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="uses sh, signals and /proc")]


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    Path("temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setenv("PYTHONPATH", ROOT)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PATH", os.pathsep.join([str(tmp_path / "bin"), str(Path(sys.executable).parent), os.defpath]))
    yield
    assert not list(Path("temporary").glob("trainguard-run-*"))
    assert os.environ["PYTHONPATH"].endswith(ROOT) and "TRAINGUARD_LAUNCH" not in os.environ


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


@pytest.mark.parametrize(
    ("parent", "number", "status"),
    [("job.sh", signal.SIGTERM, 143), ("job.sh", signal.SIGINT, 130), ("job.py", signal.SIGTERM, -signal.SIGTERM)],
)
def test_a_signal_reaches_a_grandchild(parent, number, status):
    saved(
        "wait.py", "import os, time\nopen('new', 'w').write(str(os.getpid()))\nos.rename('new', 'pid')\ntime.sleep(300)"
    )
    saved("job.sh", "python wait.py\ntouch went-on")
    saved("job.py", "import subprocess\nsubprocess.run(['bash', 'job.sh'])")
    # A test runner in the background hands down an ignored SIGINT.
    with subprocess.Popen(
        [*RUN, parent], start_new_session=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        while not Path("pid").exists():
            assert process.poll() is None
            time.sleep(0.05)
        grandchild = psutil.Process(int(Path("pid").read_text()))
        process.send_signal(number)
        assert process.wait(60) == status
    for _ in range(600):
        if not descendants.is_alive(grandchild):
            break
        time.sleep(0.1)
    assert not descendants.is_alive(grandchild) and not Path("went-on").exists()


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
