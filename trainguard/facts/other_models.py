"""What is known of the models that a run consults and does not train."""

from __future__ import annotations

from dataclasses import dataclass

from trainguard.facts.base import Facts
from trainguard.facts.checkpoints import Role
from trainguard.facts.model import ModelFacts


@dataclass(frozen=True, kw_only=True, eq=False)
class OtherWeightFacts(Facts):
    """The weights of such a model that cannot give a number."""

    role: Role
    on_meta: tuple[str, ...]
    non_finite: tuple[str, ...]


@dataclass(frozen=True, kw_only=True, eq=False)
class OtherInputFacts(Facts):
    """One batch on its way into such a model."""

    role: Role
    model: ModelFacts
    highest_id: int
    longest: int
    tokenizer_size: int | None
    # The setting that bounds the length of its rows.
    length_setting: str


@dataclass(frozen=True, kw_only=True, eq=False)
class OtherModeFacts(Facts):
    """The modules of such a model that dropped activations at random in the first step."""

    role: Role
    name: str
    dropping: tuple[str, ...]


@dataclass(frozen=True, kw_only=True, eq=False)
class ReferenceFacts(Facts):
    """How far the policy is from its reference before any update, as the trainer measured it."""

    # Preference training: the log-likelihood of the first answers under the policy and under the reference.
    likelihoods: tuple[float, float] | None = None
    # Online RL: the KL divergence for each token.
    divergence: float | None = None
    # None where the two cannot be compared weight by weight.
    weights_differ: bool | None = None
    # Why two copies of one model would disagree in this run, or "".
    noise: str = ""
    is_adapter_turned_off: bool = False
    is_precomputed: bool = False
