"""Count a batch's image tokens, and the images that they stand for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from trainguard.facts.base import Array
from trainguard.facts.media import Placeholders
from trainguard.facts.media_plan import MediaPlan

# With one of these, images may take different numbers of tokens.
_SIZES = ("image_sizes", "image_grid_thw", "pixel_attention_mask", "image_position_ids", "spatial_shapes")


def read_placeholders(batch: Mapping[str, Any], arrays: Mapping[str, Array], plan: MediaPlan) -> Placeholders | None:
    ids, pixels, grid = arrays.get("input_ids"), batch.get("pixel_values"), arrays.get("image_grid_thw")
    if ids is None or ids.ndim != 2 or plan.image_id is None or not ids.size:
        return None
    is_image = ids == plan.image_id
    # Features may also be given ready-made, and a video may use the image token.
    has_other_features = any(("embeds" in name or "hidden_states" in name or "pixel_values_" in name) for name in batch)
    images = len(grid) if grid is not None else len(pixels) if isinstance(pixels, torch.Tensor | list) else 0
    expected = -1
    if grid is not None and grid.ndim == 2 and plan.patches_a_token:
        expected = int(grid.prod(axis=1).sum()) // plan.patches_a_token
    elif not images and not has_other_features:
        expected = 0
    cut_row = _row_that_ends_in_an_image(is_image, arrays.get("attention_mask"))
    has_one_size = isinstance(pixels, torch.Tensor) and pixels.ndim == 4 and not any(name in batch for name in _SIZES)
    runs = _run_lengths(is_image)
    # Where each image has a run of tokens, all runs are equally long.
    if has_one_size and cut_row >= 0 and len(runs) == images and runs.min() < runs.max():
        expected = images * int(runs.max())
    return Placeholders(*(np.array([value]) for value in (cut_row, is_image.sum(), images, expected, ids.shape[1])))


def _row_that_ends_in_an_image(is_image: Array, mask: Array | None) -> int:
    """Among the rows that fill the batch's width, as a truncated one does."""
    is_full = mask.all(axis=1) if mask is not None and mask.shape == is_image.shape else True
    rows = np.flatnonzero(is_image[:, -1] & is_full)
    return int(rows[0]) if len(rows) else -1


def _run_lengths(is_image: Array) -> Array:
    edges = np.flatnonzero(np.diff(np.pad(is_image, ((0, 0), (1, 1))).ravel()))
    lengths: Array = edges[1::2] - edges[::2]
    return lengths
