"""Guard an evaluate() or a predict() that is called outside train()."""

from collections.abc import Callable
from functools import partial
from typing import Any

from trainguard.findings import TrainGuardError
from trainguard.runtime.ranks import Ranks
from trainguard.runtime.run import Run
from trainguard.runtime.watcher import all_watchers
from trainguard.runtime.wraps import Wraps
from trainguard.scan.setup import read_setup


def evaluate_alone(run: Run, loop: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the trainer's evaluation loop. A script may do so on one rank alone, so each rank judges by itself."""
    judge, wraps = run.judge, Wraps()
    if run.trainer.args.world_size > 1:
        judge.ranks = Ranks(run.trainer.args.process_index, why_apart="a rank may evaluate alone")
    with judge.safely("reading-the-model"):
        run.setup = read_setup(run.trainer)
    for cls in all_watchers():
        if cls.in_lone_evaluation:
            with judge.safely(cls.__name__):
                watcher = cls(run)
                watcher.attach(wraps)
                loop = partial(watcher.follow_evaluation, loop)
    try:
        return loop(*args, **kwargs)
    except TrainGuardError:
        raise
    except Exception as error:
        judge.explain(error, run.eval_suspects)
        raise
    finally:
        wraps.remove()
