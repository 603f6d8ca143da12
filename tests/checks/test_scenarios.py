"""Every check has its scenarios, and every snapshot its run."""

from tests.checks import snapshots
from tests.checks.scenarios import all_scenarios
from trainguard.core.registry import all_checks


def test_every_snapshot_has_its_scenario():
    assert set(snapshots.stored()) <= {one.path for one in all_scenarios()} | set(snapshots.OUTSIDE_SCENARIOS.values())


def test_every_check_has_a_fault_and_a_near_miss():
    built_in = {code for code, check in all_checks().items() if check.function.__module__.startswith("trainguard.")}
    built_in -= set(snapshots.OUTSIDE_SCENARIOS)
    assert built_in == {code for one in all_scenarios() if one.severity for code in one.codes}
    assert built_in == {code for one in all_scenarios() if not one.severity for code in one.codes}
