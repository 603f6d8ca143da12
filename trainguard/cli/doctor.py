"""`trainguard doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from trainguard.cli import output


def doctor(
    folder: Annotated[
        Path, typer.Argument(help="A run's output_dir, a checkpoint, or a trainer_state.json.", metavar="FOLDER")
    ],
    fail_on: output.FailOn = None,
    ignore: output.Ignore = None,
    as_json: output.Json = False,
    html: output.Html = None,
    no_excerpts: output.NoExcerpts = False,
) -> None:
    """Judge a finished or dead run from its folder, and name the checkpoint to keep."""
    output.require_page_path(html)
    options = output.options_of(fail_on, ignore, no_excerpts=no_excerpts)
    with output.judging(no_excerpts=not options.excerpts):
        from trainguard.audits.saved_run import audit_run

        report = audit_run(folder, ignore=options.ignore)
    output.finish(report, html, options, as_json=as_json)
