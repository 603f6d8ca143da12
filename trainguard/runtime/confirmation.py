"""Hold back what was found in the confined child, unless the same rows read alike outside it."""

from __future__ import annotations

from trainguard.adapters.dataset.confirmation import is_read_as_in_training
from trainguard.adapters.trainer.splits import TRAIN
from trainguard.ledger.hits import Hit
from trainguard.runtime.run import Run

_ROWS_OF_EACH_HIT = 2


def confirmed(run: Run, hits: list[Hit]) -> list[Hit]:
    """The hits of the set-up, without those of a split that reads otherwise. Its batches are judged as they come."""
    judge = run.judge
    while run.confined:
        name, (split, source) = run.confined.popitem()
        about_it = [hit for hit in hits if hit.split == name]
        loud = [hit for hit in judge.ledger.root_causes(about_it) if hit.finding.severity.weight]
        rows = [row for hit in loud for row in hit.finding.rows[:_ROWS_OF_EACH_HIT]]
        stops = run.is_live and any(judge.options.stops_at(hit.finding) for hit in loud)
        if loud and not is_read_as_in_training(split, source, rows, judge.options.scan_seconds, stops=stops):
            reason = f"{name} gives other rows when it is read early, in a confined process"
            judge.ledger.withdraw(split.origin, about_it, reason)
            hits = [hit for hit in hits if hit.split != name]
            run.setup_facts = [facts for facts in run.setup_facts if facts.origin.split != name]
            if name == TRAIN:
                run.unscanned_because = reason
    return hits
