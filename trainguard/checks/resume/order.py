"""Find where the rows of a resumed run's first step lie in the order of the epoch that was interrupted."""

import copy
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import SeedableRandomSampler

from trainguard.checks.resume.facts import ResumedOrderFacts
from trainguard.core.facts.base import Array
from trainguard.runtime.run import CannotLook, Run
from trainguard.scan.splits import sampler_of, train_batch_size
from trainguard.weights.run_folder import CheckpointFolder


def read_order(run: Run, folder: CheckpointFolder) -> ResumedOrderFacts:
    numbers = [batch.numbers for batch in run.micro_batches if batch.numbers is not None]
    epochs_done, args = folder.state().get("epoch"), run.trainer.args
    if not numbers or epochs_done is None:
        raise CannotLook("the rows that the loader draws are not known")
    epoch, batches_done = divmod(round(epochs_done * len(run.loader)), len(run.loader))
    order = _order_of_epoch(run.loader, epoch)
    order = order if run.row_numbers is None else run.row_numbers[order]
    places = np.flatnonzero(np.isin(order, np.concatenate(numbers)))
    rows_of_a_batch = train_batch_size(run.trainer) * (1 if run.trainer.accelerator.split_batches else args.world_size)
    if args.world_size > 1 and batches_done + len(numbers) >= len(run.loader):
        # The ranks' last batches are filled up with the epoch's first rows.
        places = places[places >= rows_of_a_batch]
    return ResumedOrderFacts(
        rows_done=batches_done * rows_of_a_batch,
        rows_of_a_step=len(run.micro_batches) * rows_of_a_batch,
        places=tuple(places.tolist()),
    )


def _order_of_epoch(loader: Any, epoch: int) -> Array:
    sampler = sampler_of(loader)
    if type(sampler) is SeedableRandomSampler:
        # It seeds its generator anew for each epoch.
        sampler = copy.copy(sampler)
        sampler.generator = torch.Generator()
        sampler.set_epoch(epoch)
    elif type(sampler) is not torch.utils.data.SequentialSampler:
        raise CannotLook("the sampler's order cannot be worked out from a seed")
    return np.fromiter(sampler, np.int64)
