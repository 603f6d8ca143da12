"""In Trainer's hyperparameter search with Optuna, a stop ends its trial and not the search."""

import math
import sys
from typing import Any

from transformers.trainer_utils import TrainOutput

from trainguard.findings import TrainGuardError
from trainguard.hf import compat
from trainguard.hf.protocols import Trainer


def prunes_on_stop(trainer: Trainer) -> bool:
    return getattr(trainer, "hp_search_backend", None) == "optuna" and compat.trial_of(trainer) is not None


def is_pruned(error: BaseException) -> bool:
    return "optuna" in sys.modules and isinstance(error, sys.modules["optuna"].TrialPruned)


def as_pruned_trial(error: TrainGuardError) -> TrainGuardError:
    """The same stop, as the exception by which a trial tells Optuna that it is pruned."""

    class PrunedTrial(TrainGuardError, sys.modules["optuna"].TrialPruned):  # type: ignore[misc]
        def __str__(self) -> str:
            """Optuna logs it, below the finding that the guard has printed."""
            return f"trainguard stopped it: {self.findings[0].code}"

    return PrunedTrial(error.findings, error.report, error.checkpoint, error.notes)


def leave_trial(trainer: Any) -> TrainOutput:
    """What train() returns on the ranks after the first, which run no study and so catch nothing."""
    # With no objective this rank would evaluate, and wait for the first to do so too.
    trainer.objective = math.nan
    return TrainOutput(trainer.state.global_step, math.nan, {})
