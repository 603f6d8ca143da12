"""Reduce a pass's outputs to the few numbers that a scorecard needs, and measure how far the weights have moved.

The reductions stay on the device, and none of them waits for it.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from trainguard.checks.learning.baselines import Scores
from trainguard.checks.learning.facts import OptimizerSettings
from trainguard.core.facts.base import Array, Task
from trainguard.hf.model.hooks import output_named
from trainguard.hf.model.parts import base_model, heads_of, peft_configs, setting
from trainguard.hf.protocols import Model, Trainer
from trainguard.hf.trainer.engines import inner_optimizer
from trainguard.hf.trainer.parameters import peak_learning_rate, trainable_weights
from trainguard.hf.trainer.rates import parameter_groups, rate_setting
from trainguard.runtime.run import Run
from trainguard.scan.rows.setup import Setup
from trainguard.weights.samples import local_values, spread, spread_values

_MAX_SCORED, _MAX_OUTPUTS, _MAX_ENDINGS = 512, 1024, 4
_TENSORS_SAMPLED = 32
# A head on a frozen body needs the learning rate of an adapter.
_SMALL_SHARE = 0.1


def _is_plain(tensor: Any) -> bool:
    """A sharded tensor is of a subclass, and is left alone."""
    return type(tensor) is torch.Tensor and tensor.numel() > 0 and tensor.ndim > 0


def targets_of(inputs: Any) -> Any | None:
    """A batch's classes, scores or pixels, or where its answers start."""
    targets = inputs.get("labels", inputs.get("start_positions")) if isinstance(inputs, Mapping) else None
    return targets if _is_plain(targets) else None


@torch.no_grad()  # type: ignore[untyped-decorator]
def score_outputs(targets: Any, output: Any, *, has_classes: bool, is_multi_label: bool) -> Any | None:
    """A row for each of some targets: the target, the prediction and the loss. None if they do not line up."""
    logits = output_named(output, "logits")
    if logits is None:
        logits = output_named(output, "start_logits")
    if not _is_plain(logits) or len(logits) != len(targets):
        return None
    logits, targets = logits.detach(), targets.to(logits.device)
    if not has_classes:
        if logits.numel() != targets.numel() or logits[0].numel() > _MAX_OUTPUTS:
            return None
        logits, targets = (part.reshape(len(part), -1)[:_MAX_SCORED].float() for part in (logits, targets))
        loss = functional.binary_cross_entropy_with_logits if is_multi_label else functional.mse_loss
        return torch.cat([targets, logits, loss(logits, targets, reduction="none").mean(1, keepdim=True)], 1)
    if logits.ndim == 4 and targets.ndim == 3:
        # A segmentation model predicts at a lower resolution than its labels have.
        down, across = (max(whole // part, 1) for whole, part in zip(targets.shape[1:], logits.shape[2:], strict=True))
        logits, targets = logits.permute(0, 2, 3, 1), targets[:, ::down, ::across]
    if logits.shape[-1] < 2 or logits.shape[:-1].numel() != targets.numel():
        return None
    # An odd stride does not fall into one column.
    stride = targets.numel() // _MAX_SCORED | 1
    logits, targets = logits.flatten(0, -2)[::stride].float(), targets.flatten()[::stride].long()
    inside = targets.clamp(0, logits.shape[-1] - 1)
    losses = functional.cross_entropy(logits, inside, reduction="none")
    return torch.stack([targets.where(targets == inside, -1), logits.argmax(-1), losses], 1)


def score_by_loss(targets: Any, loss: Any, *, has_classes: bool) -> Any:
    """The same where the logits are not seen, and only the batch's mean loss is."""
    targets = targets.reshape(-1, 1) if has_classes else targets.reshape(len(targets), -1)
    targets = targets[:: len(targets) // _MAX_SCORED | 1].float()
    losses = torch.as_tensor(loss).detach().float().mean().to(targets.device).expand(len(targets), 1)
    return torch.cat([targets, torch.full_like(targets, torch.nan), losses], 1)


def scores_from(table: Array, *, has_classes: bool) -> Scores | None:
    """Of a table from one of those two functions. None if it has no target."""
    table = table[np.isfinite(table[:, -1]) & ((table[:, 0] >= 0) | (not has_classes))].astype(np.float64)
    if not len(table):
        return None
    targets, predicted = np.hsplit(table[:, :-1], 2)
    if has_classes:
        return Scores(targets[:, 0].astype(np.int64), predicted[:, 0], table[:, -1])
    return Scores(targets, predicted, table[:, -1])


@torch.no_grad()  # type: ignore[untyped-decorator]
def score_stop_tokens(labels: Any, output: Any, stop_ids: Collection[int], *, is_shifted: bool) -> Any | None:
    """For some rows: the last stop token among the targets, or -1, and its loss. None if the output hides that."""
    labels = labels[:, 1:] if is_shifted else labels
    logits, log_probs = output_named(output, "logits"), output_named(output, "log_probs")
    is_fused = _is_plain(log_probs) and log_probs.shape == labels.shape
    has_logits = _is_plain(logits) and logits.shape[:-1] == (len(labels), labels.shape[1] + is_shifted)
    if not labels.numel() or not (is_fused or has_logits):
        return None
    labels = labels[:_MAX_ENDINGS].to((log_probs if is_fused else logits).device)
    is_stop = torch.stack([labels == stop for stop in stop_ids]).any(0)
    at = torch.arange(len(labels), device=labels.device), is_stop.cumsum(1).argmax(1)
    if is_fused:
        losses = -log_probs[at].float()
    else:
        losses = functional.cross_entropy(
            logits[at].float(), labels[at].clamp(0, logits.shape[-1] - 1), reduction="none"
        )
    return torch.stack([labels[at].where(is_stop[at], -1), losses], 1)


@torch.no_grad()  # type: ignore[untyped-decorator]
def share_not_blank(output: Any, blank_id: int | None) -> Any | None:
    logits = output_named(output, "logits")
    return (logits.argmax(-1) != blank_id).float().mean() if _is_plain(logits) else None


class WeightMovement:
    """Keeps a sample of the trainable weights on their device, to compare them with later."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._start = {name: values.clone() for name, values in self._sample().items()}

    def _sample(self) -> dict[str, Any]:
        weights = list(trainable_weights(self._model).items())
        # The last ones are the head, which may have a learning rate of its own.
        chosen = dict([*spread(weights, _TENSORS_SAMPLED), *weights[-2:]])
        local = {name: local_values(weight) for name, weight in chosen.items()}
        return {name: spread_values(values).float() for name, values in local.items() if values is not None}

    def distance(self) -> Any | None:
        """The root mean square of the change, in the tensor that has moved the most. It stays on the device."""
        now = self._sample()
        if not now or any(name not in self._start or self._start[name].shape != now[name].shape for name in now):
            return None
        squares = [(values - self._start[name].to(values.device)).square().mean() for name, values in now.items()]
        return torch.stack([square.to(squares[0].device) for square in squares]).max().sqrt()


def read_optimizer(trainer: Trainer, task: Task) -> OptimizerSettings:
    model, groups = trainer.model, parameter_groups(trainer)
    initial_rates = [float(group["initial_lr"]) for group in groups if group.get("initial_lr")]
    # OneCycleLR starts low by design, and names its peak.
    starts_low = any("max_lr" in group for group in groups)
    weights = list(model.parameters())
    config = getattr(base_model(model), "config", None)
    width = setting(base_model(model), "hidden_size") or getattr(getattr(config, "text_config", None), "hidden_size", 0)
    return OptimizerSettings(
        task=task,
        learning_rate=peak_learning_rate(trainer),
        has_adapter=bool(peft_configs(model)),
        trains_only_a_head=sum(weight.requires_grad for weight in weights) <= max(_SMALL_SHARE * len(weights), 2),
        width=width if isinstance(width, int) and width > 0 else None,
        name=type(inner_optimizer(trainer.optimizer)).__name__,
        rate_setting=rate_setting(trainer),
        initial_lr=None if starts_low else max(initial_rates, default=None),
        maximize=bool(groups) and all(group.get("maximize") for group in groups),
    )


def loss_of_guessing(run: Run) -> float | None:
    """Return the loss of a uniform guess on the scale of this run's loss, where that is known or was measured."""
    model, weight, guessing = run.setup.model, run.weight_of_loss, _loss_of_uniform_guess(run.setup)
    if guessing is None or weight is None:
        return None if model.unknown_loss else guessing
    for expected in (1, run.trainer.args.gradient_accumulation_steps):
        if math.isclose(weight, expected, rel_tol=0.25):
            return float(expected * guessing)
    return None if model.custom_loss else guessing


def _loss_of_uniform_guess(setup: Setup) -> float | None:
    """The cross-entropy of a uniform guess. None for regression, and for an objective that is not known."""
    model = setup.model
    if setup.task in (Task.CAUSAL, Task.MASKED, Task.SEQ2SEQ):
        return math.log(model.output_size) if model.output_size else None
    if setup.task is Task.REWARD or model.problem_type == "multi_label_classification":
        return math.log(2)
    has_classes = setup.task in (Task.CLASSES, Task.TAGS) and model.problem_type != "regression"
    return math.log(model.num_labels) if has_classes and model.num_labels and model.num_labels > 1 else None


def trains_head(model: Model, task: Task) -> bool:
    return any(weight.requires_grad for head in heads_of(model, task) for weight in head.parameters())
