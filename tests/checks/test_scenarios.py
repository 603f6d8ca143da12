import json
import os

import pytest

from tests import kit
from tests.checks import snapshots
from tests.checks.scenarios import SCENARIOS
from tests.checks.scenarios.fixes import Fix
from trainguard import Report
from trainguard.checks.support.registry import CHECKS


def cases(is_healthy):
    chosen = (one for one in SCENARIOS if (one.severity is None) == is_healthy)
    return [pytest.param(one, id=f"{one.topic}.{one.name}", marks=kit.needs(one.stack)) for one in chosen]


@pytest.mark.parametrize("scenario", cases(is_healthy=False))
def test_fault_is_named_once_and_its_fix_works(scenario, assert_snapshot):
    report, stopped = scenario.play()
    found = [one for one in report.findings if one.severity != "info" or one.code in scenario.codes]
    assert [(one.code, one.severity) for one in found] == [(scenario.codes[0], scenario.severity)], str(report)
    assert stopped == (scenario.severity == "error")
    assert found[0].cause and found[0].fix
    assert all(edit.setting in found[0].fix for edit in found[0].edits)
    assert Report.from_dict(json.loads(json.dumps(report.to_dict()))).findings == report.findings
    for words in scenario.says:
        assert words in str(found[0])
    assert not [entry for entry in report.skipped if entry.crashed]
    assert_snapshot(scenario.path, report.findings)
    if scenario.takes_a_fix:
        assert_fix_works(scenario, found[0])


def assert_fix_works(scenario, finding):
    os.mkdir("mended")
    os.chdir("mended")
    fix = Fix(finding)
    report, stopped = scenario.play(fix)
    assert fix.was_used
    assert not stopped and not kit.codes(report.findings), str(report)
    assert finding.code not in [one.code for one in report.findings], str(report)
    assert not report.crashed


@pytest.mark.parametrize("scenario", cases(is_healthy=True))
def test_healthy_run_is_quiet(scenario, assert_snapshot):
    report, stopped = scenario.play()
    assert not stopped and not kit.codes(report.findings), str(report)
    assert [code for code in scenario.codes if code not in report.passed] == [], str(report)
    assert set(scenario.noted) <= {finding.code for finding in report.findings}
    assert set(scenario.skipped) <= {entry.code for entry in report.skipped}
    assert not [entry for entry in report.skipped if entry.crashed]
    assert_snapshot(scenario.path, report.findings)


def test_every_snapshot_has_its_scenario():
    assert snapshots.stored_names() <= {one.path for one in SCENARIOS} | set(snapshots.OUTSIDE_SCENARIOS.values())


def test_every_check_has_a_fault_and_a_near_miss():
    built_in = {code for code, check in CHECKS.items() if check.function.__module__.startswith("trainguard.")}
    built_in -= set(snapshots.OUTSIDE_SCENARIOS)
    assert built_in == {code for one in SCENARIOS if one.severity for code in one.codes}
    assert built_in == {code for one in SCENARIOS if not one.severity for code in one.codes}
