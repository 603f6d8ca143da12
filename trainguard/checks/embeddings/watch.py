"""Read the texts and labels of an embedding model's or a reranker's datasets, without tokenizing them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from trainguard.core.facts.base import CONCLUSIVE_ROWS, Array, Facts, Origin, Scope, Task, Unavailable
from trainguard.core.facts.model import ModelFacts
from trainguard.core.facts.text_columns import TextColumnFacts, TextLoss
from trainguard.hf import compat
from trainguard.hf.compat import has_lazy_transform
from trainguard.hf.frameworks import is_library_code, kind_of
from trainguard.hf.frameworks.profile import TextPlan
from trainguard.hf.model.parts import modules_with_dropout
from trainguard.hf.protocols import Trainer
from trainguard.hf.trainer.loss import own_code_before_model
from trainguard.runtime.run import Run
from trainguard.runtime.watcher import Phase, Watcher
from trainguard.scan.isolation.forked import Unsafe
from trainguard.scan.rows.batch import Collated
from trainguard.scan.rows.layout import text_column_layout
from trainguard.scan.rows.row_facts import facts_of_targets
from trainguard.scan.rows.setup import Setup
from trainguard.scan.rows.targets import Targets
from trainguard.scan.setup import column_names
from trainguard.scan.sources import ArrowSource
from trainguard.scan.splits import TRAIN

# Shares of repeated texts are known well from this many rows, which take about a second to read.
_MAX_ROWS = 50_000
_UNKNOWN_LOSS = "it is not known how this loss, or this collator, reads the columns"


def _read_text_columns(trainer: Trainer, plan: TextPlan, dataset: Any, origin: Origin) -> list[Facts]:
    """Read every label, and the texts of all rows or of a random sample. Raises Unsafe for rows made on the fly."""
    source = _open(dataset)
    label = next((name for name in plan.label_names if name in source.columns), "")
    columns = tuple(name for name in source.columns if name != label)
    types = {name: source.table.schema.field(name).type for name in columns}
    strings = [name for name, kind in types.items() if pa.types.is_string(kind) or pa.types.is_large_string(kind)]
    numbers = source.numbers
    if len(numbers) > _MAX_ROWS:
        numbers = np.sort(np.random.default_rng(0).choice(numbers, _MAX_ROWS, replace=False))
    is_whole = len(numbers) == source.total
    coverage = f"all {source.total:,} rows" if is_whole else f"a sample of {len(numbers):,} of {source.total:,} rows"
    targets, scores = _targets(source, label), None
    if targets is not None and targets.kind != "text":
        scores = np.where(targets.missing, np.nan, targets.values.astype(np.float64))
    facts = TextColumnFacts(
        origin=_covering(origin, coverage, Scope.WHOLE if is_whole else Scope.SAMPLE),
        loss=plan.loss,
        columns=columns,
        numbers=numbers,
        hashes=_hashes(source, strings, numbers),
        read_text=lambda position, column: str(source.cells(int(numbers[position]))[column]),
        number_columns=tuple(name for name, kind in types.items() if _is_number(kind)),
        label_column=label,
        label_names=plan.label_names,
        labels=scores,
        batch_size=trainer.args.train_batch_size * (trainer.args.world_size if plan.loss.gathers else 1),
        draws_at_random=plan.draws_at_random,
        views={name: plan.view_of(name) for name in columns},
        has_dropout=bool(modules_with_dropout(trainer.model)),
    )
    if targets is None or not plan.loss.needs_label or not source.total:
        return [facts]
    whole = _covering(origin, f"all {source.total:,} rows", Scope.WHOLE)
    return [facts, *_target_facts(plan.loss, targets, whole, source.numbers)]


def _rows_of_batch(batch: Mapping[str, Any], collated: Collated, setup: Setup, label: str) -> list[dict[str, Any]]:
    """The rows that a batch was made of, decoded from its tokens. `label` is the name of their label column."""
    if setup.tokenizer is None or not collated.sides:
        return []
    cells: dict[str, list[Any]] = {}
    for layout, side in zip(text_column_layout(batch), collated.sides, strict=True):
        ids = side.without_padding().ids
        texts = [setup.tokenizer.decode(ids.row(row).tolist()) for row in range(len(ids))]
        cells[layout.ids.removesuffix("_input_ids")] = texts
    if "label" in batch:
        cells[label] = batch["label"].tolist()
    return [dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True)]


def _open(dataset: Any) -> ArrowSource:
    if not isinstance(dataset, datasets.Dataset):
        raise Unsafe("it is a stream")
    if not has_lazy_transform(dataset):
        return ArrowSource(dataset)
    # Among several datasets, the trainer's own transform adds each one's name, after any transform of the user's.
    transform = dataset.format["format_kwargs"].get("transform")
    if isinstance(transform, partial) and is_library_code(transform.func) and not transform.keywords.get("transform"):
        return ArrowSource(dataset.with_format(None))
    raise Unsafe("it has a lazy transform")


def _covering(origin: Origin, coverage: str, scope: Scope) -> Origin:
    return replace(origin, detail=f"{coverage}, {origin.detail}", scope=scope, is_conclusive=True)


def _is_number(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def _hashes(source: ArrowSource, columns: list[str], numbers: Array) -> dict[str, Array]:
    if not columns:
        return {}
    texts = ArrowSource(source.dataset.select_columns(columns))
    rows = (texts.cells(number) for number in numbers.tolist())
    table = np.array([[hash(row[name]) for name in columns] for row in rows], np.int64).reshape(-1, len(columns))
    return dict(zip(columns, table.T, strict=True))


def _targets(source: ArrowSource, label: str) -> Targets | None:
    """None where a row's label is a list, such as a teacher's scores."""
    if not label or pa.types.is_nested(source.table.schema.field(label).type):
        return None
    return source.targets(label)


def _target_facts(loss: TextLoss, targets: Targets, origin: Origin, numbers: Array) -> list[Facts]:
    """For the checks of a classifier, or of a regression where the loss takes any number."""
    if loss.classes:
        model = ModelFacts(loss.name, num_labels=loss.classes, problem_type="single_label_classification")
    else:
        model = ModelFacts(loss.name, num_labels=1, problem_type="regression")
        if targets.kind != "text":
            targets = replace(targets, values=targets.values.astype(np.float64))
    return facts_of_targets(Setup(Task.CLASSES, model), targets, origin, numbers)


class TextColumns(Watcher):
    phase = Phase.SETUP
    gives = (TextColumnFacts,)

    def applies(self) -> bool:
        return kind_of(self.run.trainer).read_text_plan is not None

    def look(self) -> Iterable[Facts]:
        trainer, train = self.run.trainer, Origin(TRAIN, "before step 1")
        held_out = replace(train, split="eval_dataset", is_eval=True)
        yield from self._read_all(trainer.train_dataset, train)
        is_used = compat.evaluates_during_training(trainer.args)
        yield from self._read_all(getattr(trainer, "eval_dataset", None), replace(held_out, is_used=is_used))

    def _read_all(self, given: Any, origin: Origin) -> Iterator[Facts]:
        if isinstance(given, dict):
            for name, dataset in given.items():
                yield from self._read(name, dataset, replace(origin, split=f'{origin.split}["{name}"]'))
        elif given is not None:
            yield from self._read(None, given, origin)

    def _read(self, name: str | None, dataset: Any, origin: Origin) -> list[Facts]:
        trainer = self.run.trainer
        if (plan := _plan(trainer, name)) is None:
            reason = own_code_before_model(trainer) or _UNKNOWN_LOSS
        else:
            try:
                return _read_text_columns(trainer, plan, dataset, origin)
            except Unsafe as error:
                reason = f"{origin.split} is not read early, because {error}"
        return [Unavailable(origin=origin, kinds=self.gives, reason=reason)]


class FirstTextRows(Watcher):
    """Where the train set is a stream or has a transform: its first rows, each time that they have doubled."""

    phase = Phase.STEP
    gives = (TextColumnFacts,)
    # These checks are listed as skipped already.
    is_occasional = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._plan = _plan(run.trainer, None)
        self._rows: list[dict[str, Any]] = []
        self._rows_judged = 0

    def applies(self) -> bool:
        dataset = self.run.trainer.train_dataset
        if self._plan is None or isinstance(dataset, dict):
            return False
        try:
            _open(dataset)
        except Unsafe:
            return True
        return False

    def look(self) -> Iterable[Facts]:
        run, plan = self.run, self._plan
        if plan is None or self._rows_judged >= CONCLUSIVE_ROWS:
            return []
        columns = column_names(run.trainer.train_dataset) or ()
        label = next((name for name in plan.label_names if name in columns), plan.label_names[0])
        for batch in run.micro_batches:
            self._rows += _rows_of_batch(batch.readable, batch.collated, run.setup, label)
        count = len(self._rows)
        if count < max(1, min(2 * self._rows_judged, CONCLUSIVE_ROWS)):
            return []
        self._rows_judged = count
        origin = Origin(
            TRAIN,
            f"a sample: the first {count:,} rows loaded, up to step {run.step:,}",
            Scope.SAMPLE,
            is_conclusive=count >= CONCLUSIVE_ROWS,
            name_row="loaded row {}".format,
        )
        # A second epoch brings the same rows again, which are no duplicates in the data.
        distinct = datasets.Dataset.from_list(list({repr(row): row for row in self._rows}.values()))
        return [replace(facts, origin=origin) for facts in _read_text_columns(run.trainer, plan, distinct, origin)]


def _plan(trainer: Trainer, dataset_name: str | None) -> TextPlan | None:
    """None where the user's own code may give the columns another meaning."""
    read_plan = kind_of(trainer).read_text_plan
    return None if read_plan is None or own_code_before_model(trainer) else read_plan(trainer, dataset_name)
