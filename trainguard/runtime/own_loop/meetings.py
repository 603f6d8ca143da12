"""Keep the ranks of a loop together, though nothing makes them take the same number of steps."""

import torch.distributed as dist

from trainguard.hf.trainer.own_loop import OwnLoop
from trainguard.runtime.arrival import Arrival
from trainguard.runtime.judge import Judge
from trainguard.runtime.publisher import Publisher
from trainguard.runtime.ranks import Ranks


def join_ranks(judge: Judge, loop: OwnLoop) -> None:
    """Give the judge its ranks, and the publisher of this rank."""
    judge.join_ranks(loop.args, None)
    with judge.safely("publishing-the-report"):
        judge.publisher = Publisher.of_own_loop(judge, loop)


class Meetings:
    """Before any collective, the ranks find out through their store whether all have come to the same point."""

    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._previous: Arrival | None = None

    def meet(self, point: str) -> bool:
        """If a rank does not come, as under DDP's join(), each judges alone from here on and this returns False."""
        judge, ranks, is_together = self._judge, self._judge.ranks, False
        if ranks.size == 1:
            return True
        with judge.safely("joining-the-ranks"):
            # accelerator.end_training() ends the process group, and may be inside the block.
            arrival = ranks.arrive_at(point) if dist.is_initialized() else None
            is_together = arrival is not None and arrival.have_all_arrived()
            if is_together and self._previous is not None and ranks.rank == 0:
                self._previous.forget()
            self._previous = arrival
        if not is_together:
            judge.ranks = Ranks(ranks.rank, why_apart=f"not every rank came to {point}")
        return is_together
