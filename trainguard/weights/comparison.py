"""Compare the trained weights with those in a checkpoint: every key, and a sample of the values."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trainguard.core.facts.checkpoints import WeightComparison
from trainguard.weights.run_folder import CheckpointFolder
from trainguard.weights.samples import are_related, middle_rows, spread, unwrapped_name
from trainguard.weights.save_plan import SavePlan
from trainguard.weights.stored_tensors import StoredTensors

_WEIGHTS_SAMPLED = 48
_MAX_VALUES = 4096
_START = 64
_MIN_TO_CORRELATE = 256


def sampled_names(weights: Mapping[str, Any]) -> list[str]:
    """Evenly spaced, and the last two, which are the head's in most models."""
    names = list(weights)
    return list(dict.fromkeys([*spread(names, _WEIGHTS_SAMPLED), *names[-2:]]))


def sample_of(weight: Any) -> Any:
    rows = torch.atleast_1d(weight.detach())
    return rows[middle_rows(rows.shape)].flatten()[:_MAX_VALUES].to("cpu", copy=True)


def is_copy_of(first: Any, second: Any) -> bool:
    """Whether they are equal, or one is the other rounded. A little training changes less than a tolerance would."""
    first, second = first.float().nan_to_num(), second.float().nan_to_num()
    return any(
        torch.equal(one.to(dtype).float(), other)
        for one, other in ((first, second), (second, first))
        for dtype in (torch.float32, torch.bfloat16, torch.float16)
    )


class StoredWeights:
    """A save plan beside the open files of a checkpoint."""

    def __init__(self, plan: SavePlan, folder: CheckpointFolder, stored: StoredTensors) -> None:
        self._plan, self._folder, self._stored = plan, folder, stored
        self._spare = [key for key in stored.shapes if key not in plan.tensors and key not in plan.state]
        self._by_bare_key = {_bare(key): key for key in self._spare}
        self._left_out = set(plan.left_out())

    def key_of(self, name: str, tensor: Any) -> str | None:
        return next((key for key in (*self._plan.keys_of(name, tensor), name) if key in self._stored.shapes), None)

    def stored_sample(self, name: str) -> Any | None:
        """None if it is not stored under its own key with its own shape."""
        weight = self._plan.trained[name]
        key = self.key_of(name, weight)
        return self._sample(key) if key and self._stored.shapes[key] == tuple(weight.shape) else None

    def unfound(self) -> list[str]:
        """The trained weights that are not stored under their own keys."""
        trained = self._plan.trained
        return [name for name, weight in trained.items() if self._is_expected(name) and not self.key_of(name, weight)]

    def with_values_elsewhere(self, names: Sequence[str]) -> set[str]:
        """Those that start with the values of a key that the model lacks, as a renamed or fused weight does."""
        starts = [self._start_of(key) for key in self._spare if math.prod(self._stored.shapes[key])] if names else []
        weights = {name: self._plan.trained[name].detach() for name in names}
        dtypes = {weight.dtype for weight in weights.values()}
        known = {dtype: {tuple(start.to(dtype).tolist()) for start in starts} for dtype in dtypes}
        return {name for name, one in weights.items() if tuple(one.flatten()[:_START].tolist()) in known[one.dtype]}

    def compare(self) -> WeightComparison:
        trained, unfound = self._plan.trained, self.unfound()
        misnamed = {name: key for name in unfound if (key := self._misnamed_key(name))}
        samples = {name: (sample_of(trained[name]), self.stored_sample(name)) for name in sampled_names(trained)}
        pairs = {name: pair for name, pair in samples.items() if pair[1] is not None}
        differing = [name for name, pair in pairs.items() if not is_copy_of(*pair)]
        return WeightComparison(
            checkpoint=str(self._folder.path),
            trained=len(trained),
            sampled=len(pairs),
            absent=self._certainly_absent([name for name in unfound if name not in misnamed], set(misnamed.values())),
            misnamed=misnamed,
            differing=tuple(differing),
            unrelated=tuple(name for name in differing if _are_unrelated(*pairs[name])),
            holds_adapter=self._folder.holds_adapter,
            is_adapter=self._plan.is_adapter,
        )

    def _is_expected(self, name: str) -> bool:
        """False for a weight that the libraries store in another form, or compute."""
        return name in self._left_out or bool(self._plan.keys_of(name, self._plan.trained[name]))

    def _misnamed_key(self, name: str) -> str | None:
        weight = self._plan.trained[name]
        keys = (self._by_bare_key.get(_bare(key)) for key in (*self._plan.keys_of(name, weight), name))
        return next((key for key in keys if key and self._stored.shapes[key] == tuple(weight.shape)), None)

    def _certainly_absent(self, names: list[str], claimed: set[str]) -> tuple[str, ...]:
        """A save may rename, split or fuse weights. They are absent only if the keys left over are too small."""
        spare_values = sum(math.prod(self._stored.shapes[key]) for key in self._spare if key not in claimed)
        return tuple(names) if spare_values < sum(self._plan.trained[name].numel() for name in names) else ()

    def _start_of(self, key: str) -> Any:
        shape = self._stored.shapes[key] or (1,)
        rows = min(shape[0], math.ceil(_START / math.prod(shape[1:])))
        return self._stored.rows(key, slice(0, rows)).flatten()[:_START].clone()

    def _sample(self, key: str) -> Any:
        return self._stored.rows(key, middle_rows(self._stored.shapes[key] or (1,))).flatten()[:_MAX_VALUES]


def _bare(key: str) -> str:
    """Without an adapter's folder, and without the names that wrappers add."""
    name = unwrapped_name(key.rpartition("/")[2]).replace("base_model.model.", "")
    return ".".join(part for part in name.split(".") if part != "module")


def _are_unrelated(live: Any, stored: Any) -> bool:
    """A correlation says nothing of a few values, or of a norm's weights, which are all near 1."""
    if not stored.float().isfinite().all():
        return True
    is_telling = len(live) >= _MIN_TO_CORRELATE and live.float().std() > live.float().mean().abs()
    return bool(is_telling) and not are_related(live, stored)
