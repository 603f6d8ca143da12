"""The mixin for SFTTrainer, which can train on the responses alone."""

from __future__ import annotations

import copy
import inspect
from typing import Any

from transformers import DataCollatorForSeq2Seq

from trainguard.core.facts.base import IGNORE_INDEX, Facts
from trainguard.hf import compat
from trainguard.hf.frameworks import kind_of
from trainguard.hf.progress import no_dataset_bars_in_a_log
from trainguard.invariants.arithmetic import require
from trainguard.invariants.masking import mask_and_judge
from trainguard.runtime.construction import Arguments
from trainguard.scan.raw_columns import has_images
from trainguard.scan.splits import skips_preparation
from trainguard.trainers.constructor import GuardedConstructor
from trainguard.trainers.mixin import GuardMixin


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
        if skips_preparation(given.setting(kind_of(self).settings.preparation)) or has_images(
            given.get("train_dataset")
        ):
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
