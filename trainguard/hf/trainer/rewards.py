"""Read the rewards of a GRPOTrainer before TRL 0.19, which generates, scores and normalizes in one method."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from trainguard.hf.model.hooks import hooked
from trainguard.hf.protocols import OnlineTrainer, Tokenizer


def generating_method(trainer: OnlineTrainer) -> str | None:
    """The name of that method. None for any other online trainer, and for TRL 0.14, which does it all in its loss."""
    is_grpo = any(cls.__name__.endswith("GRPOTrainer") for cls in type(trainer).__mro__)
    if not is_grpo or not hasattr(trainer, "reward_weights"):
        return None
    return next(name for name in ("_generate_and_score_completions", "_prepare_inputs") if hasattr(trainer, name))


@contextmanager
def recording_rewards(trainer: OnlineTrainer) -> Iterator[dict[int, Any]]:
    """Give what each reward function or model returns meanwhile, by its position."""
    given, returned = trainer.reward_funcs, dict[int, Any]()

    def recording(position: int, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function, updated=())
        def record(*args: Any, **kwargs: Any) -> Any:
            returned[position] = function(*args, **kwargs)
            return returned[position]

        return record

    def record_output(position: int, _module: Any, _inputs: Any, output: Any) -> None:
        returned[position] = output

    with ExitStack() as undo:
        # The list is the user's own, so the trainer gets another.
        trainer.reward_funcs = functions = list(given)
        undo.callback(setattr, trainer, "reward_funcs", given)
        for position, function in enumerate(given):
            if isinstance(function, torch.nn.Module):
                undo.enter_context(hooked(function.register_forward_hook, functools.partial(record_output, position)))
            else:
                functions[position] = recording(position, function)
        yield returned


def rewards_per_function(returned: Mapping[int, Any], completions: int) -> Any:
    """A row for each completion and a column for each function, as the trainer fills them in. None becomes NaN."""
    rewards = torch.empty(completions, len(returned))
    for position, scores in returned.items():
        if isinstance(scores, Sequence):
            scores = [torch.nan if score is None else score for score in scores]
        rewards[:, position] = scores.logits[:, 0] if hasattr(scores, "logits") else torch.as_tensor(scores)
    return rewards


def unpadded_completions(batch: Mapping[str, Any]) -> list[list[int]]:
    """A row with no mask was truncated, and `mask_truncated_completions` has cleared it."""
    lengths = batch["completion_mask"].sum(dim=1).tolist()
    return [ids[: length or None] for ids, length in zip(batch["completion_ids"].tolist(), lengths, strict=True)]


def as_completion(tokenizer: Tokenizer | None, ids: Sequence[int], prompt: Any) -> Any:
    """As a reward function gets it: a text, or a list of one message where the prompt is a chat."""
    text = tokenizer.decode(ids, skip_special_tokens=True) if tokenizer else ""
    return [{"role": "assistant", "content": text}] if isinstance(prompt, list) else text
