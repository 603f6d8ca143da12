"""The arguments of a trainer's constructor, the raw data among them, and what a guarded constructor leaves behind."""

import inspect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from trainguard.core.facts.base import Origin
from trainguard.core.facts.raw import RawFacts
from trainguard.core.ledger import Ledger
from trainguard.hf import compat
from trainguard.hf.frameworks import kind_of, overrides_of
from trainguard.hf.frameworks.profile import TEXT_COLUMN
from trainguard.hf.protocols import Trainer
from trainguard.hf.tokenizer.vocabulary import text_tokenizer
from trainguard.scan.raw_columns import has_images, is_arrow_dataset, read_raw
from trainguard.scan.setup import setting
from trainguard.scan.splits import TRAIN, named_eval_sets, skips_preparation


@dataclass(frozen=True)
class Construction:
    """The account of a guarded trainer's constructor, and the train set that it prepared."""

    ledger: Ledger
    train_dataset: Any
    # Where preparation has removed its text: the train set as it was given, a row for each row of the prepared table.
    raw_train_set: Any = None


def construction_of(trainer: Trainer | None) -> Construction | None:
    """None unless its constructor was guarded, and it still holds the dataset that the constructor made."""
    construction: Construction | None = getattr(trainer, "_trainguard_construction", None)
    is_current = construction is not None and construction.train_dataset is getattr(trainer, "train_dataset", None)
    return construction if is_current else None


def account_of_construction(trainer: Trainer | None) -> Ledger | None:
    construction = construction_of(trainer)
    return None if construction is None else construction.ledger


class Arguments:
    """A constructor call's arguments by name, whichever way they were passed.

    `classes` are those whose constructors the call will run, outermost first.
    """

    def __init__(self, classes: Sequence[type], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = list(args), dict(kwargs)
        self.constructors = [vars(cls)["__init__"] for cls in classes if cls is not object and "__init__" in vars(cls)]
        signatures = (inspect.signature(constructor).parameters for constructor in self.constructors)
        # A parent that only passes its arguments on does not name them.
        named: Any = next((signature for signature in signatures if "train_dataset" in signature), {})
        self._names = [name for name, parameter in named.items() if parameter.kind is parameter.POSITIONAL_OR_KEYWORD][
            1 : len(args) + 1
        ]

    def get(self, name: str) -> Any:
        return self.args[self._names.index(name)] if name in self._names else self.kwargs.get(name)

    def setting(self, name: str | None) -> Any:
        """A setting from the config, or from the call itself, where TRL 0.8 takes it."""
        return None if name is None else self.get(name) or setting(self.get("args"), name)

    def set(self, name: str, value: Any) -> None:
        if name in self._names:
            self.args[self._names.index(name)] = value
        else:
            self.kwargs[name] = value

    def datasets(self) -> list[tuple[Origin, Any]]:
        evals = named_eval_sets(self.get("eval_dataset"))
        named = {TRAIN: self.get("train_dataset"), **evals}
        return [
            (Origin(name, "before preparation", is_eval=name in evals), data)
            for name, data in named.items()
            if is_arrow_dataset(data)
        ]


def read_given_data(trainer: Trainer, given: Arguments) -> Iterable[RawFacts]:
    """The raw datasets, before the constructor runs."""
    kind, args = kind_of(trainer), given.get("args")
    # A subclass that prepares the data itself may read other columns.
    if not kind.columns or overrides_of(trainer, kind.methods.prepare_dataset):
        return
    if skips_preparation(given.setting(kind.settings.preparation)):
        return
    formatter = given.get("formatting_func")
    if formatter is not None and not compat.sft_formats_single_rows(args):
        return
    text_column = given.setting(kind.settings.text_column) or "text"
    layouts = tuple(tuple(text_column if name == TEXT_COLUMN else name for name in columns) for columns in kind.columns)
    # A processor has its own template, and so does a config that names one.
    tokenizer = compat.processing_class_among(given.get)
    if text_tokenizer(tokenizer) is not tokenizer or getattr(args, "chat_template_path", None):
        tokenizer = None
    for origin, dataset in given.datasets():
        if not has_images(dataset):
            yield read_raw(dataset, kind.task, origin, layouts, tokenizer, formatter)
