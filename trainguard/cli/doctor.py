"""`trainguard doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from trainguard.cli import output


def doctor(
    folder: Annotated[
        Path, typer.Argument(help="A run's output_dir, a checkpoint, or a trainer_state.json.", metavar="FOLDER")
    ],
    fail_on: output.FailOn = output.Level.ERROR,
    ignore: output.Ignore = None,
    as_json: output.Json = False,
    html: output.Html = None,
) -> None:
    """Judge a finished or dead run from its folder, and name the checkpoint to keep."""
    output.require_page_path(html)
    with output.judging():
        from trainguard.audits.saved_run import audit_run

        report = audit_run(folder, ignore=ignore or ())
    output.finish(report, html, as_json=as_json, no_excerpts=False, fail_on=fail_on)
