"""Read and write the cells of Arrow tables as they are stored, where `datasets` would decode or round them."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import datasets

from trainguard.hf.compat import has_json_columns


def features_of_schema(schema: Any) -> dict[str, Any]:
    """With the class names and image types that `datasets` wrote into it. Empty if it has a type that it lacks."""
    try:
        return dict(datasets.Features.from_arrow_schema(schema))
    except (ValueError, NotImplementedError):
        return {}


def arrow_rows(batches: Iterable[Any], features: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Images and sound stay bytes, so that they can be written again unchanged."""
    for batch in batches:
        with_json = [field.name for field in batch.schema if "arrow.json" in str(field.type)]
        for row in batch.to_pylist():
            yield {**row, **{name: map_json_values(json.loads, row[name], features.get(name)) for name in with_json}}


def map_json_values(convert: Callable[[Any], Any], cell: Any, feature: Any) -> Any:
    """The cell, with `convert` applied to each value in it whose feature is `Json`."""
    if cell is None or not has_json_columns():
        return cell
    if isinstance(feature, datasets.Json):
        return convert(cell)
    if isinstance(feature, Mapping):
        return {key: map_json_values(convert, value, feature[key]) for key, value in cell.items()}
    if isinstance(feature, datasets.List | datasets.LargeList) and not isinstance(feature.feature, datasets.Value):
        return [map_json_values(convert, item, feature.feature) for item in cell]
    return cell
