"""A stop as a notebook shows it: the finding first."""

import io
import traceback

from trainguard.findings import TrainGuardError
from trainguard.report import terminal, text


def stop_lines(error: TrainGuardError) -> list[str]:
    """Notebooks draw a terminal's colors. A crash that the finding explains follows it, with its traceback."""
    first, *rest = text.error_lines(error)
    colored = io.StringIO()
    terminal.write([[("TrainGuardError: ", "error"), *first], *rest], colored, color=True)
    lines = colored.getvalue().splitlines()
    if error.__cause__ is not None:
        crash = "".join(traceback.format_exception(error.__cause__))
        lines += ["", "The crash that this explains:", *map(text.printable, crash.splitlines())]
    return lines
