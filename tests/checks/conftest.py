"""Make tests of the scenarios in each subject's modules."""

import json
import os

import pytest

from tests import kit
from tests.checks.fixes import Fix
from tests.checks.scenarios import SCENARIOS
from trainguard import Report

# The finding of each fault that this process has played, so that the test of its fix need not play it again.
_FOUND = {}


class ScenarioModule(pytest.Module):
    def collect(self):
        yield from super().collect()
        # The quick tier has each check's first fault and first near miss.
        covered = set()
        for scenario in [one for one in SCENARIOS if one.run.__module__ == self.obj.__name__]:
            assertion = assert_run_is_quiet if scenario.severity is None else assert_fault_is_named_once
            shown = {(code, scenario.severity is None) for code in scenario.codes}
            marks = [pytest.mark.slow] if shown <= covered else []
            yield self._test(scenario.name, assertion, scenario, *marks)
            covered |= shown
            if scenario.severity is not None and scenario.takes_a_fix:
                yield self._test(
                    f"{scenario.name}[fix]", assert_fix_works, scenario, pytest.mark.slow, pytest.mark.newest_only
                )

    def _test(self, name, assertion, scenario, *marks):
        def test(assert_snapshot):
            assertion(scenario, assert_snapshot)

        test.pytestmark = [mark.mark for mark in (kit.needs(scenario.stack), *marks)]
        return pytest.Function.from_parent(self, name=name, callobj=test)


def pytest_pycollect_makemodule(module_path, parent):
    return ScenarioModule.from_parent(parent, path=module_path)


def assert_fault_is_named_once(scenario, assert_snapshot):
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
    _FOUND[scenario] = found[0]


def assert_fix_works(scenario, assert_snapshot):
    if scenario not in _FOUND:
        assert_fault_is_named_once(scenario, assert_snapshot)
    finding = _FOUND[scenario]
    os.mkdir("mended")
    os.chdir("mended")
    fix = Fix(finding)
    report, stopped = scenario.play(fix)
    assert fix.was_used
    assert not stopped and not kit.codes(report.findings), str(report)
    assert finding.code not in [one.code for one in report.findings], str(report)
    assert not report.crashed


def assert_run_is_quiet(scenario, assert_snapshot):
    report, stopped = scenario.play()
    assert not stopped and not kit.codes(report.findings), str(report)
    assert [code for code in scenario.codes if code not in report.passed] == [], str(report)
    assert set(scenario.noted) <= {finding.code for finding in report.findings}
    assert set(scenario.skipped) <= {entry.code for entry in report.skipped}
    assert not [entry for entry in report.skipped if entry.crashed]
    assert_snapshot(scenario.path, report.findings)
