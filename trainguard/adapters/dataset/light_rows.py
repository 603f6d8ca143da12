"""Reduce a row to what the checks read: tokens, targets and text, as built-in values and NumPy arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

# Stands for an image, a sound or an object of the user's. None would read as a missing value.
LEFT_OUT = ...
_TARGET_COLUMNS = ("label", "label_ids", "labels")
_SMALL_ARRAY = 64
# Roughly what Python spends on an object, apart from its contents.
_OBJECT_BYTES = 120


def light_row(row: Any) -> dict[str, Any]:
    """It shares no memory with the row, and unpickling it runs none of the user's code."""
    if not isinstance(row, Mapping):
        return {}
    return {str(name): _light_cell(cell, str(name)) for name, cell in row.items()}


def bytes_held(light: Any) -> int:
    if isinstance(light, dict | list):
        return _OBJECT_BYTES + sum(map(bytes_held, light.values() if isinstance(light, dict) else light))
    if isinstance(light, str):
        return _OBJECT_BYTES + len(light)
    return _OBJECT_BYTES + (light.nbytes if isinstance(light, np.ndarray) else 0)


def _light_cell(cell: Any, column: str) -> Any:
    if isinstance(cell, np.generic):
        cell = cell.item()
    if cell is None:
        return None
    for kind in (bool, int, float, str):
        if isinstance(cell, kind):
            return kind(cell)
    if isinstance(cell, Mapping):
        return light_row(cell)
    if isinstance(cell, torch.Tensor):
        if cell.ndim > 1 and cell.numel() > _SMALL_ARRAY:
            return LEFT_OUT
        return _light_array((cell.float() if cell.is_floating_point() else cell).numpy(force=True), column)
    if isinstance(cell, np.ndarray) and cell.dtype.hasobject:
        return _light_cell(cell.tolist(), column)
    if isinstance(cell, np.ndarray):
        return _light_array(cell, column)
    if isinstance(cell, list | tuple):
        if cell and {bool, int, float}.issuperset(map(type, cell)):
            return _light_array(np.array(cell), column)
        return [_light_cell(item, column) for item in cell]
    return LEFT_OUT


def _light_array(array: Any, column: str) -> Any:
    holds_tokens_or_targets = array.ndim == 1 and (array.dtype.kind in "iub" or column in _TARGET_COLUMNS)
    if array.dtype.hasobject or (array.size > _SMALL_ARRAY and not holds_tokens_or_targets):
        return LEFT_OUT
    return np.array(array)
