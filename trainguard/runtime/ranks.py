"""Agreement between the processes of one run. Every rank must make the same calls in the same order."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from trainguard.core.hits import Hit
from trainguard.core.registry import all_checks
from trainguard.core.settings.options import Options
from trainguard.hf import compat
from trainguard.runtime.arrival import Arrival

_Value = TypeVar("_Value")
# One gloo group for each default group. It is on the host, so that a vote never waits for the GPU.
_groups: list[tuple[Any, Any]] = []
# Each rank connects to every other, so a large run gets longer.
_SECONDS_TO_CONNECT, _SECONDS_PER_RANK = 15.0, 0.1
# These decide which collectives a rank makes, when it stops, and what it may send to the others.
_SHARED_OPTIONS = ("fail_on", "ignore", "severity", "skip_steps", "rehearse", "save_on_stop", "excerpts")


class Ranks:
    """The processes that vote together. `Ranks()` is this process alone, and `join` finds the others."""

    def __init__(
        self, rank: int = 0, size: int = 1, group: Any = None, *, why_apart: str = "", arrival: Arrival | None = None
    ) -> None:
        """`why_apart` is for one of several ranks that has to judge alone."""
        self.rank, self.size, self._group, self.why_apart = rank, size, group, why_apart
        self._arrival = arrival
        # The datasets that all ranks hold alike, and that the first judges for all.
        self.shared_splits: set[str] = set()

    @staticmethod
    def join(args: Any, arrival: Arrival | None, options: Options) -> Ranks:
        """All ranks together, if each has a guard and they would all decide alike. Otherwise this rank alone."""
        if arrival is None:
            return Ranks()
        if not arrival.have_all_arrived():
            return Ranks(dist.get_rank(), why_apart="not every rank has a guard", arrival=arrival)
        if not _groups or _groups[0][0] is not dist.group.WORLD:
            if (group := _connect(args, arrival)) is None:
                reason = "gloo could not connect the ranks (GLOO_SOCKET_IFNAME chooses its network interface)"
                return Ranks(dist.get_rank(), why_apart=reason, arrival=arrival)
            _groups[:] = [(dist.group.WORLD, group)]
        ranks = Ranks(dist.get_rank(), dist.get_world_size(), _groups[0][1], arrival=arrival)
        mine = {**{name: getattr(options, name) for name in _SHARED_OPTIONS}, "checks": set(all_checks())}
        everyone = ranks.gather(mine)
        if differing := [name for name in mine if any(theirs[name] != mine[name] for theirs in everyone)]:
            return Ranks(ranks.rank, why_apart=f"the ranks' guards differ in {', '.join(differing)}", arrival=arrival)
        return ranks

    @property
    def is_apart(self) -> bool:
        return bool(self.why_apart)

    def arrive_at(self, point: str) -> Arrival | None:
        """Note that this rank has reached a point that others may not. It is no collective. None in one process."""
        return None if self._arrival is None else self._arrival.at(point)

    @property
    def is_whole_run(self) -> bool:
        """Whether this process is all of the run, so that what it decides alone holds for all."""
        return self.size == 1 and not self.is_apart

    def gather(self, value: _Value) -> list[_Value]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def send_to_first(self, value: _Value) -> list[_Value]:
        """Every rank's value on the first rank, and none on the others."""
        values: list[Any] = [None] * self.size if self.rank == 0 else []
        dist.gather_object(value, values or None, dst=0, group=self._group)
        return values

    def pool(self, hits: Sequence[Hit]) -> list[Hit]:
        """Every rank's hits, in the same order on each. With none anywhere it costs one small reduction."""
        if self.size == 1:
            return [self.located(self._weighed(hit, [self.rank]), [self.rank]) for hit in hits]
        flag = torch.tensor([len(hits)], dtype=torch.int32, device="cpu")
        dist.all_reduce(flag, group=self._group)
        if not flag.item():
            return []
        found: dict[tuple[object, ...], tuple[Hit, list[int]]] = {}
        for rank, theirs in enumerate(self.gather(list(hits))):
            for hit in theirs:
                _, ranks = found.setdefault((hit.finding.code, hit.finding.severity, hit.split, hit.scope), (hit, []))
                is_shared = hit.split in self.shared_splits and not hit.scope.is_batch
                ranks += [other for other in (range(self.size) if is_shared else [rank]) if other not in ranks]
        return [self.located(self._weighed(hit, ranks), ranks) for hit, ranks in found.values()]

    def _weighed(self, hit: Hit, ranks: Sequence[int]) -> Hit:
        is_on_every_rank = len(ranks) == self.size and not self.is_apart
        return hit.at_most_a_warning() if hit.needs_every_rank and not is_on_every_rank else hit

    def located(self, hit: Hit, ranks: Sequence[int]) -> Hit:
        if self.is_whole_run:
            return hit
        if len(ranks) == self.size > 1:
            return hit.located("every rank")
        return hit.located(f"{'ranks' if len(ranks) > 1 else 'rank'} {', '.join(map(str, ranks))}")


def _connect(args: Any, arrival: Arrival) -> Any | None:
    """A gloo group of all ranks. None on every rank if any could not join it, as where only NCCL finds a network."""
    # The ranks must wait for each other as long as the run's own group would, as for a long save on one of them.
    timeout = max(timedelta(seconds=args.ddp_timeout), compat.timeout_of_default_group(args.device))
    # One may still be starting its tracker, and the short time to connect must not run meanwhile.
    if not arrival.at("connect").have_all_arrived(timeout.total_seconds()):
        return None
    seconds, group = _SECONDS_TO_CONNECT + _SECONDS_PER_RANK * dist.get_world_size(), None
    with suppress(Exception):
        unproven = dist.new_group(backend="gloo", timeout=timedelta(seconds=seconds))
        dist.all_reduce(torch.zeros(1, device="cpu"), group=unproven)
        group = unproven
    if not arrival.have_all_succeeded("gloo", has_succeeded=group is not None, seconds=2 * seconds):
        return None
    return compat.with_timeout(group, timeout)
