"""What is known of an objective, its rewards, how its policy changes, and the models that it consults."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from trainguard.core.facts.base import Facts
from trainguard.core.facts.checkpoints import Role
from trainguard.core.facts.model import ModelFacts
from trainguard.findings import Edit

# Steps, or rounds of generation, that are averaged into one metric.
WINDOW = 10
# Steps whose importance ratios are kept.
RATIOS_KEPT = 32


@dataclass(frozen=True, kw_only=True, eq=False)
class ObjectiveFacts(Facts, when="setup"):
    """The settings of a preference loss."""

    trainer: str
    beta: float | None = None
    loss_types: tuple[str, ...] = ()
    # Trainable tensors that the reference model holds too.
    shared_with_reference: tuple[str, ...] = ()
    has_adapter: bool = False
    # Names the code that may give these settings another meaning, if there is any.
    own_loss: str = ""


@dataclass(frozen=True, kw_only=True, eq=False)
class SamplingFacts(Facts, when="setup"):
    """The settings of an online trainer. `unmatched` maps a reward function to arguments that nothing supplies."""

    prompts: int | None
    prompts_per_batch: int
    generations: int
    # The setting that makes sampling greedy: as it is, and as it should be.
    greedy_setting: tuple[Edit, Edit] | None = None
    columns: tuple[str, ...] = ()
    removed_columns: tuple[str, ...] = ()
    unmatched: Mapping[str, tuple[str, ...]] | None = None
    # Names the code that may sample in another way or supply more arguments, if there is any.
    own_rollouts: str = ""


@dataclass(frozen=True)
class RewardHistory:
    """What one reward function has returned so far."""

    name: str
    weight: float = 1.0
    scored: int = 0
    has_varied: bool = False
    last_value: float = 0.0
    # The first few different scores.
    values: frozenset[float] = frozenset()
    # Whether it may give less than 0. That runs the function, so it is asked only of one that has always given 0.
    read_may_be_penalty: Callable[[], bool] = lambda: True


@dataclass(frozen=True, kw_only=True, eq=False)
class RolloutFacts(Facts, when="step end"):
    """All rounds of generation so far. A streak counts the groups in the latest unbroken run of such rounds."""

    rewards: tuple[RewardHistory, ...]
    rounds: int = 0
    groups: int = 0
    prompts: int | None = None
    flat_streak: int = 0
    flat_rounds: int = 0
    clone_streak: int = 0
    # The range of the total reward in all rounds, and its lowest in the flat streak.
    highest_total: float = -math.inf
    lowest_total: float = math.inf
    lowest_in_streak: float = math.inf
    completions: int = 0
    cut_off: int = 0
    max_completion_length: int | None = None
    masks_truncated: bool = False
    chat_completions: bool = False
    # Whether the tokenizer has a chat template, and the latest prompt is plain text that was not rendered with it.
    lacks_chat_template: bool = False
    example: str = ""
    is_last: bool = False

    @property
    def some_reward_varies(self) -> bool:
        return any(reward.has_varied for reward in self.rewards)


@dataclass(frozen=True, kw_only=True, eq=False)
class ImportanceFacts(Facts, when="step end"):
    """How the policy rates the tokens that a generation engine sampled. GRPO multiplies its loss by the ratios."""

    # The mean importance ratio of each of the latest steps, and the number of all steps that had one.
    ratios: tuple[float, ...]
    steps: int
    # The mean distance between the two log-probabilities of a token, in the latest step.
    logprob_gap: float
    # `vllm_importance_sampling_mode`, where the trainer has it.
    mode: str = ""
    is_last: bool = False


@dataclass(frozen=True, kw_only=True, eq=False)
class ChosenFacts(Facts, when="step"):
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
    """Means over some rounds of generation. A metric that the trainer does not compute is NaN."""

    reward: float
    # The standard error of that mean, and the standard deviation between completions.
    reward_error: float
    reward_spread: float
    entropy: float
    divergence: float
    length: float
    cut_off: float


@dataclass(frozen=True, kw_only=True, eq=False)
class PolicyFacts(Facts, when="step"):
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


@dataclass(frozen=True, kw_only=True, eq=False)
class OtherWeightFacts(Facts, when="setup"):
    """The weights of a reference, a teacher or a reward model that cannot give a number."""

    role: Role
    on_meta: tuple[str, ...]
    non_finite: tuple[str, ...]


@dataclass(frozen=True, kw_only=True, eq=False)
class OtherInputFacts(Facts, when="step"):
    """One batch on its way into such a model."""

    role: Role
    model: ModelFacts
    highest_id: int
    longest: int
    tokenizer_size: int | None
    # The setting that bounds the length of its rows.
    length_setting: str


@dataclass(frozen=True, kw_only=True, eq=False)
class OtherModeFacts(Facts, when="step"):
    """The modules of such a model that dropped activations at random in the first step."""

    role: Role
    name: str
    dropping: tuple[str, ...]


@dataclass(frozen=True, kw_only=True, eq=False)
class ReferenceFacts(Facts, when="step"):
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
