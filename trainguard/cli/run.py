"""`trainguard run`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from trainguard.cli import output, targets
from trainguard.render import terminal, text

if TYPE_CHECKING:
    from trainguard.runtime.launch import Launch


def run(
    command: Annotated[
        list[str],
        typer.Argument(help="A script, a command or -m MODULE, and its arguments.", metavar="COMMAND [ARGS]..."),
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
    """Run an unedited script or command with the guard on every Trainer, in every Python process that it starts."""
    from trainguard.runtime.launch import launching

    target, *arguments = command
    output.require_page_path(html)
    with output.judging():
        if is_module:
            targets.require_module(target)
        program = [] if is_module else targets.program_of(target)
        _require_valid(fail_on, skip_steps, ignore)
    options = {
        "fail_on": fail_on,
        "skip_steps": skip_steps,
        "rehearse": rehearse,
        "ignore": ignore or [],
        "excerpts": not no_excerpts,
    }
    # The script may change the working directory.
    page = html and html.absolute()
    with launching(dry_run=dry_run, options=options) as launch:
        if program:
            with output.judging():
                status = launch.run_command([*program, *arguments])
        else:
            status = launch.run_script(target, arguments, is_module=is_module)
        _finish(launch, status, page, dry_run=dry_run)


def _require_valid(fail_on: str, skip_steps: int, ignore: list[str] | None) -> None:
    """As TrainGuard would, which cannot be imported yet: the script must be the first to import torch."""
    if fail_on not in list(output.Level):
        output.refuse(f"--fail-on is error, warning or never, not {fail_on!r}")
    if skip_steps < 0:
        output.refuse(f"--skip-steps cannot be negative, and is {skip_steps}")
    if ignore:
        from trainguard.checks.support.registry import known_codes

        known_codes(ignore)


def _finish(launch: "Launch", status: Any, html: Path | None, *, dry_run: bool) -> NoReturn:
    """Say what came of the launch, and exit. `status` is the script's or the command's own."""
    from trainguard.runtime.launch_notes import State

    stops, gaps = launch.notes.stops(), launch.notes.gaps()
    checked = [one for one in launch.notes.trainers() if one.was_checked]
    # The one that speaks for the launch: the first rank's latest that trained, or else that was evaluated.
    chosen = max(reversed(checked), key=lambda one: (one.has_trained, one.is_first_rank), default=None)
    faulty = [one for one in checked if not one.report.ok and (one is chosen or one.pid != os.getpid())]
    reports = [*(stop.report for stop in reversed(stops)), *(one.report for one in faulty)]
    if os.environ.get("RANK", "0") == "0":
        if chosen or reports:
            output.write_page(reports[0] if reports or not chosen else chosen.report, html)
        if not stops and not status:
            _say_what_did_not_run(launch, gaps)
    for gap in gaps:
        _say(gap, "warning")
    # Under `torchrun -m trainguard run` every rank prints, since the launcher ends the others as soon as one exits.
    for stop in stops:
        first, *rest = text.error_lines(stop, opt_out="--ignore {}")
        terminal.write([[], [("trainguard stopped the run: ", "error"), *first], *rest], sys.stderr)

    if status and not stops:
        sys.exit(status)
    if reports:
        raise typer.Exit(output.ERRORS_FOUND)
    if gaps and (dry_run or not chosen):
        output.refuse("the dry run was ended, so that nothing trains unchecked" if dry_run else "nothing was checked")
    if not chosen:
        output.refuse("nothing was checked, because no guarded process trained, evaluated or predicted with a Trainer")
    if chosen.pid != os.getpid() and chosen.state in (State.RUNNING, State.CRASHED):
        output.refuse(f"the command gave exit status 0, but its {chosen.name} crashed, was killed or is still running")
    raise typer.Exit(0)


def _say_what_did_not_run(launch: "Launch", gaps: list[str]) -> None:
    why = (
        "the dry run ended before its turn"
        if launch.was_cut_short
        else "it never ran Trainer's training or evaluation loop"
    )
    for name, count in launch.notes.unused_trainers().items():
        if not any(gap.startswith(f"{name} ") for gap in gaps):
            _say(f"{name} was built and not checked: {why}" + (f" ({count} of them)" if count > 1 else ""), "warning")
    if launch.was_cut_short and not gaps:
        _say("the dry run ended before step 1; whatever comes after this trainer was not run", "headline")


def _say(sentence: str, style: str) -> None:
    terminal.write([[("trainguard: ", style), (text.printable(sentence), "plain")]], sys.stderr)
