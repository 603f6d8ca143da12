"""A program that was written against a release keeps working, and the reports that it saved still open."""

import json
from pathlib import Path

import pytest

from tests import kit, released
from trainguard import Report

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


@pytest.mark.parametrize("path", sorted(DATA.glob("*-v1*.json")), ids=lambda path: path.stem)
def test_a_released_report_opens_whole(path):
    report = Report.load(path)
    assert report.to_dict() == json.loads(path.read_text()) and report.errors and report.to_html()
