"""Each micro-batch before its forward pass; and the first rows together, where no scan could read them."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from trainguard.core.crashes import WRONG_INPUT_SIZE
from trainguard.core.facts.base import CONCLUSIVE_ROWS, IGNORE_INDEX, Facts, Origin, Scope, Task, Unavailable
from trainguard.core.facts.batches import BatchFacts
from trainguard.core.facts.media import PlaceholderFacts
from trainguard.core.facts.preference import KtoClassFacts
from trainguard.core.facts.rows import RowFacts
from trainguard.core.hits import Hit
from trainguard.core.registry import all_checks
from trainguard.hf.model.hooks import watching_lookups
from trainguard.hf.model.media_plan import configured_shape
from trainguard.hf.model.parts import base_model
from trainguard.runtime.batch_rows import numbers_in_order
from trainguard.runtime.lookups import LookupJudge, suspects_among
from trainguard.runtime.replay import is_cured_by_shape
from trainguard.runtime.run import MicroBatch, Run
from trainguard.runtime.watcher import Order, Phase, Watcher
from trainguard.runtime.wraps import Call, Wraps
from trainguard.scan.collator_rule import describe
from trainguard.scan.rows.plain_batch import PassedBatches, PlainBatch
from trainguard.scan.rows.row_facts import Provenance, facts_of_batch, structure_facts
from trainguard.scan.rows.sample import Sample
from trainguard.scan.splits import TRAIN, eval_setup

# A collator builds every batch in the same way, so the structure of the first few is enough.
_STRUCTURES_READ = 8
_SAMPLE_TOKENS = 2_000_000


class TrainingBatches(Watcher):
    """Runs the checks on each batch that the earlier ones do not vouch for."""

    phase = Phase.BATCH
    in_own_loop = True
    order = Order.INPUTS
    scope = Scope.UNSCANNED_BATCH
    why_missing = "the batches hold no token ids or targets in a layout that the guard knows"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.gives = (*run.setup.data_kinds, BatchFacts)
        collator = run.train_split.collator if run.train_split else None
        self._provenance = Provenance(describe(collator, None, None, run.setup.live_tokenizer))
        self._passed = PassedBatches(run.setup)
        self._has_own_checks = any(check.batches and not check.is_built_in for check in all_checks().values())
        # The batch that is being checked, and whether those that passed were known to have targets.
        self._checking: MicroBatch | None = None
        self._has_targets: bool | None = None

    def applies(self) -> bool:
        return self.run.task is not Task.ONLINE

    def look(self) -> Iterable[Facts]:
        run, batch = self.run, self.run.arriving
        assert batch is not None
        if self._passed.setup is not run.setup:  # the first step has shown more about the model
            self._passed = PassedBatches(run.setup)
        plain = None if self._has_own_checks else self._passed.read(batch.readable)
        if plain is None:
            batch.collated = run.setup.read_batch(batch.readable, with_signals=run.samples_signals_of(batch.ordinal))
        else:
            batch.collated = plain
            if batch.ordinal > _STRUCTURES_READ and self._passed.vouch_for(plain):
                batch.has_targets = self._has_targets
                return ()
        self._checking = batch
        return self._facts(batch)

    def examine(self, read: Callable[[], Iterable[Facts]]) -> list[Hit]:
        hits = super().examine(read)
        batch, self._checking = self._checking, None
        if batch and not hits and isinstance(batch.collated, PlainBatch) and self._passed.add(batch.collated):
            self._has_targets = batch.has_targets
        return hits

    def _facts(self, batch: MicroBatch) -> list[Facts]:
        run, collated = self.run, batch.collated
        origin, numbers = Origin(TRAIN, f"a batch of step {batch.step:,}", _scope(run)), numbers_in_order(run, batch)
        if numbers is None:
            origin = replace(origin, name_row=_row_of_batch)
        facts = facts_of_batch(run.setup, collated, origin, numbers, self._provenance)
        batch.has_targets = _has_targets(batch, facts)
        if collated.keys and batch.ordinal <= _STRUCTURES_READ:
            name = self._provenance.collator.name
            facts.append(structure_facts(run.setup, collated, origin, name, run.removed_columns))
        return facts

    def suspects(self, batch: MicroBatch, crash: Exception) -> Iterable[Facts]:
        """Some needs show only in a crash: the sizes and the image tokens that a model takes."""
        plan, origin = self.run.setup.model.media, Origin(TRAIN, f"a batch of step {self.run.step:,}", _scope(self.run))
        numbers = numbers_in_order(self.run, batch)
        if numbers is None:
            origin, numbers = replace(origin, name_row=_row_of_batch), np.arange(batch.collated.media.rows)
        facts = batch.collated.media.facts(plan, self.run.task, origin, numbers)
        yield from (replace(item, is_refused=True) for item in facts if isinstance(item, PlaceholderFacts))
        if shape := self._working_shape(batch, crash):
            yield replace(structure_facts(self.run.setup, batch.collated, origin), working_shape=shape)

    def _working_shape(self, batch: MicroBatch, crash: Exception) -> tuple[int, ...]:
        trainer, signal = self.run.trainer, self.run.setup.model.media.signal
        if signal not in batch.collated.shapes or not any(known.matches(crash) for known in WRONG_INPUT_SIZE):
            return ()
        given = batch.collated.shapes[signal][1:]
        shape = configured_shape(base_model(trainer.model), signal, given)
        return shape if shape != given and is_cured_by_shape(trainer, batch.inputs, signal, shape, crash) else ()


class EvalBatches(Watcher):
    phase = Phase.EVALUATION
    in_lone_evaluation = True
    scope = Scope.UNSCANNED_BATCH
    is_occasional = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.gives = run.setup.data_kinds
        self._setup = eval_setup(run.trainer, run.setup)

    def attach(self, wraps: Wraps) -> None:
        wraps.add(self.run.trainer, self.run.methods.prediction_step, self._prediction_step)

    def _prediction_step(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        run, inputs = self.run, Call(original, args, kwargs).argument(1, "inputs")
        detail = f"a batch after step {run.step - 1:,}"
        origin = Origin("eval_dataset", detail, _scope(run), is_eval=True, name_row=_row_of_batch)
        hits = self.examine(lambda: self._read(inputs, origin))
        # A user's callback may evaluate on one rank alone, so there is no vote here.
        run.judge.decide_alone(hits)
        if not (suspects := suspects_among(hits)) or not run.can_hook:
            return original(*args, **kwargs)
        with watching_lookups(run.trainer.model, LookupJudge(run.judge, self.examine, origin, suspects)):
            return original(*args, **kwargs)

    def _read(self, inputs: Any, origin: Origin) -> list[Facts]:
        return facts_of_batch(self._setup, self._setup.read_batch(inputs, with_signals=False), origin)


def _scope(run: Run) -> Scope:
    return Scope.UNSCANNED_BATCH if run.unscanned_because else Scope.SCANNED_BATCH


def _row_of_batch(number: int) -> str:
    return f"batch row {number}"


def _has_targets(batch: MicroBatch, facts: list[Facts]) -> bool | None:
    targets = batch.collated.targets
    if facts and facts[0].task is Task.CLASSES and targets is not None and targets.kind == "int":
        return bool((targets.values != IGNORE_INDEX).any())
    rows = next((item for item in facts if isinstance(item, RowFacts) and item.has_labels), None)
    if rows is not None:
        return bool(rows.counts.supervised.any())
    # Under any objective, labels that are all ignored are no target.
    labels = batch.collated.extents.get("labels")
    return False if labels is not None and labels.low == labels.high == IGNORE_INDEX else None


class FirstRows(Watcher):
    """The sample is judged each time that it has doubled in size, and once more when it is full or the run ends."""

    phase = Phase.STEP
    in_own_loop = True
    # The scan has listed these checks as skipped already, with its own reason.
    is_occasional = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.gives = run.setup.data_kinds
        self._sample = Sample()
        self._rows_judged = self._last_step = 0

    def applies(self) -> bool:
        return bool(self.run.unscanned_because)

    def look(self) -> Iterable[Facts]:
        sample, self._last_step = self._sample, self.run.step
        for batch in self.run.micro_batches:
            sample.add(batch.collated)
        is_full = sample.rows >= CONCLUSIVE_ROWS or sample.tokens >= _SAMPLE_TOKENS
        return self._read(sample, is_final=is_full) if is_full or sample.rows >= 2 * self._rows_judged else []

    def finish(self) -> Iterable[Facts]:
        return [] if self.is_done else self._read(self._sample, is_final=True)

    def examine(self, read: Callable[[], Iterable[Facts]]) -> list[Hit]:
        # Each rank has its own first rows, and those of another may well have targets.
        return [replace(hit, needs_every_rank=True) for hit in super().examine(read)]

    def _read(self, sample: Sample, *, is_final: bool) -> list[Facts]:
        run, self._rows_judged = self.run, sample.rows
        if is_final:
            self.is_done, self._sample = True, Sample()
        if not sample.rows:
            return []
        first_rows = f"the first {sample.rows:,} rows loaded"
        detail = f"a sample: {first_rows}, up to step {self._last_step:,}"
        # The rows after a resume say nothing of those that the run has trained on before.
        origin = Origin(TRAIN, detail, Scope.SAMPLE, is_conclusive=is_final and not run.first_step)
        collator = describe(run.train_split and run.train_split.collator, None, None, run.setup.live_tokenizer)
        facts = facts_of_batch(run.setup, sample.joined(), origin, provenance=Provenance(collator))
        facts = [replace(item, is_final=is_final) if isinstance(item, KtoClassFacts) else item for item in facts]
        reason = f"{run.unscanned_because}; {first_rows} were checked"
        return [
            *facts,
            Unavailable(task=run.task, origin=origin, kinds=self.gives, reason=reason, batches_are_checked=True),
        ]
