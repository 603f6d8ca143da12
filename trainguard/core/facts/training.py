"""What is known of the schedule, of each optimizer step, and of a rehearsal."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum

from trainguard.core.facts.base import Array, Facts


@dataclass(frozen=True, kw_only=True, eq=False)
class ScheduleFacts(Facts, when="setup"):
    """`rows` is None for a stream. `total_steps` is None where it cannot be known."""

    rows: int | None
    batch_size: int
    world_size: int = 1
    drop_last: bool = False
    batches: int | None = None
    accumulation: int = 1
    epochs: float = 1.0
    max_steps: int = -1
    total_steps: int | None = None
    warmup_steps: int = 0
    learning_rate: float | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class ParameterFacts(Facts, when="constructor setup step"):
    """Counts and names of tensors. `outside_optimizer` is None where the optimizer cannot be read."""

    total: int
    trainable: tuple[str, ...]
    has_adapter: bool = False
    adapter_in_inference_mode: bool = False
    outside_optimizer: tuple[str, ...] | None = None
    # Whether each of those is known to get a gradient. An unused pooler gets none.
    outside_gets_gradient: bool = False
    frozen_new_head: tuple[str, ...] = ()
    on_meta: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    data_parallel_ranks: int = 1
    # Trainable tensors that the optimizer updates in half precision, with no float32 copy.
    float16: tuple[str, ...] = ()
    bfloat16: tuple[str, ...] = ()
    bfloat16_sample: Array | None = None
    learning_rate: float | None = None
    # The highest of any group, for an optimizer that shrinks each weight by the rate times this.
    weight_decay: float = 0.0
    adam_epsilon: float | None = None
    adam_is_fused: bool = False
    has_loss_scaler: bool = False
    # Whether each of `float16` is known to get a gradient. A teacher under no_grad gets none.
    float16_is_updated: bool = False


@dataclass(frozen=True, kw_only=True, eq=False)
class LossFacts(Facts, when="compute_loss crash"):
    """What `compute_loss` was given or gave back. `shape` is None for anything but a tensor."""

    type_name: str = "Tensor"
    shape: tuple[int, ...] | None = ()
    replicas: int = 1
    detached: bool = False


@dataclass(frozen=True, kw_only=True, eq=False)
class MaskSumFacts(Facts, when="masked_mean"):
    """What `masked_mean` is about to divide by."""

    total: float


class IdleAdapter(Enum):
    """Why an adapter takes no part in the forward pass."""

    MERGED = "merged"
    DISABLED = "disabled"
    SCALED_BY_ZERO = "scaled by zero"


@dataclass(frozen=True)
class Overflow:
    """The first module whose output is not finite. If its input is not either, the code just before it overflowed."""

    name: str
    kind: str
    dtype: str
    is_in_input: bool


@dataclass(frozen=True, kw_only=True, eq=False)
class StepFacts(Facts, when="step end"):
    """One optimizer step before it is taken. A streak counts steps in a row, this one included."""

    # The true loss of each micro-batch, and whether that batch had any target (None: unknown).
    losses: tuple[float, ...]
    had_targets: tuple[bool | None, ...]
    grad_norm: float | None = None
    loss_scale: float | None = None
    # Its number in the whole run, from 1; and how many steps this call of train() has seen.
    number: int = 1
    steps_seen: int = 1
    is_last: bool = False
    overflow_streak: int = 0
    bad_loss_streak: int = 0
    zero_gradient_streak: int = 0
    zero_loss_streak: int = 0
    last_good_loss: float | None = None
    # The first and the latest step's loss, of those that were finite and not 0.
    first_loss: float | None = None
    last_nonzero_loss: float | None = None
    # Looked for only in a step that has no gradient.
    idle_adapter: IdleAdapter | None = None
    # It runs the model again, and finds nothing unless a non-finite loss stops this run.
    replay: Callable[[], Overflow | None] = lambda: None
    # Names of what is not finite, by kind ("weights", "inputs"). It sweeps the model, and only in a step that is not.
    find_non_finite: Callable[[], Mapping[str, tuple[str, ...]]] = field(default=dict)


@dataclass(frozen=True, kw_only=True, eq=False)
class StreamFacts(Facts, when="epoch crash"):
    """How the data loader ended an epoch."""

    batches_seen: int
    steps_done: int
    steps_planned: int


@dataclass(frozen=True, kw_only=True, eq=False)
class RankCrashFacts(Facts, when="crash"):
    """One rank's data loader raised, and the others would wait for it."""

    error_type: str
    error: str


@dataclass(frozen=True)
class Failure:
    """An exception, and the line that is most likely to be the user's."""

    error_type: str
    text: str
    place: str
    # Why the same code may succeed later in the run, or "".
    doubt: str = ""


@dataclass(frozen=True, kw_only=True, eq=False)
class RehearsedEvaluationFacts(Facts, when="rehearsal"):
    failure: Failure | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class RehearsedSaveFacts(Facts, when="rehearsal"):
    failure: Failure | None = None
    # Whether the files were written, so that the failure is in reading them back.
    is_written: bool = False


@dataclass(frozen=True)
class Evaluation:
    """`train_loss` is the mean since the evaluation before it, or None if none was seen."""

    step: int
    loss: float
    train_loss: float | None
    # The user's own metrics.
    metrics: dict[str, float]
    # The size of the eval set, or 0 if the log does not give it.
    rows: int = 0
