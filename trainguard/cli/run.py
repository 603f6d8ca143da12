"""`trainguard run`."""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from typing import Annotated

import typer

from trainguard.cli import output, targets
from trainguard.settings import load_options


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
    from trainguard.runtime.launch import launching

    target, *arguments = command
    output.require_page_path(html)
    flags = output.given_flags(fail_on, ignore, no_excerpts=no_excerpts, skip_steps=skip_steps, rehearse=rehearse)
    # A dry run is no run: it must not replace the report of the last real one, or raise an alert.
    if dry_run:
        flags.update(save_report=False, trackers=False)
    if no_report:
        flags.update(save_report=False)
    with output.judging():
        if is_module:
            targets.require_module(target)
        program = [] if is_module else targets.program_of(target)
        options = load_options(**flags)
    # The script may change the working directory.
    page = html and html.absolute()
    with launching(dry_run=dry_run, options=flags, settings_file=options.settings_file) as launch:
        try:
            with _output_to_stderr() if as_json else nullcontext():
                if program:
                    with output.judging():
                        status = launch.run_command([*program, *arguments])
                else:
                    status = launch.run_script(target, arguments, is_module=is_module)
        except typer.Exit:
            Outcome(launch, options).write(page, as_json=as_json, has_failed=True)
            raise
        outcome = Outcome(launch, options)
        outcome.write(page, as_json=as_json, has_failed=bool(status))
        sys.exit(outcome.conclude(status, dry_run=dry_run))


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Keep standard output for the JSON. Child processes and compiled code write to the descriptor itself."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)
        # The latest handler runs first, so this one precedes those of the script.
        atexit.register(os.dup2, 2, 1)
