"""A program that was written against a release keeps working, and what it pickled still loads."""

import json
import pickle
from pathlib import Path

import pytest

from tests import kit, released
from trainguard import Report, TrainGuard, TrainGuardError

DATA = Path(__file__).parent / "data"
RELEASES = sorted(DATA.glob("released-*.json"))

pytestmark = kit.needs("mid")  # the oldest TRL has no GRPOTrainer


@pytest.mark.parametrize("kind", ["names", "values", "members", "commands", "flags", "codes"])
@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_nothing_released_is_gone(release, kind):
    pinned = json.loads(release.read_text())[kind]
    assert pinned and sorted(set(pinned) - set(released.describe()[kind])) == []


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_released_calls_mean_the_same(release):
    today = released.describe()["arguments"]
    for name, pinned in json.loads(release.read_text())["arguments"].items():
        assert [argument for argument in pinned if argument not in today[name]] == [], name
        by_position = [argument for argument in pinned if argument[1]]
        assert today[name][: len(by_position)] == by_position, name
        assert [argument for argument in today[name] if argument not in pinned and argument[2] == "required"] == [], (
            name
        )


def test_a_released_pickle_of_an_error_loads():
    error = pickle.loads((DATA / "error-aa3d8cf.pickle").read_bytes())
    assert isinstance(error, TrainGuardError) and error.checkpoint == "out/checkpoint-5"
    assert error.report == Report.load(DATA / "report-v1.json")
    assert "error[non-finite-loss]" in str(error) and error.report.to_dict() and error.report.to_html()


def test_a_released_pickle_of_a_guard_still_guards():
    guard = pickle.loads((DATA / "guard-aa3d8cf.pickle").read_bytes())
    assert guard.options == TrainGuard(fail_on="warning", ignore=["double-bos"], excerpts=False).options
    with pytest.raises(TrainGuardError, match="warmup-covers-run"):
        kit.trainer(guard, warmup_steps=99).train()
