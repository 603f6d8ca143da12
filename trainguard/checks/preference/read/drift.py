"""Follow a policy through the figures that TRL logs, and read the models that it is compared with."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from trainguard.checks.preference.facts import (
    WINDOW,
    ChosenFacts,
    OtherWeightFacts,
    PolicyFacts,
    PolicyState,
    ReferenceFacts,
)
from trainguard.core.facts.base import IGNORE_INDEX, Origin, Task
from trainguard.hf import compat
from trainguard.hf.frameworks import kind_of
from trainguard.hf.model.parts import base_model, modules_with_dropout, peft_configs
from trainguard.hf.protocols import Trainer
from trainguard.hf.transfers import to_host
from trainguard.runtime.other_models import RunModel, has_reference
from trainguard.weights.samples import is_readable, weights_differ

_SECONDS_TO_SWEEP = 0.2
Figures = Mapping[str, float]
# The baseline of a run with no reference is short, since a ruinous rate does its harm within a few steps.
_FIRST_STEPS = 3
_OF_ANSWERS = ("logps/chosen", "rewards/chosen", "logps/rejected", "rewards/rejected", "nll_loss")
_OF_KTO_SUMS = ("logps/chosen_sum", "rewards/chosen_sum", "logps/rejected_sum", "rewards/rejected_sum")
_OF_ROLLOUTS = ("reward", "reward_std", "entropy", "kl", "completions/mean_length", "completions/clipped_ratio")
_READ = (*_OF_ANSWERS, *_OF_KTO_SUMS, "count/chosen", "count/rejected", *_OF_ROLLOUTS)


def read_weights(other: RunModel) -> OtherWeightFacts:
    """Every weight is swept while time allows, the smallest first."""
    weights = dict(other.module.named_parameters())
    # accelerate keeps an offloaded weight on the meta device, and a hook fetches it for each pass.
    is_offloaded = any(hasattr(module, "_hf_hook") for module in other.module.modules())
    on_meta = [name for name, weight in weights.items() if weight.is_meta and not is_offloaded]
    non_finite, deadline = [], time.perf_counter() + _SECONDS_TO_SWEEP
    for name in sorted(weights, key=lambda name: weights[name].numel()):
        if is_readable(weights[name]) and not torch.stack(torch.aminmax(weights[name].detach())).isfinite().all():
            non_finite.append(name)
        if time.perf_counter() > deadline:
            break
    return OtherWeightFacts(origin=other.origin, role=other.role, on_meta=tuple(on_meta), non_finite=tuple(non_finite))


def dropping_modules(model: Any) -> tuple[str, ...]:
    """The names of the modules that have dropout and are in training mode."""
    return tuple(name for name, module in modules_with_dropout(model).items() if module.training)


def extent_of(inputs: Mapping[str, Any]) -> tuple[int, int]:
    """The highest id and the longest row, without its padding, in the arguments of a forward pass."""
    ids, mask, positions = inputs["input_ids"], inputs.get("attention_mask"), inputs.get("position_ids")
    on_device = {"id": ids.max()}
    if positions is not None:
        on_device["longest"] = positions.max() + 1
    elif mask is not None and mask.shape == ids.shape:
        on_device["longest"] = mask.count_nonzero(-1).max()
    read = to_host(on_device)
    return int(read["id"]), int(read.get("longest", ids.shape[-1]))


class StepFigures:
    """Reads what each step adds to the lists that the trainer averages, and empties, when it logs."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._seen: dict[str, tuple[list[Any], int]] = {}

    def read(self) -> Figures:
        """The mean of each figure over the micro-batches since the last call."""
        pending, figures = compat.unlogged_metrics(self._trainer), {}
        for name in _READ:
            values = pending.get(name) or []
            earlier, count = self._seen.get(name, (None, 0))
            if new := values[count:] if values is earlier else values:
                figures[name] = sum(map(float, new)) / len(new)
            self._seen[name] = (values, len(values))
        for name in _OF_KTO_SUMS:
            side = name.removesuffix("_sum").partition("/")[2]
            if name in figures and figures.get(f"count/{side}"):
                figures[name.removesuffix("_sum")] = figures[name] / figures[f"count/{side}"]
        return figures


def _likelihoods(trainer: Trainer, figures: Figures, side: str) -> tuple[float, float] | None:
    """The log-likelihood of one side's answers, under the policy and under the reference."""
    if f"logps/{side}" not in figures or f"rewards/{side}" not in figures:
        return None
    own = figures[f"logps/{side}"]
    return own, own - figures[f"rewards/{side}"] / compat.reward_scale(trainer)


def is_first_training(trainer: Trainer) -> bool:
    """False after a resume, and in a second call of train(), which finds the optimizer's state of the first."""
    return not trainer.state.global_step and not getattr(trainer.optimizer, "state", None)


def read_reference(trainer: Trainer, figures: Figures, task: Task, origin: Origin) -> ReferenceFacts | None:
    """From the figures of the first step. None if they say nothing of the reference."""
    sides = [pair for side in ("chosen", "rejected") if (pair := _likelihoods(trainer, figures, side))]
    likelihoods = max(sides, key=lambda pair: abs(pair[0] - pair[1]), default=None)
    divergence = figures.get("kl") if task is Task.ONLINE else None
    if likelihoods is None and divergence is None:
        return None
    reference = getattr(trainer, kind_of(trainer).models.reference)
    return ReferenceFacts(
        task=task,
        origin=origin,
        likelihoods=likelihoods,
        divergence=divergence,
        weights_differ=None if reference is None else weights_differ(trainer.model, reference),
        noise=_noise(trainer, reference),
        is_adapter_turned_off=reference is None and bool(peft_configs(trainer.model)),
        is_precomputed=compat.precomputes_reference(trainer),
    )


def _noise(trainer: Trainer, reference: Any) -> str:
    models = [trainer.model] if reference is None else [trainer.model, reference]
    # A new adapter adds nothing yet, whatever its dropout leaves out.
    if any("lora_dropout" not in name for model in models for name in dropping_modules(model)):
        return "dropout is on"
    if getattr(trainer.args, "neftune_noise_alpha", None):
        return "NEFTune adds noise to the policy"
    if len({bool(getattr(base_model(model), "is_quantized", False)) for model in models}) > 1:
        return "only one of the policy and the reference is quantized"
    return ""


def chosen_length(inputs: Any) -> float | None:
    """The mean number of tokens in a batch's chosen or desirable answers, in the layout of any TRL version."""
    if "chosen_labels" in inputs or "completion_labels" in inputs:
        answers = inputs.get("chosen_labels", inputs.get("completion_labels")) != IGNORE_INDEX
    elif "chosen_attention_mask" in inputs:
        answers = inputs["chosen_attention_mask"]
    elif "completion_mask" in inputs:
        mask = inputs["completion_mask"]
        answers = mask if "label" in inputs else mask[: len(mask) // 2]
    elif "labels" in inputs:  # LLaMA-Factory
        mask = inputs["labels"] != IGNORE_INDEX
        answers = mask[inputs["kto_tags"]] if "kto_tags" in inputs else mask[: len(mask) // 2]
    else:
        return None
    lengths = answers.sum(-1).tolist()
    wanted = inputs.get("label", [1] * len(lengths))
    chosen = [length for length, is_wanted in zip(lengths, wanted, strict=True) if is_wanted]
    return sum(chosen) / len(chosen) if chosen else None


class ChosenHistory:
    """The chosen answers' loss in the latest steps, beside what it was at the start."""

    def __init__(self, trainer: Trainer, task: Task) -> None:
        self._trainer, self._task = trainer, task
        self._has_reference = has_reference(trainer)
        # For each step: the policy's loss, the reference's, and the tokens that they are summed over.
        self._latest: deque[tuple[float, float, float]] = deque(maxlen=WINDOW)
        self._first: list[float] = []
        self._steps = 0

    def add(self, figures: Figures, batches: Iterable[Any], origin: Origin) -> ChosenFacts | None:
        """None for a step that has no chosen answer, or no figure for it."""
        step = self._with_reference(figures, batches) if self._has_reference else self._alone(figures)
        if step is None or not all(map(math.isfinite, step)):
            return None
        self._steps += 1
        self._latest.append(step)
        if len(self._first) < _FIRST_STEPS:
            self._first.append(step[0])
        loss, reference, tokens = np.sum(self._latest, axis=0).tolist()
        return ChosenFacts(
            task=self._task,
            origin=origin,
            steps=self._steps,
            loss=loss / tokens,
            loss_at_start=reference / tokens if self._has_reference else float(np.median(self._first)),
            has_reference=self._has_reference,
            learning_rate=self._trainer.args.learning_rate,
            has_adapter=bool(peft_configs(self._trainer.model)),
        )

    def _with_reference(self, figures: Figures, batches: Iterable[Any]) -> tuple[float, float, float] | None:
        pair = _likelihoods(self._trainer, figures, "chosen")
        if pair is not None and compat.averages_logps(self._trainer):
            return -pair[0], -pair[1], 1.0
        lengths = [length for batch in batches if (length := chosen_length(batch))]
        return (-pair[0], -pair[1], sum(lengths) / len(lengths)) if pair and lengths else None

    def _alone(self, figures: Figures) -> tuple[float, float, float] | None:
        """ORPO and CPO give the mean loss of a token. SimPO does not, but its likelihoods are such means."""
        loss = figures.get("nll_loss")
        if not loss and getattr(self._trainer, "loss_type", None) == "simpo":
            loss = -figures.get("logps/chosen", 0.0)
        return (loss, 0.0, 1.0) if loss else None


class PolicyHistory:
    """The state of an online policy, a round of generation at a time."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._latest: deque[Figures] = deque(maxlen=WINDOW)
        self._facts: PolicyFacts | None = None

    def add(self, figures: Figures, origin: Origin) -> PolicyFacts | None:
        """None for a step that trains on earlier completions."""
        if not math.isfinite(figures.get("reward", math.nan)):
            return None
        self._latest.append(figures)
        latest, before, args = _state_of(self._latest), self._facts, self._trainer.args
        rounds = before.rounds + 1 if before else 1
        first, best = (before.first, before.best) if before and rounds > WINDOW else (latest, latest)
        self._facts = PolicyFacts(
            task=Task.ONLINE,
            origin=origin,
            rounds=rounds,
            start=before.start if before else latest,
            first=first,
            best=latest if latest.reward > best.reward else best,
            latest=latest,
            learning_rate=args.learning_rate,
            beta=getattr(args, "beta", 0.0),
            has_adapter=bool(peft_configs(self._trainer.model)),
            is_shuffled=bool(getattr(args, "shuffle_dataset", True)),
        )
        return self._facts


def _state_of(rounds: Sequence[Figures]) -> PolicyState:
    def column(name: str) -> list[float]:
        return [figures.get(name, math.nan) for figures in rounds]

    return PolicyState(
        reward=float(np.mean(column("reward"))),
        reward_error=float(np.std(column("reward")) / math.sqrt(len(rounds))),
        reward_spread=float(np.mean(column("reward_std"))),
        entropy=float(np.mean(column("entropy"))),
        # TRL's estimate is exponential in the log-ratio, so one token can make a spike in a healthy run.
        divergence=float(np.median(column("kl"))),
        length=float(np.mean(column("completions/mean_length"))),
        cut_off=float(np.mean(column("completions/clipped_ratio"))),
    )
