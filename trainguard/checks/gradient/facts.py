"""How a step weighs its targets, and where the trainer's passes differ from the same rows computed the plain way."""

from dataclasses import dataclass
from enum import Enum, auto

from trainguard.core.facts.base import Facts

# A relative difference that no precision needs to account for. In float32 a healthy one is a thousand times smaller.
NEGLIGIBLE = 1e-3


class Cause(Enum):
    """The one thing that, when it is changed, makes two computations agree."""

    CHECKPOINTING = auto()
    CHECKPOINTED_DROPOUT = auto()
    ACCUMULATION = auto()
    PADDING = auto()
    LEFT_PADDING = auto()
    PACKING = auto()
    OTHER_ROWS = auto()
    LOST_ROW = auto()
    NO_SHIFT = auto()
    SECOND_SHIFT = auto()
    FUSED_LOSS = auto()
    LOSS = auto()
    CACHE = auto()
    TRAINING_MODE = auto()
    DECODING = auto()
    TEMPERATURE = auto()
    UNKNOWN = auto()


@dataclass(frozen=True)
class Mismatch:
    """`size` is a share of what was compared, and `rounding` is how large rounding alone was measured to make it."""

    cause: Cause
    size: float
    rounding: float


@dataclass(frozen=True, kw_only=True, eq=False)
class StepWeightFacts(Facts, when="step rehearsal"):
    """The weights that one optimizer step gives its targets, or its rows where the loss is a mean over rows."""

    # Their sum, which should be 1; and the largest as a multiple of the smallest, if that is known.
    total: float
    spread: float | None
    unit: str
    accumulation_steps: int
    batch_size: int
    ranks: int
    # Whether the loss is known to be one mean and nothing else. Any other may be scaled on purpose.
    is_one_mean: bool
    # Whether only the first of the loss's terms was read, which may have any share of the whole.
    has_other_terms: bool
    optimizer_follows_scale: bool
    # Whether Trainer takes it that the model divides its loss by the step's count of targets.
    leaves_averaging_to_model: bool


@dataclass(frozen=True, kw_only=True, eq=False)
class PlainGradientFacts(Facts, when="rehearsal"):
    """The trainer's gradient on a few rows, against each example alone, unpadded and with no checkpointing."""

    model: str
    mismatch: Mismatch | None
    # Whether the model mixes neighboring positions by design, with no regard to the attention mask.
    convolves_positions: bool = False
    # Whether the loss is the user's, and no plain cross-entropy.
    is_own_loss: bool = False
    # Whether Liger replaces the model's loss.
    uses_liger: bool = False


@dataclass(frozen=True, kw_only=True, eq=False)
class LookaheadFacts(Facts, when="rehearsal"):
    """How much one position's logits depend on later tokens, as a share of how much they do on the tokens before."""

    model: str
    reach: float
    # Whether the loss is known to teach each position the very token that the next position reads.
    teaches_next_input: bool


@dataclass(frozen=True, kw_only=True, eq=False)
class GenerationForwardFacts(Facts, when="rehearsal"):
    """The logits of a training pass, against those of generate() on the same tokens."""

    model: str
    mismatch: Mismatch | None
    # The value of `use_cache` with which they would agree, if there is one.
    cache_that_fits: bool | None = None
    trainer_sets_cache: bool = False


@dataclass(frozen=True, kw_only=True, eq=False)
class ScoredPolicyFacts(Facts, when="rehearsal"):
    """The log-probabilities that an online trainer scores, against those with which its tokens were sampled."""

    mismatch: Mismatch | None
    sampling_temperature: float
    scoring_temperature: float
