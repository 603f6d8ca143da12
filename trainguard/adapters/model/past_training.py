"""Tell a model that has been trained from one with random weights."""

from __future__ import annotations

import re
from itertools import islice

import torch

from trainguard.adapters import compat
from trainguard.adapters.model.parts import setting
from trainguard.adapters.protocols import Model

_NORMS_READ = 3


def has_been_trained(model: Model) -> bool:
    """A new norm layer scales every channel alike, and any training ends that."""
    if not setting(model, "name_or_path") or compat.came_from_pretrained(model) is False:
        return False
    scales = (
        weight.detach()
        for name, weight in model.named_parameters()
        if re.search(r"(norm|ln_?\w*)\.weight$", name.lower()) and _is_whole_vector(weight)
    )
    differ = [bool((scale != scale[0]).any()) for scale in islice(scales, _NORMS_READ)]
    return any(differ) or not differ


def _is_whole_vector(weight: torch.Tensor) -> bool:
    return bool(type(weight) is torch.nn.Parameter and weight.ndim == 1 and len(weight) > 1 and not weight.is_meta)
