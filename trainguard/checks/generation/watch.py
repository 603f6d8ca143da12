"""Check the arguments of generate(), and each of its forward passes. The hooks last only as long as the call."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, cast

import numpy as np
import torch

from trainguard.checks.generation.facts import DecodingFacts, LogitFacts, PromptFacts, decoder_positions
from trainguard.core.facts.base import Array, Facts, Origin, Task
from trainguard.core.facts.model import ModelFacts
from trainguard.core.hits import Hit
from trainguard.core.settings import load_options
from trainguard.findings import Report, Severity, TrainGuardError
from trainguard.hf.compat import is_compiling
from trainguard.hf.model.architecture import read_model
from trainguard.hf.model.hooks import hooked, watching_lookups
from trainguard.hf.model.parts import base_model, is_encoder_decoder
from trainguard.hf.protocols import GenerativeModel, Model, OnlineTrainer
from trainguard.hf.trainer.own_code import own_rollouts
from trainguard.hf.transfers import read_id_range_and_length, to_host
from trainguard.runtime.judge import Judge
from trainguard.runtime.lookups import Examine, LookupJudge, suspects_among
from trainguard.runtime.step_transfer import StepTransfer
from trainguard.runtime.watcher import Phase, Watcher
from trainguard.runtime.wraps import Wraps

_CACHES = ("past_key_values", "cache", "cache_params")
_NOT_LOOKED_AT = (
    "only the inputs and the logits of generate() are checked here; trainguard.verify(model, tokenizer, "
    "run=OUTPUT_DIR, prompt=...) checks the weights, the prompt's format, the stop token and dropout"
)


def _shape(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, torch.Tensor) else None


def _length(value: Any) -> int | None:
    return int(value.shape[1]) if isinstance(value, torch.Tensor) and value.ndim > 1 else None


def _read_prompt(
    model: GenerativeModel,
    facts: ModelFacts,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    origin: Origin,
    *,
    ids_are_in_range: bool,
) -> PromptFacts:
    """Read the arguments of generate(). Only what could index past an embedding is copied from the device."""
    given = (*args[:1], kwargs.get("inputs"), kwargs.get("input_ids"))
    ids = next((value for value in given if isinstance(value, torch.Tensor) and not value.is_floating_point()), None)
    embeds, mask = kwargs.get("inputs_embeds"), kwargs.get("attention_mask")
    config = (args[1] if len(args) > 1 else kwargs.get("generation_config")) or model.generation_config
    positions = _length(ids if embeds is None else embeds) or 1
    if is_encoder_decoder(model):
        positions = _length(kwargs.get("decoder_input_ids")) or 1
    max_new_tokens, limit = _max_new_tokens(kwargs, config, positions), facts.position_limit
    may_overrun = limit and not is_encoder_decoder(model) and positions + (max_new_tokens or limit) > limit
    has_mask = isinstance(mask, torch.Tensor) and mask.ndim == 2
    read = read_id_range_and_length(None if ids_are_in_range else ids, mask if may_overrun and has_mask else None)
    embeddings = model.get_input_embeddings() if embeds is not None else None
    return PromptFacts(
        origin=origin,
        model=facts,
        ids_shape=_shape(ids),
        embeds_shape=_shape(embeds),
        mask_shape=_shape(mask) if ids is not None or embeds is not None else None,
        id_range=(read["low"], read["high"]) if "low" in read else None,
        embedding_width=getattr(embeddings, "embedding_dim", None),
        has_cache=any(kwargs.get(name) is not None for name in _CACHES),
        prompt_positions=read.get("longest", positions),
        max_new_tokens=max_new_tokens,
        min_new_tokens=kwargs.get("min_new_tokens") or getattr(config, "min_new_tokens", 0) or 0,
    )


def _max_new_tokens(kwargs: Mapping[str, Any], config: Any, prompt: int) -> int | None:
    if new := kwargs.get("max_new_tokens") or getattr(config, "max_new_tokens", None):
        return int(new)
    total = kwargs.get("max_length") or getattr(config, "max_length", None)
    return int(total) - prompt if total and total > prompt else None


def _read_decoding(
    model: GenerativeModel, prompt: PromptFacts, step: int, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> DecodingFacts:
    prefix = "decoder_" if is_encoder_decoder(model) else ""
    positions, limit = prompt.prompt_positions + step, decoder_positions(prompt.model)
    # Guidance makes extra passes and long audio restarts, so past the limit the count of passes proves nothing.
    real, are_counted = kwargs.get(f"{prefix}position_ids"), True
    if limit and positions > limit and isinstance(real, torch.Tensor) and real.numel():
        positions, are_counted = int(real.max()) + 1, False
    return DecodingFacts(
        origin=prompt.origin,
        model=prompt.model,
        step=step,
        ids_length=_length(kwargs.get(f"{prefix}input_ids", args[0] if args and not prefix else None)),
        embeds_length=_length(kwargs.get(f"{prefix}inputs_embeds")),
        prompt_embeds_length=prompt.embeds_shape[1] if prompt.embeds_shape and not prefix else None,
        positions=positions,
        positions_are_counted=are_counted,
    )


@dataclass
class _LogitFlags:
    """For some passes of one call, which rows' scores are not finite. The flags stay on the device."""

    origin: Origin
    dtype: str = ""
    _by_pass: dict[int, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self._by_pass)

    def add(self, output: Any, step: int, *, spares_sampler: bool) -> None:
        """To spare the sampler, a bad row's scores are set to 0. On CUDA it would assert before the flags are read."""
        logits = getattr(output, "logits", None)
        if not isinstance(logits, torch.Tensor) or logits.ndim != 3 or not logits.numel():
            return
        scores = logits.detach()[:, -1]
        # The maximum is NaN if any score is, and -inf only if all are.
        is_bad = ~scores.amax(dim=-1, keepdim=True).isfinite()
        self._by_pass[step], self.dtype = is_bad, str(logits.dtype).removeprefix("torch.")
        if spares_sampler and not logits.requires_grad:
            # What a forward pass has made in this mode can be changed only in it.
            with torch.inference_mode():
                scores.masked_fill_(is_bad, 0)

    def joined(self) -> Any:
        return torch.cat(list(self._by_pass.values()))

    def facts(self, joined: Array) -> LogitFacts:
        """Of the first pass with a bad row, or else of the last. `joined` is the host's copy of `joined()`."""
        for step, flags in self._by_pass.items():
            is_bad, joined = joined[: len(flags)], joined[len(flags) :]
            if is_bad.any():
                return LogitFacts(
                    origin=self.origin, step=step, bad_rows=tuple(np.flatnonzero(is_bad).tolist()), dtype=self.dtype
                )
        return LogitFacts(origin=self.origin, step=max(self._by_pass), bad_rows=(), dtype=self.dtype)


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
    judge.ledger.note_gap("verify", _NOT_LOOKED_AT)
    examine = partial(judge.look, "reading-generation")
    check = GenerationCheck(judge, examine, lambda: Origin(detail="generate()"))
    if not _watch_generation(model, wraps, check):
        raise ValueError(f"{type(model).__name__} has no generate(), and holds no model that has")
    try:
        yield check
    finally:
        wraps.remove()


def _watch_generation(model: Model, wraps: Wraps, check: GenerationCheck) -> bool:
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
        self._flags = _LogitFlags(check.origin())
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
        self._prompt = _read_prompt(self._model, model, args, kwargs, self._check.origin(), ids_are_in_range=is_known)
        return self._prompt

    def before_forward(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not is_compiling() and (prompt := self._prompt) is not None:
            self.judge(lambda: _read_decoding(self._model, prompt, self._passes, args, kwargs))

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
        flags, self._flags = self._flags, _LogitFlags(self._flags.origin)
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
    in_own_loop = True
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
            ids_are_in_range=self._prompt_ids_are_in_range(),
        )
        _watch_generation(run.trainer.model, wraps, check)

    def _prompt_ids_are_in_range(self) -> bool:
        """A stock online trainer makes them with its tokenizer."""
        run, tokenizer = self.run, self.run.setup.tokenizer
        if run.task is not Task.ONLINE or tokenizer is None or own_rollouts(cast(OnlineTrainer, run.trainer)):
            return False
        return tokenizer.size <= (run.setup.model.input_size or 0)
