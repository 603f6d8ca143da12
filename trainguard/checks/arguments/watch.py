"""Read the training arguments before step 1."""

import dataclasses
from collections.abc import Iterable
from enum import Enum

from trainguard.checks.arguments.facts import ArgumentFacts
from trainguard.core.facts.base import Facts
from trainguard.hf import compat
from trainguard.hf.trainer.own_code import has_own_callback
from trainguard.runtime.schedule import read_schedule
from trainguard.runtime.watcher import Phase, Watcher


class Arguments(Watcher):
    phase = Phase.SETUP
    gives = (ArgumentFacts,)

    def look(self) -> Iterable[Facts]:
        trainer, args = self.run.trainer, self.run.trainer.args
        defaults = {field.name: field.default for field in dataclasses.fields(args)}
        values = {name: value.value if isinstance(value, Enum) else value for name, value in vars(args).items()}
        values["eval_strategy"] = compat.eval_strategy(args)
        plan = read_schedule(trainer, self.run.loader, self.run.task)
        changed = {name for name, value in values.items() if _is_set(value) and value != defaults.get(name, value)}
        # A scheduler of the user's or of DeepSpeed's may warm up, whatever lr_scheduler_type says.
        if plan.warmup_steps or args.deepspeed:
            changed -= {"warmup_steps", "warmup_ratio"}
        # do_eval asks a script to evaluate at its end.
        is_evaluated = compat.evaluates_during_training(args) or args.do_eval
        is_evaluated = is_evaluated or has_own_callback(trainer, "on_step_end", "on_epoch_end", "on_train_end")
        yield ArgumentFacts(
            task=self.run.task,
            values=values,
            changed=frozenset(changed),
            total_steps=plan.total_steps or 0,
            has_idle_eval_set=getattr(trainer, "eval_dataset", None) is not None and not is_evaluated,
        )


def _is_set(value: object) -> bool:
    return isinstance(value, int | float | dict) and bool(value)
