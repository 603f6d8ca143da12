"""Read what a model, and its processor, expect of images, sound and their targets."""

from __future__ import annotations

import inspect
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from trainguard.core.facts.media_plan import Head, MediaPlan, PixelScale
from trainguard.core.facts.model import TokenizerFacts
from trainguard.hf.frameworks import is_defined_in
from trainguard.hf.model.conventions import UNUSUAL_LABELS
from trainguard.hf.model.input_shapes import frame_counter, with_input_shape
from trainguard.hf.model.parts import has_own_forward, setting
from trainguard.hf.protocols import Model

_SIGNALS = ("pixel_values", "input_features", "input_values")
_HEADS = {
    r"ForCTC$": Head.TRANSCRIPT,
    r"ForSemanticSegmentation$": Head.MASK,
    r"For(Object|Table)Detection$|For(Instance|Universal)Segmentation$": Head.OBJECTS,
    r"ForQuestionAnswering(Simple)?$": Head.SPAN,
}
# Each token is a square of patches. Others with the same settings add tokens for line ends and the like.
_MERGE_ONLY = ("qwen2_vl", "qwen2_5_vl")
_TEST_IMAGE = (64, 64, 3)


def read_media_plan(model: Model, tokenizer: TokenizerFacts | None) -> MediaPlan:
    names = [cls.__name__ for cls in type(model).__mro__]
    head = next(
        (head for pattern, head in _HEADS.items() if any(re.search(pattern, name) for name in names)), Head.OTHER
    )
    arguments = inspect.signature(model.forward).parameters if hasattr(model, "forward") else {}
    # Visual question answering has the same name, and picks or writes its answer.
    if head is Head.SPAN and "start_positions" not in arguments:
        head = Head.OTHER
    placeholders = {kind: _token_for(model, kind) for kind in ("image", "video", "audio")}
    if setting(model, "model_type") in UNUSUAL_LABELS:  # their labels may hold placeholders by design
        placeholders = dict.fromkeys(placeholders)
    merge = getattr(setting(model, "vision_config"), "spatial_merge_size", None)
    plan = MediaPlan(
        model_name=type(model).__name__,
        head=head,
        signal=next((name for name in _SIGNALS if name in arguments), ""),
        classes=_classes(model, head, arguments),
        ignored_value=_ignored_value(model) if head is Head.MASK else -100,
        own_code=f"{type(model).__name__} has its own forward" if has_own_forward(model) else "",
        placeholder_ids=tuple(token for token in placeholders.values() if token is not None),
        image_id=placeholders["image"],
        patches_a_token=merge**2 if merge and setting(model, "model_type") in _MERGE_ONLY else None,
        takes_log_mel="WhisperPreTrainedModel" in names,
        start_id=setting(model, "decoder_start_token_id") if "WhisperForConditionalGeneration" in names else None,
    )
    if plan.signal:
        plan = with_input_shape(plan, model, names)
    if head is not Head.TRANSCRIPT:
        return plan
    frames_of = frame_counter(model)
    return replace(
        plan,
        classes=setting(model, "vocab_size"),
        # Outside wav2vec 2.0's family, as in Parakeet, labels are padded with the blank by design.
        blank_id=setting(model, "pad_token_id") if frames_of else None,
        unknown_id=tokenizer.unk_id if tokenizer else None,
        zeroes_infinity=bool(setting(model, "ctc_zero_infinity")),
        frames_of=frames_of,
    )


def with_processor(plan: MediaPlan, processor: Any) -> MediaPlan:
    """`processor` is a whole processor, or only its part for images or for sound."""
    images = getattr(processor, "image_processor", processor)
    sound = getattr(processor, "feature_extractor", processor)
    plan = replace(plan, has_processor=hasattr(images, "do_rescale") or hasattr(sound, "sampling_rate"))
    if plan.signal == "pixel_values" and hasattr(images, "do_rescale"):
        return replace(plan, pixel_scale=_pixel_scale(images))
    if plan.start_id is not None and getattr(sound, "hop_length", None):
        return replace(plan, frames_a_second=sound.sampling_rate / sound.hop_length)
    return plan


def _classes(model: Model, head: Head, arguments: Collection[str]) -> int | None:
    # An open-vocabulary detector takes its classes from each row's text.
    if head is Head.OBJECTS and "input_ids" in arguments:
        return None
    classes: int | None = setting(model, "num_labels")
    if head is not Head.MASK:
        return classes
    # A segmentation loss goes by its logits, and users replace the last layer without telling the config.
    layers = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, torch.nn.Conv2d)]
    widths = [int(layer.out_channels) for name, layer in layers if "classifier" in name and "aux" not in name]
    if widths:
        return widths[-1]
    return classes if any(layer.out_channels == classes for _, layer in layers) else None


def _token_for(model: Model, kind: str) -> int | None:
    tokens = (setting(model, f"{kind}_token_{suffix}") for suffix in ("id", "index"))
    return next((token for token in tokens if isinstance(token, int)), None)


def _ignored_value(model: Model) -> int:
    names = ("semantic_loss_ignore_index", "loss_ignore_index")
    return next((value for name in names if isinstance(value := setting(model, name), int)), 255)


def _pixel_scale(processor: Any) -> PixelScale | None:
    """Measured on a black and a white image. None where the processor leaves the scale to its caller."""
    # With do_rescale off, a mean below 1 still says that it wants pixels from 0 to 1.
    wants_fractions = (
        getattr(processor, "do_normalize", False) and np.max(getattr(processor, "image_mean", 2) or 2) <= 1
    )
    if not (processor.do_rescale or wants_fractions) or not is_defined_in(processor, "transformers"):
        return None
    options = {} if processor.do_rescale else {"do_rescale": True}
    ranges = []
    for shade in (0, 255):
        try:
            given = processor([np.full(_TEST_IMAGE, shade, np.uint8)], return_tensors="pt", **options)
            values = given["pixel_values"].float()
        except Exception:  # some need a text, or a video
            return None
        # Some pad the image with zeros, and some with a color that is then normalized too.
        shown = values[values != 0] if values.count_nonzero() else values
        ranges.append((float(shown.min()), float(shown.max())))
    black, white = ranges
    return PixelScale(black, white) if black[1] < white[0] else None
