"""Read the settings of preference and online trainers, and follow their rewards."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from trainguard.checks.preference.facts import ObjectiveFacts, RewardHistory, RolloutFacts, SamplingFacts
from trainguard.core.facts.base import Array, Origin, Task
from trainguard.core.facts.model import TokenizerFacts
from trainguard.core.facts.rows import stop_ids_of
from trainguard.findings import Edit
from trainguard.hf.compat import has_lazy_transform
from trainguard.hf.model.parts import peft_configs
from trainguard.hf.protocols import OnlineTrainer, Trainer
from trainguard.hf.trainer.own_code import describe_override, own_rollouts
from trainguard.scan.isolation.forked import TimeBudget, Unsafe, run_forked
from trainguard.scan.rows.setup import Setup
from trainguard.scan.setup import column_names
from trainguard.scan.splits import kept_columns, length_of

_SETTINGS = Origin(detail="the training arguments")
# For each setting, the value that leaves one choice for each token, and the usual one.
_SAMPLING_VALUES = {
    "top_k": (1, 0),
    "top_p": (0, 1.0),
    "min_p": (1, None),
    "temperature": (0, 1.0),
    "do_sample": (False, True),
}
_SUPPLIED = {"prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric", "environments"}
_VALUES_KEPT = 16
_REPEATS = 2**15


def read_objective(trainer: Trainer, task: Task) -> ObjectiveFacts:
    reference = getattr(trainer, "ref_model", None)
    held = {_storage(one) for one in reference.parameters()} if isinstance(reference, torch.nn.Module) else set()
    losses = getattr(trainer, "loss_type", None) or ()
    return ObjectiveFacts(
        task=task,
        origin=_SETTINGS,
        trainer=type(trainer).__name__,
        beta=getattr(trainer, "beta", None),
        loss_types=(losses,) if isinstance(losses, str) else tuple(map(str, losses)),
        shared_with_reference=tuple(
            name for name, one in trainer.model.named_parameters() if one.requires_grad and _storage(one) in held
        ),
        has_adapter=bool(peft_configs(trainer.model)),
        own_loss=describe_override(trainer, "loss"),
    )


def _storage(parameter: Any) -> object:
    """Sharded and meta weights have no address of their own, and are compared as objects."""
    has_address = type(parameter) is torch.nn.Parameter and parameter.numel() and not parameter.is_meta
    return (parameter.device, parameter.data_ptr()) if has_address else id(parameter)


def read_sampling(trainer: OnlineTrainer) -> SamplingFacts:
    args, columns, kept = trainer.args, column_names(trainer.train_dataset), kept_columns(trainer)
    passed = {name for name in columns or () if kept is None or name in kept} - {"prompt", "completion"}
    functions = _reward_functions(trainer)
    unmatched = {name: missing for name, function in functions if (missing := _unmatched(function, passed | _SUPPLIED))}
    # A lazy transform may give other columns than the table's.
    is_known = columns is not None and not has_lazy_transform(trainer.train_dataset)
    return SamplingFacts(
        task=Task.ONLINE,
        origin=_SETTINGS,
        prompts=length_of(trainer.train_dataset),
        prompts_per_batch=getattr(args, "generation_batch_size", 0) // trainer.num_generations,
        generations=trainer.num_generations,
        greedy_setting=_greedy_setting(args),
        columns=tuple(columns or ()),
        removed_columns=tuple(name for name in columns or () if kept is not None and name not in kept),
        unmatched=unmatched if is_known else None,
        own_rollouts=own_rollouts(trainer),
    )


def _reward_functions(trainer: OnlineTrainer) -> list[tuple[str, Any]]:
    """Each with its name. XPO and Nash-MD hold their only one by itself, or none where a judge decides."""
    held: Any = trainer.reward_funcs
    functions = held if isinstance(held, Sequence) else [held] if held is not None else []
    return list(zip(getattr(trainer, "reward_func_names", ()), functions, strict=False))


def _unmatched(function: Any, supplied: set[str]) -> tuple[str, ...]:
    if isinstance(function, torch.nn.Module):
        return ()
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    named = (one for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY))
    return tuple(one.name for one in named if one.default is one.empty and one.name not in supplied)


def _greedy_setting(args: Any) -> tuple[Edit, Edit] | None:
    given = getattr(args, "generation_kwargs", None) or {}
    for name, (greedy, usual) in _SAMPLING_VALUES.items():
        if (value := given.get(name, getattr(args, name, None))) == greedy:
            # generation_kwargs overrides the config's own settings, and holds some that the config lacks.
            edit = Edit("generation_kwargs", {**given, name: usual}) if name in given else Edit(name, usual)
            return Edit(name, value), edit
    return None


class RolloutHistory:
    """Adds up each round of generation. Rewards are those of all ranks, and completions this rank's own."""

    def __init__(self, trainer: OnlineTrainer, setup: Setup, trial_seconds: float) -> None:
        self._trainer, self._tokenizer, self._trial_seconds = trainer, setup.tokenizer, trial_seconds
        self._arguments: dict[str, Any] = {}
        weights = torch.as_tensor(trainer.reward_weights).tolist()
        pad_id = setup.tokenizer.pad_id if setup.tokenizer else None
        self._size = trainer.num_generations
        self._ends = {*stop_ids_of(setup.model, setup.tokenizer), pad_id}
        self.facts = RolloutFacts(
            task=Task.ONLINE,
            rewards=tuple(
                RewardHistory(name, weight, read_may_be_penalty=cache(partial(self._may_be_penalty, function)))
                for (name, function), weight in zip(_reward_functions(trainer), weights, strict=False)
            ),
            prompts=length_of(trainer.train_dataset),
            max_completion_length=getattr(trainer.args, "max_completion_length", None),
            masks_truncated=bool(getattr(trainer.args, "mask_truncated_completions", False)),
        )

    def keep_first_row(self, rows: Sequence[Mapping[str, Any]], prompts: Any, completions: Any) -> None:
        """Note the arguments that TRL gives a reward function, for the first row of this round alone."""
        self._arguments = {
            **{name: [cell] for name, cell in rows[0].items() if name not in ("prompt", "completion")},
            "prompts": prompts[:1],
            "completions": completions[:1],
            "trainer_state": self._trainer.state,
        }

    def _may_be_penalty(self, function: Any) -> bool:
        return not self._tokenizer or may_be_penalty(function, self._arguments, self._tokenizer, self._trial_seconds)

    def add(
        self, rewards: Array, completions: Sequence[Any], completion_ids: Sequence[Sequence[int]], origin: Origin
    ) -> RolloutFacts:
        so_far = self.facts
        scores = rewards.reshape(-1, self._size, len(so_far.rewards))
        totals = np.nansum(scores * [reward.weight for reward in so_far.rewards], axis=2)
        is_flat, groups = bool((totals == totals[:, :1]).all()), len(scores)
        own_groups = [completion_ids[at : at + self._size] for at in range(0, len(completion_ids), self._size)]
        are_clones = is_flat and all(len(group) > 1 and all(ids == group[0] for ids in group) for group in own_groups)
        limit = so_far.max_completion_length or np.inf
        is_chat = isinstance(completions[0], list)
        self.facts = replace(
            so_far,
            origin=origin,
            rewards=tuple(_updated(reward, scores[:, :, index]) for index, reward in enumerate(so_far.rewards)),
            rounds=so_far.rounds + 1,
            groups=so_far.groups + groups,
            flat_streak=so_far.flat_streak + groups if is_flat else 0,
            flat_rounds=so_far.flat_rounds + 1 if is_flat else 0,
            clone_streak=so_far.clone_streak + groups if are_clones else 0,
            highest_total=max(so_far.highest_total, float(totals.max())),
            lowest_total=min(so_far.lowest_total, float(totals.min())),
            lowest_in_streak=min(so_far.lowest_in_streak, float(totals.min())) if is_flat else np.inf,
            completions=so_far.completions + len(completion_ids),
            cut_off=so_far.cut_off + sum(len(ids) >= limit and ids[-1] not in self._ends for ids in completion_ids),
            chat_completions=is_chat,
            example=str(completions[0][-1].get("content") if is_chat and completions[0] else completions[0]),
        )
        return self.facts


def _updated(history: RewardHistory, scores: Any) -> RewardHistory:
    """`scores` has a row for each group, and NaN where the function abstained."""
    given = scores[~np.isnan(scores)]
    varies = bool((np.fmax.reduce(scores, axis=1) > np.fmin.reduce(scores, axis=1)).any())
    return replace(
        history,
        scored=history.scored + len(given),
        has_varied=history.has_varied or varies,
        last_value=float(given[-1]) if len(given) else history.last_value,
        highest=float(given.max(initial=history.highest)),
        lowest=float(given.min(initial=history.lowest)),
        values=history.values.union(given.tolist()) if len(history.values) < _VALUES_KEPT else history.values,
    )


def may_be_penalty(function: Any, arguments: Mapping[str, Any], tokenizer: TokenizerFacts, seconds: float) -> bool:
    """Whether it scores a bad completion below 0, or cannot be tried. `arguments` are those of a call for one row.

    It runs in a forked child, so that it cannot change the run.
    """
    try:
        scores = list(
            run_forked(lambda: _scores_of_bad_completions(function, arguments, tokenizer), TimeBudget(seconds))
        )
    except Unsafe:
        return True
    return not scores or min(scores) < 0


def _scores_of_bad_completions(
    function: Any, arguments: Mapping[str, Any], tokenizer: TokenizerFacts
) -> Iterator[float]:
    """An empty one, a long loop, and the whole vocabulary, which holds any word or script that may be banned."""
    is_chat = isinstance(arguments["completions"][0], list)
    for ids in ([], tokenizer.encode(" again") * _REPEATS, list(range(tokenizer.size))):
        text = tokenizer.decode(ids)
        completion = [{"role": "assistant", "content": text}] if is_chat else text
        # A function that crashes on one of them may still score the next.
        with suppress(Exception):
            scores = function(**{**arguments, "completions": [completion], "completion_ids": [ids]})
            yield float((asyncio.run(scores) if inspect.iscoroutine(scores) else scores)[0])
