"""Read a trainer's log: its evaluations, whether more will come, each step's metrics, and what JSON cannot hold."""

import dataclasses
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trainguard.core.facts.training import Evaluation
from trainguard.hf import compat
from trainguard.hf.protocols import Trainer

EVAL_LOSS = re.compile(r"eval_(.+_)?loss")
_NOT_A_METRIC = re.compile(r"loss$|runtime$|_per_second$|_time$|num_tokens$|entropy$|mean_token_accuracy$")


def read_evaluations(
    log: Sequence[Mapping[str, Any]], train_losses: Mapping[int, float]
) -> dict[str, list[Evaluation]]:
    """The evaluations in a Trainer's log, by their loss's key. `train_losses` has the mean before each, by step."""
    found: dict[str, dict[int, Evaluation]] = {}
    for entry in log:
        name = next((key for key in entry if EVAL_LOSS.fullmatch(key)), None)
        if name is None or not _is_number(entry[name]) or "step" not in entry:
            continue
        metrics = {
            key: float(value)
            for key, value in entry.items()
            if key.startswith("eval_") and _is_number(value) and not _NOT_A_METRIC.search(key)
        }
        step = int(entry["step"])
        seconds, speed = (entry.get(name.removesuffix("loss") + key) for key in ("runtime", "samples_per_second"))
        rows = round(seconds * speed) if seconds and speed and _is_number(seconds * speed) else 0
        found.setdefault(name, {})[step] = Evaluation(step, float(entry[name]), train_losses.get(step), metrics, rows)
    return {name: list(by_step.values()) for name, by_step in found.items()}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def will_evaluate(trainer: Trainer) -> bool:
    """Whether a step is certain to come at which the trainer evaluates."""
    args, strategy = trainer.args, compat.eval_strategy(trainer.args)
    if strategy == "no" or args.eval_delay:
        return False
    if strategy == "epoch" or args.eval_steps < 1 or compat.evaluates_after_the_last_step(args):
        return True
    return bool(trainer.state.global_step + args.eval_steps <= (trainer.state.max_steps or args.max_steps))


def unstorable_types(values: Mapping[str, Any]) -> dict[str, str]:
    """For each value that trainer_state.json cannot hold, the type that is in the way."""
    found = {}
    for name, value in values.items():
        try:
            json.dumps(value, sort_keys=True, default=_as_the_state_would)
        except _NotJson as refusal:
            found[name] = str(refusal)
        except (TypeError, ValueError):  # keys that are not text
            found[name] = type(value).__name__
    return found


def without_unstorable(values: Mapping[str, Any]) -> dict[str, Any]:
    unstorable = unstorable_types(values)
    return {name: value for name, value in values.items() if name not in unstorable}


class _NotJson(Exception):
    """Its text is the name of the type."""


def _as_the_state_would(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    try:
        return json.JSONEncoder().default(value)  # a script may have patched it
    except TypeError:
        raise _NotJson(type(value).__name__) from None


class StepMetrics:
    """Reads what each step adds to the lists that the trainer averages, and empties, when it logs."""

    def __init__(self, trainer: Trainer, is_wanted: Callable[[str], bool]) -> None:
        self._trainer, self._is_wanted = trainer, is_wanted
        self._seen: dict[str, tuple[list[Any], int]] = {}

    def read(self) -> dict[str, float]:
        """The mean of each wanted metric over the micro-batches since the last call."""
        metrics = {}
        for name, values in compat.unlogged_metrics(self._trainer).items():
            if self._is_wanted(name):
                earlier, count = self._seen.get(name, (None, 0))
                if new := values[count:] if values is earlier else values:
                    metrics[name] = sum(map(float, new)) / len(new)
                self._seen[name] = (values, len(values))
        return metrics
