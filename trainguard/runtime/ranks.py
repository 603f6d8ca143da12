"""Agreement between the processes of one run. Every rank must make the same calls in the same order."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from trainguard.ledger.hits import Hit

_Value = TypeVar("_Value")
# One gloo group for each default group. It is on the host, so that a vote never waits for the GPU.
_groups: list[tuple[Any, Any]] = []


class Ranks:
    """The processes that vote together. `Ranks()` is this process alone, and `join` finds the others."""

    def __init__(self, rank: int = 0, size: int = 1, group: Any = None) -> None:
        self.rank, self.size, self._group = rank, size, group

    @staticmethod
    def join(args: Any) -> Ranks:
        # A script may use torch.distributed for something else and train in one process. DeepSpeed may start the
        # group after Accelerate has counted the processes.
        is_shared = args.world_size > 1 or getattr(args, "deepspeed_plugin", None) is not None
        if not (is_shared and dist.is_available() and dist.is_initialized()) or dist.get_world_size() < 2:
            return Ranks()
        if not _groups or _groups[0][0] is not dist.group.WORLD:
            timeout = timedelta(seconds=args.ddp_timeout)
            _groups[:] = [(dist.group.WORLD, dist.new_group(backend="gloo", timeout=timeout))]
        return Ranks(dist.get_rank(), dist.get_world_size(), _groups[0][1])

    def gather(self, value: _Value) -> list[_Value]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def pool(self, hits: Sequence[Hit]) -> list[Hit]:
        """Every rank's hits, in the same order on each. With none anywhere it costs one small reduction."""
        if self.size == 1:
            return list(hits)
        flag = torch.tensor([len(hits)], dtype=torch.int32, device="cpu")
        dist.all_reduce(flag, group=self._group)
        if not flag.item():
            return []
        found: dict[tuple[object, ...], tuple[Hit, list[int]]] = {}
        for rank, theirs in enumerate(self.gather(list(hits))):
            for hit in theirs:
                _, ranks = found.setdefault((hit.finding.code, hit.finding.severity, hit.split), (hit, []))
                if rank not in ranks:
                    ranks.append(rank)
        return [self.located(hit, ranks) for hit, ranks in found.values()]

    def located(self, hit: Hit, ranks: Sequence[int]) -> Hit:
        if self.size == 1:
            return hit
        if len(ranks) == self.size:
            return hit.located("every rank")
        return hit.located(f"{'ranks' if len(ranks) > 1 else 'rank'} {', '.join(map(str, ranks))}")
