"""Check generate() while it runs. The hooks exist only for the length of each call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

from trainguard.adapters.compat import is_compiling
from trainguard.adapters.model.architecture import base_model, read_model
from trainguard.adapters.model.generation import read_decoding, read_logits, read_prompt
from trainguard.adapters.protocols import GenerativeModel, Model
from trainguard.checks.support.registry import known_codes
from trainguard.facts.base import Facts, Origin
from trainguard.facts.generation import PromptFacts
from trainguard.facts.model import ModelFacts
from trainguard.runtime.judge import Judge, Options
from trainguard.runtime.wraps import Wraps


@contextmanager
def guard_generation(model: Any, *, ignore: Iterable[str] = ()) -> Iterator[None]:
    """Check every `generate()` call of this model, or of a model inside it, made inside the `with` block.

    Raises `TrainGuardError` before the forward pass or the sampler that would fail. The output is unchanged.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"guard_generation needs a model, not {type(model).__name__}")
    wraps = Wraps()
    options = Options(ignore=known_codes(ignore))
    if not watch_generation(
        model, wraps, lambda: Judge(options), lambda: Origin(detail="generate()"), in_training=False
    ):
        raise ValueError(f"{type(model).__name__} has no generate(), and holds no model that has")
    try:
        yield
    finally:
        wraps.remove()


def watch_generation(
    model: Model,
    wraps: Wraps,
    judge_of_call: Callable[[], Judge],
    origin_of_call: Callable[[], Origin],
    in_training: bool,
) -> bool:
    """Wrap generate() on each transformers model in here that can generate. False if there is none."""
    generators = [module for module in base_model(model).modules() if _can_generate(module)]
    for module in generators:
        facts = cache(partial(read_model, module))
        wraps.add(module, "generate", partial(_generate, module, facts, judge_of_call, origin_of_call, in_training))
    return bool(generators)


def _can_generate(module: Any) -> bool:
    cls = type(module)
    return hasattr(cls, "generate") and hasattr(cls, "can_generate") and bool(module.can_generate())


def _generate(
    model: GenerativeModel,
    model_facts: Callable[[], ModelFacts],
    judge_of_call: Callable[[], Judge],
    origin_of_call: Callable[[], Origin],
    in_training: bool,
    generate: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    judge, prompts, passes = judge_of_call(), list[PromptFacts](), [0]

    def judge_now(read: Callable[[], Iterable[Facts | None]]) -> None:
        hits = judge.look("reading-generation", lambda: [facts for facts in read() if facts is not None])
        if hits:
            judge.decide_alone(hits, can_wait=False)

    def read_arguments() -> list[PromptFacts]:
        prompts.append(read_prompt(model, model_facts(), args, kwargs, origin_of_call(), in_training=in_training))
        return prompts

    # A compiled decoding step is left alone, since a check inside it would break the graph.
    def before_forward(_: Any, inputs: tuple[Any, ...], options: dict[str, Any]) -> None:
        if prompts and not is_compiling():
            judge_now(lambda: [read_decoding(model, prompts[0], passes[0], inputs, options)])

    def after_forward(_: Any, __: Any, output: Any) -> None:
        if prompts and not is_compiling():
            judge_now(lambda: [read_logits(output, passes[0], prompts[0].origin)])
            passes[0] += 1

    judge_now(read_arguments)
    with model.register_forward_pre_hook(before_forward, with_kwargs=True), model.register_forward_hook(after_forward):
        return generate(*args, **kwargs)
