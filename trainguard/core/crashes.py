"""The crashes that a finding may be blamed for, each by its type and by where it is raised."""

import re
import traceback
from dataclasses import dataclass

ANYWHERE = ""


@dataclass(frozen=True)
class Crash:
    """`raised_in` is a pattern for "module.function" of the frame that raised, and `text` for "Type: message"."""

    type: type[BaseException]
    raised_in: str
    text: str = ""

    def matches(self, error: BaseException) -> bool:
        return (
            isinstance(error, self.type)
            and re.match(self.raised_in, place_of(error)) is not None
            and re.search(self.text, f"{type(error).__name__}: {error}", re.IGNORECASE | re.DOTALL) is not None
        )


def place_of(error: BaseException) -> str:
    """ "module.function" of the frame that raised."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return f"{frames[-1].f_globals.get('__name__')}.{frames[-1].f_code.co_name}" if frames else ""


_LOSS = r"torch\.nn\.functional\.(cross_entropy|nll_loss|mse_loss|binary_cross_entropy)"
_COLLATOR = r"transformers\.(data\.data_collator|tokenization_utils_base)\.|torch\.utils\.data\._utils"
# A kernel reports its assert at some later call, which can be anywhere.
_DEVICE_ASSERT = Crash(RuntimeError, ANYWHERE, "device-side assert triggered")

BAD_TOKEN = (Crash(IndexError, r"torch\.nn\.functional\.embedding"), _DEVICE_ASSERT)
BAD_TARGET = (Crash(IndexError, _LOSS), _DEVICE_ASSERT)
TOO_LONG = (
    *BAD_TOKEN,
    Crash(RuntimeError, r"transformers\.models\.", "size of (the )?tensor|out of bounds for dimension"),
    Crash(ValueError, r"transformers\.models\.", "length"),
)
WRONG_INPUT_SIZE = (
    Crash(ValueError, r"transformers\.models\.", "image (size|height|width)"),
    Crash(RuntimeError, r"transformers\.models\.", "size of tensor a|is invalid for input of size"),
)
WRONG_TARGET_SHAPE = (
    Crash(ValueError, _LOSS, "size"),
    Crash(RuntimeError, _LOSS),
    Crash(RuntimeError, r"torch\.autograd\.", "Found dtype"),
)
NO_GRADIENT = (Crash(RuntimeError, r"torch\.autograd\.", "does not require grad"),)
NO_ROWS = (
    Crash(ValueError, r"torch\.utils\.data\.sampler\.", "num_samples"),
    Crash(ValueError, r"transformers\.trainer\.", "max_steps must be set"),
)
NO_COLUMNS = (
    Crash(ValueError, r"transformers\.trainer\._remove_unused_columns"),
    Crash(IndexError, r"datasets\.formatting\.", "out of bounds for size 0"),
)
MISSING_METRIC = (Crash(KeyError, r"transformers\.trainer\.", "eval_"),)
# These are raised in the user's or a kernel's own loss, so only their type and text are known.
EMPTY_LOSS = (
    Crash(ZeroDivisionError, ANYWHERE),
    Crash(RuntimeError, ANYWHERE, r"numel\(\) == 0|tensor of 0 elements|expects a non-empty"),
    *NO_GRADIENT,
    *NO_ROWS,
)
# A loader's worker raises again in torch's own code.
NOT_COLLATED = tuple(
    Crash(kind, rf"{_COLLATOR}|torch\._utils\.reraise") for kind in (ValueError, RuntimeError, TypeError)
)
