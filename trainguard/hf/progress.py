"""Progress bars, which are drawn on a terminal or in a notebook, and never in a log file."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm


def progress(total: int | None, name: str, *, show: bool, unit: str = " rows") -> Any:
    """A tqdm bar, which appears only if the work takes more than two seconds."""
    label = "trainguard: scanning " + "".join(letter if letter.isprintable() else "?" for letter in name)
    is_drawn = show and _is_someone_watching()
    return tqdm(total=total, desc=label, unit=unit, unit_scale=True, delay=2, leave=False, disable=not is_drawn)


@contextmanager
def no_dataset_bars_in_a_log() -> Iterator[None]:
    """For a call into `datasets`, which draws its bars anywhere."""
    import datasets  # not at the top, since a scan of token files has no other use for it

    if _is_someone_watching() or datasets.are_progress_bars_disabled():
        yield
        return
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        datasets.enable_progress_bars()


def _is_someone_watching() -> bool:
    # A tee that stands in for stderr often has only write and flush.
    return "ipykernel" in sys.modules or (hasattr(sys.stderr, "isatty") and sys.stderr.isatty())
