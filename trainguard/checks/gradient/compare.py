"""Compare the trainer's gradient with that of each example alone, and find the one thing that makes them differ."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from trainguard.checks.gradient.facts import NEGLIGIBLE, Cause, Mismatch, PlainGradientFacts
from trainguard.checks.gradient.forward import TIMES_ROUNDING, PlainExample
from trainguard.checks.gradient.passes import Passes
from trainguard.checks.gradient.rows import Batch, Sample, size_of
from trainguard.checks.gradient.weights import TOKEN_TASKS, count_targets, has_own_loss, weight_facts
from trainguard.core.facts.base import Array, Facts, Origin, Task
from trainguard.hf.model.parts import base_model, text_stack
from trainguard.hf.random_state import RandomState
from trainguard.runtime.run import CannotLook

# A weight whose gradient is far below the others', as a key's bias is, holds mostly rounding.
_SMALLEST_SCALE = 0.1
_TOO_RANDOM = 0.5
_UNEVEN = 0.02
_NO_WEIGHT = 0.02
_CLEARLY_APART = 10


def fit(gradient: Array, parts: Sequence[Array]) -> tuple[float, Array]:
    """The share of the gradient that no weighted sum of the parts accounts for, and the best weights.

    Each weight of the model counts alike, as it does under Adam.
    """
    stacked = np.stack(parts)
    scale = np.sqrt(np.square(stacked).sum(axis=(0, 2)))
    if not scale.any() or not gradient.any():
        return float(scale.any() != gradient.any()), np.zeros(len(parts))
    scale = np.maximum(scale, _SMALLEST_SCALE * np.median(scale[scale > 0]))[:, None]
    wanted, basis = (gradient / scale).ravel(), (stacked / scale).reshape(len(parts), -1).T
    weights = np.linalg.lstsq(basis, wanted, rcond=1e-6)[0]
    return float(np.linalg.norm(wanted - basis @ weights) / np.linalg.norm(wanted)), weights


def gap_under_dropout(passes: Passes, sample: Sample) -> float:
    """How much checkpointing changes a gradient where both passes draw the same random numbers."""
    if not (passes.checkpoints and passes.has_noise and sample.is_short):
        return 0.0

    def gap() -> float:
        random_state, row = RandomState(), sample.examples[-1:]
        checkpointed = passes.of_trainer(row)
        random_state.restore()
        with passes.without_checkpointing():
            return fit(checkpointed, [passes.of_trainer(row)])[0]

    # A first pass may draw numbers that no later one does, as BigBird's does to build other attention layers.
    return gap() if gap() > NEGLIGIBLE else 0.0


class Comparison:
    """A step's gradient must be a weighted sum of those of its examples, and an example's must be the plain one."""

    def __init__(self, passes: Passes, sample: Sample, origin: Origin) -> None:
        self._passes, self._sample, self._origin, self._run = passes, sample, origin, passes.run
        self._is_short = sample.is_short
        self._step = passes.of_trainer(sample.micro_batches)
        self._alone = [self._of_row(example) for example in sample.examples]
        # A fused loss adds up its chunks, and any other may add a penalty, as AdaLoRA's does.
        self._has_penalty = passes.loss_weight.has_other_terms and not passes.is_loss_fused
        self._targets = [count_targets(example, self._run.task) for example in sample.examples]
        longest = int(np.argmax([targets or 0 for targets in self._targets]))
        self.plain = PlainExample(passes, sample.examples[longest], is_short=self._is_short)
        plain_gradient = self.plain.gradient()
        self._of_longest = self._alone[longest]
        self._gap_to_plain = None if plain_gradient is None else fit(self._of_longest, [plain_gradient])[0]

    def _of_row(self, row: Batch) -> Array:
        with self._passes.without_checkpointing(if_short=self._is_short):
            return self._passes.of_trainer([row])

    @cached_property
    def _rounding(self) -> float:
        """It is measured only once a difference needs it. It includes any randomness that is left."""
        with self._passes.rounding_otherwise():
            rounding = fit(self._passes.of_trainer(self._sample.micro_batches), [self._step])[0]
        if TIMES_ROUNDING * rounding > _TOO_RANDOM:
            raise CannotLook(f"rounding or randomness alone moves this run's gradient by {rounding:.0%}")
        return rounding

    def _counts(self, gap: float) -> bool:
        return gap > NEGLIGIBLE and gap > TIMES_ROUNDING * self._rounding

    @property
    def is_plain_loss(self) -> bool:
        """Whether the trainer's loss was measured to be the cross-entropy of the logits."""
        return self._gap_to_plain is not None and not self._counts(self._gap_to_plain)

    @property
    def _should_be_plain(self) -> bool:
        trainer: Any = self._run.trainer
        loss_type = getattr(trainer.args, "loss_type", None) or "nll"
        is_changed = trainer.label_smoother is not None or not str(loss_type).endswith("nll")
        is_changed |= self.plain.has_other_heads or self._has_penalty
        return self._gap_to_plain is not None and not is_changed and not self._run.setup.model.custom_loss

    def facts(self, gap_under_dropout: float) -> Iterator[Facts]:
        gap, weights = fit(self._step, self._alone)
        if self._should_be_plain and not self.is_plain_loss:
            mismatch: Mismatch | None = self._trace_loss(self._gap_to_plain or 0)
        elif self._counts(gap):
            mismatch = self._trace_batching(gap)
        else:
            mismatch = self._trace_lost_examples(weights)
            if mismatch is None and len(self._alone) > 1 and weights.any():
                yield self._weights(weights)
        if mismatch is None and self._counts(gap_under_dropout):
            mismatch = Mismatch(Cause.CHECKPOINTED_DROPOUT, gap_under_dropout, self._rounding)
        model = base_model(self._passes.model)
        yield PlainGradientFacts(
            task=self._run.task,
            origin=self._origin,
            model=self._run.setup.model.name,
            mismatch=mismatch,
            convolves_positions=self._run.task is not Task.CAUSAL and _convolves(text_stack(model)),
            is_own_loss=has_own_loss(self._run) and not self.is_plain_loss,
            uses_liger=bool(getattr(self._run.trainer.args, "use_liger_kernel", False)),
        )

    def _trace_loss(self, gap: float) -> Mismatch:
        shifts = {-1: Cause.NO_SHIFT, 1: Cause.SECOND_SHIFT}
        for offset, cause in shifts.items() if self._run.task in (Task.CAUSAL, Task.SEQ2SEQ) else ():
            shifted = self.plain.gradient(offset)
            # A target at the edge of the row may be lost to the shift, so the fit need not be exact.
            if shifted is not None and fit(self._of_longest, [shifted])[0] < gap / 2:
                return Mismatch(cause, gap, self._rounding)
        return Mismatch(Cause.FUSED_LOSS if self._passes.is_loss_fused else Cause.LOSS, gap, self._rounding)

    def _trace_lost_examples(self, weights: Array) -> Mismatch | None:
        """Whether the step's gradient has nothing of a micro-batch; or under a stock loss, of a row."""
        indices, alone = np.array(self._sample.micro_batch_of), np.stack(self._alone)
        targets = np.array([targets or 1 for targets in self._targets])
        groups = [(Cause.ACCUMULATION, indices == index) for index in set(indices)]
        if self._should_be_plain:
            groups += [(Cause.LOST_ROW, is_row) for is_row in np.eye(len(alone), dtype=bool)]
        for cause, is_in in groups:
            has_no_weight = (
                abs(weights[is_in].sum()) < _NO_WEIGHT * weights.sum() * targets[is_in].sum() / targets.sum()
            )
            if has_no_weight and alone[is_in].any():
                # Rows that are nearly alike can stand in for each other, so their single weights prove nothing.
                lost = fit(alone[is_in].sum(0), list(alone[~is_in]))[0]
                if self._counts(lost / _CLEARLY_APART):
                    return Mismatch(cause, lost, self._rounding)
        return None

    def _trace_batching(self, gap: float) -> Mismatch | None:
        """None if only the loss, which is of another kind, makes the rows of a batch depend on each other."""
        passes, sample = self._passes, self._sample
        if passes.checkpoints and self._is_short:
            with passes.without_checkpointing():
                changed = fit(self._step, [passes.of_trainer(sample.micro_batches)])[0]
            if self._counts(changed):
                return Mismatch(Cause.CHECKPOINTING, changed, self._rounding)
        if sample.is_packed:
            return Mismatch(Cause.PACKING, gap, self._rounding)
        for row, example, alone in zip(sample.padded, sample.examples, self._alone, strict=True):
            if size_of(row) != size_of(example) and self._counts(changed := fit(self._of_row(row), [alone])[0]):
                return Mismatch(
                    Cause.LEFT_PADDING if _is_padded_on_left(row) else Cause.PADDING, changed, self._rounding
                )
        if self._should_be_plain:
            return Mismatch(Cause.OTHER_ROWS, gap, self._rounding)
        if not np.any(self._alone):
            raise CannotLook("the loss compares the rows of a batch, and gives a row alone no gradient")
        return None

    def _weights(self, weights: Array) -> Facts:
        run, spread, total = self._run, None, float(weights.sum())
        if self._should_be_plain and run.task in TOKEN_TASKS and all(self._targets):
            targets = np.array(self._targets, float)
            # Alike rows leave their single weights in doubt, so those count only if even ones do not fit.
            gap = fit(self._step, [np.tensordot(targets, self._alone, 1)])[0]
            of_target = weights / targets
            is_uneven = gap > _UNEVEN and self._counts(gap) and of_target.min() > 0
            spread = float(of_target.max() / of_target.min()) if is_uneven else 1.0
        # Two micro-batches have stood in for all of the run's.
        for power in (1, -1) if len(self._sample.micro_batches) > 1 else ():
            if math.isclose(total, 2**power, rel_tol=0.1):
                total = run.trainer.args.gradient_accumulation_steps**power
                break
        return weight_facts(run, self._origin, total, spread, is_one_mean=False, has_other_terms=False)


def _is_padded_on_left(row: Batch) -> bool:
    mask = row.get("attention_mask")
    return isinstance(mask, torch.Tensor) and mask.ndim == 2 and not mask[:, 0].all()


def _convolves(model: Any) -> bool:
    return any(isinstance(module, torch.nn.Conv1d | torch.nn.Conv2d | torch.nn.AvgPool1d) for module in model.modules())
