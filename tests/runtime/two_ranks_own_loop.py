"""Loops under guard_loop on two DDP ranks. Each rank writes what it saw of each loop."""

import json
import sys
from contextlib import nullcontext
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from tests import kit
from tests.loop_kit import language_model
from trainguard import TrainGuardError
from trainguard.runtime import arrival


def train(name, parts):
    is_second = dist.get_rank() == 1
    for number, batch in enumerate(parts.loader, 1):
        if name == "healthy-uneven" and is_second and number > 8:
            break
        if is_second and number == 5 and name in ("bad-id", "bad-label"):
            batch["input_ids" if name == "bad-id" else "labels"][0, -1] = 60_000
        if name == "healthy" and not is_second:  # an evaluation on one rank, with gradients on
            with torch.random.fork_rng():
                parts.model.module(**batch)
        with parts.model.no_sync() if number % 2 and name != "healthy-uneven" else nullcontext():
            loss = (parts.model.module if name == "bypasses-ddp" else parts.model)(**batch).loss
            (loss + (torch.nan if name == "nan-loss" and is_second and number == 5 else 0)).backward()
        if number % 2 == 0 and name != "no-step":
            parts.optimizer.step()
            parts.optimizer.zero_grad()


def play(name, is_guarded=True):
    parts, error, guard = language_model(lambda tok: kit.chat_rows(tok, 48)), None, None
    rows = parts.loader.dataset
    sampler = None if name == "loader-not-split" else DistributedSampler(rows)
    loader = DataLoader(rows, 2, sampler=sampler, collate_fn=parts.loader.collate_fn)
    parts = replace(parts, model=DistributedDataParallel(parts.model), loader=loader)
    try:
        with parts.guarded(output_dir=name) if is_guarded else nullcontext() as guard:
            with parts.model.join() if name == "healthy-uneven" else nullcontext():
                train(name, parts)
            if name == "group-ended":
                dist.barrier()
                dist.destroy_process_group()
    except TrainGuardError as stop:
        error = str(stop)
    return {
        "error": error,
        "findings": guard and kit.codes(guard.report.findings),
        "crashed": guard and guard.report.crashed,
        "passed": guard and guard.report.passed,
        "weights": [weight.double().sum().item() for weight in parts.model.parameters()],
    }


def main():
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    results, rank = {}, dist.get_rank()
    for name in (*sys.argv[1:], "group-ended"):
        arrival._PATIENCE_SECONDS = 2 if name == "healthy-uneven" else 60
        dist.barrier()
        results[name] = play(name)
        if "healthy" in name:
            results[name]["unguarded"] = play(name, is_guarded=False)["weights"]
    Path(f"rank{rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
