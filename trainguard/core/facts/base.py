"""What every kind of facts carries: its task, and where it came from."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, ClassVar

from numpy.typing import NDArray

Array = NDArray[Any]
IGNORE_INDEX = -100
# A fault in every row of a sample this large is a fault of the dataset.
CONCLUSIVE_ROWS = 256


class Task(Enum):
    """What a run trains, which decides how its labels are read and which checks apply."""

    CAUSAL = "causal language modelling"
    MASKED = "masked language modelling"
    SEQ2SEQ = "sequence to sequence"
    CLASSES = "classification or regression"
    TAGS = "token classification"
    KTO = "KTO"
    PAIRS = "preference pairs"
    REWARD = "reward modelling"
    ONLINE = "online RL"
    DISTILLATION = "distillation"
    TEXT_COLUMNS = "embedding or reranking"
    OTHER = "unknown objective"

    @property
    def predicts_next_token(self) -> bool:
        return self in (Task.CAUSAL, Task.KTO, Task.PAIRS)

    @property
    def is_supervised(self) -> bool:
        return self in (Task.CAUSAL, Task.MASKED, Task.SEQ2SEQ, Task.CLASSES, Task.TAGS)


class Scope(Enum):
    """How much of a dataset some facts cover."""

    WHOLE = "every row"
    SAMPLE = "some rows"
    SCANNED_BATCH = "a batch of rows that were judged before"
    UNSCANNED_BATCH = "a batch of rows that were not seen before"
    LONE_BATCH = "a batch that is all there is to judge"

    @property
    def is_batch(self) -> bool:
        return self not in (Scope.WHOLE, Scope.SAMPLE)


def _row_name(number: int) -> str:
    return f"row {number}"


@dataclass(frozen=True)
class Origin:
    """Where facts were read. `split` is empty for facts about the run as a whole."""

    split: str = ""
    detail: str = ""
    scope: Scope = Scope.WHOLE
    is_eval: bool = False
    # False for an eval set that this run never reads, where nothing can be certainly broken.
    is_used: bool = True
    # For a sample: whether a fault in all its rows settles the matter, because it is large or is all that was trained.
    is_conclusive: bool = False
    name_row: Callable[[int], str] = _row_name
    # True where the guard itself tokenized the rows, so that no code of the user's built their labels.
    is_raw_data: bool = False

    def __str__(self) -> str:
        return ", ".join(part for part in (self.split, self.detail) if part)


@dataclass(frozen=True, kw_only=True, eq=False)
class Facts:
    """The base of every kind of facts. A check reads one kind."""

    moments: ClassVar[tuple[str, ...]] = ()

    task: Task = Task.OTHER
    origin: Origin = Origin()

    def __init_subclass__(cls, when: str = "") -> None:
        """`when` names the moments at which these facts are given, for the check reference. See `cli/reference.py`."""
        cls.moments = tuple(when.split())


@dataclass(frozen=True, kw_only=True, eq=False)
class Unavailable(Facts):
    """Facts that could not be read, so that their checks are listed as skipped."""

    kinds: tuple[type[Facts], ...]
    reason: str
    crashed: bool = False
    # Whether the checks that run on every micro-batch will see these rows all the same.
    batches_are_checked: bool = False
    # The checks of this task did run.
    except_for: Task | None = None
