"""The mixin that all guarded trainers share."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from trainguard.adapters import compat
from trainguard.adapters.dataset.raw_columns import has_images, is_arrow_dataset, read_raw
from trainguard.adapters.dataset.sources import ArrowSource
from trainguard.adapters.dataset.table_scan import text_lengths
from trainguard.adapters.frameworks import is_library_code, kind_of, overrides_of
from trainguard.adapters.frameworks.profile import TEXT_COLUMN
from trainguard.adapters.model.architecture import base_model
from trainguard.adapters.tokenizer.vocabulary import text_tokenizer
from trainguard.adapters.trainer.loss import read_loss
from trainguard.adapters.trainer.parameters import read_meta_weights
from trainguard.adapters.trainer.setup import read_setup, setting, tokenizer_of
from trainguard.adapters.trainer.splits import TRAIN, named_eval_sets, skips_preparation
from trainguard.adapters.trainer.steps import find_non_finite
from trainguard.audits.batch import audit_batch
from trainguard.checks.support.registry import CHECKS
from trainguard.facts.base import Facts, Origin, Task
from trainguard.facts.rows import DroppedFacts
from trainguard.facts.training import StepFacts
from trainguard.findings import TrainGuardError
from trainguard.runtime.callback import Construction, TrainGuard
from trainguard.runtime.judge import Judge

if TYPE_CHECKING:
    from transformers import Trainer as _Parent
else:
    _Parent = object


def _parents_of(cls: type) -> tuple[type, ...]:
    """The classes whose constructors run inside the mixin's, ending with `object`."""
    return cls.__mro__[cls.__mro__.index(GuardMixin) + 1 :]


class Arguments:
    """A constructor call's arguments by name, whichever way they were passed."""

    def __init__(self, cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = list(args), dict(kwargs)
        parents = _parents_of(cls)
        signatures = (
            inspect.signature(vars(parent)["__init__"]).parameters for parent in parents if "__init__" in vars(parent)
        )
        # A parent that only passes its arguments on does not name them.
        named: Any = next((one for one in signatures if "train_dataset" in one), {})
        self._names = [name for name, one in named.items() if one.kind is one.POSITIONAL_OR_KEYWORD][1 : len(args) + 1]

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


class GuardMixin(_Parent):  # type: ignore[misc]
    """Put it before any Trainer class: `class Mine(GuardMixin, SomeTrainer)`. It takes the parent's arguments.

    It checks the raw data before the parent prepares it, and checks the result of `compute_loss`.
    `guard` is the `TrainGuard` in `callbacks`, or else one that it adds.
    """

    guard: TrainGuard

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = Arguments(type(self), args, kwargs)
        callbacks = [
            one() if isinstance(one, type) and issubclass(one, TrainGuard) else one
            for one in given.get("callbacks") or ()
        ]
        if not any(isinstance(callback, TrainGuard) for callback in callbacks):
            callbacks.append(TrainGuard())
        self.guard = next(callback for callback in callbacks if isinstance(callback, TrainGuard))
        given.set("callbacks", callbacks)

        judge = self._construction_judge = self.guard.new_judge(given.get("args"))
        self._before_preparation(given, judge)
        raw = given.datasets()
        try:
            self._construct(given)
        except (NotImplementedError, RuntimeError) as error:
            judge.explain(error, judge.look("reading-the-model", lambda: read_meta_weights(given.get("model"))))
            raise
        hits = judge.look("counting-dropped-rows", lambda: self._read_prepared(raw))
        judge.decide(hits)
        self._trainguard_construction = Construction(judge.ledger, self.train_dataset)

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        # Evaluation has no graph to check, and neither has a teacher model that a subclass passes in.
        if not torch.is_grad_enabled() or base_model(model) is not base_model(self.model):
            return super().compute_loss(model, inputs, *args, **kwargs)
        run = self.guard.run_of(self)
        judge = run.judge if run else Judge(self.guard.options)
        origin = Origin(detail=f"compute_loss at step {self.state.global_step + 1:,}" if run else "compute_loss")
        if run is None:
            self._require_targets(model, inputs)

        result = super().compute_loss(model, inputs, *args, **kwargs)
        loss = result[0] if isinstance(result, tuple) else result
        hits = judge.look(
            "reading-the-loss", lambda: self._read_result(loss, model, inputs, origin, reads_value=run is None)
        )
        judge.decide_alone(hits)
        return result

    def _require_targets(self, model: Any, inputs: Any) -> None:
        """For a call from outside train(), where the callback has not seen the batch."""
        if not isinstance(inputs, Mapping):
            return
        options = self.guard.options
        report = audit_batch(inputs, model, tokenizer_of(self), ignore=options.ignore)
        causes = (found for found in report.errors if "zero-loss-denominator" in CHECKS[found.code].explains)
        if fatal := list(filter(options.stops_at, causes)):
            error = TrainGuardError(fatal, report)
            raise error if options.excerpts else error.without_excerpts()

    def _read_result(self, loss: Any, model: Any, inputs: Any, origin: Origin, *, reads_value: bool) -> Iterable[Facts]:
        yield read_loss(loss, self.args.n_gpu, origin)
        # In a run the callback reads the value, together with the gradient norm and in the same transfer.
        if reads_value and isinstance(loss, torch.Tensor) and not loss.isfinite().all():
            value = float(loss.detach().mean())
            yield StepFacts(
                origin=origin,
                losses=(value,),
                had_targets=(True,),
                bad_loss_streak=1,
                find_non_finite=lambda: find_non_finite(model, [inputs]),
            )

    def _construct(self, given: Arguments) -> None:
        super().__init__(*given.args, **given.kwargs)

    def _before_preparation(self, given: Arguments, judge: Judge) -> None:
        judge.decide(judge.look("reading-the-raw-data", lambda: self._read_raw(given)))

    def _read_raw(self, given: Arguments) -> Iterable[Facts]:
        kind, args = kind_of(self), given.get("args")
        # A subclass that prepares the data itself may read other columns.
        if not kind.columns or overrides_of(self, kind.methods.prepare_dataset):
            return
        if skips_preparation(given.setting(kind.settings.preparation)):
            return
        formatter = given.get("formatting_func")
        if formatter is not None and not compat.sft_formats_single_rows(args):
            return
        text_column = given.setting(kind.settings.text_column) or "text"
        layouts = tuple(tuple(text_column if name == TEXT_COLUMN else name for name in one) for one in kind.columns)
        # A processor has its own template, and so does a config that names one.
        tokenizer = compat.processing_class_among(given.get)
        if text_tokenizer(tokenizer) is not tokenizer or getattr(args, "chat_template_path", None):
            tokenizer = None
        for origin, dataset in given.datasets():
            if not has_images(dataset):
                yield read_raw(dataset, kind.task, origin, layouts, tokenizer, formatter)

    def _read_prepared(self, raw: list[tuple[Origin, Any]]) -> Iterable[Facts]:
        """How many rows the parent dropped, which only a comparison with the raw data shows exactly."""
        kind = kind_of(self)
        constructors = [vars(cls)["__init__"] for cls in _parents_of(type(self))[:-1] if "__init__" in vars(cls)]
        # The user's own code may leave out rows for any reason.
        has_own_code = overrides_of(self, kind.methods.prepare_dataset) or not all(map(is_library_code, constructors))
        if not kind.settings.max_length or not raw or has_own_code:
            return
        setup = read_setup(self)
        prepared = {TRAIN: self.train_dataset, **named_eval_sets(self.eval_dataset)}
        for origin, dataset in raw:
            after: Any = prepared.get(origin.split)
            # Where the table still holds the dropped rows, the scan before step 1 can name them too.
            if setup.truncation.packing or not is_arrow_dataset(after) or len(after) < len(after.data):
                continue
            rows = len(dataset) * (2 if setup.task is Task.KTO and "label" not in dataset.column_names else 1)
            yield DroppedFacts(
                task=setup.task,
                origin=Origin(origin.split, "after preparation", is_eval=origin.is_eval),
                given=rows,
                dropped=max(rows - len(after), 0),
                truncation=setup.truncation,
                read_full_lengths=lambda data=dataset: text_lengths(
                    setup, ArrowSource(data).cells, np.arange(len(data))
                ),  # type: ignore[misc]
            )
