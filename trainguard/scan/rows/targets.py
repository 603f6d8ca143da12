"""One target for each row, from an Arrow column or from Python values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainguard.core.facts.base import Array

_KINDS = {"b": "bool", "i": "int", "u": "int", "f": "float"}


@dataclass(frozen=True, eq=False)
class Targets:
    column: str
    values: Array
    missing: Array
    # In multiple choice the batch, and not the model, says how many classes there are.
    choices: int | None = None

    @property
    def kind(self) -> str:
        return _KINDS.get(self.values.dtype.kind, "text")

    @staticmethod
    def of_array(column: str, values: Array) -> Targets:
        return Targets(column, values, np.zeros(len(values), bool))

    @staticmethod
    def of_values(column: str, values: Sequence[Any]) -> Targets | None:
        """None for targets of differing shapes, which no check reads."""
        plain = [value.tolist() if hasattr(value, "tolist") else value for value in values]
        filler = next((value for value in plain if value is not None), 0)
        try:
            array = np.array([filler if value is None else value for value in plain])
        except ValueError:
            return None
        return (
            None if array.dtype == object else Targets(column, array, np.array([item is None for item in plain], bool))
        )

    @staticmethod
    def of_arrow(column: str, cells: Any) -> Targets | None:
        cells = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
        missing = cells.is_null().to_numpy(zero_copy_only=False)
        if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type) or pa.types.is_boolean(cells.type):
            filled = cells.fill_null(pa.scalar(0).cast(cells.type))
            return Targets(column, filled.to_numpy(zero_copy_only=False), missing)
        if hasattr(cells, "flatten") and hasattr(cells.type, "value_type") and not missing.any() and len(cells):
            widths, flat = pc.list_value_length(cells).to_numpy(), cells.flatten().to_numpy(zero_copy_only=False)
            if (widths == widths[0]).all() and flat.dtype.kind in _KINDS:
                return Targets(column, flat.reshape(len(cells), -1), missing)
        return Targets.of_values(column, cells.to_pylist())

    @staticmethod
    def stack(parts: Sequence[Targets]) -> Targets | None:
        if len({part.values.shape[1:] for part in parts}) != 1:
            return None
        values, missing = (
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.missing for part in parts]),
        )
        return Targets(parts[0].column, values, missing, max(part.choices or 0 for part in parts) or None)
