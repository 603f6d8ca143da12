"""The progress bar of a long scan."""

from __future__ import annotations

from typing import Any

from tqdm.auto import tqdm


def progress(total: int | None, name: str, *, show: bool, unit: str = " rows") -> Any:
    """A tqdm bar, which appears only if the work takes more than two seconds."""
    label = "trainguard: scanning " + "".join(letter if letter.isprintable() else "?" for letter in name)
    return tqdm(total=total, desc=label, unit=unit, unit_scale=True, delay=2, leave=False, disable=not show)
