"""A team's rules: the options, the file that sets them, and its own checks. Nothing here loads torch."""

from __future__ import annotations

from typing import Any

from trainguard.settings.file import find_settings, read_settings
from trainguard.settings.options import Options

__all__ = ["Options", "load_options"]


def load_options(**given: Any) -> Options:
    """The options of the settings file in effect, if there is one, with these arguments over them."""
    path = find_settings()
    return (Options() if path is None else read_settings(path)).overridden_by(given)
