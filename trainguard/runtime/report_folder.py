"""Where a run's report is written."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path

from trainguard.findings import Report

_JSON, _PAGE = "report.json", "report.html"


class ReportFolder:
    """`output_dir/_trainguard`, or `output_dir.trainguard` where the report could block a rerun.

    Many training scripts refuse an output_dir that holds something but no checkpoint. So the report of a run that has
    not finished is never the first thing in it. `trial` is the subfolder of one run in a hyperparameter search.
    """

    def __init__(self, output_dir: str, trial: str = "") -> None:
        self._output_dir = Path(os.path.abspath(output_dir))
        self._inside = self._output_dir / "_trainguard" / trial
        self._beside = Path(f"{self._output_dir}.trainguard")
        self._has_written_inside = False

    @property
    def is_output_dir_empty(self) -> bool:
        return not (os.path.isdir(self._output_dir) and os.listdir(self._output_dir))

    def write(self, report: Report, *, has_finished: bool) -> Path:
        """Return the page's path. A reader sees each file whole or not at all."""
        texts = {_JSON: json.dumps(report.to_dict(), indent=2), _PAGE: report.to_html()}
        if self.is_output_dir_empty and not has_finished:
            self._beside.mkdir(parents=True, exist_ok=True)
            # It may quote the data, and a rule that keeps output_dir out of git does not cover it.
            _replace(self._beside, {".gitignore": "*\n", **texts})
            return self._beside / _PAGE
        self._inside.mkdir(parents=True, exist_ok=True)
        if not self._has_written_inside:
            self._keep_earlier_report()
            self._has_written_inside = True
        _replace(self._inside, texts)
        self._remove_the_one_beside()
        return self._inside / _PAGE

    def _keep_earlier_report(self) -> None:
        """A resume or a rerun must not cost the report that says why it was needed."""
        if not (self._inside / _JSON).is_file():
            return
        written = datetime.fromtimestamp((self._inside / _JSON).stat().st_mtime, timezone.utc)
        earlier = self._inside / "earlier" / written.strftime("%Y-%m-%dT%H%M%S.%fZ")
        earlier.mkdir(parents=True, exist_ok=True)
        for name in (_JSON, _PAGE):
            with suppress(FileNotFoundError):
                (self._inside / name).replace(earlier / name)

    def _remove_the_one_beside(self) -> None:
        with suppress(OSError):  # there is none, or it holds the user's files too
            for name in (_JSON, _PAGE, ".gitignore"):
                (self._beside / name).unlink()
            self._beside.rmdir()


def _replace(folder: Path, texts: dict[str, str]) -> None:
    for name, text in texts.items():
        draft = folder / f".{name}.{os.getpid()}"
        try:
            draft.write_text(text, encoding="utf-8")
            draft.replace(folder / name)
        finally:
            draft.unlink(missing_ok=True)
