"""`trainguard tokens`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from trainguard.cli import output
from trainguard.cli.option_groups import with_option_groups


def _number(text: str) -> Any:
    return typer.Option(help=text, metavar="N")


@with_option_groups
def tokens(
    paths: Annotated[
        list[str] | None, typer.Argument(help="Token files, folders or globs.", metavar="PATHS...")
    ] = None,
    sequence_length: Annotated[int | None, _number("Tokens in one instance.")] = None,
    global_batch_size: Annotated[int | None, _number("Instances in one step, over all devices.")] = None,
    vocab_size: Annotated[int | None, _number("The number of valid ids.")] = None,
    dtype: Annotated[str | None, typer.Option(help="The dtype that the trainer will read.", metavar="NAME")] = None,
    eos_token_id: Annotated[int | None, _number("The id between documents.")] = None,
    token_budget: Annotated[float | None, _number("The length of the run in tokens, such as 50e9.")] = None,
    max_steps: Annotated[int | None, _number("The length of the run in steps.")] = None,
    world_size: Annotated[int | None, _number("The number of data-parallel processes.")] = None,
    olmo_config: Annotated[
        Path | None, typer.Option(help="Take the settings that are not given from an OLMo YAML.", metavar="FILE")
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="Decode a sample, and take the vocabulary from it.", metavar="NAME")
    ] = None,
    *,
    flags: output.ReportFlags,
    trust_remote_code: output.Trust = False,
) -> None:
    """Check pre-tokenised files, and the training plan that they give."""
    options = flags.checked_options()
    with output.judging(no_excerpts=not options.excerpts):
        from trainguard.adapters.token_files.olmo import read_olmo_config
        from trainguard.audits.token_files import audit_tokens

        given = {
            "paths": paths or None,
            "sequence_length": sequence_length,
            "global_batch_size": global_batch_size,
            "vocab_size": vocab_size,
            "dtype": dtype,
            "eos_token_id": eos_token_id,
            "token_budget": None if token_budget is None else int(token_budget),
            "max_steps": max_steps,
            "world_size": world_size,
        }
        settings = read_olmo_config(olmo_config) if olmo_config else {}
        if max_steps is not None:
            settings.pop("token_budget", None)
        settings.update({name: value for name, value in given.items() if value is not None})
        for name, flag in (
            ("paths", "a path"),
            ("sequence_length", "--sequence-length"),
            ("global_batch_size", "--global-batch-size"),
        ):
            if name not in settings:
                output.refuse(f"{flag} is needed, on the command line or in --olmo-config")
        if remote := [path for path in settings["paths"] if "://" in path]:
            output.refuse(
                f"{remote[0]} is not a local file; download the files, and give their paths on the command line"
            )
        report = audit_tokens(
            **settings,
            tokenizer=tokenizer,
            trust_remote_code=trust_remote_code,
            ignore=options.ignore,
            show_progress=not options.quiet,
        )
    output.finish(report, flags, options, shows_preview=True)
