"""Read whether a resumed model holds its checkpoint's weights, and whether those are finite."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from trainguard.checks.resume.facts import ResumedReferenceFacts, ResumedValueFacts, ResumedWeightFacts
from trainguard.checks.resume.read.files import read_restart
from trainguard.hf.frameworks import kind_of, overrides_of
from trainguard.hf.model.parts import base_model
from trainguard.hf.protocols import Trainer
from trainguard.hf.trainer.parameters import inner_optimizer, trainable_weights
from trainguard.weights.comparison import StoredWeights, sampled_names
from trainguard.weights.finite import has_nan, non_finite_names, untrained_keys
from trainguard.weights.run_folder import CheckpointFolder, whole_checkpoints
from trainguard.weights.samples import is_readable, local_values, sample_of, spread_values
from trainguard.weights.save_plan import SavePlan

# In all. A run that has blown up has NaN everywhere, and a lone NaN shows in the first loss.
_VALUES_READ = 2**24


def read_resumed_weights(trainer: Trainer, folder: CheckpointFolder) -> ResumedWeightFacts:
    plan = SavePlan(trainer)
    stored = StoredWeights(plan, folder)
    weights, missing = stored.compare(), stored.missing()
    # A resume loads by exact keys, but from_pretrained or the user's own code may have converted them first.
    is_built_from_it = not plan.is_adapter and _is_built_from(plan.model, folder)
    loaded = set(missing).difference(weights.absent) if is_built_from_it else stored.with_values_elsewhere(missing)
    lost = tuple(name for name in missing if name not in loaded)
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
    are_comparable = other is not weight and is_readable(weight) and is_readable(other) and weight.dtype == other.dtype
    return are_comparable and torch.equal(sample_of(weight), sample_of(other))


def read_resumed_values(trainer: Trainer, folder: CheckpointFolder) -> ResumedValueFacts | None:
    """None if this rank holds none of the trained weights."""
    weights = {name: one for name, one in trainable_weights(trainer.model).items() if local_values(one) is not None}
    if not weights:
        return None
    share = _VALUES_READ // len(weights)

    def sample(tensor: Any) -> Any | None:
        values = local_values(tensor)
        return None if values is None else spread_values(values, share)

    bad = non_finite_names((name, sample(weight)) for name, weight in weights.items())
    nan = [name for name in bad if has_nan(sample(weights[name]))]
    state = getattr(inner_optimizer(trainer.optimizer), "state", None) or {}
    nan_state = [
        name
        for name, weight in weights.items()
        if any(has_nan(sample(moment)) for moment in state.get(weight, {}).values())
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
