"""The weights of step 1 on every run; and in a rehearsal, the trainer's passes against the plain ones."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from trainguard.checks.gradient.compare import Comparison, gap_under_dropout
from trainguard.checks.gradient.facts import (
    GenerationForwardFacts,
    LookaheadFacts,
    PlainGradientFacts,
    ScoredPolicyFacts,
    StepWeightFacts,
)
from trainguard.checks.gradient.passes import rehearsing
from trainguard.checks.gradient.policy import compare_policies
from trainguard.checks.gradient.rows import Sample, read_rows, read_sample
from trainguard.checks.gradient.weights import LossWeight, Share, count_targets, has_own_loss, weight_facts
from trainguard.core.facts.base import IGNORE_INDEX, Facts, Task, Unavailable
from trainguard.hf.frameworks import framework_of, is_library_code, unsloth
from trainguard.hf.model.hooks import is_compiled
from trainguard.hf.trainer.engines import ranks_share_batches
from trainguard.hf.trainer.own_code import own_rollouts
from trainguard.runtime.run import REHEARSAL, CannotLook, MicroBatch, Run
from trainguard.runtime.snapshot import reads_from_an_iterator
from trainguard.runtime.watcher import Phase, Watcher
from trainguard.runtime.wraps import Call, Wraps

_MEANS_OVER_ROWS = (Task.KTO, Task.PAIRS, Task.REWARD)
# They divide by a constant, and so their weights are not meant to add up to 1.
_UNNORMALIZED_LOSSES = ("dr_grpo",)


class StepWeights(Watcher):
    phase = Phase.STEP
    gives = (StepWeightFacts,)
    why_missing = "the loss is fused or compiled, or is not a mean or a sum over the targets"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._weights: list[LossWeight] = []

    def applies(self) -> bool:
        run = self.run
        is_normalized = getattr(run.trainer.args, "loss_type", None) not in _UNNORMALIZED_LOSSES
        has_known_unit = run.task.is_supervised or run.task in (*_MEANS_OVER_ROWS, Task.ONLINE)
        return has_known_unit and is_normalized and hasattr(run.trainer, "compute_loss")

    def watch_pass(self, batch: MicroBatch, hooks: ExitStack) -> None:
        weight, wraps = LossWeight(), Wraps()
        self._weights.append(weight)
        hooks.callback(wraps.remove)
        wraps.add(self.run.trainer, "compute_loss", partial(self._compute_loss, weight))
        wraps.add(self.run.trainer.accelerator, "backward", partial(self._backward, weight))

    def _compute_loss(self, weight: LossWeight, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """An online trainer's tokens first appear here."""
        with self.run.judge.safely("reading-the-loss"):
            if isinstance(inputs := Call(original, args, kwargs).argument(1, "inputs"), Mapping):
                weight.targets = count_targets(inputs, self.run.task)
        return original(*args, **kwargs)

    def _backward(self, weight: LossWeight, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.run.judge.safely("reading-the-loss"):
            weight.follow(Call(original, args, kwargs).argument(0, "loss"))
        return original(*args, **kwargs)

    def look(self) -> Iterable[Facts]:
        run, self.is_done = self.run, True
        own: list[Share | None] = []
        try:
            loss_scale = float(run.engine.loss_scale() or 1)
            own = [weight.read(loss_scale) for weight in self._weights]
        finally:
            # The other ranks wait here, whatever has crashed on this one.
            ranks, self._weights = run.judge.ranks.gather(own), []
        if run.trainer.args.n_gpu > 1 or len(ranks) != run.trainer.args.world_size or ranks_share_batches(run.trainer):
            raise CannotLook("the step's loss is spread over several devices in a way that the guard does not follow")
        shares = [share for rank in ranks for share in rank if share is not None]
        has_other_terms = any(share.has_other_terms for share in shares)
        is_own_loss = has_own_loss(run)
        if not all(rank and all(rank) for rank in ranks):
            return
        if is_own_loss and has_other_terms:  # the first may be the loss of one row among several
            raise CannotLook("the loss is your own, and has several terms")
        of_targets = [share.of_target for share in shares if share.of_target]
        accumulates = len(shares) > len(ranks)
        spread = max(of_targets) / min(of_targets) if accumulates and len(of_targets) > 1 else None
        total = sum(share.total for share in shares) / len(ranks)
        is_one_mean = run.task.is_supervised and not is_own_loss and not has_other_terms
        yield weight_facts(run, run.at_step(), total, spread, is_one_mean=is_one_mean, has_other_terms=has_other_terms)


@contextmanager
def _crash_as_a_gap() -> Iterator[None]:
    """Code that cannot take a row alone is not at fault. If it cannot take a batch, step 1 will show that."""
    try:
        yield
    except CannotLook:
        raise
    except Exception as error:
        raise CannotLook(f"a rehearsed pass raised {type(error).__name__}") from error


def _require_plain_passes(run: Run) -> None:
    trainer = run.trainer
    if is_compiled(trainer.model):
        raise CannotLook("the model is compiled, and other shapes would compile it anew")
    if unsloth.PROFILE in (framework_of(type(trainer)), framework_of(trainer.model.forward)):  # type: ignore[attr-defined]
        raise CannotLook("Unsloth has replaced the model's passes")
    if reads_from_an_iterator(trainer):
        raise CannotLook("the trainer or the model holds an iterator or an open file, which a rehearsal could use up")
    if getattr(trainer.args, "use_vllm", False):
        raise CannotLook("vLLM samples the completions")
    is_known = run.task.is_supervised or run.task in _MEANS_OVER_ROWS
    is_own = has_own_loss(run) or not is_library_code(type(trainer))
    if trainer.args.world_size > 1 and (is_own or not is_known):
        raise CannotLook("this loss may wait for the other ranks; rehearse it in one process")


class PlainGradient(Watcher):
    phase = Phase.REHEARSAL

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._has_decoder = run.task.predicts_next_token or run.task is Task.SEQ2SEQ
        self.gives = (
            (PlainGradientFacts, LookaheadFacts, GenerationForwardFacts) if self._has_decoder else (PlainGradientFacts,)
        )

    def applies(self) -> bool:
        return self.run.task is not Task.ONLINE

    def look(self) -> Iterable[Facts]:
        run = self.run
        _require_plain_passes(run)
        if run.task is Task.DISTILLATION:
            raise CannotLook("a step of distillation may sample its own rows")
        sample = read_sample(run)
        self._require_valid_indices(sample)
        with rehearsing(run) as passes, _crash_as_a_gap():
            under_dropout = gap_under_dropout(passes, sample)
            with passes.without_noise():
                comparison = Comparison(passes, sample, REHEARSAL)
                found = self._attempt(PlainGradientFacts, partial(comparison.facts, under_dropout))
                return [*found, *self._of_decoder(comparison)] if self._has_decoder else found

    def _of_decoder(self, comparison: Comparison) -> list[Facts]:
        plain = comparison.plain
        return [
            *self._attempt(
                LookaheadFacts, lambda: [plain.lookahead(REHEARSAL, is_plain_loss=comparison.is_plain_loss)]
            ),
            *self._attempt(GenerationForwardFacts, lambda: [plain.against_generation(REHEARSAL)]),
        ]

    def _attempt(self, kind: type[Facts], read: Callable[[], Iterable[Facts]]) -> list[Facts]:
        try:
            with _crash_as_a_gap():
                return list(read())
        except CannotLook as reason:
            return [Unavailable(task=self.run.task, kinds=(kind,), reason=str(reason))]

    def _require_valid_indices(self, sample: Sample) -> None:
        """On a GPU a bad index ends the process, before the check of its batch could name it."""
        setup = self.run.setup
        model, classes = setup.model, setup.model.output_size or setup.model.num_labels
        for batch in sample.micro_batches:
            extents = setup.read_batch(batch).extents
            ids, labels = extents.get("input_ids"), extents.get("labels")
            has_bad_ids = ids and model.input_size and not model.placeholder_ids and ids.high >= model.input_size
            is_too_long = ids and model.position_limit and not sample.is_packed and ids.length > model.position_limit
            has_bad_labels = labels and classes and (labels.high >= max(classes, 2) or IGNORE_INDEX != labels.low < 0)
            if has_bad_ids or is_too_long or (has_bad_labels and self.run.task.is_supervised):
                raise CannotLook("a rehearsed row has an id, a label or a length that the model may not take")


class SampledPolicy(Watcher):
    phase = Phase.REHEARSAL
    gives = (ScoredPolicyFacts,)

    def applies(self) -> bool:
        return self.run.task is Task.ONLINE

    def look(self) -> Iterable[Facts]:
        run, trainer = self.run, self.run.trainer
        _require_plain_passes(run)
        if reason := own_rollouts(trainer):  # type: ignore[arg-type]
            raise CannotLook(reason)
        if any(
            getattr(trainer.args, name, False)
            for name in ("use_transformers_paged", "use_transformers_continuous_batching")
        ):
            raise CannotLook("the trainer does not sample through the model's generate()")
        rows = read_rows(run)
        with rehearsing(run) as passes, passes.without_noise(), _crash_as_a_gap():
            return [compare_policies(passes, rows, REHEARSAL)]
