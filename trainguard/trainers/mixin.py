"""The mixin that all guarded trainers share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from trainguard.audits.batch import audit_batch
from trainguard.core.facts.base import Facts, Origin
from trainguard.core.facts.training import StepFacts
from trainguard.core.registry import all_checks
from trainguard.findings import TrainGuardError
from trainguard.hf.model.parts import base_model
from trainguard.hf.trainer.loss import read_loss
from trainguard.runtime.callback import TrainGuard, put_guard_among
from trainguard.runtime.construction import Arguments
from trainguard.runtime.judge import Judge
from trainguard.runtime.watchers.steps import find_non_finite
from trainguard.scan.setup import tokenizer_of
from trainguard.trainers.constructor import GuardedConstructor

if TYPE_CHECKING:
    from transformers import Trainer as _Parent
else:
    _Parent = object


class GuardMixin(_Parent):  # type: ignore[misc]
    """Put it before any Trainer class: `class Mine(GuardMixin, SomeTrainer)`. It takes the parent's arguments.

    It checks the raw data before the parent prepares it, and checks the result of `compute_loss`.
    `guard` is the `TrainGuard` in `callbacks`, or else one that it adds.
    """

    guard: TrainGuard

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        classes = type(self).__mro__
        given = Arguments(classes[classes.index(GuardMixin) + 1 :], args, kwargs)
        self.guard = put_guard_among(given, TrainGuard)
        constructor = self._new_constructor(given)
        constructor.run(lambda: self._construct(constructor))

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        # Evaluation has no graph to check, and neither has a teacher model that a subclass passes in.
        if not torch.is_grad_enabled() or base_model(model) is not base_model(self.model):
            return super().compute_loss(model, inputs, *args, **kwargs)
        run = self.guard.run_of(self)
        judge = run.judge if run else Judge(self.guard.options)
        origin = Origin(detail=f"compute_loss at step {self.state.global_step + 1:,}" if run else "compute_loss")
        if run is None:
            self._require_targets(model, inputs)

        result = super().compute_loss(model, inputs, *args, **kwargs)
        loss = result[0] if isinstance(result, tuple) else result
        hits = judge.look(
            "reading-the-loss", lambda: self._read_result(loss, model, inputs, origin, reads_value=run is None)
        )
        judge.decide_alone(hits)
        return result

    def _require_targets(self, model: Any, inputs: Any) -> None:
        """For a call from outside train(), where the callback has not seen the batch."""
        if not isinstance(inputs, Mapping):
            return
        options = self.guard.options
        report = audit_batch(inputs, model, tokenizer_of(self), ignore=options.ignore)
        causes = (found for found in report.errors if "zero-loss-denominator" in all_checks()[found.code].explains)
        if fatal := list(filter(options.stops_at, causes)):
            error = TrainGuardError(fatal, report)
            raise error if options.excerpts else error.without_excerpts()

    def _read_result(self, loss: Any, model: Any, inputs: Any, origin: Origin, *, reads_value: bool) -> Iterable[Facts]:
        yield read_loss(loss, self.args.n_gpu, origin)
        # In a run the callback reads the value, together with the gradient norm and in the same transfer.
        if reads_value and isinstance(loss, torch.Tensor) and not loss.isfinite().all():
            value = float(loss.detach().mean())
            yield StepFacts(
                origin=origin,
                losses=(value,),
                had_targets=(True,),
                bad_loss_streak=1,
                find_non_finite=lambda: find_non_finite(model, [inputs]),
            )

    def _new_constructor(self, given: Arguments) -> GuardedConstructor:
        return GuardedConstructor(self, given, self.guard)

    def _construct(self, constructor: GuardedConstructor) -> None:
        """It is called once the raw data has passed."""
        super().__init__(*constructor.given.args, **constructor.given.kwargs)
