import gc
import os

os.environ.update(
    TOKENIZERS_PARALLELISM="false", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1"
)

import pytest
from hypothesis import HealthCheck, settings

from tests.checks import snapshots
from trainguard.core.registry import all_checks

settings.register_profile(
    "suite", derandomize=True, deadline=None, max_examples=60, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("suite")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A developer's own settings must not rule the tests.
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / ".config"))
    monkeypatch.delenv("TRAINGUARD_SETTINGS", raising=False)


@pytest.fixture(autouse=True)
def in_full_precision(monkeypatch):
    # transformers 4 keeps bf16=True in the environment, where every later run would find it.
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")


@pytest.fixture(autouse=True)
def with_the_same_environ(monkeypatch):
    # Dataset.map(num_proc=...) leaves a copy in os.environ, and patches of the original then miss later tests.
    monkeypatch.setattr(os, "environ", os.environ)


def pytest_addoption(parser):
    parser.addoption("--update-snapshots", action="store_true", help="rewrite the snapshots and docs/checks.md")


def pytest_sessionfinish(session):
    is_worker = hasattr(session.config, "workerinput")
    if session.config.getoption("--update-snapshots") and not is_worker:
        snapshots.REFERENCE.write_text(snapshots.reference_with_examples(), encoding="utf-8")


@pytest.fixture
def assert_snapshot(request):
    """Compare the whole text of some findings with the stored one. Row numbers and losses are the newest stack's."""
    from tests import kit

    def compare(name, findings):
        if kit.STACK != "new":
            return
        text = "\n".join(f"{finding}\n" for finding in findings)
        folder = request.path.parent / "snapshots"
        if request.config.getoption("--update-snapshots"):
            snapshots.write(folder, name, text)
        assert snapshots.comparable(name, text) == snapshots.comparable(name, snapshots.read(folder, name)), (
            "if the change is meant, run it with --update-snapshots"
        )

    return compare


def pytest_collection_finish():
    # Trainer collects garbage at each train(), and need not walk every imported module each time.
    gc.freeze()


@pytest.fixture
def own_checks():
    """Checks that a test registers are gone after it."""
    before = dict(all_checks())
    yield
    all_checks().clear()
    all_checks().update(before)
