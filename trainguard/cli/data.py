"""`trainguard check` and `trainguard show`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from trainguard.cli import output
from trainguard.findings import TrainGuardError
from trainguard.render import terminal, text

Data = Annotated[
    list[str], typer.Argument(help="Files, folders, globs, a saved dataset or a hub name.", metavar="DATA...")
]
Model = Annotated[str, typer.Option(help="The model's name or folder. No weights are loaded.", metavar="NAME")]
TaskName = Annotated[
    str | None,
    typer.Option(help="sft, kto, dpo, reward, grpo or classification. By default from the columns.", metavar="NAME"),
]
MaxLength = Annotated[
    int | None, typer.Option(help="The trainer's length limit. By default there is none.", metavar="N")
]
Columns = Annotated[
    list[str] | None,
    typer.Option("--column", help="Map a column, as in prompt=question. Can be repeated.", metavar="NAME=YOURS"),
]
Marker = Annotated[
    str | None, typer.Option(help="The text before each such turn; \\n is a line break.", metavar="TEXT")
]
Template = Annotated[
    Path | None, typer.Option(help="A Jinja file to use in place of the model's template.", metavar="FILE")
]
SplitName = Annotated[str | None, typer.Option(help="The split of a saved or hub dataset.", metavar="NAME")]


def check(
    data: Data,
    model: Model,
    task: TaskName = None,
    max_length: MaxLength = None,
    eval_data: Annotated[
        list[str] | None, typer.Option("--eval", help="An eval file. Can be repeated.", metavar="DATA")
    ] = None,
    column: Columns = None,
    response_marker: Marker = None,
    instruction_marker: Marker = None,
    chat_template: Template = None,
    split: SplitName = None,
    fail_on: output.FailOn = None,
    ignore: output.Ignore = None,
    as_json: output.Json = False,
    html: output.Html = None,
    no_excerpts: output.NoExcerpts = False,
    trust_remote_code: output.Trust = False,
) -> None:
    """Check raw data files with only a model's tokenizer and config."""
    output.require_page_path(html)
    options = output.options_of(fail_on, ignore, no_excerpts=no_excerpts)
    with output.judging(no_excerpts=not options.excerpts):
        settings = _settings(column, response_marker, instruction_marker, chat_template)
        from trainguard.audits.data_files import audit_data

        report = audit_data(
            data,
            model,
            task=task,
            max_length=max_length,
            eval_data=eval_data or None,
            split=split,
            ignore=options.ignore,
            show_progress=not options.quiet,
            trust_remote_code=trust_remote_code,
            **settings,
        )
    output.finish(report, html, options, as_json=as_json)


def clean(
    data: Data,
    model: Model,
    out: Annotated[Path, typer.Option("--output", "--out", "-o", help="A .jsonl or .parquet file.", metavar="FILE")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the output. Never an input.")] = False,
    task: TaskName = None,
    max_length: MaxLength = None,
    column: Columns = None,
    response_marker: Marker = None,
    instruction_marker: Marker = None,
    chat_template: Template = None,
    split: SplitName = None,
    fail_on: output.FailOn = None,
    ignore: output.Ignore = None,
    as_json: output.Json = False,
    html: output.Html = None,
    no_excerpts: output.NoExcerpts = False,
    trust_remote_code: output.Trust = False,
) -> None:
    """Write the data in the layout that the trainer takes, and list the rows that are left out."""
    output.require_page_path(html)
    options = output.options_of(fail_on, ignore, no_excerpts=no_excerpts)
    with output.judging(no_excerpts=not options.excerpts):
        settings = _settings(column, response_marker, instruction_marker, chat_template)
        from trainguard.adapters.data_files.records import Records
        from trainguard.adapters.progress import no_dataset_bars_in_a_log
        from trainguard.audits import cleaning

        cleaning.require_free(out, Records((), split=split).local_paths(data), overwrite=overwrite)
        settings.update(task=task, max_length=max_length, split=split, trust_remote_code=trust_remote_code)
        rejections: tuple[cleaning.Rejection, ...] = ()
        try:
            cleaned = cleaning.clean(data, model, ignore=options.ignore, show_progress=not options.quiet, **settings)
        except TrainGuardError as error:
            report = error.report
        else:
            report, rejections = cleaned.report, cleaned.rejections
            if len(cleaned.dataset):
                with no_dataset_bars_in_a_log():
                    cleaned.save(out, overwrite=overwrite)
                print(f"trainguard: wrote {len(cleaned.dataset):,} rows to {text.printable(str(out))}")
    rejected = [
        {
            "row": one.row,
            "place": one.place,
            "code": one.code,
            "reason": one.reason if options.excerpts else one.public_reason,
        }
        for one in rejections
    ]
    if not as_json:
        lines = ("{place}: {reason} [{code}]".format(**one) for one in rejected)
        terminal.write([[(text.printable(line), "plain")] for line in lines], sys.stdout)
    output.finish(report, html, options, as_json=as_json, more={"rejected": rejected})


def show(
    data: Data,
    model: Model,
    row: Annotated[int, typer.Option(help="The row to show, counted from 0.", min=0, metavar="N")] = 0,
    task: TaskName = None,
    max_length: MaxLength = None,
    column: Columns = None,
    response_marker: Marker = None,
    instruction_marker: Marker = None,
    chat_template: Template = None,
    split: SplitName = None,
    colour: Annotated[bool | None, typer.Option("--color/--no-color", help="By default, colour on a terminal.")] = None,
    trust_remote_code: output.Trust = False,
) -> None:
    """Show a row as the loss sees it: trained, masked, padded and truncated text."""
    options = output.options_of()
    with output.judging():
        settings = _settings(column, response_marker, instruction_marker, chat_template)
        from trainguard.audits.data_files import DataSettings, show_data

        settings.update(split=split, trust_remote_code=trust_remote_code, show_progress=not options.quiet)
        setup = DataSettings(model, task, max_length, **settings)
        excerpts = show_data(data, setup, row)
    lines: list[text.Line] = [[(text.LEGEND, "note")]]
    for excerpt in excerpts:
        lines += [[], [(text.printable(excerpt.label), "label")], text.excerpt_line(excerpt, keep_lines=True)]
    terminal.write(lines, sys.stdout, colour)


def _settings(
    columns: list[str] | None, response: str | None, instruction: str | None, template: Path | None
) -> dict[str, Any]:
    if malformed := [pair for pair in columns or () if "=" not in pair]:
        raise ValueError(f"--column takes NAME=YOURS, as in prompt=question, not {malformed[0]!r}")
    return {
        "columns": dict(pair.split("=", 1) for pair in columns or ()),
        "response_marker": response and response.replace("\\n", "\n"),
        "instruction_marker": instruction and instruction.replace("\\n", "\n"),
        "chat_template": template and template.read_text(encoding="utf-8-sig"),
    }
