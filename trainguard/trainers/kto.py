"""The mixin for KTOTrainer, which checks the classes before TRL tokenizes, and can balance their weights."""

from __future__ import annotations

import copy
import warnings
from dataclasses import replace
from typing import Any

from trainguard.core.facts.preference import KtoClassFacts
from trainguard.hf import compat
from trainguard.runtime.construction import Arguments
from trainguard.scan.raw_columns import is_arrow_dataset
from trainguard.scan.sources import ArrowSource
from trainguard.trainers.constructor import GuardedConstructor
from trainguard.trainers.mixin import GuardMixin


class KTOGuardMixin(GuardMixin):
    """`GuardMixin` for a KTOTrainer, with one more keyword argument.

    Args:
        balance_weights: Raise the lighter class's weight into the range of `kto_weight_bounds`, and say so. The
            trainer gets a copy of the config, and the one that was passed in is left as it is.
    """

    def __init__(self, *args: Any, balance_weights: bool = False, **kwargs: Any) -> None:
        self._balances_weights = balance_weights
        super().__init__(*args, **kwargs)

    def _new_constructor(self, given: Arguments) -> GuardedConstructor:
        if self._balances_weights and not is_arrow_dataset(given.get("train_dataset")):
            raise ValueError("balance_weights needs to count the labels, and a stream cannot be counted")
        if self._balances_weights and given.get("args") is not None:
            given.set("args", copy.copy(given.get("args")))
        return GuardedConstructor(self, given, self.guard, self._balanced)

    def _construct(self, constructor: GuardedConstructor) -> None:
        counts = constructor.classes
        has_one_class = counts is not None and not (counts.desirable and counts.undesirable)
        if has_one_class and compat.kto_divides_by_class_sizes():
            self._construct_with_both_classes(constructor)
        else:
            super()._construct(constructor)

    def _construct_with_both_classes(self, constructor: GuardedConstructor) -> None:
        """Show the constructor one row under the absent label, then give that row its own label back.

        An added row would change TRL's shuffle, and with it the pairs that estimate the KL term.
        """
        given = constructor.given
        dataset = given.get("train_dataset")
        label = ArrowSource(dataset).cells(0)["label"]
        shown = dataset if len(dataset) > 1 else dataset.select([0, 0])
        given.set("train_dataset", _with_column(shown, "label", [not label] + [bool(label)] * (len(shown) - 1)))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"\s*You have different amounts of desirable")
            super()._construct(constructor)
        prepared = self.train_dataset if len(dataset) > 1 else self.train_dataset.select([0])
        for name in ("label", "KL_label"):
            if name in prepared.column_names:
                prepared = _with_column(prepared, name, [label] * len(prepared))
        self.train_dataset: Any = prepared

    def _balanced(self, counts: KtoClassFacts, *holders: Any) -> KtoClassFacts:
        if not self._balances_weights or not counts.has_two_sides or counts.bounds.balanced:
            return counts
        name, value = counts.remedy.setting, counts.remedy.value
        for holder in filter(None, holders):
            setattr(holder, name, value)
        if holders[0] is not None:
            sizes = f"{counts.desirable:,} desirable and {counts.undesirable:,} undesirable rows"
            self._trainguard_constructor.judge.say(
                [[("trainguard: ", "headline"), (f"balance_weights set {name}={value:g}, for {sizes}", "plain")]]
            )
        return replace(counts, **{name: value})


def _with_column(dataset: Any, name: str, values: list[Any]) -> Any:
    return dataset.remove_columns(name).add_column(name, values)
