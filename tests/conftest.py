import gc
import os

os.environ.update(
    TOKENIZERS_PARALLELISM="false", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1"
)

import pytest
from hypothesis import HealthCheck, settings

from trainguard.checks.registry import CHECKS

settings.register_profile(
    "suite", derandomize=True, deadline=None, max_examples=60, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("suite")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pytest_collection_finish():
    # Trainer collects garbage at each train(), and need not walk every imported module each time.
    gc.freeze()


@pytest.fixture
def own_checks():
    """Checks that a test registers are gone after it."""
    before = dict(CHECKS)
    yield
    CHECKS.clear()
    CHECKS.update(before)
