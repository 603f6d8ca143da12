"""What a finished or dead run left in its folder: its log and its saved weights."""

import math
from dataclasses import dataclass

from trainguard.core.facts.base import Facts


@dataclass(frozen=True)
class LogEntry:
    """One training entry of a log. It covers the steps after `previous_step`. What was not logged is None."""

    previous_step: int
    step: int
    loss: float
    grad_norm: float | None
    learning_rate: float | None

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm or 0)


@dataclass(frozen=True, kw_only=True, eq=False)
class LogFacts(Facts, when="doctor"):
    """A run's log, beside what its saved weights showed."""

    entries: tuple[LogEntry, ...]
    # The step from which the eval loss is not finite to the end, if there is one.
    eval_not_finite_from: int | None
    has_reward_risen: bool
    # None where the run's arguments were not saved.
    uses_fp16: bool | None
    # The step of the latest weights that were read and are finite, or -1.
    finite_at: int
    # The latest checkpoint after which the weights are known to have changed, or -1.
    moved_after: int
    # The name of the checkpoint to keep, or "".
    keep: str


@dataclass(frozen=True)
class Damage:
    """A checkpoint that cannot be loaded whole."""

    name: str
    reason: str
    is_latest: bool


@dataclass(frozen=True, kw_only=True, eq=False)
class RunFolderFacts(Facts, when="doctor"):
    """The checkpoints of one folder, by name."""

    latest: str
    damaged: tuple[Damage, ...]
    # Those whose log disagrees with the latest one's.
    of_other_runs: tuple[str, ...]
    keep: str


@dataclass(frozen=True, kw_only=True, eq=False)
class RunWeightsFacts(Facts, when="doctor"):
    """The latest weights of a run that can be read, and how they compare with the earlier ones."""

    name: str
    step: int | None
    # Of the latest weights, and of those before them, back to the first that are finite.
    not_finite: tuple[str, ...]
    first_bad_key: str
    # The step from which the log is not finite to the end, if there is one.
    log_not_finite_from: int | None
    # Whether every adapter in them is still at its initial 0.
    adapter_is_zero: bool
    # The earliest checkpoint since which no value has changed, if there is one.
    same_since: int | None
    can_show_movement: bool
    # Whether the logged learning rate is 0 since that checkpoint.
    rate_ran_out: bool
    keep: str
