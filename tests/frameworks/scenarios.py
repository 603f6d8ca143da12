"""Make a test of a faulty or healthy run, as tests/checks/conftest.py does for the runs that need no other package."""

from tests.checks import snapshots
from tests.checks.conftest import assert_fix_works, assert_run_is_quiet
from tests.checks.scenarios import Scenario


def fault(severity, code, *says):
    """The run gives this finding alone, and is healthy once its fix is carried out."""

    def make_test(run):
        example = f"frameworks/{run.__name__.removeprefix('test_')}"

        def test(assert_snapshot):
            def keep_if_example(_, findings):
                if snapshots.OF_FRAMEWORKS.get(code) == example:
                    assert_snapshot(example, findings)

            scenario = Scenario(run, (code,), severity, says, "new")
            assert_fix_works(scenario, keep_if_example)

        return test

    return make_test


def assert_healthy(run, *near_misses, noted=()):
    """`run(guard)` gives no error, no warning and no crash, and these checks run and pass."""
    scenario = Scenario(run, near_misses, None, (), "new", noted=tuple(noted))
    assert_run_is_quiet(scenario, lambda *_: None)
