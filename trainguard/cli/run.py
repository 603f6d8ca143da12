"""`trainguard run`."""

import importlib.util
import os
import sys
from typing import Annotated

import typer

from trainguard.cli import output
from trainguard.findings import TrainGuardError
from trainguard.render import terminal, text


def run(
    command: Annotated[
        list[str], typer.Argument(help="A script or -m MODULE, and its arguments.", metavar="SCRIPT [ARGS]...")
    ],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="End after the checks before step 1.")] = False,
    is_module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
    fail_on: Annotated[str, typer.Option(help="error, warning or never.", metavar="LEVEL")] = "error",
    skip_steps: Annotated[int, typer.Option(help="Steps with a bad batch, loss or gradient to skip.", metavar="N")] = 0,
    rehearse: Annotated[bool, typer.Option("--rehearse", help="Try evaluating and saving before step 1.")] = False,
    ignore: output.Ignore = None,
    html: output.Html = None,
    no_excerpts: output.NoExcerpts = False,
) -> None:
    """Run an unedited script with the guard on every Trainer."""
    target, *arguments = command
    output.require_page_path(html)
    with output.judging():
        if not (_is_importable(target) if is_module else os.path.isfile(target)):
            output.refuse(f"{target}: no such {'module' if is_module else 'script'}")
        from trainguard.runtime.launcher import Launch

        launch = Launch(
            dry_run=dry_run,
            fail_on=fail_on,
            skip_steps=skip_steps,
            rehearse=rehearse,
            ignore=ignore or (),
            excerpts=not no_excerpts,
        )
    try:
        launch.run(target, arguments, is_module=is_module)
    except TrainGuardError as error:
        launch.stop = error
    except SystemExit as ending:
        if ending.code and launch.stop is None:
            raise
    if launch.stop is None and not launch.has_run:
        output.refuse("nothing was checked, because the script did not train, evaluate or predict with a Trainer")
    report = launch.report if launch.stop is None else launch.stop.report
    if os.environ.get("RANK", "0") == "0":
        output.write_page(report, html)
    if launch.stop is not None:
        # Every rank prints, since the launcher ends the others as soon as one exits.
        first, *rest = text.error_lines(launch.stop, opt_out="--ignore {}")
        terminal.write([[], [("trainguard stopped the run: ", "error"), *first], *rest], sys.stderr)
    raise typer.Exit(0 if report.ok and launch.stop is None else output.ERRORS_FOUND)


def _is_importable(module: str) -> bool:
    sys.path.insert(0, os.getcwd())
    try:
        return importlib.util.find_spec(module.partition(".")[0]) is not None
    finally:
        del sys.path[0]
