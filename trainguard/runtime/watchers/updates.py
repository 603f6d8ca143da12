"""The first steps, and a few more at growing intervals: whether the weights move, and alike on every replica."""

from __future__ import annotations

import math
from collections.abc import Iterable

from trainguard.adapters.trainer.parallelism import ranks_hold_replicas
from trainguard.adapters.trainer.rates import scaler_skipped_last_step
from trainguard.adapters.trainer.replicas import Checksums, ReplicaHistory
from trainguard.adapters.trainer.steps import read_numbers
from trainguard.adapters.trainer.updates import UpdateHistory
from trainguard.adapters.trainer.weight_sample import TrainableSet, WeightSample, sample_weights
from trainguard.facts.base import Facts, Origin, Unavailable
from trainguard.facts.updates import ReplicaFacts, UpdateFacts
from trainguard.runtime.run import Run
from trainguard.runtime.watchers.base import Phase, Watcher

# Four samples enclose three optimizer steps, which is the streak that the checks ask for. Two enclose one.
_SAMPLES_IN_DOUBT, _SAMPLES_WHEN_WELL = 4, 2
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 8, 512


def is_watched(step: int, *, in_doubt: bool = True) -> bool:
    """Steps 1 to 4, and two from each of 8, 16, 24, 32, 48, 64, 96 and so on, at most 512 apart.

    In doubt it is four from each of those, and every step up to 19.
    """
    power_of_two = 1 << (step.bit_length() - 1)
    interval = min(max(power_of_two // 2, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
    if step <= (2 * _SHORTEST_INTERVAL if in_doubt else _SAMPLES_IN_DOUBT):
        return True
    return step % interval < (_SAMPLES_IN_DOUBT if in_doubt else _SAMPLES_WHEN_WELL)


class Updates(Watcher):
    """A step is measured from just before it to just before the next.

    That also holds the update of an optimizer that steps inside the backward pass, or that writes copies back later.
    """

    phase = Phase.STEP
    why_missing = "no optimizer step was seen from both sides, on weights that can be read"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.gives = (UpdateFacts,) if run.judge.ranks.is_whole_run else (UpdateFacts, ReplicaFacts)
        self._replicas = ReplicaHistory(run.trainer, run.task)
        self._history: UpdateHistory | None = None
        # The previous step's sample and loss, if that step was watched and has something to show.
        self._previous: tuple[WeightSample, float] | None = None
        self._steps_seen = 0
        self._trainable = TrainableSet(run.trainer.model)

    def look(self) -> Iterable[Facts]:
        run, previous, self._previous = self.run, self._previous, None
        self._steps_seen += 1
        if not self._is_due():
            return []
        checksums = None
        try:
            sample = sample_weights(run.trainer, run.step, run.grad_norm)
            if run.judge.ranks.size > 1 and ranks_hold_replicas(run.trainer):
                checksums = self._replicas.checksums(sample)
        finally:
            # The other ranks wait here, whatever has crashed on this one.
            gathered = run.judge.ranks.gather(checksums)
        return [*self._updates(previous, sample), *self._agreement(gathered)]

    def _is_due(self) -> bool:
        """The doubt is looked into last, because that goes through every weight."""
        if not is_watched(self._steps_seen, in_doubt=True):
            return False
        return is_watched(self._steps_seen, in_doubt=False) or self._is_in_doubt()

    def _is_in_doubt(self) -> bool:
        """Several ranks compare their samples, so there no rank may choose by what it has seen itself."""
        run = self.run
        if run.judge.ranks.size > 1 or self._history is None or self._history.is_in_doubt:
            return True
        return not run.step_grad_norm or self._trainable.has_changed()

    def _updates(self, previous: tuple[WeightSample, float] | None, sample: WeightSample) -> list[Facts]:
        run = self.run
        if self._history is None:
            self._history = UpdateHistory(run.trainer, run.task, sample)
        losses, _ = read_numbers([batch.loss for batch in run.micro_batches])
        loss = sum(one or 0.0 for one in losses)
        has_targets = any(batch.has_targets is not False for batch in run.micro_batches)
        if has_targets and math.isfinite(loss) and sample.is_finite:
            self._previous = sample, loss
        if previous is None:
            return []
        before, loss_before = previous
        if (
            before.step + 1 != sample.step
            or run.judge.has_skipped(before.step)
            or scaler_skipped_last_step(run.trainer)
        ):
            return []
        self._history.add(before, sample, loss_before, Origin(detail=f"watched steps up to step {before.step:,}"))
        return [self._history.facts] if self._history.facts.steps_measured else []

    def _agreement(self, gathered: list[Checksums | None]) -> list[Facts]:
        ranks = self.run.judge.ranks
        if ranks.is_whole_run:
            return []
        read = [one for one in gathered if one is not None]
        if len(read) == len(gathered):
            return [self._replicas.compare(read, self.run.at_step("step {}, before the optimizer step"))]
        if ranks.is_apart:
            reason = ranks.why_apart
        elif read:
            reason = "the weights could not be read on every rank"
        else:
            reason = "the model is sharded, or kept in step by DeepSpeed"
        return [Unavailable(kinds=(ReplicaFacts,), reason=reason)]
