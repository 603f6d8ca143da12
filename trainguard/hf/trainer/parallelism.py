"""Read how the ranks of a run divide the model and the data among them."""

from typing import Any

import torch

from trainguard.hf.protocols import Trainer

# The names under which transformers, Accelerate and frameworks on top of them keep the size of such a group.
_SHARED_BATCH_SIZES = (
    "tp_size",
    "_tp_size",
    "pp_size",
    "non_data_parallel_size",
    "tensor_parallel_size",
    "context_parallel_size",
    "sequence_parallel_size",
)


def ranks_share_batches(trainer: Trainer) -> bool:
    """Whether several ranks work on one batch by design, as in tensor, pipeline and context parallelism."""
    model, accelerator = trainer.model, trainer.accelerator
    owners = (
        model,
        trainer.args,
        getattr(accelerator, "parallelism_config", None),
        getattr(getattr(model, "config", None), "distributed_config", None),
    )
    sizes = [getattr(owner, name, None) for owner in owners for name in _SHARED_BATCH_SIZES]
    if hasattr(trainer, "get_tp_size"):  # it knows of DeepSpeed's too
        sizes.append(trainer.get_tp_size())
    return any(isinstance(size, int) and size > 1 for size in sizes)


def ddp_wrapper(trainer: Trainer) -> Any | None:
    modules = trainer.model_wrapped.modules()
    return next((module for module in modules if isinstance(module, torch.nn.parallel.DistributedDataParallel)), None)
