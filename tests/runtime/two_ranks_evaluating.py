"""Runs under torch.distributed.run: plays runs that evaluate and save, and writes what this rank saw."""

import hashlib
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers as hf

from tests import kit
from tests.runtime.two_ranks import PAD, RANK, TOK
from trainguard import TrainGuard, TrainGuardError
from trainguard.runtime import arrival


def crash(*args, **kwargs):
    raise LookupError("mine")


class CannotSave(hf.Trainer):
    def _save(self, *args, **kwargs):
        if self.args.should_save:
            crash()


class CrashesOnSecondRank(hf.Trainer):
    """The first rank is then left in the evaluation's gather."""

    def prediction_step(self, *args, **kwargs):
        return crash() if RANK == 1 else super().prediction_step(*args, **kwargs)


def crash_at_the_second_evaluation():
    metrics = iter([lambda: {}, crash])
    return lambda given: next(metrics)()


RUNS = {
    "healthy-rehearsed": dict,
    "metric-crashes": lambda: {"metrics": crash},
    "metric-decodes-padding": lambda: {"metrics": lambda given: TOK.batch_decode(given.label_ids)},
    "best-metric-missing": lambda: {"metric_for_best_model": "f1"},
    "metric-and-save-crash": lambda: {
        "metrics": crash_at_the_second_evaluation(),
        "cls": CannotSave,
        "metric_for_best_model": "loss",
        "eval_steps": 1,
    },
    "rehearsed-crash": lambda: {"metrics": crash},
    "rehearsed-save-crash": lambda: {"cls": CannotSave},
    "lone-crash": lambda: {"cls": CrashesOnSecondRank},
}


def play(name, guard):
    settings = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 50, **RUNS[name]()}
    extra = {"compute_metrics": settings.pop("metrics", lambda given: {"noise": torch.rand(()).item()})}
    parts = {"model": kit.gpt2(TOK), "collator": PAD, "held_out": kit.chat_rows(TOK, 12, 1), "extra": extra}
    sizes = {"max_steps": 4, "per_device_eval_batch_size": 2, "ddp_find_unused_parameters": False}
    trainer = kit.trainer(guard, output_dir=name, **parts, **sizes, **settings)
    seen = {"error": None, "checkpoint": None}
    try:
        trainer.train()
    except TrainGuardError as error:
        seen = {"error": kit.codes(error.findings), "checkpoint": error.checkpoint}
    except LookupError as error:
        if name == "lone-crash":
            raise
        seen["error"] = repr(error)
    flat = torch.cat([weight.detach().flatten() for weight in trainer.model.parameters()])
    return {
        **seen,
        "step": trainer.state.global_step,
        "weights": hashlib.sha256(flat.numpy().tobytes()).hexdigest(),
        "passed": guard.report.passed if guard else (),
        "crashed": guard.report.crashed if guard else (),
    }


def main():
    results = {}
    for name in sys.argv[1:]:
        arrival._PATIENCE_SECONDS = 2 if name == "lone-crash" else 60
        results[name] = play(name, TrainGuard(rehearse="rehearsed" in name))
        if "healthy" in name:
            results[name]["unguarded"] = play(name, None)["weights"]
    Path(f"rank{RANK}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
