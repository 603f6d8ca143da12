"""`trainguard run`."""

import sys
from typing import Annotated

import typer

from trainguard.cli import output, targets
from trainguard.core.settings import load_options


def run(
    command: Annotated[
        list[str],
        typer.Argument(help="A script, a command or -m MODULE, and its arguments.", metavar="COMMAND [ARGS]..."),
    ],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="End after the checks before step 1.")] = False,
    is_module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
    fail_on: output.FailOn = None,
    skip_steps: Annotated[
        int | None, typer.Option(help="Steps with a bad batch, loss or gradient to skip.", metavar="N")
    ] = None,
    rehearse: Annotated[
        bool | None, typer.Option("--rehearse/--no-rehearse", help="Try evaluating and saving before step 1.")
    ] = None,
    ignore: output.Ignore = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the report as JSON. The command's output goes to standard error.")
    ] = False,
    html: output.Html = None,
    no_excerpts: output.NoExcerpts = False,
    no_report: Annotated[bool, typer.Option("--no-report", help="Write no report into output_dir.")] = False,
    settings: output.Settings = None,
) -> None:
    """Run an unedited script or command with the guard on every Trainer, in every Python process that it starts."""
    from trainguard.cli.run_outcome import Outcome
    from trainguard.launch.command import launching
    from trainguard.launch.signals import exit_as
    from trainguard.runtime.launch_flags import with_flags_of_launch

    target, *arguments = command
    output.require_page_path(html)
    flags = output.given_flags(fail_on, ignore, no_excerpts=no_excerpts, skip_steps=skip_steps, rehearse=rehearse)
    # A dry run is no run: it must not replace the report of the last real one, or raise an alert.
    if dry_run:
        flags.update(save_report=False, trackers=False)
    if no_report:
        flags.update(save_report=False)
    with output.judging():
        program = targets.module_command(target) if is_module else targets.command_of(target)
        options = with_flags_of_launch(load_options(**flags))
    with launching(dry_run=dry_run, options=flags, settings_file=options.settings_file) as launch:
        try:
            status = launch.run([*program, *arguments], stdout=sys.stderr if as_json else None)
        except OSError as error:
            Outcome(launch, options).write(html, as_json=as_json, has_failed=True)
            output.refuse(error)
        outcome = Outcome(launch, options)
        outcome.write(html, as_json=as_json, has_failed=bool(status))
        status = outcome.conclude(status)
    exit_as(status)
