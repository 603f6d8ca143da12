"""Follow one micro-batch: what reaches the input embeddings, what the head gives, and which gradient comes back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from trainguard.checks.loss.facts import ScoreLesson, ids_ahead
from trainguard.checks.loss.read.logits import (
    GradientSummary,
    LogitSample,
    by_position,
    sample_logits,
    summarise_gradient,
    to_host,
)
from trainguard.core.facts.base import IGNORE_INDEX, Array, Task
from trainguard.hf.model.hooks import Observer, hooked, output_named
from trainguard.hf.model.parts import PREDICT_TOKENS, base_model, embeddings_before_head, heads_of, input_embeddings
from trainguard.hf.protocols import Model

# A loss that makes more passes than this for one batch is read in part.
_MAX_CALLS = 8
_NEARLY_ALL = 0.9


@dataclass(eq=False)
class HeadCall:
    """One set of logits, and what is known of it so far."""

    classes: int
    ids: Array | None
    wanted: Array | None
    padding: Array | None
    sample: LogitSample
    is_plain_pass: bool = False
    gradient: GradientSummary | None = None


@dataclass(frozen=True, eq=False)
class FusedScores:
    """What a head that is fused with the loss tells of each target."""

    targets: Array
    losses: Array
    entropies: Array


class PassProbe:
    """A language model is read at its head, since mixed precision returns a copy of the logits that its own loss never
    sees. A classifier is read at the logits that it returns, since its head may run before they are pooled."""

    def __init__(self, model: Model, task: Task, batch: Mapping[str, Any]) -> None:
        self._model, self._task, self._given = model, task, GivenBatch(batch)
        self.observer = Observer()
        self.calls: list[HeadCall] = []
        self.score_lessons: list[ScoreLesson] = []
        self.fused_scores: list[FusedScores] = []
        # The gradients on the model's own loss: where that is a mean over this micro-batch alone, and where the model
        # was given the step's count of targets to divide by.
        self.mean_loss_weights: list[float] = []
        self.share_weights: list[float] = []
        # Since the model's forward began, or since the last one ended.
        self._lookups: list[Array] = []
        self._calls_in_forward: list[HeadCall] = []
        self._table = embeddings_before_head(model)

    def attach(self, hooks: ExitStack) -> None:
        safely = self.observer.safely
        if self._table is not None:
            hooks.enter_context(hooked(self._table.register_forward_pre_hook, safely(self._before_lookup)))
        for head in heads_of(self._model, self._task):
            hooks.enter_context(hooked(head.register_forward_hook, safely(self._after_head)))
        hooks.enter_context(hooked(self._model.register_forward_pre_hook, safely(self._before_forward)))
        hooks.enter_context(hooked(self._model.register_forward_hook, safely(self._after_forward), with_kwargs=True))

    def _before_forward(self, *_: Any) -> None:
        self._lookups, self._calls_in_forward = [], []

    def _before_lookup(self, _: Any, arguments: tuple[Any, ...]) -> None:
        if arguments and type(arguments[0]) is torch.Tensor and not arguments[0].is_floating_point():
            self._lookups.append(np.array(arguments[0].cpu().numpy()))

    def _after_head(self, _: Any, __: Any, logits: Any) -> None:
        if _is_trained(logits) and logits.ndim == 3 and self._predicts_tokens(logits):
            self._calls_in_forward.append(self._follow(logits, self._line_up_tokens))

    def _after_forward(self, _: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], output: Any) -> None:
        logits = output_named(output, "logits")
        if len(self._calls_in_forward) == 1:
            # A model with two stacks may use one table for both.
            most_lookups = 2 if self._task is Task.SEQ2SEQ else 1
            self._calls_in_forward[0].is_plain_pass = len(self._lookups) <= most_lookups
        elif not self._calls_in_forward and _is_trained(logits) and not self._predicts_tokens(logits):
            self._read_classifier(logits, [*args, *kwargs.values()])
        self._read_models_loss(output, kwargs)
        self._before_forward()

    def _predicts_tokens(self, logits: Any) -> bool:
        if self._task is not Task.OTHER:
            return self._task in PREDICT_TOKENS
        return bool(logits.shape[-1] == getattr(input_embeddings(base_model(self._model)), "num_embeddings", None))

    def _line_up_tokens(self, shape: tuple[int, int]) -> tuple[Array | None, Array | None, Array | None]:
        given = self._given
        ids = next((ids for ids in reversed(self._lookups) if ids.shape == shape), None)
        if self._task is Task.SEQ2SEQ:
            return ids, given.class_targets(shape) if self._follows_labels(ids) else None, None
        if ids is None or not given.is_input_of([ids], ()):
            return ids, None, None
        wanted = given.class_targets(shape) if self._task is Task.MASKED else given.next_token_targets(shape[1])
        return ids, wanted, given.padding(shape)

    def _follows_labels(self, decoder_ids: Array | None) -> bool:
        """Whether the decoder read the batch's labels, moved right by one."""
        labels = None if decoder_ids is None else self._given.class_targets(decoder_ids.shape)
        if labels is None or decoder_ids is None:
            return False
        return bool(((labels == ids_ahead(decoder_ids, 1)) | (labels == IGNORE_INDEX))[:, :-1].all())

    def _read_classifier(self, logits: Any, arguments: list[Any]) -> None:
        given = self._given
        is_this_batch = given.is_input_of(self._lookups, arguments)
        if logits.ndim < 3 and logits.numel() == len(logits):
            if is_this_batch and given.labels is not None and given.labels.size == len(logits):
                lesson = partial(ScoreLesson, to_host(logits).ravel(), given.labels.ravel())
                self._on_gradient(logits, lambda gradient: self.score_lessons.append(lesson(to_host(gradient).ravel())))
        elif logits.shape[-1] > 1 and logits.ndim <= 3:

            def line_up(shape: tuple[int, int]) -> tuple[None, Array | None, Array | None]:
                if not is_this_batch:
                    return None, None, None
                return None, given.class_targets(shape), given.padding(shape) if logits.ndim == 3 else None

            self._follow(logits, line_up)

    def _follow(
        self, logits: Any, line_up: Callable[[tuple[int, int]], tuple[Array | None, Array | None, Array | None]]
    ) -> HeadCall:
        rows, width, classes = by_position(logits).shape
        ids, wanted, padding = line_up((rows, width))
        labeled = np.full((rows, width), IGNORE_INDEX) if wanted is None else wanted
        targets = labeled
        if self._task is Task.CAUSAL and ids is not None:
            # A prompt shows as well as an answer whether the model can read.
            is_text = True if padding is None else ~padding & (ids_ahead(padding, 1) == 0)
            targets = np.where(is_text, ids_ahead(ids, 1), IGNORE_INDEX)
        sample = sample_logits(by_position(logits), targets, labeled != IGNORE_INDEX)
        call = HeadCall(classes, ids, wanted, padding, sample)

        def keep(gradient: Any) -> None:
            call.gradient = summarise_gradient(by_position(gradient), sample)

        if len(self.calls) < _MAX_CALLS:
            self.calls.append(call)
            self._on_gradient(logits, keep)
        return call

    def _read_models_loss(self, output: Any, kwargs: Mapping[str, Any]) -> None:
        loss, labels = output_named(output, "loss"), kwargs.get("labels")
        if _is_trained(loss) and loss.numel() == 1:
            weights = self.mean_loss_weights if kwargs.get("num_items_in_batch") is None else self.share_weights
            self._on_gradient(loss, lambda gradient: weights.append(float(gradient)))
        if isinstance(labels, torch.Tensor):
            self._read_fused_head(output, labels)

    def _read_fused_head(self, output: Any, labels: Any) -> None:
        log_probs, entropy, mask = (output_named(output, name) for name in ("log_probs", "entropy", "label_mask"))
        if log_probs is None or entropy is None or mask is None or labels[:, 1:].shape != mask.shape:
            return
        losses, entropies = -to_host(log_probs.detach()[mask]), to_host(entropy.detach()[mask])
        self.fused_scores.append(FusedScores(labels[:, 1:][mask].cpu().numpy(), losses, entropies))

    def _on_gradient(self, tensor: Any, read: Callable[[Any], object]) -> None:
        """The hook goes away with the tensor's graph."""
        tensor.register_hook(self.observer.safely(read, in_backward=True))


def _is_trained(tensor: Any) -> bool:
    """A sharded tensor is of a subclass, and is left alone."""
    return type(tensor) is torch.Tensor and tensor.requires_grad and tensor.numel() > 0


class GivenBatch:
    """A batch as the loader gave it. It holds copies, since the trainer's code may edit the batch in place."""

    def __init__(self, batch: Mapping[str, Any]) -> None:
        self.ids, self.labels, self.attention = (
            _host_copy(batch.get(name)) for name in ("input_ids", "labels", "attention_mask")
        )
        self._others = [value for name, value in batch.items() if name != "labels" and _is_float(value)]

    def is_input_of(self, lookups: Sequence[Array], arguments: Sequence[Any]) -> bool:
        """Whether a pass read these rows in this order. A loss may leave out their last tokens."""
        if self.ids is None:
            return any(argument is value for argument in arguments for value in self._others)
        rows = self.ids.reshape(-1, self.ids.shape[-1])
        return any(ids.ndim == 2 and np.array_equal(ids, rows[:, : ids.shape[1]]) for ids in lookups)

    def class_targets(self, shape: tuple[int, int]) -> Array | None:
        """For a head whose position is scored against the label at the same position."""
        labels = self.labels
        if labels is None or labels.dtype.kind != "i" or labels.size != shape[0] * shape[1] or len(labels) != shape[0]:
            return None
        return labels.reshape(shape)

    def next_token_targets(self, width: int) -> Array | None:
        """Labels copy the ids for a loss that shifts them, or were shifted in the data for one that does not."""
        ids, labels = self.ids, self.labels
        if ids is None or labels is None or labels.shape != ids.shape or labels.dtype.kind != "i":
            return None
        for offset in (0, 1):
            compared = (labels != IGNORE_INDEX) & (ids_ahead(ids, offset) != IGNORE_INDEX)
            if compared.any() and (labels == ids_ahead(ids, offset))[compared].mean() >= _NEARLY_ALL:
                return ids_ahead(labels, 1 - offset)[:, :width]
        return None

    def padding(self, shape: tuple[int, int]) -> Array | None:
        attention = self.attention
        if attention is None or attention.ndim != 2 or attention[:, : shape[1]].shape != shape:
            return None
        return np.asarray(attention[:, : shape[1]] == 0)


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _host_copy(value: Any) -> Array | None:
    # A 4D attention mask is large, and says nothing about padding that is read here.
    if not isinstance(value, torch.Tensor) or not 0 < value.ndim < 4:
        return None
    return np.array(value.detach().to("cpu", torch.float64 if _is_float(value) else torch.int64).numpy())
