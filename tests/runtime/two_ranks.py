"""Runs under torch.distributed.run: plays each named run in turn, and writes what this rank saw."""

import hashlib
import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
import transformers as hf

from tests import kit
from trainguard import GuardedTrainer, TrainGuard, TrainGuardError, masked_mean
from trainguard.runtime import arrival
from trainguard.scan.rows.scanner import Scanner

RANK = int(os.environ["RANK"])
TOK = kit.tokenizer()
PAD = hf.DataCollatorForSeq2Seq(TOK, padding="max_length", max_length=48)


class OnSecondRank:
    """A collator that goes wrong on rank 1, on its third call. It behaves when a forked child runs it early."""

    def __init__(self, spoil):
        self.spoil, self.calls, self.process = spoil, iter(range(999)), os.getpid()

    def __call__(self, rows):
        batch = PAD(rows)
        if next(self.calls) == 2 and RANK == 1 and os.getpid() == self.process:
            self.spoil(batch)
        return batch


class Restartable(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class BypassesDdp(hf.Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        return super().compute_loss(self.model, inputs, *args, **kwargs)


class UnsplitLoader(hf.Trainer):
    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(self.train_dataset, batch_size=2, collate_fn=PAD)


class ShrinksOnFirstRank(hf.Trainer):
    def training_step(self, *args, **kwargs):
        loss = super().training_step(*args, **kwargs)
        if RANK == 0 and self.state.global_step == 2:
            self.model.transformer.ln_f.weight.data *= 0.5
        return loss


class Redraws(hf.Trainer):
    """Rank 1 passes over a batch in step 2."""

    def get_batch_samples(self, batches, *args, **kwargs):
        if RANK == 1 and self.state.global_step == 1:
            next(batches)
        return super().get_batch_samples(batches, *args, **kwargs)


def remaking_batches(trainer):
    """Rank 1 trains on a copy of each batch."""
    if RANK == 1:
        trainer.add_callback(callback := hf.TrainerCallback())

        def remake(*args, **kwargs):
            step = trainer.training_step
            trainer.training_step = lambda model, inputs, *rest: step(model, dict(inputs), *rest)

        callback.on_train_begin = remake


class LoneStop(hf.Trainer):
    """Rank 1 meets a checked computation's error. Rank 0 then crashes, as it would on the lost connection."""

    def training_step(self, *args, **kwargs):
        if self.state.global_step < 2:
            return super().training_step(*args, **kwargs)
        if RANK == 1:
            return masked_mean(torch.ones(1), torch.zeros(1))
        dist.barrier()
        raise ConnectionError("closed by peer")

    def train(self):
        try:
            super().train()
        except ConnectionError:
            pass
        except TrainGuardError:
            dist.barrier()
            raise


def unreadable(*args, **kwargs):
    raise RuntimeError("unreadable")


def bad_id(batch):
    batch["input_ids"][0, 1] = 9999


def crash(batch):
    raise KeyError("lost column")


def with_bad_row(index):
    rows = kit.chat_rows(TOK, 48)
    rows[index]["input_ids"][1] = 9999
    return rows


def sharded():
    from transformers.distributed import DistributedConfig

    if RANK == 0:
        kit.llama(TOK).save_pretrained("model")
    dist.barrier()
    model = hf.LlamaForCausalLM.from_pretrained("model", distributed_config=DistributedConfig(fsdp_size=2))
    assert hasattr(model.lm_head.weight, "to_local")
    return model


NAN_ON_SECOND_RANK = kit.nan_at(3 if RANK == 1 else 0)
RUNS = {
    "healthy": dict,
    "healthy-stream": lambda: {"rows": kit.stream(kit.chat_rows(TOK, 48))},
    "healthy-uneven-streams": lambda: {
        "rows": Restartable(kit.chat_rows(TOK, 8 + 4 * RANK)),
        "accelerator_config": {"dispatch_batches": False},
    },
    "healthy-guard-on-one-rank": dict,
    "healthy-redraw": lambda: {"cls": Redraws},
    "healthy-remade-batches": dict,
    "healthy-other-options": lambda: {"held_out": kit.chat_rows(TOK, 8, 1)},
    "healthy-without-gloo": dict,
    "healthy-mixin": lambda: {"cls": GuardedTrainer},
    "healthy-tiny-dataset": lambda: {"rows": kit.chat_rows(TOK, 2)},
    "forward-bypasses-ddp": lambda: {"cls": BypassesDdp},
    "edit-on-first-rank": lambda: {"cls": ShrinksOnFirstRank},
    "loader-not-split": lambda: {"cls": UnsplitLoader},
    "workers-repeat": lambda: {"rows": Restartable(kit.chat_rows(TOK, 48)), "dataloader_num_workers": 2},
    "guard-crashes": dict,
    "lone-stop": lambda: {"cls": LoneStop},
    "bad-row": lambda: {"rows": with_bad_row(40)},
    "bad-id": lambda: {"collator": OnSecondRank(bad_id)},
    "bad-id-stream": lambda: {"rows": kit.stream(with_bad_row(10))},
    "nan-loss": lambda: {"cls": NAN_ON_SECOND_RANK, "save_strategy": "steps", "save_steps": 50},
    "skipped-id": lambda: {"collator": OnSecondRank(bad_id)},
    "skipped-loss": lambda: {"cls": NAN_ON_SECOND_RANK},
    "collator-crash": lambda: {"collator": OnSecondRank(crash)},
    "private-collator-crash": lambda: {"collator": OnSecondRank(crash)},
    "fsdp-healthy": lambda: {"model": sharded()},
    "fsdp-nan-loss": lambda: {
        "model": sharded(),
        "save_only_model": True,
        "cls": NAN_ON_SECOND_RANK,
        "save_strategy": "steps",
        "save_steps": 50,
    },
    "fsdp-bad-id": lambda: {"model": sharded(), "collator": OnSecondRank(bad_id)},
}


def play(name, guard):
    settings = {"rows": kit.chat_rows(TOK, 48), "model": kit.gpt2(TOK), "collator": PAD, **RUNS[name]()}
    if guard is None and settings.get("cls") is GuardedTrainer:
        del settings["cls"]
    trainer = kit.trainer(guard, output_dir=name, max_steps=4, ddp_find_unused_parameters=False, **settings)
    if name == "healthy-remade-batches":
        remaking_batches(trainer)
    seen = {"error": None}
    try:
        trainer.train()
    except TrainGuardError as error:
        seen = {"error": str(error), "checkpoint": error.checkpoint, "cause": repr(error.__cause__)}
    tensors = [one.to_local() if hasattr(one, "to_local") else one for one in trainer.model.parameters()]
    flat = torch.cat([tensor.detach().flatten() for tensor in tensors])
    crashed = [str(entry) for entry in guard.report.skipped if entry.crashed] if guard else []
    findings = kit.codes(guard.report.findings) if guard else []
    return {
        **seen,
        "weights": hashlib.sha256(flat.numpy().tobytes()).hexdigest(),
        "finite": bool(flat.isfinite().all()),
        "crashed": crashed,
        "findings": findings,
        "texts": [str(finding) for finding in guard.report.warnings] if guard else [],
        "passed": guard.report.passed if guard else [],
        "skipped": [entry.code for entry in guard.report.skipped] if guard else [],
    }


def main():
    results, scan, sizes = {}, Scanner.scan, []
    Scanner.scan = lambda scanner, rows: sizes.append(len(rows)) or scan(scanner, rows)
    for name in sys.argv[1:]:
        sizes.clear()
        options = {"skip_steps": int("skipped" in name), "excerpts": "private" not in name}
        options["rehearse"] = name == "healthy-other-options" and RANK == 0
        guard = None if "one-rank" in name and RANK else TrainGuard(**options)
        arrival._PATIENCE_SECONDS = 0.5 if "one-rank" in name or name == "lone-stop" else 60
        with ExitStack() as patches:
            if name == "guard-crashes" and RANK == 1:
                patches.enter_context(patch("trainguard.checks.optimizer.watch.sample_weights", unreadable))
                patches.enter_context(patch("trainguard.checks.dataloader.watch.hash_rows", unreadable))
            if name == "healthy-without-gloo":
                patches.enter_context(patch("trainguard.runtime.ranks._groups", []))
                patches.enter_context(patch.object(dist, "new_group", unreadable))
            results[name] = {**play(name, guard), "largest_scan": max(sizes, default=0)}
        if "healthy" in name:
            results[name]["unguarded"] = play(name, None)["weights"]
    Path(f"rank{RANK}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
