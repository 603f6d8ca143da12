"""Collate a few real rows twice over: as the run will batch them, and each example alone with no padding."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import Any, TypeVar

import datasets
import numpy as np
import torch

from trainguard.checks.gradient.weights import TOKEN_TASKS
from trainguard.core.facts.base import IGNORE_INDEX, Task
from trainguard.hf.compat import has_lazy_transform
from trainguard.runtime.run import CannotLook, Run
from trainguard.scan.collator_probe import Split
from trainguard.scan.isolation.forked import TimeBudget, Unsafe, run_forked
from trainguard.scan.isolation.pure_code import copy_of_stock_collator, copy_row, is_plain_data
from trainguard.scan.python_sources import with_kept_columns
from trainguard.scan.sources import spread

Batch = dict[str, Any]
Row = Mapping[str, Any]
_Made = TypeVar("_Made")

# Without checkpointing, a pass over this many tokens takes less memory than a training step does with it.
MAX_TOKENS = 128
_CANDIDATES, _EXAMPLES = 12, 4
_EXAMPLES_OF_A_PACKED_ROW = 2
_PADDING_KEPT = 8
# Roughly how much of an image or a sound makes one token.
_VALUES_OF_A_PATCH = 768


@dataclass
class Sample:
    """The same examples in three forms."""

    micro_batches: list[Batch] = field(default_factory=list)
    examples: list[Batch] = field(default_factory=list)
    # The index of each example's micro-batch.
    micro_batch_of: list[int] = field(default_factory=list)
    # Each example alone, with the padding that its micro-batch gives it. Empty if examples share a row.
    padded: list[Batch] = field(default_factory=list)

    @property
    def is_short(self) -> bool:
        """Whether each example can be run with no checkpointing. Images and preference pairs are not shortened."""
        return all(_tokens_in(example) <= 2 * MAX_TOKENS for example in self.examples)

    @property
    def is_packed(self) -> bool:
        return not self.padded


def read_rows(run: Run) -> list[Any]:
    """A few rows of the train set, as its collator gets them."""
    return _made_safely(run, lambda split, _: _candidates(split))


def read_sample(run: Run) -> Sample:
    return _made_safely(run, lambda split, collator: _Sampler(run, split, collator).sample())


def _made_safely(run: Run, make: Callable[[Split, Any], _Made]) -> _Made:
    """Code of the user's runs in a forked process, so that its state stays as it is."""
    split = run.train_split
    if split is None or split.dataset is None or split.collator is None:
        raise CannotLook("the train rows come from your own loader")
    dataset, stock = split.dataset, copy_of_stock_collator(split.collator)
    if isinstance(dataset, torch.utils.data.IterableDataset) and not isinstance(dataset, datasets.IterableDataset):
        raise CannotLook("the train rows come from your own stream, which a rehearsal could use up")

    def produce() -> Iterator[_Made]:
        try:
            yield make(split, stock or split.collator)
        except Unsafe:
            raise
        except Exception as error:
            raise Unsafe(f"collating a few of them raised {type(error).__name__}") from None

    is_table = type(dataset) is datasets.Dataset and not has_lazy_transform(dataset)
    try:
        budget = TimeBudget(run.judge.options.scan_seconds)
        (made,) = produce() if stock is not None and is_table else run_forked(produce, budget)
    except Unsafe as reason:
        raise CannotLook(f"no train rows are rehearsed, because {reason}") from None
    return made


def _candidates(split: Split) -> list[Any]:
    dataset = split.dataset
    if isinstance(dataset, datasets.IterableDataset):
        rows = list(islice(dataset, _CANDIDATES))
    else:
        rows = [dataset[int(number)] for number in spread(len(dataset), _CANDIDATES)]
    return [with_kept_columns(row, split.kept) for row in rows]


class _Sampler:
    def __init__(self, run: Run, split: Split, collator: Any) -> None:
        self._task, self._split, self._collator = run.task, split, collator
        self._micro_batches = min(run.trainer.args.gradient_accumulation_steps, 2)
        # Cutting a row would part its placeholder tokens from their images.
        self._can_shorten = run.task.is_supervised and not run.setup.model.is_multimodal

    def sample(self) -> Sample:
        rows = sorted(_candidates(self._split), key=_length)
        is_packed = any(len(_examples_in(row)) > 1 for row in rows)
        wanted = _EXAMPLES // _EXAMPLES_OF_A_PACKED_ROW if is_packed else _EXAMPLES
        count = min(wanted, self._split.batch_size * self._micro_batches, len(rows))
        # From the longest to the shortest, so that each micro-batch has padding, and its own number of targets.
        rows = [rows[-1 - place] for place in spread(len(rows), count)]
        lengths = sorted(set(map(_length, rows)), reverse=True)
        rows = [self._shortened(row, MAX_TOKENS - 8 * lengths.index(_length(row))) for row in rows]
        sample = Sample()
        for first in range(min(self._micro_batches, count)):
            self._add(sample, rows[first :: self._micro_batches])
        if len(sample.padded) != len(sample.examples):
            sample.padded = []
        return sample

    def _add(self, sample: Sample, rows: Sequence[Any]) -> None:
        batch = self._collate(rows)
        alone = [self._collate([example]) for row in rows for example in _examples_in(row)]
        is_repeatable = _are_equal(batch, self._collate(rows))
        has_own_rows = len(alone) == len(rows) and _rows_in(batch) == sum(map(_rows_in, alone))
        # The user's collator may sort rows or mix them, so only its batch tells what is trained.
        is_stock = copy_of_stock_collator(self._split.collator) is not None
        if has_own_rows:
            padded = [self._row_of(batch, alone, index) for index in range(len(rows))]
            sample.padded += padded
            alone = alone if is_stock and is_repeatable else padded
        elif not is_repeatable or not (is_stock or "position_ids" in batch):
            raise Unsafe("the collator joins or drops rows in a way of its own")
        sample.micro_batch_of += [len(sample.micro_batches)] * len(alone)
        sample.micro_batches.append(batch)
        sample.examples += [self._unpadded(example) for example in alone]

    def _collate(self, rows: Sequence[Any]) -> Batch:
        collated = self._collator([copy_row(row) for row in rows])
        batch = dict(collated) if isinstance(collated, Mapping) else {}
        if not _rows_in(batch) or not is_plain_data(batch):
            raise Unsafe("its batches are not dicts of tensors")
        if self._task is Task.CAUSAL and _is_mask_of(batch.get("input_ids"), batch.get("labels")):
            is_real = torch.ones_like(batch["labels"], dtype=torch.bool)
            if _is_mask_of(batch.get("attention_mask"), is_real):
                is_real = batch["attention_mask"] != 0
            # A token that is predicted from padding, or from a virtual token, has no counterpart in the plain way.
            follows_a_token = torch.nn.functional.pad(is_real, (1, -1))
            batch["labels"] = batch["labels"].masked_fill(~(is_real & follows_a_token), IGNORE_INDEX)
        return batch

    def _row_of(self, batch: Batch, alone: Sequence[Batch], index: int) -> Batch:
        """The row's own batch tells how many lines of each tensor are its own, as of image patches."""
        row = dict(alone[index])
        for name in row.keys() & batch.keys():
            lines = [_lines(example.get(name)) for example in alone]
            if not lines[index] or sum(lines) != _lines(batch[name]):
                continue
            if self._task in (Task.PAIRS, Task.REWARD) and _lines(batch.get("input_ids")) == 2 * len(alone):
                # The chosen answers come first, and then the rejected ones.
                row[name] = batch[name][index :: len(alone)] if set(lines) == {2} else row[name]
            else:
                row[name] = batch[name][sum(lines[:index]) : sum(lines[: index + 1])]
        return row

    def _unpadded(self, example: Batch) -> Batch:
        mask: Any = example.get("attention_mask")
        has_one_row = _is_mask_of(mask, example.get("input_ids")) and len(mask) == 1
        if not self._task.is_supervised or not has_one_row or not mask.any():
            return example
        attended = mask[0].nonzero()
        real = slice(int(attended[0]), int(attended[-1]) + 1)
        return {
            name: value[:, real] if self._follows_tokens(name) and _is_mask_of(mask, value) else value
            for name, value in example.items()
        }

    def _follows_tokens(self, name: str) -> bool:
        """Whether it has a value for each input token, if it has their length. An answer may have that by chance."""
        is_target = "label" in name or name.startswith("decoder_")
        return not is_target or (self._task in TOKEN_TASKS and self._task is not Task.SEQ2SEQ)

    def _shortened(self, row: Any, limit: int) -> Any:
        """The row with its first examples, each cut to its first token and those that end with its last target."""
        if not self._can_shorten or not _has_tokens(row):
            return row
        spans = _spans_of(row)[:_EXAMPLES_OF_A_PACKED_ROW]
        parts = [_places_kept(row, start, stop, limit) for start, stop in spans]
        places, length = np.concatenate(parts), len(row["input_ids"])
        cut = dict(row)
        for name, cell in row.items():
            if self._follows_tokens(name) and _lines(cell) == length:
                cut[name] = _at(cell, places)
            elif self._task is Task.SEQ2SEQ and _lines(cell):
                cut[name] = cell[:limit]
        if "position_ids" in row:
            firsts = [np.arange(len(part)) + start for part, (start, _) in zip(parts, spans, strict=True)]
            cut["position_ids"] = _at(row["position_ids"], np.concatenate(firsts))
        if "seq_lengths" in row:
            cut["seq_lengths"] = list(map(len, parts))
        return cut


def _places_kept(row: Row, start: int, stop: int, limit: int) -> Any:
    if stop - start <= limit:
        return np.arange(start, stop)
    is_wanted = np.ones(stop - start, bool)
    for name, unwanted in (("attention_mask", 0), ("labels", IGNORE_INDEX), ("completion_mask", 0)):
        if _lines(row.get(name)) == len(row["input_ids"]):
            is_wanted &= np.asarray(row[name][start:stop]) != unwanted
    last = start + (np.flatnonzero(is_wanted)[-1] if is_wanted.any() else 0)
    end = min(stop, max(last + 1 + _PADDING_KEPT, start + limit))
    return np.r_[start, end - limit + 1 : end]


def _spans_of(row: Row) -> list[tuple[int, int]]:
    """Where each example of a row starts and stops."""
    length = len(row["input_ids"])
    if "seq_lengths" in row:
        return list(pairwise([0, *np.cumsum(row["seq_lengths"]).tolist()]))
    if _lines(row.get("position_ids")) != length:
        return [(0, length)]
    positions = np.asarray(row["position_ids"])
    # Padding repeats one position, and is no example.
    starts = 1 + np.flatnonzero((positions[1:-1] < positions[:-2]) & (positions[2:] > positions[1:-1]))
    return list(pairwise([0, *starts.tolist(), length]))


def _examples_in(row: Any) -> list[Any]:
    if not _has_tokens(row) or len(spans := _spans_of(row)) == 1:
        return [row]
    length, examples = len(row["input_ids"]), []
    for start, stop in spans:
        example = {name: cell[start:stop] if _lines(cell) == length else cell for name, cell in row.items()}
        examples.append({**example, "seq_lengths": [stop - start]} if "seq_lengths" in row else example)
    return examples


def _has_tokens(row: Any) -> bool:
    return isinstance(row, Mapping) and bool(_lines(row.get("input_ids"))) and np.ndim(row["input_ids"][0]) == 0


def _length(row: Any) -> int:
    """A number by which rows sort as they do by their tokens."""
    cells = row.values() if isinstance(row, Mapping) else ()
    return sum(len(cell) if isinstance(cell, str) else _lines(cell) for cell in cells)


def _lines(value: Any) -> int:
    """The length of a list, an array or a tensor, and 0 for anything else."""
    return len(value) if isinstance(value, list) or getattr(value, "ndim", 0) > 0 else 0


def _at(cell: Any, places: Any) -> Any:
    return [cell[place] for place in places] if isinstance(cell, list) else cell[places]


def _rows_in(batch: Batch) -> int:
    """The lines of its token ids, or else of its first tensor."""
    names = sorted(batch, key=lambda name: not name.endswith("input_ids"))
    return next((len(batch[name]) for name in names if isinstance(batch[name], torch.Tensor) and batch[name].ndim), 0)


def size_of(batch: Batch) -> int:
    return sum(value.numel() for value in batch.values() if isinstance(value, torch.Tensor))


def _tokens_in(batch: Batch) -> int:
    ids = {name: value for name, value in batch.items() if name.endswith("input_ids")}
    return size_of(ids) or size_of(batch) // _VALUES_OF_A_PATCH


def _is_mask_of(mask: Any, values: Any) -> bool:
    are_tensors = isinstance(mask, torch.Tensor) and isinstance(values, torch.Tensor)
    return are_tensors and mask.ndim == 2 and mask.shape == values.shape


def _are_equal(first: Batch, second: Batch) -> bool:
    tensors = (name for name, value in first.items() if isinstance(value, torch.Tensor))
    return all(torch.equal(first[name], second[name]) for name in tensors)
