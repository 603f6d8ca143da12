"""Read a dataset whose columns are texts for a loss to compare, without tokenising it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from trainguard.adapters.compat import has_lazy_transform
from trainguard.adapters.dataset.forked import Unsafe
from trainguard.adapters.dataset.sources import ArrowSource
from trainguard.adapters.frameworks import is_library_code
from trainguard.adapters.frameworks.profile import TextPlan
from trainguard.adapters.protocols import Trainer
from trainguard.adapters.rows.batch import Collated
from trainguard.adapters.rows.layout import text_column_layout
from trainguard.adapters.rows.row_facts import facts_of_targets
from trainguard.adapters.rows.setup import Setup
from trainguard.adapters.rows.targets import Targets
from trainguard.facts.base import Array, Facts, Origin, Scope, Task
from trainguard.facts.model import ModelFacts
from trainguard.facts.text_columns import TextColumnFacts, TextLoss

# Shares of repeated texts are known well from this many rows, which take about a second to read.
_MOST_ROWS = 50_000
_DROPOUT_NAMES = ("p", "dropout", "attention_dropout")


def read_text_columns(trainer: Trainer, plan: TextPlan, dataset: Any, origin: Origin) -> list[Facts]:
    """Every label is read, and the texts of all rows or of a random sample. Raises Unsafe for rows made on the fly."""
    source = _open(dataset)
    label = next((name for name in plan.label_names if name in source.columns), "")
    columns = tuple(name for name in source.columns if name != label)
    types = {name: source.table.schema.field(name).type for name in columns}
    strings = [name for name, kind in types.items() if pa.types.is_string(kind) or pa.types.is_large_string(kind)]
    numbers = source.numbers
    if len(numbers) > _MOST_ROWS:
        numbers = np.sort(np.random.default_rng(0).choice(numbers, _MOST_ROWS, replace=False))
    is_whole = len(numbers) == source.total
    coverage = f"all {source.total:,} rows" if is_whole else f"a sample of {len(numbers):,} of {source.total:,} rows"
    targets = _targets(source, label)
    facts = TextColumnFacts(
        origin=_at(origin, coverage, Scope.WHOLE if is_whole else Scope.SAMPLE),
        loss=plan.loss,
        columns=columns,
        numbers=numbers,
        hashes=_hashes(source, strings, numbers),
        read_text=lambda position, column: str(source.cells(int(numbers[position]))[column]),
        number_columns=tuple(name for name, kind in types.items() if _is_number(kind)),
        label_column=label,
        label_names=plan.label_names,
        labels=None if targets is None or targets.kind == "text" else _as_scores(targets),
        batch_size=trainer.args.train_batch_size * (trainer.args.world_size if plan.loss.gathers else 1),
        draws_at_random=plan.draws_at_random,
        views={name: plan.view_of(name) for name in columns},
        has_dropout=_has_dropout(trainer.model),
    )
    if targets is None or not plan.loss.needs_label or not source.total:
        return [facts]
    whole = _at(origin, f"all {source.total:,} rows", Scope.WHOLE)
    return [facts, *_target_facts(plan.loss, targets, whole, source.numbers)]


def read_loaded_rows(trainer: Trainer, plan: TextPlan, rows: list[dict[str, Any]], origin: Origin) -> list[Facts]:
    """The same facts of rows that `rows_of_batch` gave. `origin` says what sample they are."""
    # A second epoch brings the same rows again, which are no duplicates in the data.
    distinct = list({repr(row): row for row in rows}.values())
    found = read_text_columns(trainer, plan, datasets.Dataset.from_list(distinct), origin)
    return [replace(facts, origin=origin) for facts in found]


def rows_of_batch(batch: Mapping[str, Any], collated: Collated, setup: Setup, label: str) -> list[dict[str, Any]]:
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


def is_read_early(dataset: Any) -> bool:
    try:
        _open(dataset)
    except Unsafe:
        return False
    return True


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


def _at(origin: Origin, coverage: str, scope: Scope) -> Origin:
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


def _as_scores(targets: Targets) -> Array:
    return np.where(targets.missing, np.nan, targets.values.astype(np.float64))


def _target_facts(loss: TextLoss, targets: Targets, origin: Origin, numbers: Array) -> list[Facts]:
    """For the checks of a classifier, or of a regression where the loss takes any number."""
    if loss.classes:
        model = ModelFacts(loss.name, num_labels=loss.classes, problem_type="single_label_classification")
    else:
        model = ModelFacts(loss.name, num_labels=1, problem_type="regression")
        if targets.kind != "text":
            targets = replace(targets, values=targets.values.astype(np.float64))
    return facts_of_targets(Setup(Task.CLASSES, model), targets, origin, numbers)


def _has_dropout(model: Any) -> bool:
    rates = (vars(module).get(name) for module in model.modules() for name in _DROPOUT_NAMES)
    return any(isinstance(rate, float) and rate > 0 for rate in rates)
