"""One call of train(): the wraps on the trainer, and what happens at each of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, cast

from trainguard.adapters import compat
from trainguard.adapters.dataset.collator_probe import crash_facts, rows_in_traceback
from trainguard.adapters.protocols import OnlineTrainer
from trainguard.adapters.trainer.checkpoint import LastGoodStep
from trainguard.adapters.trainer.loss import read_loss
from trainguard.adapters.trainer.objectives import Rollouts
from trainguard.adapters.trainer.parameters import read_gradients
from trainguard.adapters.trainer.steps import StepHistory
from trainguard.facts.base import Facts, Origin, Scope, Task, Unavailable
from trainguard.facts.batches import BatchFacts
from trainguard.facts.preference import RolloutFacts
from trainguard.facts.training import GradientFacts, LossFacts, RankCrashFacts, StepFacts, StreamFacts
from trainguard.findings import TrainGuardError
from trainguard.ledger.account import Hit
from trainguard.runtime.batches import Batches, has_targets
from trainguard.runtime.generation import watch_generation
from trainguard.runtime.judge import is_out_of_memory
from trainguard.runtime.preflight import Preflight
from trainguard.runtime.stop import StopRecord
from trainguard.runtime.wraps import Wraps


@dataclass(eq=False)
class MicroBatch:
    inputs: Any
    hits: list[Hit]
    has_targets: bool | None = None
    loss: Any = None


class Run:
    def __init__(self, preflight: Preflight, closes_on_crash: bool) -> None:
        """`closes_on_crash` is set where no wrap around train() will take the others off."""
        self.trainer, self.judge, self._preflight = preflight.trainer, preflight.judge, preflight
        self._closes_on_crash, self.task = closes_on_crash, preflight.setup.task
        self._wraps, self._batches, self._steps = Wraps(), Batches(preflight), StepHistory(self.trainer, self.task)
        self._last_good = LastGoodStep(self.trainer)
        self._rollouts: Rollouts | None = None
        self._first_step = self._saved_step = self.trainer.state.global_step
        self._epoch_began_at: tuple[int, int] | None = None
        # This optimizer step so far.
        self._micro_batches: list[MicroBatch] = []
        self.current: MicroBatch | None = None
        self._norm: Any = None
        self._last_loss: LossFacts | None = None
        self._replicas = self.trainer.args.n_gpu
        self._is_judged = False

    def attach(self) -> None:
        trainer, add = self.trainer, self._wraps.add
        self.judge.before_stop = self._before_stop
        self._mark()
        add(trainer, "get_batch_samples", self._get_batch_samples)
        add(trainer, "training_step", self._training_step)
        add(trainer, "prediction_step", self._prediction_step)
        add(trainer.accelerator, "backward", self._backward)
        add(trainer.accelerator, "clip_grad_norm_", self._clip_grad_norm)
        # For loops that never fire on_pre_optimizer_step.
        add(trainer.optimizer, "step", self._optimizer_step)
        watch_generation(trainer.model, self._wraps, lambda: self.judge, lambda: self._origin("generate() at "), True)
        if self.task is Task.ONLINE and add(trainer, "_calculate_rewards", self._calculate_rewards):
            self._rollouts = Rollouts(cast(OnlineTrainer, trainer), self._preflight.setup)

    def close(self) -> None:
        self._wraps.remove()
        self._micro_batches, self.current, self._last_loss = [], None, None
        self.judge.before_stop = lambda error, agreed: error

    @contextmanager
    def closing_on_crash(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self._closes_on_crash:
                self.close()
            raise

    @property
    def lacks_targets(self) -> bool:
        """Whether the micro-batch in progress has none, where neither random masking nor packing accounts for it."""
        by_design = self.task is Task.MASKED or self._preflight.setup.truncation.packing
        return self.current is not None and self.current.has_targets is False and not by_design

    def current_causes(self) -> list[Hit]:
        """Why the micro-batch in progress has no target, as errors."""
        return self.judge.ledger.culprits(ZeroDivisionError(), self.current.hits if self.current else [])

    # Events

    def judge_step(self) -> None:
        if self._is_judged:
            return
        self._is_judged = True
        self.judge.decide(self.judge.look("reading-the-step", self._read_step))

    def end_step(self) -> None:
        self._micro_batches, self._norm, self._last_loss, self._is_judged = [], None, None, False
        if not compat.fetches_whole_steps(self.trainer):
            self._mark()

    def _mark(self) -> None:
        with self.judge.safely("marking-the-step"):
            self._last_good.mark()

    def note_save(self) -> None:
        self._saved_step = self.trainer.state.global_step

    def begin_epoch(self) -> None:
        # A resume may skip every batch of its first epoch.
        is_resumed = self._first_step > 0 and self._epoch_began_at is None
        self._epoch_began_at = (-1, -1) if is_resumed else (self._batches.seen, self.trainer.state.global_step)

    def end_epoch(self) -> None:
        self.judge.decide(self.judge.look("reading-the-stream", self._read_stream))

    def end(self) -> None:
        self.judge.decide(self.judge.look("ending-the-run", self._read_ending))

    # Wraps

    def _get_batch_samples(
        self, original: Callable[..., Any], iterator: Iterator[Any], *args: Any, **kwargs: Any
    ) -> Any:
        self._mark()
        with self.closing_on_crash():
            return original(self._checked(iterator), *args, **kwargs)

    def _checked(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """The vote is in here because the original ends with a collective of its own."""
        while True:
            try:
                inputs = next(iterator)
            except StopIteration:
                self.judge.decide([])
                return
            except Exception as error:
                self._loader_crashed(error)
                raise
            self._check(inputs)
            yield inputs

    def _check(self, inputs: Any) -> MicroBatch:
        batch, sampled = MicroBatch(inputs, []), list[Hit]()
        self._micro_batches.append(batch)
        with self.judge.safely("reading-a-batch"):
            collated, facts = self._batches.read(inputs, self._step)
            batch.hits, batch.has_targets = self.judge.ledger.run(facts), has_targets(collated, facts)
            sampled = self.judge.ledger.run(self._shown(self._batches.add(collated)))
        self.judge.decide([*sampled, *batch.hits])
        return batch

    def _training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        inputs = kwargs["inputs"] if "inputs" in kwargs else args[1]
        with self.closing_on_crash():
            fetched = (one for one in self._micro_batches if one.inputs is inputs and one.loss is None)
            self.current = batch = next(fetched, None) or self._check(inputs)
            # compute_loss may take the labels out, and a stop must save them.
            batch.inputs = dict(inputs) if hasattr(inputs, "keys") else inputs
            try:
                batch.loss = original(*args, **kwargs)
            except TrainGuardError:
                raise
            except Exception as error:
                self.judge.explain(error, [*batch.hits, *self.judge.look("reading-the-loss", self._read_last_loss)])
                raise
            finally:
                self.current = self._last_loss = None
        return batch.loss

    def _backward(self, original: Callable[..., Any], loss: Any, *args: Any, **kwargs: Any) -> Any:
        # Its description and not the tensor, which would keep the graph alive.
        self._last_loss = read_loss(loss, self._replicas, self._origin())
        detached = loss.detach() if hasattr(loss, "detach") else loss
        if self.current is None:  # a loop that does not use training_step
            self._micro_batches.append(MicroBatch(None, [], loss=detached))
        # DeepSpeed takes the optimizer step inside the last backward pass.
        if getattr(self.trainer, "is_deepspeed_enabled", False) and self.trainer.accelerator.sync_gradients:
            (self.current or self._micro_batches[-1]).loss = detached
            self.judge_step()
        return original(loss, *args, **kwargs)

    def _clip_grad_norm(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._norm = original(*args, **kwargs)
        return self._norm

    def _optimizer_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.closing_on_crash():
            self.judge_step()
        return original(*args, **kwargs)

    def _prediction_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        inputs = kwargs["inputs"] if "inputs" in kwargs else args[1]
        with self.closing_on_crash():
            # A user's callback may evaluate on one rank alone, so there is no vote here.
            hits = self.judge.look(
                "reading-a-batch", lambda: self._batches.read(inputs, self._step - 1, is_eval=True)[1]
            )
            self.judge.decide_alone(hits, can_wait=False)
            return original(*args, **kwargs)

    def _calculate_rewards(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        rewards, rollouts = original(*args, **kwargs), self._rollouts
        if rollouts is not None and self.current is not None:
            hits = self.judge.look(
                "reading-rollouts", lambda: [rollouts.add(rewards, args[2], args[3], self._origin())]
            )
            self.judge.decide_alone(hits, can_wait=True)
        return rewards

    # Reading

    @property
    def _step(self) -> int:
        return int(self.trainer.state.global_step) + 1

    def _origin(self, prefix: str = "") -> Origin:
        return Origin(detail=f"{prefix}step {self._step:,}")

    def _shown(self, facts: list[Facts]) -> list[Facts]:
        self.judge.ledger.overview.read(facts)
        return facts

    def _read_step(self) -> Iterable[Facts]:
        done = [batch for batch in self._micro_batches if batch.loss is not None]
        norm = self._steps.measure_norm() if self._norm is None else self._norm
        origin = Origin(detail=f"step {self._step:,}, before the optimizer step")
        step = self._steps.read(
            [one.loss for one in done], [one.has_targets for one in done], norm, [one.inputs for one in done], origin
        )
        if step.losses:
            self.judge.ledger.overview.add_loss(self._step, sum(step.losses))
        if step.steps_seen > 1:
            return [step]
        reason = "the gradients are not kept on the parameters, or LayerDrop skips layers at random"
        return [
            step,
            read_gradients(self.trainer, self.task, origin) or Unavailable(kinds=(GradientFacts,), reason=reason),
        ]

    def _read_last_loss(self) -> Iterable[Facts]:
        return [] if self._last_loss is None else [self._last_loss]

    def _read_stream(self) -> Iterable[Facts]:
        state = self.trainer.state
        is_empty = self._epoch_began_at == (self._batches.seen, state.global_step)
        seen = self._batches.seen or state.global_step
        planned = state.max_steps if is_empty else 0
        return [
            StreamFacts(
                origin=Origin("train_dataset"), batches_seen=seen, steps_done=state.global_step, steps_planned=planned
            )
        ]

    def _read_ending(self) -> Iterable[Facts]:
        facts, origin = self._shown(self._batches.judge_sample(is_final=True)), Origin(detail="the whole run")
        missed: list[type[Facts]] = []
        if self._steps.last.steps_seen:
            facts.append(replace(self._steps.last, origin=origin, is_last=True))
        if not self._steps.last.losses:
            missed += [StepFacts, GradientFacts]
        if self._rollouts is not None and self._rollouts.facts.rounds:
            facts.append(replace(self._rollouts.facts, origin=origin, is_last=True))
        elif self.task is Task.ONLINE:
            missed.append(RolloutFacts)
        reason = "the training loop did not pass through the guard's attachment point"
        facts.append(Unavailable(task=self.task, kinds=tuple(missed), reason=reason))
        if not self._batches.seen:
            kinds = (*self._preflight.setup.data_kinds, BatchFacts)
            facts.append(
                Unavailable(
                    task=self.task,
                    origin=Origin(scope=Scope.UNSCANNED_BATCH),
                    kinds=kinds,
                    reason=f"no live batch was seen: {reason}",
                )
            )
        return facts

    # Stopping

    def loop_crashed(self, error: Exception) -> None:
        """Older loops fetch their batches outside any wrap."""
        if not compat.fetches_whole_steps(self.trainer):
            self.judge.explain(error, self._suspects_in_loader(error))

    def _suspects_in_loader(self, error: Exception) -> list[Hit]:
        train, rows = self._preflight.train, rows_in_traceback(error)

        def read() -> Iterable[Facts]:
            return crash_facts(self._preflight.setup, train, error, rows) if train and rows else self._read_stream()

        return self.judge.look("reading-a-crash", read)

    def _loader_crashed(self, error: Exception) -> None:
        judge, hits = self.judge, self._suspects_in_loader(error)
        # A dispatching loader has the other ranks waiting in its own broadcast, where no vote can reach them.
        if (
            judge.ranks.size == 1
            or type(self._preflight.loader).__name__ == "DataLoaderDispatcher"
            or is_out_of_memory(error)
        ):
            judge.explain(error, hits)
            return
        crash = RankCrashFacts(origin=self._origin(), error_type=type(error).__name__, error=str(error)[:500])
        judge.decide(judge.ledger.culprits(error, hits) or judge.look("reading-a-crash", lambda: [crash]), cause=error)

    def _before_stop(self, error: TrainGuardError, agreed: bool) -> TrainGuardError:
        judge = self.judge
        judge.ledger.overview.stopped_at = self._step
        error = TrainGuardError(error.findings, judge.report)
        with judge.safely("restoring-the-last-good-step"):
            self._last_good.restore()
        if judge.options.save_on_stop:
            batches = (
                [one.inputs for one in self._micro_batches if hasattr(one.inputs, "keys")]
                if judge.options.excerpts
                else []
            )
            with judge.safely("saving-the-stop"):
                error = StopRecord(self.trainer, judge.ranks, agreed).write(
                    error, batches, self._offender(len(batches)), self._saved_step
                )
        return error

    def _offender(self, batches: int) -> int:
        """The micro-batch in progress, or the first with a bad loss, or else the latest."""
        if self.current is not None and self.current in self._micro_batches[:batches]:
            return self._micro_batches.index(self.current)
        losses = self._steps.last.losses[:batches] if self._is_judged else ()
        return next((index for index, loss in enumerate(losses) if not math.isfinite(loss)), -1)
