"""A reward that has always given 0 is tried on bad completions, and the run does not notice."""

from tests import kit
from tests.checks.preference.test_rollouts import length, online
from trainguard import TrainGuard

pytestmark = kit.needs("mid")


def test_the_trial_leaves_a_reward_function_as_it_was():
    def calls_under(guard):
        calls = []

        def boxed(completions, **_):
            calls.append(len(completions))
            return [0.0] * len(completions)

        online(guard, [length, boxed], max_steps=8).train()
        return calls

    guard = TrainGuard()
    assert calls_under(guard) == calls_under(None)
    assert kit.codes(guard.report.findings) == ["reward-never-pays"]


def test_a_reward_that_cannot_be_tried_is_not_blamed():
    def whole_groups_only(completions, **_):
        assert len(completions) > 1
        return [0.0] * len(completions)

    guard = TrainGuard()
    online(guard, [length, whole_groups_only], max_steps=8).train()
    assert [(finding.code, finding.severity) for finding in guard.report.findings] == [("reward-never-varies", "info")]
