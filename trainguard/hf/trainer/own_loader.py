"""Read a data loader of the user's own, without iterating it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

from trainguard.hf.frameworks import is_defined_in
from trainguard.hf.frameworks.profile import Remedy

_MORE_TOKENS = Remedy(
    "add token files to data.paths, or lower global_train_batch_size or model.max_sequence_length; "
    "`trainguard tokens --olmo-config CONFIG` says how many tokens are missing"
)


@dataclass(frozen=True, eq=False)
class LoaderData:
    """What a loader will give. None stands for what is not known."""

    # The rows that the collator gets, where they can be read in place of the loader.
    dataset: Any = None
    collator: Any = None
    rows: int | None = None
    batch_size: int | None = None
    # Of one epoch, on this rank.
    batches: int | None = None
    is_shuffled: bool = False
    remedies: Mapping[str, Remedy] = field(default_factory=dict)


def length_of(sized: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):
        return len(sized)
    return None


def read_loader(loader: Any) -> LoaderData:
    """`loader` may be any iterable of batches, or None."""
    inner = getattr(loader, "base_dataloader", loader)
    if not isinstance(inner, DataLoader) or inner.batch_sampler is None:
        return LoaderData(batches=length_of(loader))
    # Accelerate puts a batch sampler for one rank around the user's.
    batches = getattr(inner.batch_sampler, "batch_sampler", inner.batch_sampler)
    dataset, sampler, size = inner.dataset, getattr(batches, "sampler", None), getattr(batches, "batch_size", None)
    if is_defined_in(dataset, "olmo") and hasattr(dataset, "total_size"):
        # OLMo's stream only shuffles the rows of its token files, and its trainer counts whole batches.
        whole = dataset.total_size // dataset.world_size // size
        return LoaderData(
            dataset.dataset,
            inner.collate_fn,
            len(dataset.dataset),
            size,
            whole,
            dataset.shuffle,
            {"no-steps": _MORE_TOKENS},
        )
    is_shuffled = isinstance(sampler, RandomSampler) or (isinstance(sampler, DistributedSampler) and sampler.shuffle)
    rows, drawn = length_of(dataset), length_of(sampler)
    # The rows that a sampler leaves out may be another split's, with no labels.
    is_a_part = rows and drawn is not None and drawn < rows and not isinstance(sampler, DistributedSampler)
    if is_a_part:
        dataset, rows = None, drawn
    return LoaderData(dataset, inner.collate_fn, rows, size, length_of(loader), is_shuffled)
