"""The mixin for KTOTrainer, which checks the classes before TRL tokenizes, and can balance their weights."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from trainguard.core.facts.base import Facts, Origin
from trainguard.core.facts.preference import KtoClassFacts
from trainguard.hf import compat
from trainguard.runtime.construction import Arguments, read_kto_classes
from trainguard.runtime.judge import Judge
from trainguard.scan.raw_columns import is_arrow_dataset
from trainguard.scan.sources import ArrowSource
from trainguard.scan.splits import TRAIN
from trainguard.trainers.mixin import GuardMixin


class KTOGuardMixin(GuardMixin):
    """`GuardMixin` for a KTOTrainer, with one more keyword argument.

    Args:
        balance_weights: Raise the lighter class's weight into the range of `kto_weight_bounds`, and say so. The
            trainer gets a copy of the config, and the one that was passed in is left as it is.
    """

    def __init__(self, *args: Any, balance_weights: bool = False, **kwargs: Any) -> None:
        self._balances_weights = balance_weights
        self._given_classes: KtoClassFacts | None = None
        super().__init__(*args, **kwargs)

    def _before_preparation(self, given: Arguments, judge: Judge) -> None:
        if self._balances_weights and not is_arrow_dataset(given.get("train_dataset")):
            raise ValueError("balance_weights needs to count the labels, and a stream cannot be counted")
        if self._balances_weights and given.get("args") is not None:
            given.set("args", copy.copy(given.get("args")))
        super()._before_preparation(given, judge)

    def _read_raw(self, given: Arguments) -> Iterable[Facts]:
        yield from super()._read_raw(given)
        for origin, dataset in given.datasets():
            for facts in read_kto_classes(self, dataset, origin, given.get("args")):
                if isinstance(facts, KtoClassFacts) and not origin.is_eval:
                    # With no config yet, the weights can be set only after preparation.
                    facts = self._given_classes = self._balanced(facts, given.get("args"))
                yield facts

    def _construct(self, given: Arguments) -> None:
        counts = self._given_classes
        has_one_class = counts is not None and not (counts.desirable and counts.undesirable)
        if has_one_class and compat.kto_divides_by_class_sizes():
            self._construct_with_both_classes(given)
        else:
            super()._construct(given)

    def _construct_with_both_classes(self, given: Arguments) -> None:
        """Show the constructor one row under the absent label, then give that row its own label back.

        An added row would change TRL's shuffle, and with it the pairs that estimate the KL term.
        """
        dataset = given.get("train_dataset")
        label = ArrowSource(dataset).cells(0)["label"]
        shown = dataset if len(dataset) > 1 else dataset.select([0, 0])
        given.set("train_dataset", _with_column(shown, "label", [not label] + [bool(label)] * (len(shown) - 1)))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"\s*You have different amounts of desirable")
            super()._construct(given)
        prepared = self.train_dataset if len(dataset) > 1 else self.train_dataset.select([0])
        for name in ("label", "KL_label"):
            if name in prepared.column_names:
                prepared = _with_column(prepared, name, [label] * len(prepared))
        self.train_dataset: Any = prepared

    def _read_prepared(self, given: Arguments, raw: list[tuple[Origin, Any]]) -> Iterable[Facts]:
        yield from super()._read_prepared(given, raw)
        counted = self._given_classes
        if not is_arrow_dataset(self.train_dataset):
            return
        for facts in read_kto_classes(self, self.train_dataset, Origin(TRAIN, "after preparation"), self):
            if isinstance(facts, KtoClassFacts):
                before = (counted.desirable, counted.undesirable) if counted else None
                yield self._balanced(replace(facts, given=before, max_length=self.args.max_length), self, self.args)

    def _balanced(self, counts: KtoClassFacts, *holders: Any) -> KtoClassFacts:
        if not self._balances_weights or not counts.has_two_sides or counts.bounds.balanced:
            return counts
        name, value = counts.remedy.setting, counts.remedy.value
        for holder in filter(None, holders):
            setattr(holder, name, value)
        if holders[0] is not None:
            sizes = f"{counts.desirable:,} desirable and {counts.undesirable:,} undesirable rows"
            self._construction_judge.say(
                [[("trainguard: ", "headline"), (f"balance_weights set {name}={value:g}, for {sizes}", "plain")]]
            )
        return replace(counts, **{name: value})


def _with_column(dataset: Any, name: str, values: list[Any]) -> Any:
    return dataset.remove_columns(name).add_column(name, values)
