"""`trainguard verify`."""

from pathlib import Path
from typing import Annotated

import typer

from trainguard.cli import output


@output.with_option_groups
def verify(
    shipped: Annotated[str, typer.Argument(help="The folder of the model or the adapter to ship.", metavar="SHIPPED")],
    run: Annotated[Path, typer.Option(help="The output_dir of the guarded run.", metavar="OUTPUT_DIR")],
    flags: output.ReportFlags,
    tokenizer: Annotated[
        str | None, typer.Option(help="The tokenizer that the app loads, if not the folder's.", metavar="NAME")
    ] = None,
    prompt: Annotated[str | None, typer.Option(help="A prompt as the app builds it.", metavar="TEXT")] = None,
    generate: Annotated[bool, typer.Option("--generate", help="Also load the model, and show one answer.")] = False,
) -> None:
    """Check that a saved model is the one that a run trained: its weights, tokenizer, template and stop tokens."""
    options = flags.checked_options()
    with output.judging(no_excerpts=not options.excerpts):
        from trainguard.audits import verify as audit

        report = audit.verify(shipped, tokenizer, run=run, prompt=prompt, generate=generate, ignore=options.ignore)
    # The rest may have passed, and that must not pass for a model that was verified.
    output.finish(report, flags, options, is_judged=bool(report.figures.get("tensors_compared")))
