"""Tell which data and collators run none of the user's code, and so need no forked process."""

import copy
import enum
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import transformers

from trainguard.hf.frameworks import framework_of

_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
# A collator only reads these, and copying one can take longer than the whole scan.
_SHARED = (transformers.PreTrainedTokenizerBase, transformers.ProcessorMixin, transformers.FeatureExtractionMixin)


def is_plain_data(value: Any) -> bool:
    """Whether it holds only built-in values, arrays and tensors on the host."""
    kind = type(value)
    if kind in _SCALARS or isinstance(value, np.generic):
        return True
    if kind in (list, tuple, set):
        return _SCALARS.issuperset(map(type, value)) or all(map(is_plain_data, value))
    if kind in (dict, transformers.BatchEncoding):
        return all(map(is_plain_data, value.values()))
    if kind in (np.ndarray, np.memmap):
        return not value.dtype.hasobject
    return kind is torch.Tensor and value.is_cpu and not value.requires_grad


def copy_row(value: Any) -> Any:
    """A copy for a collator to edit. deepcopy would copy the whole tensor that a row is a view of."""
    if isinstance(value, Mapping):
        return {key: copy_row(item) for key, item in value.items()}
    if isinstance(value, list):
        return [copy_row(item) for item in value] if value and not isinstance(value[0], int | float) else list(value)
    if isinstance(value, torch.Tensor):
        return value.clone()
    return value.copy() if isinstance(value, np.ndarray) else value


def copy_of_stock_collator(collator: Any) -> Any | None:
    """A copy to run in this process, or None unless a framework defines the collator and all that it holds."""
    if framework_of(collator) is None:
        return None
    if isinstance(collator, types.FunctionType):
        return None if collator.__closure__ else collator
    if framework_of(type(collator).__call__) is None or not hasattr(collator, "__dict__"):
        return None
    duplicate = copy.copy(collator)
    for name, value in vars(collator).items():
        if isinstance(value, torch.Generator):
            vars(duplicate)[name] = torch.Generator(value.device).set_state(value.get_state())
        elif is_plain_data(value) or isinstance(value, np.random.Generator | enum.Enum):
            vars(duplicate)[name] = copy.deepcopy(value)
        elif not _is_only_read(value):
            return None
    return duplicate


def _is_only_read(value: Any) -> bool:
    if isinstance(value, torch.nn.Module):
        # This is all that a stock collator asks of its model.
        shift = getattr(value, "prepare_decoder_input_ids_from_labels", None)
        return shift is None or framework_of(shift) is not None
    if isinstance(value, _SHARED):
        patches = [
            attribute
            for attribute in vars(value).values()
            if isinstance(attribute, types.FunctionType | types.MethodType)
        ]
        return all(framework_of(code) is not None for code in (value, *patches))
    return False
