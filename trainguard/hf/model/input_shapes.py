"""Read the shape of the images or clips that a model's first layer takes."""

from __future__ import annotations

import inspect
import math
import re
from dataclasses import replace
from typing import Any

import torch

from trainguard.core.facts.media_plan import MediaPlan
from trainguard.hf.frameworks import is_defined_in
from trainguard.hf.model.parts import setting
from trainguard.hf.protocols import Model

# Other models may take several frames or crops for each row.
_OF_ONE_IMAGE = (
    r"For(ImageClassification|DepthEstimation|MaskedImageModeling|\w+(Segmentation|Detection))$|^(CLIP|Siglip)Model$"
)
_FRAMES_FIRST = ("videomae", "timesformer", "vivit")
_LIBRARIES = ("torch", "transformers", "timm", "peft")
_MAX_TRIED_CLIP = 2**16


def with_input_shape(plan: MediaPlan, model: Model, names: list[str]) -> MediaPlan:
    """The config and the first layer must agree, since users replace that layer to take other channels."""
    layer = _first_convolution(model)
    if layer is None:
        return plan
    channels = int(layer.in_channels)
    if plan.signal == "pixel_values" and any(re.search(_OF_ONE_IMAGE, name) for name in names):
        is_known = isinstance(layer, torch.nn.Conv2d) and channels == setting(model, "num_channels", 3)
        return replace(plan, input_shape=(channels, None, None)) if is_known else plan
    if plan.signal == "pixel_values" and any(name.endswith("ForVideoClassification") for name in names):
        is_known = channels == setting(model, "num_channels") and setting(model, "model_type") in _FRAMES_FIRST
        return replace(plan, input_shape=(None, channels, None, None)) if is_known else plan
    if "WhisperPreTrainedModel" in names and channels == setting(model, "num_mel_bins"):
        # Each position stands for as many frames as the encoder's two convolutions step over.
        strides = [part.stride[0] for part in model.modules() if isinstance(part, torch.nn.Conv1d)][:2]
        return replace(plan, input_shape=(channels, math.prod(strides) * setting(model, "max_source_positions")))
    if "ASTPreTrainedModel" in names and channels == 1 and _positions_fit_config(model, layer):
        # It takes any number of frames that gives as many patches.
        return replace(plan, input_shape=(None, setting(model, "num_mel_bins")))
    if plan.signal == "input_values" and channels == 1 and (frames_of := frame_counter(model)):
        return replace(plan, input_shape=(None,), shortest_clip=_shortest_clip(model, frames_of))
    return plan


def configured_shape(model: Model, signal: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """One row's shape, with the sizes and the number of frames that the config names. Many models take others too."""
    if signal == "input_values" and len(shape) == 2:
        return setting(model, "max_length") or shape[0], shape[1]
    if signal != "pixel_values" or len(shape) < 3:
        return shape
    config = setting(model, "vision_config") or getattr(model, "config", None)
    size = getattr(config, "image_size", None) or shape[-2:]
    frames = getattr(config, "num_frames", None)
    leading = (frames, shape[1]) if frames and len(shape) == 4 else shape[:-2]
    return (*leading, size, size) if isinstance(size, int) else (*leading, *size)


def _positions_fit_config(model: Model, layer: Any) -> bool:
    """Users cut AST's table of positions down to other spectrograms. It has a row for each patch, and two more."""
    sizes = setting(model, "num_mel_bins"), setting(model, "max_length")
    axes = zip(sizes, layer.kernel_size, layer.stride, strict=True)
    patches = math.prod((size - kernel) // stride + 1 for size, kernel, stride in axes)
    tables = (table for name, table in model.named_parameters() if name.endswith("position_embeddings"))
    return any(table.shape[1:2] == (patches + 2,) for table in tables)


def _first_convolution(model: Model) -> Any:
    """None if the user's own code comes before it, which may reshape the input."""
    for part in model.modules():
        if part._forward_pre_hooks or not is_defined_in(inspect.unwrap(part.forward), *_LIBRARIES):
            return None
        if isinstance(part, torch.nn.Conv1d | torch.nn.Conv2d | torch.nn.Conv3d):
            return part
    return None


def frame_counter(model: Model) -> Any:
    """The model's function from lengths of input to numbers of frames, or None."""
    return getattr(model, "_get_feat_extract_output_lengths", None)


def _shortest_clip(model: Model, frames_of: Any) -> int:
    """wav2vec 2.0's family masks a span of frames in training, and refuses a batch that is shorter than one span."""
    is_masked = setting(model, "apply_spec_augment") and setting(model, "mask_time_prob")
    # An adapter shortens the frames only after the masking.
    if not is_masked or setting(model, "add_adapter"):
        return 0
    frames = frames_of(torch.arange(_MAX_TRIED_CLIP))
    return int((frames < setting(model, "mask_time_length")).sum())
