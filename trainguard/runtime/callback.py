"""The TrainGuard callback."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any, Literal

from transformers import TrainerCallback

from trainguard.adapters import compat
from trainguard.adapters.protocols import Trainer
from trainguard.checks.support.registry import known_codes
from trainguard.facts.base import Unavailable
from trainguard.facts.training import GradientFacts, StepFacts
from trainguard.findings import Report, TrainGuardError
from trainguard.ledger.account import Hit
from trainguard.render import text
from trainguard.runtime.judge import Judge, Options
from trainguard.runtime.preflight import Preflight
from trainguard.runtime.ranks import Ranks
from trainguard.runtime.run import Run
from trainguard.runtime.wraps import Wrap


class TrainGuard(TrainerCallback):  # type: ignore[misc]
    """Checks a trainer's data and settings before step 1, then each micro-batch, loss and gradient norm.

    Args:
        fail_on: The severity that raises `TrainGuardError`: "error", "warning", or "never" to only print.
        ignore: Codes of checks whose findings are intended.
        quiet: Whether to leave out the summary and the progress bar. Warnings are still printed.
        excerpts: Whether findings may quote the data. If False, a stop does not save its batch either.
        save_on_stop: Whether a stop in mid-run writes its report, its batch and the last good checkpoint.
        scan_seconds: The time allowed for a dataset that must be read through Python code. Past it, a sample is read.
    """

    def __init__(
        self,
        *,
        fail_on: Literal["error", "warning", "never"] = "error",
        ignore: Iterable[str] = (),
        quiet: bool = False,
        excerpts: bool = True,
        save_on_stop: bool = True,
        scan_seconds: float = 30.0,
    ) -> None:
        if fail_on not in ("error", "warning", "never"):
            raise ValueError(f'fail_on is "error", "warning" or "never", not {fail_on!r}')
        if not scan_seconds > 0:
            raise ValueError(f"scan_seconds must be above 0, not {scan_seconds!r}")
        self.options = Options(fail_on, known_codes(ignore), quiet, excerpts, save_on_stop, scan_seconds)
        self._judge: Judge | None = None
        self._run: Run | None = None
        self._is_inside_train = self._has_begun = False

    @property
    def report(self) -> Report:
        """The report of the current run, or of the latest one."""
        return Report() if self._judge is None else self._judge.report

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the options and none of the run."""
        return {**vars(self), "_judge": None, "_run": None, "_is_inside_train": False}

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Nothing is judged yet: users still replace the dataset or the collator after this.
        if (trainer := self._find_trainer()) is not None:
            self.wrap_train(trainer)

    def wrap_train(self, trainer: Trainer) -> None:
        """Stay around `trainer.train`, to explain crashes that precede the first event and to clean up after any."""
        Wrap(trainer, "train", lambda train, /, *args, **kwargs: self._train(trainer, train, *args, **kwargs))

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._close()
        self._has_begun, trainer = True, self._find_trainer()
        judge = self.new_judge(args)
        with judge.safely("joining-the-ranks"):
            judge.ranks = Ranks.join(args)
        preflight = Preflight(
            trainer or _stand_in(args, state, kwargs),
            judge,
            kwargs.get("train_dataloader"),
            is_live=trainer is not None,
        )
        judge.ledger.record(hits_from_construction(trainer))
        judge.decide(preflight.run())
        if trainer is None:
            reason = "the trainer was not found, so nothing is checked after step 1 begins"
            judge.ledger.run([Unavailable(task=preflight.setup.task, kinds=(StepFacts, GradientFacts), reason=reason)])
        else:
            with judge.safely("attaching"):
                self._run = Run(preflight, closes_on_crash=not self._is_inside_train)
                self._run.attach()
        if not self.options.quiet:
            judge.say(text.brief_lines(judge.report))

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._event(Run.begin_epoch)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._event(Run.judge_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._event(Run.end_step)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._event(Run.note_save)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._event(Run.end_epoch)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._event(Run.end)
        self._close()
        if (judge := self._judge) is not None:
            report = judge.report
            judge.say_findings(report.findings)
            crashes = dict.fromkeys(entry.reason for entry in report.skipped if entry.crashed)
            judge.say(
                [[(f"trainguard: some checks were skipped: {text.printable(reason)}", "note")] for reason in crashes]
            )
            if not self.options.quiet:
                judge.say(
                    [
                        [
                            ("trainguard: ", "headline"),
                            (f"after step {state.global_step:,}: {text.verdict(report)}", "plain"),
                        ]
                    ]
                )

    def new_judge(self, args: Any) -> Judge:
        """Start a new report."""
        self._judge = Judge(self.options, prints=getattr(args, "process_index", 0) == 0)
        return self._judge

    def run_of(self, trainer: Trainer) -> Run | None:
        return self._run if self._run is not None and self._run.trainer is trainer else None

    def _event(self, handle: Callable[[Run], None]) -> None:
        if self._run is not None:
            with self._run.closing_on_crash():
                handle(self._run)

    def _train(self, trainer: Trainer, train: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside_train or not self._is_on(trainer):
            return train(*args, **kwargs)
        self._is_inside_train, self._has_begun = True, False
        try:
            return train(*args, **kwargs)
        except TrainGuardError:
            raise
        except Exception as error:
            if not self._has_begun:
                judge = self.new_judge(trainer.args)
                hits = [*hits_from_construction(trainer), *Preflight(trainer, judge).run()]
                judge.ledger.record(hits)
                judge.explain(error, [hit for hit in hits if hit.finding.severity.weight])
            elif self._run is not None and self._judge is not None:
                self._run.loop_crashed(error)
                self._judge.say_findings(self.report.findings)
            raise
        finally:
            self._is_inside_train = False
            self._close()

    def _close(self) -> None:
        if self._run is not None:
            self._run.close()
        self._run = None

    def _is_on(self, trainer: object) -> bool:
        callbacks = getattr(vars(trainer).get("callback_handler"), "callbacks", ())
        return any(callback is self for callback in callbacks)

    def _find_trainer(self) -> Any | None:
        """Callbacks are not given their trainer, but it is the one that calls them."""
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            if frame.f_code.co_argcount:
                caller = frame.f_locals.get(frame.f_code.co_varnames[0])
                if hasattr(caller, "__dict__") and self._is_on(caller):
                    return caller
        return None


def guard_of(trainer: Trainer) -> TrainGuard | None:
    return next((one for one in trainer.callback_handler.callbacks if isinstance(one, TrainGuard)), None)


def hits_from_construction(trainer: Trainer | None) -> list[Hit]:
    """What a guarded trainer found in the raw data, as long as it still holds the dataset made from that."""
    dataset, hits = getattr(trainer, "_trainguard_construction", (None, []))
    return hits if dataset is getattr(trainer, "train_dataset", None) else []


def _stand_in(args: Any, state: Any, given: dict[str, Any]) -> Any:
    """What the event itself tells, in the shape of a trainer."""
    loader = given.get("train_dataloader")
    return SimpleNamespace(
        args=args,
        state=state,
        accelerator=None,
        model=given.get("model"),
        optimizer=given.get("optimizer"),
        lr_scheduler=given.get("lr_scheduler"),
        processing_class=compat.processing_class_among(given.get),
        train_dataset=getattr(loader, "dataset", None),
        data_collator=getattr(loader, "collate_fn", None),
    )
