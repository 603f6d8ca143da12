"""Everything that can be known of a trainer before step 1."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

from trainguard.adapters.dataset.collator_probe import Split
from trainguard.adapters.dataset.dropped_rows import read_dropped, whole_table
from trainguard.adapters.dataset.isolation import Unsafe
from trainguard.adapters.dataset.raw_columns import read_roles
from trainguard.adapters.dataset.sources import ArrowSource, open_source
from trainguard.adapters.dataset.split_reader import SplitReader
from trainguard.adapters.dataset.table_scan import Chunks
from trainguard.adapters.protocols import OnlineTrainer, Trainer
from trainguard.adapters.rows.setup import Setup
from trainguard.adapters.trainer.objectives import read_objective, read_sampling
from trainguard.adapters.trainer.parameters import read_parameters
from trainguard.adapters.trainer.schedule import read_schedule
from trainguard.adapters.trainer.setup import read_setup
from trainguard.adapters.trainer.splits import TRAIN, eval_splits, train_split
from trainguard.facts.base import Facts, Origin, Scope, Task, Unavailable
from trainguard.facts.batches import BatchFacts
from trainguard.facts.model import ModelFacts
from trainguard.facts.preference import ObjectiveFacts, SamplingFacts
from trainguard.facts.rows import OverlapFacts, RowFacts
from trainguard.facts.training import ParameterFacts, ScheduleFacts
from trainguard.ledger.account import Hit, crash_reason
from trainguard.runtime.judge import Judge


@dataclass(eq=False)
class Preflight:
    """Reading is spread over the ranks of the judge, so each of them must call `run`."""

    trainer: Trainer
    judge: Judge
    # The prepared train loader, once training has begun.
    loader: Any = None
    # Whether each micro-batch will be checked too.
    is_live: bool = False
    setup: Setup = field(default_factory=lambda: Setup(Task.OTHER, ModelFacts()))
    train: Split | None = None
    removed_columns: tuple[str, ...] = ()
    # Why the labels of some train rows were not judged.
    blocked: str = ""
    _facts: list[Facts] = field(default_factory=list)

    def run(self) -> list[Hit]:
        started, trainer = time.perf_counter(), self.trainer
        with self.judge.safely("reading-the-model"):
            self.setup = read_setup(trainer)
        task = self.setup.task
        self._read([ParameterFacts], lambda: [read_parameters(trainer, task, is_prepared=self.loader is not None)])
        self._read([ScheduleFacts], lambda: [read_schedule(trainer, self.loader, task)])
        if task in (Task.KTO, Task.PAIRS, Task.ONLINE):
            self._read([ObjectiveFacts], lambda: [read_objective(trainer, task)])
        if task is Task.ONLINE:
            self._read([SamplingFacts], lambda: [read_sampling(cast(OnlineTrainer, trainer))])
        if task is Task.OTHER:
            self._note_unknown_objective()
        self._read_data()
        facts, self._facts = self._facts, []
        hits = self.judge.look("checks", lambda: facts)
        with self.judge.safely("summary"):
            self.judge.ledger.overview.read(facts)
        self.judge.ledger.overview.lines["time"] = f"checked in {time.perf_counter() - started:.2f} s before step 1"
        return hits

    def _read(
        self, kinds: Iterable[type[Facts]], read: Callable[[], Iterable[Facts | None]], origin: Origin | None = None
    ) -> None:
        try:
            self._facts += [facts for facts in read() if facts is not None]
        except Exception as error:
            self._unavailable(origin or Origin(), crash_reason(error), kinds, crashed=True)

    def _unavailable(self, origin: Origin, reason: str, kinds: Iterable[type[Facts]], crashed: bool = False) -> None:
        if origin.split == TRAIN:
            self.blocked = reason
        self._facts.append(
            Unavailable(
                task=self.setup.task,
                origin=origin,
                kinds=tuple(kinds),
                reason=reason,
                crashed=crashed,
                batches_are_checked=self.is_live and origin.is_used and not crashed,
            )
        )

    def _note_unknown_objective(self) -> None:
        reason = (
            f"the objective of {type(self.trainer).__name__} on {self.setup.model.name} is unknown, "
            "so only the generic checks ran"
        )
        self._facts.append(
            Unavailable(task=Task.CAUSAL, kinds=(RowFacts, BatchFacts), reason=reason, except_for=Task.OTHER)
        )

    def _read_data(self) -> None:
        splits: list[Split] = []
        with self.judge.safely("finding-the-datasets"):
            self.train = train_split(self.trainer, self.loader)
            # An online trainer's rows are prompts, and its tokens are checked as they are generated.
            splits = [] if self.setup.task is Task.ONLINE else [self.train, *eval_splits(self.trainer)]
        readers: dict[str, SplitReader] = {}
        for split in splits:
            self._read(self.setup.data_kinds, partial(self._open, split, readers), split.origin)
        scans = self._scan_together(readers)
        for name, reader in readers.items():
            self._read(self.setup.data_kinds, partial(self._finish, reader, scans.get(name)), reader.split.origin)

    def _open(self, split: Split, readers: dict[str, SplitReader]) -> list[Facts | None]:
        setup, options, origin = self.setup, self.judge.options, split.origin
        own_loader = "get_eval_dataloader" if origin.is_eval else "get_train_dataloader"
        if split.dataset is None:
            self._unavailable(
                origin, f"{origin.split} is not set, or comes from a custom {own_loader}", setup.data_kinds
            )
            return []
        if origin.is_eval and getattr(self.trainer.args, "predict_with_generate", False) and setup.task is Task.CAUSAL:
            setup = replace(
                setup, model=replace(setup.model, custom_loss="the eval labels are references for generation")
            )
        dropped = read_dropped(setup, split)
        if dropped and dropped.dropped and dropped.dropped == dropped.given and setup.task is Task.CAUSAL:
            # The rows themselves tell why they are masked.
            split, dropped = replace(split, dataset=whole_table(split.dataset)), None
        try:
            source = open_source(split.dataset, options.scan_seconds)
        except Unsafe as reason:
            self._unavailable(origin, f"{origin.split} {reason}", setup.data_kinds)
            return []
        shows_progress = self.judge.prints and not options.quiet
        readers[origin.split] = SplitReader(setup, split, source, options.scan_seconds, shows_progress)
        return [dropped]

    def _scan_together(self, readers: dict[str, SplitReader]) -> dict[str, Chunks]:
        """Each rank scans its share of the datasets that all hold alike. Two collectives, whatever goes wrong."""
        ranks = self.judge.ranks
        if ranks.size == 1:
            return {}
        fingerprints: dict[str, object] = {}
        with self.judge.safely("sharing-the-scan"):
            fingerprints = {name: reader.fingerprint for name, reader in readers.items()}
        everyone = ranks.gather(fingerprints)
        shared = [
            name for name, mine in fingerprints.items() if mine and all(other.get(name) == mine for other in everyone)
        ]
        own: dict[str, Chunks] = {}
        with self.judge.safely("sharing-the-scan"):
            own = {name: readers[name].scan(ranks.rank, ranks.size) for name in shared}
        shares = ranks.gather(own)
        whole = [name for name in shared if all(name in share for share in shares)]
        return {name: [chunk for share in shares for chunk in share[name]] for name in whole}

    def _finish(self, reader: SplitReader, chunks: Chunks | None) -> list[Facts | None]:
        origin, task = reader.split.origin, self.setup.task
        found: list[Facts | None] = [*reader.facts(chunks)]
        if reader.blocked:
            self._unavailable(origin, reader.blocked, self.setup.data_kinds)
        if not origin.is_eval:
            self.removed_columns = reader.removed_columns
            if isinstance(reader.source, ArrowSource):
                found.append(read_roles(reader.source, self.setup.live_tokenizer, task, origin))
            return found
        train, held_out = _whole_rows(self._facts, TRAIN), _whole_rows(found, origin.split)
        if train and held_out:
            found.append(OverlapFacts(task=task, origin=held_out.origin, train=train, held_out=held_out))
        else:
            self._unavailable(origin, f"{origin.split} or the train set was not read in full", [OverlapFacts])
        return found


def _whole_rows(found: Iterable[Facts | None], split: str) -> RowFacts | None:
    rows = (one for one in found if isinstance(one, RowFacts))
    return next((one for one in rows if one.origin.split == split and one.origin.scope is Scope.WHOLE), None)
