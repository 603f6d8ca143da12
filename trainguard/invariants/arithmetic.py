"""Means, class weights and step counts, with their invariants."""

import math
import operator
from dataclasses import replace
from typing import Any

from trainguard.core.facts.base import Facts, Origin, Task
from trainguard.core.facts.preference import KtoClassFacts, WeightBounds
from trainguard.core.facts.training import MaskSumFacts, ScheduleFacts, StepFacts
from trainguard.core.ledger import Ledger
from trainguard.findings import TrainGuardError


def require(facts: Facts, *codes: str) -> None:
    """Raise for the errors that these facts show, and for the findings with these codes whatever their severity."""
    ledger = Ledger()
    found = [finding for finding in ledger.examine([facts]) if finding.severity == "error" or finding.code in codes]
    if found:
        raise TrainGuardError(replace(finding, can_be_ignored=False) for finding in found)


def masked_mean(values: Any, mask: Any) -> Any:
    """The mean of `values` where `mask` is set, as a scalar tensor on the graph.

    The mask may be boolean, 0 and 1, or weights, and must broadcast to the values. Values under a zero are left out
    even if they are NaN. Raises `TrainGuardError` if the mask selects nothing or the mean is not finite.
    """
    import torch

    values = torch.as_tensor(values)
    mask = torch.as_tensor(mask, device=values.device)
    try:
        mask = mask.expand_as(values)
    except RuntimeError:
        raise ValueError(
            f"a mask of shape {list(mask.shape)} does not fit values of shape {list(values.shape)}"
        ) from None
    # Half precision cannot count past 256 or 2,048, or add up a long sequence.
    wide = torch.promote_types(values.dtype, torch.float32)
    count = mask.sum(dtype=wide)
    mean = (values.masked_fill(mask == 0, 0) * mask).sum(dtype=wide) / count
    denominator, result = torch.stack([count, mean]).detach().tolist()
    origin = Origin(detail="masked_mean")
    if not denominator > 0:
        require(MaskSumFacts(origin=origin, total=denominator))
    if not math.isfinite(result):
        bad_values = {"inputs": ("the values that the mask selects",)}
        require(
            StepFacts(
                origin=origin,
                losses=(result,),
                had_targets=(True,),
                bad_loss_streak=1,
                find_non_finite=lambda: bad_values,
            )
        )
    return mean.to(values.dtype) if values.is_floating_point() else mean


def kto_weight_bounds(
    num_desirable: int, num_undesirable: int, desirable_weight: float = 1.0, undesirable_weight: float = 1.0
) -> WeightBounds:
    """The range for each KTO weight that keeps the weighted ratio of the classes between 1 and 4/3.

    Raises `TrainGuardError` if a class is empty or a weight is not positive.
    """
    if not (math.isfinite(desirable_weight) and math.isfinite(undesirable_weight)):
        raise ValueError(f"the weights must be finite, not {desirable_weight} and {undesirable_weight}")
    classes = KtoClassFacts(
        task=Task.KTO,
        origin=Origin(detail="kto_weight_bounds"),
        desirable=_count(num_desirable, "num_desirable"),
        undesirable=_count(num_undesirable, "num_undesirable"),
        desirable_weight=desirable_weight,
        undesirable_weight=undesirable_weight,
    )
    require(classes, "kto-zero-weight")
    return classes.bounds


def steps_per_epoch(num_examples: int, global_batch_size: int, *, drop_last: bool = False) -> int:
    """The number of batches in one epoch, which is at least 1. Raises `TrainGuardError` where it would be 0."""
    rows, size = _count(num_examples, "num_examples"), operator.index(global_batch_size)
    batches = 0 if size < 1 else rows // size if drop_last else -(-rows // size)
    if not batches:
        require(ScheduleFacts(origin=Origin(detail="steps_per_epoch"), rows=rows, batch_size=size, batches=0))
    return batches


def _count(value: int, name: str) -> int:
    if (count := operator.index(value)) < 0:
        raise ValueError(f"{name} cannot be negative, and is {count}")
    return count
