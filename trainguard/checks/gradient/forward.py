"""One example through the model alone: its plain gradient, whether it sees ahead, and what generate() computes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch.nn.functional import cross_entropy, pad
from transformers import LogitsProcessorList

from trainguard.checks.gradient.facts import NEGLIGIBLE, Cause, GenerationForwardFacts, LookaheadFacts, Mismatch
from trainguard.checks.gradient.passes import Passes
from trainguard.checks.gradient.rows import MAX_TOKENS, Batch
from trainguard.checks.gradient.weights import has_own_loss
from trainguard.core.facts.base import IGNORE_INDEX, Array, Origin, Task
from trainguard.hf.model.hooks import output_named
from trainguard.hf.model.parts import embeddings_before_head
from trainguard.runtime.run import CannotLook
from trainguard.weights.save_plan import silenced

# A difference counts from this multiple of what rounding was measured to do.
TIMES_ROUNDING = 3
_DECODED = 3
_NEIGHBORS = 4
# What a collator adds for the loss, or to mark where packed examples start.
_NOT_FOR_A_ROW_ALONE = ("labels", "shift_labels", "position_ids", "seq_idx", "cu_seq_lens", "max_length_", "packed_")


def distance(first: Any, second: Any) -> float:
    """Between two sets of logits, as a share of the second. Adding a constant to a position's changes nothing."""
    first, second = (logits.float() - logits.float().mean(-1, keepdim=True) for logits in (first, second))
    return float((first - second).norm() / second.norm())


class PlainExample:
    """The model is called with the example's inputs and nothing else, but for the trainer's choice of `use_cache`."""

    def __init__(self, passes: Passes, example: Batch, *, is_short: bool) -> None:
        self._passes, self._task, self._is_short = passes, passes.run.task, is_short
        self._use_cache = passes.use_cache
        # The tokens that the decoder reads, once `lookahead` has seen them.
        self._looked_up: Any = None
        # Whether the model has given further logits, which its loss may score too.
        self.has_other_heads = False
        if self._task in (Task.PAIRS, Task.KTO) and (sides := passes.run.setup.read_batch(example).sides):
            ids = sides[0].ids.row(0)
            ids = ids if sides[0].attended is None else ids[sides[0].attended.row(0)]
            row = torch.tensor(ids[None, -MAX_TOKENS:], dtype=torch.long)
            example, self._is_short = {"input_ids": row, "attention_mask": torch.ones_like(row), "labels": row}, True
        batch = passes.on_device(example)
        self._labels: Any = batch.get("labels")
        self._inputs = {name: value for name, value in batch.items() if not name.startswith(_NOT_FOR_A_ROW_ALONE)}

    @cached_property
    def _targets(self) -> Any:
        """What each position should predict. None unless that is one class or one token."""
        labels, ids = self._labels, self._inputs.get("input_ids")
        if not torch.is_tensor(labels) or labels.is_floating_point() or labels.ndim > 2 or len(labels) != 1:
            return None
        if not self._task.predicts_next_token:
            return labels.reshape(1, -1)
        if ids is None or ids.shape != labels.shape:
            return None
        # Labels that are no copy of the ids were shifted in the data, for a loss that does not shift.
        is_copy = (labels == ids)[labels != IGNORE_INDEX].float().mean() > 0.9
        return pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX) if is_copy else labels

    def _logits(self, **changes: Any) -> Any:
        """As positions by classes. Virtual tokens and images come before the row's own, and are left out."""
        inputs = {**self._inputs, **({} if self._use_cache is None else {"use_cache": self._use_cache}), **changes}
        with self._passes.without_checkpointing(if_short=self._is_short):
            # From the labels a model may make its decoder's input, or its mask. A fused loss then gives no logits.
            labels = {} if self._passes.is_loss_fused else {"labels": self._labels.clone()}
            output = self._passes.model(**inputs, **labels)
        logits: Any = output_named(output, "logits")
        names = output if isinstance(output, Mapping) else ()
        self.has_other_heads = any("logits" in name and name not in ("logits", "router_logits") for name in names)
        read = inputs.get("decoder_input_ids", self._targets)
        return logits.reshape(-1, logits.shape[-1])[-read.shape[1] :]

    def gradient(self, offset: int = 0) -> Array | None:
        """That of the mean cross-entropy, with each position taught the target of the one `offset` places later.

        None where the run's loss is not known to have such a counterpart.
        """
        if not self._task.is_supervised or self._targets is None or not (self._targets != IGNORE_INDEX).any():
            return None
        try:
            logits, targets = self._logits(), pad(self._targets[0], (-offset, offset), value=IGNORE_INDEX)
            loss = cross_entropy(logits.float(), targets.to(logits.device)) if logits.shape[1] > 1 else None
        except (AttributeError, TypeError, ValueError):
            if not has_own_loss(self._passes.run):
                raise
            return None  # the user's model takes other inputs, or gives no logits
        return None if loss is None else self._passes.of_loss(loss)

    @cached_property
    def _trained(self) -> list[int]:
        """The positions that have a target, and a token on either side."""
        positions = [] if self._targets is None else (self._targets[0, 1:-1] != IGNORE_INDEX).nonzero()[:, 0].tolist()
        if not positions:
            raise CannotLook("the rehearsed rows have too few targets")
        return [position + 1 for position in positions]

    @cached_property
    def _end_of_prompt(self) -> int:
        """The position from which generation starts. Without a masked prompt, it is one near the end."""
        return self._trained[0] if self._trained[0] > 1 else self._trained[-_DECODED:][0]

    def lookahead(self, origin: Origin, *, is_plain_loss: bool) -> LookaheadFacts:
        # Near the end, past any prompt that may be read both ways.
        position = self._trained[-_DECODED:][0]
        with self._probing_embeddings() as probes:
            self._passes.of_loss(self._logits()[position].float().log_softmax(-1)[self._targets[0, position]])
        # An encoder that shares the table has looked its tokens up first.
        if not probes or probes[-1].grad is None or probes[-1].shape[:2] != self._targets.shape:
            raise CannotLook("the model does not look its tokens up in its input embeddings")
        pull = probes[-1].grad[0].float().flatten(1).norm(dim=1)
        before = float(pull[max(position - _NEIGHBORS, 0) : position].mean())
        next_input = self._inputs["input_ids"][0, position + 1 :][:1] if self._task.predicts_next_token else None
        is_next_input = next_input is None or bool((next_input == self._targets[0, position]).all())
        return LookaheadFacts(
            task=self._task,
            origin=origin,
            model=self._passes.run.setup.model.name,
            reach=float(pull[position + 1 :].max()) / before if before else 0.0,
            teaches_next_input=is_next_input and (is_plain_loss or not self._task.is_supervised),
        )

    @contextmanager
    def _probing_embeddings(self) -> Iterator[list[Any]]:
        """Add a tensor of zeros to each lookup. Its gradient says how much each token matters."""
        probes: list[Any] = []

        def add_probe(_: Any, arguments: tuple[Any, ...], embedded: Any) -> Any:
            self._looked_up = arguments[0] if arguments else None
            probes.append(torch.zeros_like(embedded, requires_grad=True))
            return embedded + probes[-1]

        if (embeddings := embeddings_before_head(self._passes.model)) is None:
            raise CannotLook("the model's input embeddings were not found")
        with embeddings.register_forward_hook(add_probe):
            yield probes

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def against_generation(self, origin: Origin) -> GenerationForwardFacts:
        # A training pass must come last: RWKV rescales its weights for inference, and only that scales them back.
        generated, passes = self._generate(), self._passes

        def trained(**changes: Any) -> Any:
            return self._logits(**changes)[self._end_of_prompt :][: len(generated)]

        in_training, mismatch, cache_that_fits = trained(), None, None
        if (size := distance(in_training, generated)) > NEGLIGIBLE:
            with passes.rounding_otherwise():
                rounding = distance(trained(), in_training)
            tolerance = max(TIMES_ROUNDING * rounding, NEGLIGIBLE)
            if size > tolerance:
                with passes.in_eval_mode():
                    fits_in_eval_mode = distance(trained(), generated) <= tolerance
                fitting = (use for use in (True, False) if distance(trained(use_cache=use), generated) <= tolerance)
                if (cache_that_fits := next(fitting, None)) is not None:
                    cause = Cause.CACHE
                elif fits_in_eval_mode:
                    cause = Cause.TRAINING_MODE
                else:
                    cause = Cause.DECODING if distance(in_training[:1], generated[:1]) <= tolerance else Cause.UNKNOWN
                mismatch = Mismatch(cause, size, rounding)
        return GenerationForwardFacts(
            task=self._task,
            origin=origin,
            model=passes.run.setup.model.name,
            mismatch=mismatch,
            cache_that_fits=cache_that_fits,
            trainer_sets_cache=self._use_cache is not None,
        )

    def _generate(self) -> Any:
        """The logits with which generate() decodes the row's own tokens, from the end of its prompt on."""
        model, start = self._passes.model, self._end_of_prompt + 1
        if self._task is Task.SEQ2SEQ:
            tokens = self._looked_up
            inputs = {name: value for name, value in self._inputs.items() if not name.startswith("decoder_")}
            inputs.update(decoder_input_ids=tokens[:, :start], decoder_start_token_id=int(tokens[0, 0]))
        else:
            tokens = self._inputs["input_ids"]
            inputs = {
                name: value[:, :start] if getattr(value, "shape", None) == tokens.shape else value
                for name, value in self._inputs.items()
            }

        def force_the_row(decoded: Any, scores: Any) -> Any:
            token = tokens[:, min(decoded.shape[1], tokens.shape[1] - 1), None].to(scores.device)
            return torch.full_like(scores, -torch.inf).scatter(1, token, 0)

        options = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "use_cache": True}
        if hasattr(model.generation_config, "disable_compile"):
            options["disable_compile"] = True
        with self._passes.in_eval_mode(), silenced():
            output = model.generate(
                **inputs,
                **options,
                max_new_tokens=min(_DECODED, tokens.shape[1] - self._end_of_prompt),
                logits_processor=LogitsProcessorList([force_the_row]),
                output_logits=True,
                return_dict_in_generate=True,
            )
        return torch.cat(output.logits)
