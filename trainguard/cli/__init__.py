"""The command line. Each command imports what it needs when it runs, so that --help is quick."""

import typer

from trainguard.cli import data, demo, doctor, explain, output, run, tokens, verify

app = typer.Typer(
    help="Find out why a fine-tuning run would fail, before it does. Exit status: 0 no error found, 1 errors found, "
    "2 could not judge.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("demo")(demo.demo)
app.command("check")(data.check)
app.command("clean")(data.clean)
app.command("show")(data.show)
app.command("tokens")(tokens.tokens)
app.command("run", context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})(run.run)
app.command("doctor")(doctor.doctor)
app.command("verify")(verify.verify)
app.command("explain")(explain.explain)


def _version(wanted: bool) -> None:
    if wanted:
        from trainguard import __version__

        print(f"trainguard {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(False, "--version", callback=_version, is_eager=True, help="Print the version."),
) -> None:
    pass


def main() -> None:
    with output.reader_may_leave():
        app(prog_name="trainguard")
