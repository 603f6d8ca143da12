"""Print lines: in color on a terminal, and as they are in a log file or a notebook."""

from collections.abc import Sequence
from typing import TextIO

from trainguard.report.text import Line, plain

_STYLES = {
    "error": "bold red",
    "warning": "bold yellow",
    "info": "bold blue",
    "ok": "green",
    "headline": "bold",
    "label": "cyan",
    "note": "dim",
    "trained": "bold green",
    "masked": "dim",
    "padded": "dim blue",
    "truncated": "red",
}


def write(lines: Sequence[Line], stream: TextIO, color: bool | None = None) -> None:
    if color is None:
        # A tee that stands in for stderr often has only write and flush.
        color = hasattr(stream, "isatty") and stream.isatty()
    if not color:
        encoding = getattr(stream, "encoding", None) or "utf-8"
        print(plain(lines).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
        return
    from rich.console import Console
    from rich.text import Text

    console = Console(file=stream, force_terminal=True, force_jupyter=False, soft_wrap=True)
    for line in lines:
        # Text objects are never parsed as markup.
        console.print(Text.assemble(*((text, _STYLES.get(style, "")) for text, style in line)))
