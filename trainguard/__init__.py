"""Stops a broken fine-tuning run early, and names the cause and the value to set.

Names load on first use, so importing the package loads neither torch nor trl.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from trainguard.core.privacy import private
from trainguard.findings import Coverage, Edit, Excerpt, Finding, Report, RunRecord, Severity, Skipped, TrainGuardError
from trainguard.scorecard import Measure, Outcome, Scorecard

if TYPE_CHECKING:
    from trainguard.audits.batch import audit_batch
    from trainguard.audits.cleaning import Cleaned, Rejection, clean
    from trainguard.audits.data_files import audit_data
    from trainguard.audits.saved_run import audit_run
    from trainguard.audits.token_files import audit_tokens
    from trainguard.audits.trainer import audit, show
    from trainguard.audits.verify import verify
    from trainguard.checks.generation.watch import guard_generation
    from trainguard.core.excerpts import input_text, row_excerpt, trained_text
    from trainguard.core.facts.base import Task
    from trainguard.core.facts.batches import TargetFacts
    from trainguard.core.facts.preference import WeightBounds
    from trainguard.core.facts.rows import RowFacts
    from trainguard.core.facts.training import ScheduleFacts, StepFacts
    from trainguard.core.needs import Need
    from trainguard.core.registry import NotApplicable, Problem, Skip, check
    from trainguard.invariants.arithmetic import kto_weight_bounds, masked_mean, steps_per_epoch
    from trainguard.invariants.masking import mask_responses
    from trainguard.runtime.callback import TrainGuard
    from trainguard.runtime.own_loop.guard import guard_loop
    from trainguard.trainers import (
        GuardedDPOTrainer,
        GuardedGRPOTrainer,
        GuardedKTOTrainer,
        GuardedRewardTrainer,
        GuardedSFTTrainer,
        GuardedTrainer,
    )
    from trainguard.trainers.mixin import GuardMixin, KTOGuardMixin, SFTGuardMixin

__version__ = "0.2.0"

_MODULES = {
    "audits.batch": "audit_batch",
    "audits.cleaning": "Cleaned Rejection clean",
    "audits.data_files": "audit_data",
    "audits.saved_run": "audit_run",
    "audits.token_files": "audit_tokens",
    "audits.trainer": "audit show",
    "audits.verify": "verify",
    "checks.generation.watch": "guard_generation",
    "core.excerpts": "input_text row_excerpt trained_text",
    "core.facts.base": "Task",
    "core.facts.batches": "TargetFacts",
    "core.facts.preference": "WeightBounds",
    "core.facts.rows": "RowFacts",
    "core.facts.training": "ScheduleFacts StepFacts",
    "core.needs": "Need",
    "core.registry": "NotApplicable Problem Skip check",
    "invariants.arithmetic": "kto_weight_bounds masked_mean steps_per_epoch",
    "invariants.masking": "mask_responses",
    "runtime.callback": "TrainGuard",
    "runtime.own_loop.guard": "guard_loop",
    "trainers": "GuardedDPOTrainer GuardedGRPOTrainer GuardedKTOTrainer GuardedRewardTrainer GuardedSFTTrainer "
    "GuardedTrainer KTOGuardMixin GuardMixin SFTGuardMixin",
}

__all__ = [
    "Cleaned",
    "Coverage",
    "Edit",
    "Excerpt",
    "Finding",
    "GuardMixin",
    "GuardedDPOTrainer",
    "GuardedGRPOTrainer",
    "GuardedKTOTrainer",
    "GuardedRewardTrainer",
    "GuardedSFTTrainer",
    "GuardedTrainer",
    "KTOGuardMixin",
    "Measure",
    "Need",
    "NotApplicable",
    "Outcome",
    "Problem",
    "Rejection",
    "Report",
    "RowFacts",
    "RunRecord",
    "SFTGuardMixin",
    "ScheduleFacts",
    "Scorecard",
    "Severity",
    "Skip",
    "Skipped",
    "StepFacts",
    "TargetFacts",
    "Task",
    "TrainGuard",
    "TrainGuardError",
    "WeightBounds",
    "audit",
    "audit_batch",
    "audit_data",
    "audit_run",
    "audit_tokens",
    "check",
    "clean",
    "guard_generation",
    "guard_loop",
    "input_text",
    "kto_weight_bounds",
    "mask_responses",
    "masked_mean",
    "private",
    "row_excerpt",
    "show",
    "steps_per_epoch",
    "trained_text",
    "verify",
]


# Type checkers read the list above. At run time `__getattr__` gives it, without the trainers that TRL lacks.
_PUBLIC_NAMES = tuple(__all__)
del __all__


def _is_available(name: str) -> bool:
    try:
        if name.startswith("Guarded"):
            __getattr__(name)
    except ImportError:
        return False
    return True


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return list(filter(_is_available, _PUBLIC_NAMES))
    for module, names in _MODULES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_PUBLIC_NAMES, "__version__"]
