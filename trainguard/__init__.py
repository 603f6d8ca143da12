"""Stops a broken fine-tuning run early, and names the cause and the value to set.

Names load on first use, so importing the package loads neither torch nor trl.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from trainguard.edits import Edit
from trainguard.findings import Coverage, Excerpt, Finding, Report, RunRecord, Severity, Skipped, TrainGuardError
from trainguard.privacy import private

if TYPE_CHECKING:
    from trainguard.audits.batch import audit_batch
    from trainguard.audits.cleaning import Cleaned, Rejection, clean
    from trainguard.audits.data_files import audit_data
    from trainguard.audits.saved_run import audit_run
    from trainguard.audits.token_files import audit_tokens
    from trainguard.audits.trainer import audit, show
    from trainguard.checks.support.excerpts import input_text, row_excerpt, trained_text
    from trainguard.checks.support.needs import Need
    from trainguard.checks.support.registry import NotApplicable, Problem, Skip, check
    from trainguard.facts.base import Task
    from trainguard.facts.batches import TargetFacts
    from trainguard.facts.preference import WeightBounds
    from trainguard.facts.rows import RowFacts
    from trainguard.facts.training import ScheduleFacts, StepFacts
    from trainguard.invariants.arithmetic import kto_weight_bounds, masked_mean, steps_per_epoch
    from trainguard.invariants.masking import mask_responses
    from trainguard.runtime.callback import TrainGuard
    from trainguard.runtime.generation import guard_generation
    from trainguard.trainers import (
        GuardedDPOTrainer,
        GuardedGRPOTrainer,
        GuardedKTOTrainer,
        GuardedRewardTrainer,
        GuardedSFTTrainer,
        GuardedTrainer,
    )
    from trainguard.trainers.kto import KTOGuardMixin
    from trainguard.trainers.mixin import GuardMixin
    from trainguard.trainers.sft import SFTGuardMixin

__version__ = "0.1.0"

_MODULES = {
    "checks.support.excerpts": "input_text row_excerpt trained_text",
    "checks.support.needs": "Need",
    "checks.support.registry": "NotApplicable Problem Skip check",
    "facts.base": "Task",
    "facts.batches": "TargetFacts",
    "facts.preference": "WeightBounds",
    "facts.rows": "RowFacts",
    "facts.training": "ScheduleFacts StepFacts",
    "invariants.arithmetic": "kto_weight_bounds masked_mean steps_per_epoch",
    "invariants.masking": "mask_responses",
    "audits.batch": "audit_batch",
    "audits.trainer": "audit show",
    "audits.cleaning": "clean Cleaned Rejection",
    "audits.data_files": "audit_data",
    "audits.saved_run": "audit_run",
    "audits.token_files": "audit_tokens",
    "runtime.callback": "TrainGuard",
    "runtime.generation": "guard_generation",
    "trainers": "GuardMixin KTOGuardMixin SFTGuardMixin GuardedTrainer GuardedSFTTrainer GuardedKTOTrainer "
    "GuardedDPOTrainer GuardedRewardTrainer GuardedGRPOTrainer",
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
    "Need",
    "NotApplicable",
    "Problem",
    "Rejection",
    "Report",
    "RowFacts",
    "RunRecord",
    "SFTGuardMixin",
    "ScheduleFacts",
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
    "input_text",
    "kto_weight_bounds",
    "mask_responses",
    "masked_mean",
    "private",
    "row_excerpt",
    "show",
    "steps_per_epoch",
    "trained_text",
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
