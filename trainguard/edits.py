"""A setting and the value that fixes it. Facts, checks and findings all pass these along."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Edit:
    """Set `setting` to `value`, as in `Edit("max_length", 212)`. The value is plain data that JSON can hold."""

    setting: str
    value: Any = field(hash=False)
    # Whether a larger value would do as well.
    is_minimum: bool = field(default=False, compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.setting}={self.value!r}"
