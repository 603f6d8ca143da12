"""Read whether a resumed model holds its checkpoint's weights, and whether those are finite."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import torch

from trainguard.adapters.frameworks import kind_of, overrides_of
from trainguard.adapters.model.parts import base_model
from trainguard.adapters.model.run_folder import CheckpointFolder, whole_checkpoints
from trainguard.adapters.protocols import Trainer
from trainguard.adapters.trainer.parameters import inner_optimizer, local_shard, trainable_weights
from trainguard.adapters.trainer.resume import read_restart
from trainguard.adapters.trainer.save_plan import SavePlan
from trainguard.adapters.trainer.steps import read_numbers
from trainguard.adapters.trainer.stored_weights import StoredWeights, sample_of, sampled_names
from trainguard.facts.resuming import ResumedReferenceFacts, ResumedValueFacts, ResumedWeightFacts

# In all. A run that has blown up has NaN everywhere, and a lone NaN shows in the first loss.
_VALUES_READ = 2**24
_VALUES_OF_A_WEIGHT = 4096


def read_resumed_weights(trainer: Trainer, folder: CheckpointFolder) -> ResumedWeightFacts:
    plan = SavePlan(trainer)
    with folder.tensors() as tensors:
        stored = StoredWeights(plan, folder, tensors)
        weights, unfound = stored.compare(), stored.unfound()
        # A resume loads by exact keys, but from_pretrained or the user's own code may have converted them first.
        is_built_from_it = not plan.is_adapter and _is_built_from(plan.model, folder)
        loaded = set(unfound).difference(weights.absent) if is_built_from_it else stored.with_values_elsewhere(unfound)
    lost = tuple(name for name in unfound if name not in loaded)
    sizes = {name: weight.numel() for name, weight in plan.trained.items()}
    is_overridden = bool(overrides_of(trainer, "_load_from_checkpoint"))
    return ResumedWeightFacts(
        weights=weights,
        restart=read_restart(trainer, folder),
        lost=lost,
        lost_share=sum(sizes[name] for name in lost) / max(sum(sizes.values()), 1),
        converted=len(loaded),
        may_load_otherwise=is_overridden or bool(weights.absent and folder.other_tensor_files()),
    )


def _is_built_from(model: Any, folder: CheckpointFolder) -> bool:
    name = getattr(base_model(model), "name_or_path", "")
    return bool(name) and Path(name).resolve() == folder.path.resolve()


def read_resumed_reference(trainer: Trainer, folder: CheckpointFolder) -> ResumedReferenceFacts:
    reference = getattr(trainer, kind_of(trainer).models.reference)
    trained = trainable_weights(trainer.model)
    if reference is None:
        # TRL copies an adapter that it is given to one named "ref". A resume restores that, if the checkpoint has it.
        weights = {} if (folder.path / "ref").is_dir() else dict(trainer.model.named_parameters())
        pairs = [(trained[name], weights.get(name.replace(".default.", ".ref."))) for name in sampled_names(trained)]
    else:
        weights = dict(base_model(reference).named_parameters())
        pairs = [(trained[name], weights.get(name)) for name in sampled_names(trained)]
    # The first step of a warm-up changes no weight.
    is_copy = trainer.state.global_step > 1 and bool(pairs) and all(_is_twin(*pair) for pair in pairs)
    return ResumedReferenceFacts(
        checkpoint=str(folder.path),
        is_the_checkpoint=is_copy or (reference is not None and _is_built_from(reference, folder)),
    )


def _is_twin(weight: Any, other: Any) -> bool:
    are_comparable = other is not weight and _has_values(weight) and _has_values(other) and weight.dtype == other.dtype
    return are_comparable and torch.equal(sample_of(weight), sample_of(other))


def read_resumed_values(trainer: Trainer, folder: CheckpointFolder) -> ResumedValueFacts | None:
    """None if this rank holds none of the trained weights."""
    weights = {name: one for name, one in trainable_weights(trainer.model).items() if _has_values(one)}
    if not weights:
        return None
    share = _VALUES_READ // len(weights)
    samples = {name: _some_rows(weight, share) for name, weight in weights.items()}
    bad = [name for name, sample in samples.items() if not sample.isfinite().all()]
    nan = [name for name in bad if samples[name].isnan().any()]
    state = getattr(inner_optimizer(trainer.optimizer), "state", None) or {}
    nan_state = [
        name
        for name, weight in weights.items()
        if any(_has_values(one) and _some_rows(one, share).isnan().any() for one in state.get(weight, {}).values())
    ]
    good, is_finite = None, None
    if bad or nan_state:
        earlier = whole_checkpoints(folder.path.parent, up_to_step=trainer.state.global_step - 1)
        judged = ((one, one.is_finite(untrained_keys(trainer.model))) for one in earlier)
        good, is_finite = next((pair for pair in judged if pair[1] is not False), (None, None))
    return ResumedValueFacts(
        checkpoint=str(folder.path),
        nan_weights=tuple(nan),
        infinite_weights=tuple(name for name in bad if name not in nan),
        nan_optimizer_state=tuple(nan_state),
        is_one_vector=len(nan) == 1 and weights[nan[0]].ndim < 2,
        last_good=None if good is None else str(good.path),
        was_last_good_read=bool(is_finite),
    )


def mostly_nan_weights(trainer: Trainer) -> list[str]:
    """Among the trainable ones. A few rows that are never looked up may be NaN and do no harm."""
    weights = {name: one for name, one in trainable_weights(trainer.model).items() if _has_values(one)}
    shares, _ = read_numbers([_some_rows(one, _VALUES_OF_A_WEIGHT).isnan().float().mean() for one in weights.values()])
    return [name for name, share in zip(weights, shares, strict=True) if share and share > 0.5]


def untrained_keys(model: Any) -> set[str]:
    """A frozen weight or a buffer may be infinite by design, or hold packed codes. Running statistics do learn."""
    frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
    return frozen | {name for name, _ in model.named_buffers() if ".running_" not in name}


def _has_values(tensor: Any) -> bool:
    if not torch.is_tensor(tensor) or tensor.is_meta or not tensor.is_floating_point():
        return False
    local = local_shard(tensor.detach())
    return bool(
        type(local) is torch.Tensor and local.layout is torch.strided and local.element_size() > 1 and local.numel()
    )


def _some_rows(tensor: Any, values: int) -> Any:
    """Evenly spaced rows with about so many values, as a view."""
    rows = torch.atleast_1d(local_shard(tensor.detach()))
    return rows[:: math.ceil(rows.numel() / max(values, 1))]
