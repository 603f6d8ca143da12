"""The `with` block around a training loop of the user's own."""

import inspect
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

import torch

from trainguard.core.facts.batches import BatchFacts
from trainguard.core.hits import Hit
from trainguard.core.registry import all_checks
from trainguard.core.settings import load_options
from trainguard.core.settings.file import import_checks
from trainguard.findings import Report, TrainGuardError
from trainguard.hf.frameworks import kind_of
from trainguard.hf.protocols import Trainer
from trainguard.hf.trainer.own_loop import OwnLoop, optimizers_among
from trainguard.report import text
from trainguard.runtime.callback import TrainGuard
from trainguard.runtime.judge import Judge
from trainguard.runtime.own_loop.events import Events
from trainguard.runtime.own_loop.meetings import join_ranks
from trainguard.runtime.publisher import Publisher
from trainguard.runtime.run import Run
from trainguard.runtime.watch import set_up
from trainguard.startup._trainguard_process import flags_of_launch


class LoopGuard:
    """The value of `with guard_loop(...) as guard`. It holds neither the model nor the data."""

    def __init__(self, judge: Judge) -> None:
        self._judge = judge

    @property
    def report(self) -> Report:
        """The report so far, and after the block the whole of it."""
        return self._judge.report


@contextmanager
def guard_loop(
    model: Any,
    optimizer: Any,
    loader: Any = None,
    *,
    tokenizer: Any = None,
    output_dir: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Iterator[LoopGuard]:
    """Guard the training loop inside the `with` block, as `TrainGuard` guards a trainer.

    It raises `TrainGuardError` on entering the block, before a forward pass or before an optimizer step.

    Args:
        model: The module that the loop calls, with its DDP or torch.compile wrapper. It may be a list of modules.
        optimizer: One, or a list. None is for a framework that builds its optimizer inside the block.
        loader: The training data. Its dataset is scanned first. The loader itself is never iterated.
        tokenizer: Or a processor. The checks of stop tokens and of chat turns need it.
        output_dir: Where the report, the fingerprint of the weights and the evidence of a stop are written.
        options: The arguments of `TrainGuard`. One that is left out comes from the settings file.
    """
    inspect.signature(TrainGuard).bind(**options)
    model = torch.nn.ModuleList(model) if isinstance(model, list | tuple) else model
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"guard_loop needs a torch model as its first argument, not {type(model).__name__}")
    folder = None if output_dir is None else os.fspath(output_dir)
    loop = OwnLoop(model, optimizers_among(optimizer), loader, tokenizer, folder)
    judge = Judge(load_options(**options).overridden_by(flags_of_launch()))
    run = Run(cast(Trainer, loop), judge, loader, is_live=True)
    held = _begin(run, loop)
    try:
        events = Events(run, loop, held)
        try:
            with ExitStack() as hooks:
                events.attach(hooks)
                yield LoopGuard(judge)
        except Exception as error:
            if not isinstance(error, TrainGuardError):
                events.explain(error)
                judge.repeat_findings()
            raise
        events.end()
    except BaseException as error:
        judge.publish(partial(Publisher.leave, error=error))
        raise
    finally:
        judge.before_stop = None
    judge.publish(Publisher.finish)
    judge.repeat_findings()
    judge.say(text.crash_lines(judge.report))
    if not judge.options.quiet:
        judge.say([text.closing_line(judge.report, loop.state.global_step)])


def _begin(run: Run, loop: OwnLoop) -> list[Hit]:
    """All that can be known before the block runs. Returns the hits that hold only if it leaves its batches alone."""
    judge = run.judge
    judge.ledger.lacks_checks = kind_of(loop).lacks_checks
    with judge.safely("loading-your-checks"):
        import_checks(judge.options)
    loop.count_ranks()
    join_ranks(judge, loop)
    judge.ledger.overview.lines["loop"] = "a loop of your own: its evaluation, saving and resuming are not checked"
    with judge.safely("finding-the-scheduler"):
        loop.find_schedulers()
    if judge.options.rehearse:
        judge.ledger.note_gap("rehearsing", "a rehearsal needs a Trainer")
    hits = set_up(run)
    of_batches = (*run.setup.data_kinds, BatchFacts)
    held = [hit for hit in hits if all_checks()[hit.finding.code].reads in of_batches]
    judge.decide([hit for hit in hits if hit not in held])
    judge.publish(Publisher.begin)
    return held
