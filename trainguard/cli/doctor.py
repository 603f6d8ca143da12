"""`trainguard doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from trainguard.cli import output
from trainguard.cli.option_groups import with_option_groups


@with_option_groups
def doctor(
    folder: Annotated[
        Path, typer.Argument(help="A run's output_dir, a checkpoint, or a trainer_state.json.", metavar="FOLDER")
    ],
    flags: output.ReportFlags,
) -> None:
    """Judge a finished or dead run from its folder, and name the checkpoint to keep."""
    options = flags.checked_options()
    with output.judging(no_excerpts=not options.excerpts):
        from trainguard.audits.saved_run import audit_run

        report = audit_run(folder, ignore=options.ignore)
    output.finish(report, flags, options)
