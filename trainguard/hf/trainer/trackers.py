"""The experiment trackers that a trainer reports to. The guard starts none, and adds to none of their step logs."""

import sys
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

from transformers.integrations import TensorBoardCallback, WandbCallback

# W&B refuses longer ones.
_MAX_ALERT_TITLE_LENGTH, _MAX_ALERT_LENGTH = 63, 4000


class Tracker:
    """Each takes what it can show."""

    name: str

    def add_finding(self, code: str, text: str, step: int) -> None:
        """A warning or an error, once, as it is found."""

    def show_state(self, verdict: str, counts: Mapping[str, int], findings: str, step: int) -> None:
        """The report so far."""

    def alert(self, title: str, text: str) -> None:
        """The run has been stopped."""


class TensorBoard(Tracker):
    name = "TensorBoard"

    def __init__(self, callback: Any) -> None:
        self._callback, self._writer = callback, callback.tb_writer

    def add_finding(self, code: str, text: str, step: int) -> None:
        self._add_text(f"trainguard/{code}", text, step)

    def show_state(self, verdict: str, counts: Mapping[str, int], findings: str, step: int) -> None:
        self._add_text("trainguard/verdict", verdict, step)

    def _add_text(self, tag: str, text: str, step: int) -> None:
        # It is read as Markdown, where an indent keeps it as it is.
        self._writer.add_text(tag, textwrap.indent(text, "    "), step)
        self._writer.flush()
        # The callback closes its writer as training ends, and writing to it has opened it again.
        if self._callback.tb_writer is not self._writer:
            self._writer.close()


class WeightsAndBiases(Tracker):
    """It writes the run's summary, because each `log` would move W&B's own step count."""

    name = "W&B"

    def __init__(self, run: Any) -> None:
        self._run = run

    def show_state(self, verdict: str, counts: Mapping[str, int], findings: str, step: int) -> None:
        state = {"verdict": verdict, "findings": findings, **counts}
        self._run.summary.update({f"trainguard/{name}": value for name, value in state.items()})

    def alert(self, title: str, text: str) -> None:
        # It counts bytes.
        short = text.encode()[:_MAX_ALERT_LENGTH].decode(errors="ignore")
        self._run.alert(title=title[:_MAX_ALERT_TITLE_LENGTH], text=short, level="ERROR")


def started_trackers(callbacks: Iterable[Any]) -> list[Tracker]:
    """Those that `report_to` adds come before the user's callbacks, so they have started when the guard does."""
    trackers: list[Tracker] = []
    for callback in callbacks:
        if isinstance(callback, TensorBoardCallback) and callback.tb_writer is not None:
            trackers.append(TensorBoard(callback))
        elif isinstance(callback, WandbCallback) and (run := sys.modules["wandb"].run) is not None:
            trackers.append(WeightsAndBiases(run))
    return trackers
