"""What is known of how a policy changes over a preference or RL run."""

from __future__ import annotations

from dataclasses import dataclass

from trainguard.facts.base import Facts

# Steps, or rounds of generation, that are averaged into one figure.
WINDOW = 10


@dataclass(frozen=True, kw_only=True, eq=False)
class ChosenFacts(Facts):
    """The loss of the chosen answers, in nats a token, over the latest steps."""

    steps: int
    loss: float
    # The reference's on the same answers; with no reference, the policy's own in the first steps.
    loss_at_start: float
    has_reference: bool
    learning_rate: float
    has_adapter: bool


@dataclass(frozen=True)
class PolicyState:
    """Means over some rounds of generation. A figure that the trainer does not compute is NaN."""

    reward: float
    # The standard error of that mean, and the standard deviation between completions.
    reward_error: float
    reward_spread: float
    entropy: float
    divergence: float
    length: float
    cut_off: float


@dataclass(frozen=True, kw_only=True, eq=False)
class PolicyFacts(Facts):
    """An online policy in its very first round, and in its first, best-rewarded and latest windows."""

    rounds: int
    start: PolicyState
    first: PolicyState
    best: PolicyState
    latest: PolicyState
    learning_rate: float
    beta: float
    has_adapter: bool
    # If not, the later prompts may be harder on purpose.
    is_shuffled: bool
