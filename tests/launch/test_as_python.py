"""A script under `trainguard run` sees what it sees under `python`, and gets the same signals."""

import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests import kit
from tests.data_files.test_reading import saved
from tests.launch.test_run import RUN, environment, pytestmark  # noqa: F401
from trainguard.launch import descendants

DESCRIBES_ITSELF = """
import atexit, multiprocessing, os, pickle, signal, sys
import __main__, helper

class State:
    pass

def child():
    print(__name__, State.__module__, sys.argv, flush=True)

if __name__ == "__main__":
    os.chdir("/")
    print(__file__, __package__, __spec__ and __spec__.name, type(__loader__).__name__, sorted(vars(__main__)))
    print(sys.argv, sys.path, sys.flags, sys.warnoptions, sys._xoptions, sys.stdout.write_through, input())
    print([signal.getsignal(number) for number in signal.Signals], signal.pthread_sigmask(signal.SIG_BLOCK, []))
    print(sys.excepthook is sys.__excepthook__, {"numpy", "typer", "trainguard"} & set(sys.modules), flush=True)
    for method in ("fork", "spawn", "forkserver"):
        process = multiprocessing.get_context(method).Process(target=child)
        process.start()
        process.join()
    atexit.register(lambda: print(pickle.loads(pickle.dumps(State())).__module__))
    sys.exit(7)
"""


def outcome(command, **more):
    done = subprocess.run(command, input="typed\n", capture_output=True, text=True, timeout=120, **more)
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize(
    ("options", "target"),
    [
        ([], ["src/train.py"]),
        ([], ["link.py"]),
        ([], ["src"]),
        ([], ["-m", "src.train"]),
        (["-u", "-OO", "-B", "-Wignore", "-Xutf8", "-Xfaulthandler"], ["src/train.py"]),
    ],
    ids=["script", "link", "folder", "module", "options"],
)
def test_a_script_sees_what_it_sees_under_python(options, target):
    for name in ("src/train.py", "src/__main__.py"):
        saved(name, DESCRIBES_ITSELF)
    saved("helper.py" if "-m" in target else "src/helper.py", "")
    Path("link.py").symlink_to("src/train.py")
    python, arguments = [sys.executable, *options], [*target, "--json", "--", "two words", ""]

    def as_under_nohup():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    plain = outcome([*python, *arguments], preexec_fn=as_under_nohup)
    assert plain[0] == 7, plain
    guarded = outcome([*python, *RUN[1:], *arguments], preexec_fn=as_under_nohup)
    assert guarded[:2] == plain[:2]


@pytest.mark.parametrize(
    "script",
    [
        "raise SystemExit('no data')",
        "def load():\n    raise EOFError\nload()",
        "def (",
        "raise KeyboardInterrupt",
        "import os\nos._exit(3)",
        "import os\nos.kill(os.getpid(), 9)",
        "import os, sys\nos.execv(sys.executable, ['python', '-c', 'exit(4)'])",
    ],
)
def test_a_script_fails_as_it_does_under_python(script):
    saved("train.py", script)
    assert outcome([*RUN, "train.py"]) == outcome([sys.executable, "train.py"])


# It lists the signals that it gets up to a SIGUSR2, and dies of a SIGQUIT. Its worker dies of any signal.
LISTENS = """
import os, signal, subprocess, time
heard = []
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, lambda number, _: heard.append(number))
worker = subprocess.Popen(["sleep", "300"], stdout=subprocess.DEVNULL)
with open("new", "w") as file:
    file.write(str(os.getpid()))
os.rename("new", "ready")
while signal.SIGUSR2 not in heard:
    time.sleep(0.01)
print(heard[:-1], worker.poll())
"""


@contextmanager
def started(command, **more):
    """A job in a session of its own, once it has made the file "ready"."""
    Path("ready").unlink(missing_ok=True)
    with subprocess.Popen(command, start_new_session=True, stdout=subprocess.PIPE, text=True, **more) as job:
        try:
            wait_until(lambda: Path("ready").exists() or job.poll() is not None)
            yield job
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


def wait_until(has_happened):
    deadline = time.monotonic() + 120
    while not has_happened():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def to_each_process(pid, number):
    """As SLURM and systemd do it."""
    for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
        process.send_signal(number)


@pytest.mark.parametrize(
    ("launcher", "send", "number"),
    [
        *((RUN, os.kill, number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)),
        (RUN, os.killpg, signal.SIGTERM),
        (RUN, to_each_process, signal.SIGUSR1),
        (RUN + RUN, os.kill, signal.SIGTERM),
        (RUN + RUN, os.killpg, signal.SIGTERM),
    ],
)
def test_a_signal_comes_once_and_to_the_processes_that_it_was_sent_to(launcher, send, number):
    with started([*launcher, saved("train.py", LISTENS)]) as job:
        send(job.pid, number)
        # Signals are passed on in their order, so a second copy would come before this.
        time.sleep(0.2)
        job.send_signal(signal.SIGUSR2)
        worker_status = None if send is os.kill else -number
        assert job.communicate(timeout=120)[0] == f"[{number:d}] {worker_status}\n"


def test_ctrl_c_in_a_terminal_comes_once_and_the_script_can_read_from_it():
    keyboard, terminal = pty.openpty()
    script = saved("train.py", "assert input() == 'yes'" + LISTENS)
    os.write(keyboard, b"yes\n")
    # The first terminal that a session's leader opens becomes its own.
    name = os.ttyname(terminal)
    with started([*RUN, script], stdin=terminal, preexec_fn=lambda: os.open(name, os.O_RDWR)) as job:
        os.write(keyboard, b"\x03")
        time.sleep(0.2)
        job.send_signal(signal.SIGUSR2)
        assert job.communicate(timeout=120)[0] == "[2] -2\n"
    os.close(keyboard)
    os.close(terminal)


@pytest.mark.parametrize("number", [signal.SIGALRM, signal.SIGKILL])
def test_a_fatal_signal_ends_the_script_and_is_the_exit_status(number):
    with started([*RUN, saved("train.py", LISTENS)]) as job:
        script = psutil.Process(int(Path("ready").read_text()))
        wait_until(lambda: len(psutil.Process(job.pid).children()) == 2)
        job.send_signal(number)
        assert job.wait(120) == -number
        wait_until(lambda: not descendants.is_alive(script) and not list(Path("temporary").iterdir()))


PREEMPTED = """
import time, transformers
from tests import kit

class Slow(transformers.TrainerCallback):
    def on_step_end(self, *args, **kwargs):
        open("ready", "w").close()
        time.sleep(0.2)

trainer = kit.trainer(None, max_steps=500, dataloader_num_workers=1, enable_jit_checkpoint=True)
trainer.add_callback(Slow())
trainer.train()
"""


@kit.needs("new")
def test_a_preempted_run_with_loader_workers_writes_its_checkpoint():
    with started([*RUN, "python", saved("train.py", PREEMPTED)]) as job:
        job.terminate()
        job.communicate(timeout=120)
    assert job.returncode == 0 and list(Path("out").glob("checkpoint-*/trainer_state.json"))
