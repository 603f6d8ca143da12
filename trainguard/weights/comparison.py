"""Compare the trained weights with those in a checkpoint: every key, and a sample of the values."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trainguard.core.facts.checkpoints import WeightComparison
from trainguard.weights.finite import is_finite
from trainguard.weights.run_folder import CheckpointFolder
from trainguard.weights.samples import are_related, sample_of, sample_rows, spread, unwrapped_name
from trainguard.weights.save_plan import SavePlan

_WEIGHTS_SAMPLED = 48
_START = 64
_MIN_TO_CORRELATE = 256


def sampled_names(weights: Mapping[str, Any]) -> list[str]:
    """Choose evenly spaced weights, and the last two, which are the head's in most models."""
    names = list(weights)
    return list(dict.fromkeys([*spread(names, _WEIGHTS_SAMPLED), *names[-2:]]))


def _is_copy_of(first: Any, second: Any) -> bool:
    """Whether they are equal, or one is the other rounded. A little training changes less than a tolerance would."""
    first, second = first.float().nan_to_num(), second.float().nan_to_num()
    return any(
        torch.equal(exact.to(dtype).float(), rounded)
        for exact, rounded in ((first, second), (second, first))
        for dtype in (torch.float32, torch.bfloat16, torch.float16)
    )


class StoredWeights:
    """The weights that a save should write, beside those that a checkpoint holds."""

    def __init__(self, plan: SavePlan, folder: CheckpointFolder) -> None:
        self._plan, self._folder, self._stored = plan, folder, folder.tensors()
        self._unexpected_keys = [
            key for key in self._stored.shapes if key not in plan.tensors and key not in plan.state
        ]
        self._by_unwrapped_key = {_unwrapped_key(key): key for key in self._unexpected_keys}
        self._left_out = set(plan.left_out())

    def key_of(self, name: str, tensor: Any) -> str | None:
        return next((key for key in (*self._plan.keys_of(name, tensor), name) if key in self._stored.shapes), None)

    def stored_sample(self, name: str) -> Any | None:
        """Read a weight's sample from the checkpoint. None if it is not there under its own key and shape."""
        weight = self._plan.trained[name]
        key = self.key_of(name, weight)
        return self._stored.sample(key) if key and self._stored.shapes[key] == tuple(weight.shape) else None

    def missing(self) -> list[str]:
        """The trained weights that are not stored under their own keys."""
        trained = self._plan.trained
        return [name for name, weight in trained.items() if self._is_expected(name) and not self.key_of(name, weight)]

    def with_values_elsewhere(self, names: Sequence[str]) -> set[str]:
        """Find the weights that start with the values of an unexpected key, as a renamed or fused weight does."""
        shapes = {key: self._stored.shapes[key] or (1,) for key in self._unexpected_keys} if names else {}
        starts = [
            self._stored.sample(key, sample_rows(shape, 0))[:_START] for key, shape in shapes.items() if all(shape)
        ]
        weights = {name: self._plan.trained[name].detach().flatten()[:_START] for name in names}
        dtypes = {weight.dtype for weight in weights.values()}
        known = {dtype: {tuple(start.to(dtype).tolist()) for start in starts} for dtype in dtypes}
        return {name for name, weight in weights.items() if tuple(weight.tolist()) in known[weight.dtype]}

    def compare(self) -> WeightComparison:
        trained, missing = self._plan.trained, self.missing()
        misnamed = {name: key for name in missing if (key := self._misnamed_key(name))}
        samples = {name: (sample_of(trained[name]), self.stored_sample(name)) for name in sampled_names(trained)}
        pairs = {name: pair for name, pair in samples.items() if pair[1] is not None}
        differing = [name for name, pair in pairs.items() if not _is_copy_of(*pair)]
        return WeightComparison(
            checkpoint=str(self._folder.path),
            trained=len(trained),
            sampled=len(pairs),
            absent=self._certainly_absent([name for name in missing if name not in misnamed], set(misnamed.values())),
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
        keys = (self._by_unwrapped_key.get(_unwrapped_key(key)) for key in (*self._plan.keys_of(name, weight), name))
        return next((key for key in keys if key and self._stored.shapes[key] == tuple(weight.shape)), None)

    def _certainly_absent(self, names: list[str], claimed: set[str]) -> tuple[str, ...]:
        """A save may rename, split or fuse weights. They are absent only if the keys left over are too small."""
        unexpected_values = sum(
            math.prod(self._stored.shapes[key]) for key in self._unexpected_keys if key not in claimed
        )
        return tuple(names) if unexpected_values < sum(self._plan.trained[name].numel() for name in names) else ()


def _unwrapped_key(key: str) -> str:
    """Remove an adapter's folder, and the names that wrappers add."""
    name = unwrapped_name(key.rpartition("/")[2]).replace("base_model.model.", "")
    return ".".join(part for part in name.split(".") if part != "module")


def _are_unrelated(live: Any, stored: Any) -> bool:
    """Whether two samples are not even alike. A correlation says nothing of a few values, or of a norm's weights."""
    if not is_finite(stored.float()):
        return True
    is_telling = len(live) >= _MIN_TO_CORRELATE and live.float().std() > live.float().mean().abs()
    return bool(is_telling) and not are_related(live, stored)
