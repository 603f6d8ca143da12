"""Read how large the logits are that an evaluation of a language model keeps."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

import torch

from trainguard.adapters.frameworks import is_library_code
from trainguard.adapters.model.parts import base_model
from trainguard.adapters.protocols import Trainer
from trainguard.adapters.trainer.metrics import has_own_code
from trainguard.facts.base import Facts, Origin, Scope, Task
from trainguard.facts.evaluation import KeptLogitFacts
from trainguard.facts.rows import RowFacts

_METHODS = ("evaluate", "evaluation_loop", "prediction_step", "compute_loss")


def read_kept_logits(trainer: Trainer, scanned: Sequence[Facts]) -> Iterator[KeptLogitFacts]:
    """`scanned` is what the scan read of the eval sets."""
    if not _keeps_all_logits(trainer) or not (memory := _memory(trainer)):
        return
    item_size = next((one.element_size() for one in trainer.model.parameters() if one.is_floating_point()), 2)
    for rows in scanned:
        if not isinstance(rows, RowFacts) or rows.origin.scope is not Scope.WHOLE or not len(rows):
            continue
        if rows.task in (Task.CAUSAL, Task.MASKED, Task.SEQ2SEQ) and rows.model.output_size:
            lengths = rows.counts.supervised if rows.task is Task.SEQ2SEQ else rows.counts.length
            shape = (len(rows), int(lengths.max()), rows.model.output_size)
            origin = Origin(detail=str(rows.origin))
            yield KeptLogitFacts(origin=origin, shape=shape, item_size=item_size, memory=memory)


def _keeps_all_logits(trainer: Trainer) -> bool:
    args = trainer.args
    is_reduced = (
        args.prediction_loss_only
        or args.batch_eval_metrics
        or not args.eval_do_concat_batches
        or getattr(trainer, "preprocess_logits_for_metrics", None) is not None
    )
    is_own = has_own_code(trainer, *_METHODS) or not is_library_code(base_model(trainer.model))
    return trainer.compute_metrics is not None and not is_reduced and not is_own


def _memory(trainer: Trainer) -> int | None:
    args = trainer.args
    if args.device.type == "cuda" and args.eval_accumulation_steps is None:
        return int(torch.cuda.get_device_properties(args.device).total_memory)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else None
