"""The mixins of the guarded trainers: the one that all share, and what those for KTO and SFT add to it."""

from __future__ import annotations

import copy
import inspect
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from transformers import DataCollatorForSeq2Seq

from trainguard.audits.batch import report_on_batch
from trainguard.core.facts.base import IGNORE_INDEX, Facts, Origin
from trainguard.core.facts.preference import KtoClassFacts
from trainguard.core.facts.training import StepFacts
from trainguard.core.registry import all_checks
from trainguard.findings import TrainGuardError
from trainguard.hf import compat
from trainguard.hf.frameworks import kind_of
from trainguard.hf.model.parts import base_model
from trainguard.hf.progress import no_dataset_bars_in_a_log
from trainguard.hf.trainer.loss import read_loss
from trainguard.invariants.arithmetic import require
from trainguard.invariants.masking import mask_and_judge
from trainguard.runtime.callback import TrainGuard, put_guard_among
from trainguard.runtime.construction import Arguments
from trainguard.runtime.judge import Judge
from trainguard.runtime.watchers.steps import find_non_finite
from trainguard.scan.raw_columns import has_images, is_arrow_dataset
from trainguard.scan.setup import tokenizer_of
from trainguard.scan.sources import ArrowSource
from trainguard.scan.splits import skips_preparation
from trainguard.trainers.constructor import GuardedConstructor

if TYPE_CHECKING:
    from transformers import Trainer as _Parent
else:
    _Parent = object


class GuardMixin(_Parent):  # type: ignore[misc]
    """Put it before any Trainer class: `class Mine(GuardMixin, SomeTrainer)`. It takes the parent's arguments.

    It checks the raw data before the parent prepares it, and checks the result of `compute_loss`.
    `guard` is the `TrainGuard` in `callbacks`, or else one that it adds.
    """

    guard: TrainGuard

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        classes = type(self).__mro__
        given = Arguments(classes[classes.index(GuardMixin) + 1 :], args, kwargs)
        self.guard = put_guard_among(given, TrainGuard)
        constructor = self._new_constructor(given)
        constructor.run(lambda: self._construct(constructor))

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
        report = report_on_batch(inputs, model, tokenizer_of(self), ignore=options.ignore)
        causes = (found for found in report.errors if "zero-loss-denominator" in all_checks()[found.code].explains)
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

    def _new_constructor(self, given: Arguments) -> GuardedConstructor:
        return GuardedConstructor(self, given, self.guard)

    def _construct(self, constructor: GuardedConstructor) -> None:
        """It is called once the raw data has passed."""
        super().__init__(*constructor.given.args, **constructor.given.kwargs)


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


class SFTGuardMixin(GuardMixin):
    """`GuardMixin` for an SFTTrainer, with three more keyword arguments.

    Args:
        responses_only: Train on the assistant's turns alone, as `mask_responses` finds them, before any truncation or
            packing.
        response_marker: The text before each answer, if not the chat template's. It implies `responses_only`.
        instruction_marker: The text before each user turn. It implies `responses_only`.
    """

    def __init__(
        self,
        *args: Any,
        responses_only: bool = False,
        response_marker: str | None = None,
        instruction_marker: str | None = None,
        **kwargs: Any,
    ) -> None:
        self._markers = {"response_marker": response_marker, "instruction_marker": instruction_marker}
        self._masks_responses = responses_only or any(marker is not None for marker in self._markers.values())
        self._needs_label_collator = False
        super().__init__(*args, **kwargs)
        if self._needs_label_collator:
            self.data_collator = DataCollatorForSeq2Seq(self.tokenizer)

    def _construct(self, constructor: GuardedConstructor) -> None:
        if self._masks_responses:
            self._judge_of_markers = constructor.judge
            self._allow_masking(constructor.given)
        super()._construct(constructor)

    def _allow_masking(self, given: Arguments) -> None:
        preparation = given.setting(kind_of(self).settings.preparation)
        if skips_preparation(preparation) or has_images(given.get("train_dataset")):
            raise ValueError(
                "responses_only needs SFTTrainer to prepare the dataset; call mask_responses on it yourself"
            )
        if not compat.sft_prepares_from_config(super()._prepare_dataset):
            if given.get("packing"):
                raise ValueError("responses_only with packing needs a newer TRL than 0.8")
            self._needs_label_collator = given.get("data_collator") is None

    def _prepare_dataset(self, *args: Any, **kwargs: Any) -> Any:
        prepare = super()._prepare_dataset
        if not self._masks_responses:
            return prepare(*args, **kwargs)
        call = inspect.signature(prepare).bind(*args, **kwargs).arguments
        if not compat.sft_prepares_from_config(prepare):
            return self._masked(prepare(**call), call["tokenizer"])

        # The parent runs twice: to tokenize whole rows, and then to truncate or pack the masked ones.
        whole = copy.copy(call["args"])
        whole.max_length, whole.shuffle_dataset = None, False
        tokenized = prepare(**{**call, "args": whole, "packing": False})
        masked = self._masked(tokenized, call["processing_class"])
        if not compat.sft_keeps_labels(self):
            with no_dataset_bars_in_a_log():
                masked = masked.map(
                    lambda row: {"assistant_masks": [int(label != IGNORE_INDEX) for label in row["labels"]]},
                    remove_columns=["labels"],
                )
        return prepare(**{**call, "dataset": masked, "formatting_func": None})

    def _masked(self, dataset: Any, tokenizer: Any) -> Any:
        def judge_markers(facts: Facts) -> None:
            judge = self._judge_of_markers
            judge.look("reading-the-markers", lambda: [facts])
            # With no marker there are no labels to go on with, whatever the guard's options say.
            with judge.keeping_private():
                require(facts)

        return mask_and_judge(dataset, tokenizer, judge_markers, **self._markers)
