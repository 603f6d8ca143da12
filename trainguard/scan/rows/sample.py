"""Batches that are kept, to be judged together as rows."""

from trainguard.core.facts.ragged import Sequences
from trainguard.scan.media.batch import Media
from trainguard.scan.rows.batch import Collated
from trainguard.scan.rows.targets import Targets


class Sample:
    """Collects batches of one layout, and counts their rows and tokens."""

    def __init__(self) -> None:
        self.batches: list[Collated] = []
        self.rows = 0
        self.tokens = 0

    def add(self, batch: Collated) -> None:
        if len(batch) and (not self.batches or len(batch.sides) == len(self.batches[0].sides)):
            self.batches.append(batch)
            self.rows += len(batch)
            self.tokens += sum(len(side.ids.values) for side in batch.sides)

    def joined(self) -> Collated:
        sides = [Sequences.stack(parts) for parts in zip(*(batch.sides for batch in self.batches), strict=True)]
        targets = [batch.targets for batch in self.batches if batch.targets is not None]
        return Collated(
            sides=sides,
            targets=Targets.stack(targets) if len(targets) == len(self.batches) else None,
            media=Media.joined([batch.media for batch in self.batches]),
        )
