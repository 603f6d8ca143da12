"""Preference training and RL: a policy that becomes worse than it started."""

from __future__ import annotations

import math

from trainguard.checks.support.needs import need
from trainguard.checks.support.registry import Problem, check
from trainguard.edits import Edit
from trainguard.facts.drift import WINDOW, ChosenFacts, PolicyFacts, PolicyState
from trainguard.findings import Severity

# Nats a token, and the factor on the loss, by which the chosen answers must both have fallen.
_FALL, _FALL_WITHOUT_REFERENCE, _FACTOR = 1.5, 3.0, 2.0
_FAR_DIVERGENCE, _EXPLODED_DIVERGENCE = 2.0, 10.0
# The mean length of completions that are the EOS token alone.
_EMPTY = 1.2
# The highest of the usual rates.
_RATE, _ADAPTER_RATE = 1e-6, 1e-5

_ENOUGH_STEPS = need(f"{WINDOW} steps", lambda facts: facts.steps >= WINDOW, "the run took too few steps to tell")
_ENOUGH_ROUNDS = need(
    f"{2 * WINDOW} rounds", lambda facts: facts.rounds >= 2 * WINDOW, "too few rounds were generated to tell"
)


def _remedy(facts: ChosenFacts | PolicyFacts, other_cause: str, other_fix: str) -> tuple[str, str, list[Edit]]:
    """The cause, the fix and its edit: the rate if it is high, and else the other one."""
    usual = _ADAPTER_RATE if facts.has_adapter else _RATE
    if facts.learning_rate <= 5 * usual:
        return other_cause, other_fix, []
    edit, trained = Edit("learning_rate", usual), "an adapter" if facts.has_adapter else "all weights"
    cause = f"learning_rate={facts.learning_rate:g} is {facts.learning_rate / usual:,.0f} times what is usual"
    return f"{cause} for this objective on {trained}", f"set {edit}", [edit]


@check("chosen-likelihood-collapsed", Severity.WARNING, needs=[_ENOUGH_STEPS])
def chosen_likelihood_collapsed(facts: ChosenFacts) -> Problem | None:
    """The chosen answers have become far less likely than they were, so the model is unlearning good answers too.

    A preference loss sees only the margin, and a mild fall is normal. It is a warning when, over 10 steps, their loss
    is twice the reference's and 1.5 nats a token above it. With no reference the first steps are the baseline, and the
    bound is 3 nats, because those were other rows. On distilgpt2, DPO at rates of 1e-6 and 5e-6 never raised that loss
    by 1%, and at 1e-3 it doubled it within 10 steps.
    """
    least = _FALL if facts.has_reference else _FALL_WITHOUT_REFERENCE
    if facts.loss < max(facts.loss_at_start + least, _FACTOR * facts.loss_at_start):
        return None
    cause, fix, edits = _remedy(
        facts,
        "the margin grows by pushing both answers down, as it does when they are alike or beta is small",
        "raise beta, add a supervised loss on the chosen answers, or keep an earlier checkpoint",
    )
    return Problem(
        "the likelihood of the chosen answers has collapsed",
        cause,
        fix,
        evidence=f"their loss is {facts.loss:.2f} a token over the last {WINDOW} steps, "
        f"against {facts.loss_at_start:.2f} {'under the reference' if facts.has_reference else 'at the start'}",
        edits=edits,
    )


@check(
    "policy-degenerated",
    Severity.WARNING,
    explains=["completions-identical", "rewards-flat", "completions-cut-off"],
    needs=[_ENOUGH_ROUNDS],
)
def policy_degenerated(facts: PolicyFacts) -> Problem | None:
    """An RL policy has broken down: it has run away from its reference, lost its reward, or stopped answering.

    It is judged on the means of the last 10 rounds of generation. Any of these is enough:

    - a KL divergence over 10 a token;
    - completions that have shrunk to the EOS token alone;
    - on shuffled prompts, a reward that has fallen by 6 standard errors, by half its spread, and by three quarters of
      all it had gained.

    A policy that learns also grows certain, and changes its length. So these count only if the reward has not risen:

    - a KL divergence over 2 a token;
    - an entropy that has fallen to a tenth, or has tripled and risen by a nat;
    - completions that used to end, and now run to the limit.
    """
    if not (symptom := _breakdown(facts) or _fruitless_change(facts)):
        return None
    cause, fix, edits = _remedy(
        facts,
        f"the reward favours such completions, or beta={facts.beta:g} does too little to hold the policy back",
        "read the latest completions and their rewards, then restart from an earlier checkpoint with a higher beta",
    )
    if facts.latest.length < _EMPTY and _is_above(facts.latest, facts.start, 2):
        cause, edits = "the reward pays more for an empty completion than for an answer", []
        fix = "give an empty completion the lowest reward, and lower the weight of any penalty on length"
    return Problem(
        f"the policy has degenerated: {symptom}",
        cause,
        fix,
        evidence=f"the mean reward was {facts.first.reward:.3g} in the first {WINDOW} rounds, "
        f"and is {facts.latest.reward:.3g} in the last",
        edits=edits,
    )


def _is_above(high: PolicyState, low: PolicyState, errors: float) -> bool:
    return high.reward - low.reward > errors * math.hypot(high.reward_error, low.reward_error)


def _breakdown(facts: PolicyFacts) -> str:
    start, best, latest = facts.start, facts.best, facts.latest
    if latest.divergence > _EXPLODED_DIVERGENCE:
        return f"its KL divergence from the reference is {latest.divergence:.3g} a token"
    if latest.length < _EMPTY and start.length > 4:
        return f"its completions are empty, and had {start.length:.0f} tokens at the start"
    fall = best.reward - latest.reward
    is_large = fall > max(best.reward_spread / 2, 0.75 * (best.reward - facts.first.reward))
    if facts.is_shuffled and is_large and _is_above(best, latest, 6):
        return f"its reward has fallen from {best.reward:.3g} to {latest.reward:.3g}"
    return ""


def _fruitless_change(facts: PolicyFacts) -> str:
    start, latest = facts.start, facts.latest
    # A task may be learnt within the first window, so the very first round counts too.
    if _is_above(latest, facts.first, 2) or latest.reward > start.reward + start.reward_spread / 2:
        return ""
    if latest.divergence > _FAR_DIVERGENCE:
        return f"its KL divergence from the reference is {latest.divergence:.3g} a token, for no gain in reward"
    has_frozen = latest.entropy < start.entropy / 10
    if has_frozen or latest.entropy > max(3 * start.entropy, start.entropy + 1):
        return f"its entropy has gone from {start.entropy:.2g} to {latest.entropy:.2g}, for no gain in reward"
    if latest.cut_off >= 0.9 and start.cut_off <= 0.5:
        return "its completions no longer end, for no gain in reward"
    return ""
