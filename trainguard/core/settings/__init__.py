"""A team's rules: the options, the file that sets them, and its own checks. Nothing here loads torch."""

from typing import Any

from trainguard.core.settings.file import find_settings, is_chosen_by_the_user, read_settings
from trainguard.core.settings.options import Options

__all__ = ["Options", "load_options", "load_options_for_data"]


def load_options(**given: Any) -> Options:
    """The options of the settings file in effect, if there is one, with these arguments over them."""
    path = find_settings()
    return (Options() if path is None else read_settings(path, may_import=True)).overridden_by(given)


def load_options_for_data(**given: Any) -> Options:
    """The same for what only reads data. It raises ValueError rather than import the checks of a file that it found."""
    path = find_settings()
    options = Options() if path is None else read_settings(path, may_import=is_chosen_by_the_user(path))
    return options.overridden_by(given)
