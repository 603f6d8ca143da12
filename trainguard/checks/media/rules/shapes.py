"""Inputs in a shape that the model cannot take."""

from __future__ import annotations

from trainguard.checks.media.rules.shared import unless_own_code
from trainguard.core.crashes import WRONG_INPUT_SIZE, Crash
from trainguard.core.facts.batches import BatchFacts
from trainguard.core.facts.media_plan import MediaPlan
from trainguard.core.registry import NotApplicable, Problem, check
from trainguard.core.wording import counted
from trainguard.findings import Edit, Severity

_IN_THE_FIRST_LAYER = [
    Crash(kind, r"torch\.nn\.modules\.conv\.|transformers\.models\.", "channel|conv|unpack|mel input|mask_length")
    for kind in (ValueError, RuntimeError)
]


@check(
    "input-shape-wrong",
    Severity.ERROR,
    explains=["input-scale-wrong", "inputs-do-not-vary", "transcript-outruns-clip"],
    batches=True,
    eval_sets=True,
    crashes=[*_IN_THE_FIRST_LAYER, *WRONG_INPUT_SIZE],
    assumes_library=True,
)
def input_shape_wrong(batch: BatchFacts) -> Problem | None:
    """Images or clips have a shape that the model's first layer cannot take.

    The shape is known for models of single images, the classifiers of VideoMAE, TimeSformer and ViViT, Whisper, AST
    and wav2vec 2.0's family, unless the user's own code comes before that layer. That family also refuses a batch that
    is shorter than the span it masks in training. This is info until it does, since a shuffled batch is padded to its
    longest clip.

    Many models take other sizes and numbers of frames than their config names. So these are blamed only after a crash
    in training, and only if the same batch passes in the config's shape. That is not tried on a sharded or compiled
    model.
    """
    plan = batch.model.media
    if batch.working_shape:
        return _wrong_size(plan.signal, batch.shapes[plan.signal][1:], batch.working_shape)
    if not (wanted := plan.input_shape) or plan.signal not in batch.shapes:
        raise NotApplicable
    shape = list(batch.shapes[plan.signal][1:])
    if len(shape) == len(wanted) + 1 and shape[0] == 1:  # tensor-rank-wrong names this
        raise NotApplicable
    if len(shape) == len(wanted) and all(length in (None, given) for length, given in zip(wanted, shape, strict=True)):
        return None if batch.origin.is_eval else _shorter_than_a_mask(plan, shape[0])
    takes = ", ".join("any" if length is None else str(length) for length in wanted)
    return Problem(
        f"{plan.signal} has the shape {shape} for each row, and the model takes [{takes}]",
        *_why_misshapen(plan, shape),
        severity=unless_own_code(plan),
    )


def _wrong_size(signal: str, shape: tuple[int, ...], wanted: tuple[int, ...]) -> Problem:
    fixes = []
    if shape[0] != wanted[0]:
        fixes.append(f"{'sample' if signal == 'pixel_values' else 'pad or cut'} each clip to {wanted[0]:,} frames")
    if shape[-2:] != wanted[-2:] and signal == "pixel_values":
        fixes.append(f"resize each image to a height of {wanted[-2]:,} and a width of {wanted[-1]:,}")
    return Problem(
        f"{signal} has the shape {list(shape)} for each row, and the model takes {list(wanted)}",
        "the model was built for one size, and the processor or transform makes another",
        " and ".join(fixes),
        evidence="the batch crashes the model as it is, and passes in that shape",
    )


def _why_misshapen(plan: MediaPlan, shape: list[int]) -> tuple[str, str]:
    """The cause and the fix."""
    wanted, is_image = plan.input_shape, plan.signal == "pixel_values"
    if is_image and len(wanted) == 4:
        return _why_no_video(shape, wanted[1])
    if plan.signal == "input_values" and len(wanted) == 2:
        return _why_no_spectrogram(shape, wanted[1])
    if len(shape) == len(wanted) and shape[0] != wanted[0] and shape[-1] == wanted[0]:
        return "the channels are on the last axis", "move them to the front of each row, with torch.movedim(x, -1, 0)"
    if is_image and wanted[0] == 3 and (len(shape) == 2 or (len(shape) == 3 and shape[0] in (1, 4))):
        return "the images are grey, or have an alpha channel", 'call image.convert("RGB") on each image first'
    if is_image and len(shape) == 3:
        return (
            "the model was built for another number of channels",
            f"load it with num_channels={shape[0]} and ignore_mismatched_sizes=True, or convert the images",
        )
    if len(shape) == len(wanted) == 2 and shape[0] == wanted[0]:
        return (
            "Whisper takes only whole windows, and these were padded or cut to another length",
            "call the model's own feature extractor with its default padding and truncation",
        )
    if len(shape) == len(wanted) == 2:
        return (
            "the feature extractor is another checkpoint's, with another number of mel bins",
            "load the processor from the same checkpoint as the model",
        )
    kind = "image" if is_image else "mono waveform"
    return "it was not made as the model's processor makes it", f"give that processor one {kind} for each row"


def _why_no_video(shape: list[int], channels: int | None) -> tuple[str, str]:
    if len(shape) == 4 and channels in (shape[0], shape[-1]):
        move = f"torch.movedim(x, {0 if shape[0] == channels else -1}, 1)"
        return "the model takes frames, channels, height and width, in that order", f"move the channels with {move}"
    return "it was not made as the model's processor makes it", "give that processor a list of frames for each row"


def _why_no_spectrogram(shape: list[int], mel_bins: int | None) -> tuple[str, str]:
    if len(shape) == 2 and shape[0] == mel_bins:
        return "AST takes the frames first and the mel bins last", "swap the axes of each row, with torch.t(x)"
    return "it is not the spectrogram that AST takes", "make it with the feature extractor of the model's checkpoint"


def _shorter_than_a_mask(plan: MediaPlan, samples: int) -> Problem | None:
    if samples >= plan.shortest_clip:
        return None
    edit = Edit("mask_time_prob", 0.0)
    return Problem(
        f"a batch of clips is {counted(samples, 'sample')} long, and training needs {plan.shortest_clip:,}",
        "the model masks mask_time_length frames of each clip, and raises if the whole batch has fewer",
        f"check that max_length counts samples, and filter out shorter clips; or load the model with {edit}",
        severity=Severity.INFO,
        edits=[edit],
    )
