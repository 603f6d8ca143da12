"""Note what one pass over an eval set gives. Only shapes and counts are kept, and no output of the model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from transformers.trainer_pt_utils import find_batch_size

from trainguard.checks.evaluation.facts import (
    EvalCoverageFacts,
    EvalLabelFacts,
    GenerationRoomFacts,
    LossCallFacts,
    PredictionFacts,
)
from trainguard.checks.evaluation.read.metrics import shapes_of
from trainguard.checks.evaluation.read.plan import has_own_evaluation, has_own_scoring, read_room
from trainguard.core.facts.base import Facts, Origin
from trainguard.hf.model.parts import is_encoder_decoder
from trainguard.hf.protocols import Trainer
from trainguard.scan.setup import tokenizer_of


class EvaluationPass:
    """One call of the trainer's evaluation loop."""

    def __init__(self, trainer: Trainer, loader: Any, origin: Origin, *, is_prediction: bool) -> None:
        self._trainer, self._loader = trainer, loader
        self.origin, self.is_prediction = origin, is_prediction
        self.batches = 0
        self.has_called_metrics = False
        self._keys: tuple[str, ...] = ()
        self._rows_seen = self._rows_of_batch = 0
        self._gives_loss = False
        self._outputs_of_loss: Any = None
        # What the joined predictions would look like if each batch's were reduced over its rows.
        self._shape_without_rows: tuple[int, ...] | None = None
        self._mismatch: PredictionFacts | None = None
        self._room: GenerationRoomFacts | None = None
        self._target_lengths: list[Any] = []

    def start_batch(self, inputs: Any) -> None:
        """Before the prediction step, which may take the labels out."""
        self.batches += 1
        self._rows_of_batch = find_batch_size(inputs) or 0
        self._rows_seen += self._rows_of_batch
        if not isinstance(inputs, Mapping):
            return
        self._keys = tuple(name for name, value in inputs.items() if value is not None)
        labels = inputs.get("labels")
        if isinstance(labels, torch.Tensor) and labels.ndim:
            # The first tensor of a batch may count something else, such as image patches.
            self._rows_of_batch = len(labels)
            if getattr(self._trainer.args, "predict_with_generate", False) and labels.ndim == 2:
                self._add_targets(labels, inputs.get("input_ids"))

    def read_loss_call(self, result: Any) -> LossCallFacts:
        """`result` is what compute_loss returned when it was asked for the outputs."""
        is_sized = isinstance(result, tuple | list) or (isinstance(result, torch.Tensor) and result.ndim > 0)
        is_pair = is_sized and len(result) == 2
        self._outputs_of_loss = result[1] if is_pair else None
        return LossCallFacts(origin=self.origin, returns_pair=is_pair)

    def end_batch(self, result: Any) -> list[Facts]:
        """Return the facts of the first batch, and of the first whose predictions do not match its rows."""
        loss, predictions, _ = result
        outputs, self._outputs_of_loss = self._outputs_of_loss, None
        self._gives_loss |= loss is not None
        if predictions is None or not self._rows_of_batch or self._mismatch is not None:
            return []
        shapes = shapes_of(predictions)
        if len(shapes) == 1 and len(shapes[0]) > 1:
            self._shape_without_rows = (self.batches * shapes[0][1], *shapes[0][2:])
        # Seen in the result too, since code that replaces prediction_step may take the outputs as they are.
        is_cut = shapes != shapes_of(outputs)
        facts = PredictionFacts(
            origin=self.origin,
            rows=self._rows_of_batch,
            shapes=shapes,
            source="the model or prediction_step",
            cut_tensor=tuple(outputs.shape) if is_cut and isinstance(outputs, torch.Tensor) else None,
            cut_only_item=is_cut and isinstance(outputs, tuple | list) and len(outputs) == 1,
        )
        if not facts.has_one_for_each_row:
            self._mismatch = facts
        return [facts] if self.batches == 1 or self._mismatch is not None else []

    def add_generation(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], generated: Any) -> None:
        model = self._trainer.model
        ids = kwargs.get("decoder_input_ids") if is_encoder_decoder(model) else (*args, kwargs.get("input_ids"))[0]
        prompt = ids.shape[-1] if isinstance(ids, torch.Tensor) else 1
        room = read_room(getattr(model, "generation_config", None), kwargs, prompt)
        if room.setting == "generation_max_length" and self._is_limited_by_the_call(kwargs):
            room = replace(room, setting="max_length", is_an_argument=True)
        # A model's own generate(), such as Whisper's, may count in another way. Its output then shows more room.
        if isinstance(generated, torch.Tensor) and generated.shape[-1] - prompt > (room.room or 0):
            room = replace(room, room=generated.shape[-1] - prompt, is_default=False)
        # Where prompts differ in length, the batch with the most room is judged, and the fix fits the longest prompt.
        if self._room is not None:
            beside = max(room.counted_beside, self._room.counted_beside)
            room = replace(max(self._room, room, key=lambda one: one.room or 0), counted_beside=beside)
        self._room = room

    def _is_limited_by_the_call(self, passed: Mapping[str, Any]) -> bool:
        """An argument of evaluate() or predict() wins over the trainer's setting."""
        return passed.get("max_length") not in (None, self._trainer.args.generation_max_length)

    def read_given_to_metrics(self, given: Any) -> list[Facts]:
        """`given` is the EvalPrediction. The batches were right so far, so a mismatch here is of the code between."""
        labels: Any = getattr(given, "label_ids", None)
        predictions = getattr(given, "predictions", None)
        is_joined = all(getattr(one, "ndim", 0) for one in (labels, predictions))
        if not is_joined or self._mismatch is not None:
            return []
        preprocesses = getattr(self._trainer, "preprocess_logits_for_metrics", None) is not None
        source = "preprocess_logits_for_metrics" if preprocesses else "the model or prediction_step"
        shapes = shapes_of(predictions)
        is_reduced_over_rows = shapes == (self._shape_without_rows,) and "int" in str(getattr(predictions, "dtype", ""))
        return [
            PredictionFacts(
                origin=self.origin,
                rows=len(labels),
                shapes=shapes,
                source=source,
                lost_in_preprocessing=preprocesses and is_reduced_over_rows,
            )
        ]

    def finish(self) -> Iterator[Facts]:
        """The facts of the pass as a whole."""
        trainer = self._trainer
        if self.batches:
            yield EvalLabelFacts(
                origin=self.origin,
                keys=self._keys,
                label_names=tuple(trainer.label_names),
                gives_loss=self._gives_loss,
                reaches_metrics=self.has_called_metrics,
                has_compute_metrics=trainer.compute_metrics is not None,
                is_loss_only=trainer.args.prediction_loss_only,
                is_prediction=self.is_prediction,
                has_own_evaluation=has_own_evaluation(trainer),
                has_own_scoring=has_own_scoring(trainer),
            )
        if (coverage := self._coverage()) is not None:
            yield coverage
        if self._room is not None and self._target_lengths:
            yield replace(self._room, origin=self.origin, target_lengths=torch.cat(self._target_lengths).cpu().numpy())

    def _add_targets(self, labels: Any, input_ids: Any) -> None:
        is_whole_text = isinstance(input_ids, torch.Tensor) and input_ids.shape == labels.shape
        if is_whole_text and not is_encoder_decoder(self._trainer.model):
            return  # these labels are for the loss, and may cover the prompt
        is_target = labels >= 0
        pad_id = getattr(tokenizer_of(self._trainer), "pad_token_id", None)
        if pad_id is None:
            pad_id = getattr(getattr(self._trainer.model, "config", None), "pad_token_id", None)
        if pad_id is not None:
            is_target &= labels != pad_id
        self._target_lengths.append(is_target.sum(dim=1))

    def _coverage(self) -> EvalCoverageFacts | None:
        args, dataset = self._trainer.args, getattr(self._loader, "dataset", None)
        if not hasattr(dataset, "__len__") or isinstance(dataset, torch.utils.data.IterableDataset):
            return None
        rows = evaluated = len(dataset)  # type: ignore[arg-type]
        # A collator may join or split rows, so they are counted as the loader's batches of a fixed size.
        if args.dataloader_drop_last and self._rows_seen == self.batches * args.eval_batch_size:
            evaluated = self._rows_seen * args.world_size
        if rows - evaluated >= args.eval_batch_size * args.world_size:
            return None  # more than a last batch, so the loader leaves rows out by its own design
        return EvalCoverageFacts(origin=self.origin, rows=rows, evaluated=evaluated, is_prediction=self.is_prediction)
