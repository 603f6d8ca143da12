"""Put findings into the words of the run's framework: its names for settings, and its own ways out."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from trainguard.adapters.frameworks import kind_of
from trainguard.adapters.frameworks.profile import Remedy
from trainguard.findings import Severity
from trainguard.ledger.hits import Hit
from trainguard.runtime.run import Run

_TEXTS = ("message", "evidence", "cause", "fix")


def in_own_words(hits: Sequence[Hit], run: Run) -> list[Hit]:
    if hits:
        with run.judge.safely("naming-the-settings"):
            kind = kind_of(run.trainer)
            remedies = kind.read_remedies(run.trainer)
            return [_remedied(_renamed(hit, kind.settings.renamed), remedies.get(hit.finding.code)) for hit in hits]
    return list(hits)


def _renamed(hit: Hit, names: Mapping[str, str]) -> Hit:
    if not names:
        return hit

    def rename(text: str) -> str:
        return re.sub(r"\w+", lambda word: names.get(word.group(), word.group()), text)

    finding = hit.finding
    return hit.with_finding(
        **{field: rename(getattr(finding, field)) for field in _TEXTS},
        public_texts=tuple((field, rename(text)) for field, text in finding.public_texts),
        edits=tuple(replace(edit, setting=rename(edit.setting)) for edit in finding.edits),
    )


def _remedied(hit: Hit, remedy: Remedy | None) -> Hit:
    if remedy is None:
        return hit
    finding = hit.finding
    edits = finding.edits if remedy.fix is None else remedy.edits
    return hit.with_finding(
        fix=remedy.fix or f"set {' and '.join(map(str, edits))}",
        edits=edits,
        severity=Severity.INFO if remedy.is_by_design else finding.severity,
        public_texts=tuple((field, text) for field, text in finding.public_texts if field != "fix"),
    )
