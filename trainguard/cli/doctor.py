"""`trainguard doctor`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from trainguard.cli import output
from trainguard.report import text
from trainguard.runtime.report_folder import ReportFolder


@output.with_option_groups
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

        if not options.quiet:
            _point_to_the_guards_report(folder)
        report = audit_run(folder, ignore=options.ignore)
    output.finish(report, flags, options)


def _point_to_the_guards_report(folder: Path) -> None:
    """It may be all that an early stop has left."""
    with suppress(ValueError, OSError):  # a damaged report must not keep the run from being judged
        if latest := ReportFolder(folder.expanduser()).latest():
            page, report = latest
            ending = "" if report.run is None else f" ({text.run_line(report.run)})"
            output.say(f"the run's own report is in {page}{ending}", "headline")
