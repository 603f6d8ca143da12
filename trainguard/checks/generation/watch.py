"""Check generate() while it runs. The hooks exist only for the length of each call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, cast

import torch

from trainguard.checks.generation.facts import DecodingFacts, LogitFacts, PromptFacts
from trainguard.checks.generation.read import LogitFlags, read_decoding, read_prompt
from trainguard.core.facts.base import Array, Facts, Origin, Task
from trainguard.core.facts.model import ModelFacts
from trainguard.core.hits import Hit
from trainguard.core.settings import load_options
from trainguard.findings import Report, Severity, TrainGuardError
from trainguard.hf.compat import is_compiling
from trainguard.hf.model.architecture import read_model
from trainguard.hf.model.hooks import hooked, watching_lookups
from trainguard.hf.model.parts import base_model
from trainguard.hf.protocols import GenerativeModel, Model, OnlineTrainer
from trainguard.hf.trainer.own_code import own_rollouts
from trainguard.hf.transfers import to_host
from trainguard.runtime.judge import Judge
from trainguard.runtime.lookups import Examine, LookupJudge, suspects_among
from trainguard.runtime.step_transfer import StepTransfer
from trainguard.runtime.watcher import Phase, Watcher
from trainguard.runtime.wraps import Wraps


@dataclass(frozen=True)
class GenerationCheck:
    """Where the facts of generate() go. `guard_generation` yields one, whose `report` covers the calls so far."""

    judge: Judge
    examine: Examine
    origin: Callable[[], Origin]
    # Inside a training step: that step's transfer, and whether the prompts' ids are known to be in range.
    transfer: Callable[[], StepTransfer | None] = lambda: None
    ids_are_in_range: bool = False

    @property
    def report(self) -> Report:
        return self.judge.report


@contextmanager
def guard_generation(model: Any, *, ignore: Iterable[str] = ()) -> Iterator[GenerationCheck]:
    """Check every `generate()` call of this model, or of a model inside it, made inside the `with` block.

    Raises `TrainGuardError` in place of the forward pass or the sampler that would fail. A healthy call's output is
    unchanged. The value of the `with` statement has a `report`.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"guard_generation needs a model, not {type(model).__name__}")
    wraps, judge = Wraps(), Judge(load_options(ignore=ignore))
    examine = partial(judge.look, "reading-generation")
    check = GenerationCheck(judge, examine, lambda: Origin(detail="generate()"))
    if not watch_generation(model, wraps, check):
        raise ValueError(f"{type(model).__name__} has no generate(), and holds no model that has")
    try:
        yield check
    finally:
        wraps.remove()


def watch_generation(model: Model, wraps: Wraps, check: GenerationCheck) -> bool:
    """Wrap generate() on each transformers model in here that can generate. Return False if there is none."""
    generators = [module for module in base_model(model).modules() if _can_generate(module)]
    for module in generators:
        wraps.add(module, "generate", partial(_generate, module, cache(partial(read_model, module)), check))
    return bool(generators)


def _can_generate(module: Any) -> bool:
    cls = type(module)
    return hasattr(cls, "generate") and hasattr(cls, "can_generate") and bool(module.can_generate())


def _generate(
    model: GenerativeModel,
    model_facts: Callable[[], ModelFacts],
    check: GenerationCheck,
    generate: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    with ExitStack() as hooks:
        call = _Call(model, check, hooks, is_streamed=kwargs.get("streamer") is not None)
        call.judge(lambda: call.read_arguments(model_facts(), args, kwargs))
        hooks.enter_context(hooked(model.register_forward_pre_hook, call.before_forward, with_kwargs=True))
        hooks.enter_context(hooked(model.register_forward_hook, call.after_forward))
        try:
            output = generate(*args, **kwargs)
        except TrainGuardError:
            raise
        except Exception:
            call.judge_logits()
            raise
    call.end()
    return output


class _Call:
    """One call of generate(). A compiled decoding step is left alone, since a check inside would break its graph."""

    def __init__(self, model: GenerativeModel, check: GenerationCheck, hooks: ExitStack, *, is_streamed: bool) -> None:
        self._model, self._check, self._hooks = model, check, hooks
        self._transfer, self._is_streamed = check.transfer(), is_streamed
        self._flags = LogitFlags(check.origin())
        self._stops_at_bad_logits = check.judge.stops_at_error("non-finite-logits")
        self._prompt: PromptFacts | None = None
        self._lookups: LookupJudge | None = None
        self._passes = 0

    def judge(self, read: Callable[[], Facts | None]) -> None:
        hits = self._check.examine(lambda: [] if (facts := read()) is None else [facts])
        if hits:
            # After bad logits the tokens are made up, and may run on past the last position.
            self.judge_logits()
        doubtful = [hit for hit in suspects_among(hits) if hit.finding.severity is Severity.INFO]
        self._check.judge.decide_alone([hit for hit in hits if hit not in doubtful])
        if doubtful:
            self._confirm_at_lookups(doubtful)

    def read_arguments(self, model: ModelFacts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> PromptFacts:
        is_known = self._transfer is not None and self._check.ids_are_in_range
        self._prompt = read_prompt(self._model, model, args, kwargs, self._check.origin(), ids_are_in_range=is_known)
        return self._prompt

    def before_forward(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not is_compiling() and (prompt := self._prompt) is not None:
            self.judge(lambda: read_decoding(self._model, prompt, self._passes, args, kwargs))

    def after_forward(self, _: Any, __: Any, output: Any) -> None:
        if is_compiling() or self._prompt is None:
            return
        self.judge(partial(self._flags.add, output, self._passes, spares_sampler=self._stops_at_bad_logits))
        # Most faults show in the first token. A streamer reads each token anyway, and must show none that is made up.
        if self._is_streamed or (self._transfer is None and not self._passes):
            self.judge_logits()
        self._passes += 1

    def judge_logits(self) -> None:
        """Read the flags that are still on the device, which waits for it."""
        flags, self._flags = self._flags, LogitFlags(self._flags.origin)
        if flags:
            self.judge(lambda: flags.facts(to_host({"flags": flags.joined()})["flags"]))

    def end(self) -> None:
        """Inside a training step the flags travel with its transfer, and so are judged before the optimizer."""
        if self._transfer is None:
            self.judge_logits()
        elif self._flags:
            with self._check.judge.safely("reading-generation"):
                self._transfer.send_along(self._flags.joined(), self._judge_with_step)

    def _judge_with_step(self, joined: Array) -> None:
        self._check.judge.defer(self._check.examine(lambda: [self._flags.facts(joined)]))

    def _confirm_at_lookups(self, suspects: list[Hit]) -> None:
        """From here to the end of the call."""
        if self._lookups is None:
            self._lookups = LookupJudge(self._check.judge, self._check.examine, self._check.origin())
            self._hooks.enter_context(watching_lookups(self._model, self._lookups))
        self._lookups.suspects = suspects


class Generation(Watcher):
    phase = Phase.EVALUATION
    in_lone_evaluation = True
    gives = (PromptFacts, DecodingFacts, LogitFacts)
    is_occasional = True

    def attach(self, wraps: Wraps) -> None:
        run = self.run
        check = GenerationCheck(
            run.judge,
            self.examine,
            origin=lambda: run.at_step("generate() at step {}"),
            transfer=lambda: run.transfer if run.can_wait_for_transfer else None,
            ids_are_in_range=self._prompts_fit_the_table(),
        )
        watch_generation(run.trainer.model, wraps, check)

    def _prompts_fit_the_table(self) -> bool:
        """A stock online trainer makes them with its tokenizer."""
        run, tokenizer = self.run, self.run.setup.tokenizer
        if run.task is not Task.ONLINE or tokenizer is None or own_rollouts(cast(OnlineTrainer, run.trainer)):
            return False
        return tokenizer.size <= (run.setup.model.input_size or 0)
