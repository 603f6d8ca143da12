"""What comparing the gradient with the plain one costs, against a training step of the same run."""

import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
import transformers as hf

from tests import kit
from trainguard import TrainGuard
from trainguard.checks.gradient.watch import PlainGradient

MODEL = "HuggingFaceTB/SmolLM2-135M"
RUNS = {
    "All weights, float32, 2 rows of 30 tokens": (torch.float32, False, 0),
    "LoRA with dropout, bfloat16, 2 rows of 400 tokens": (torch.bfloat16, True, 4),
}


def measure(dtype, has_adapter, fillers, rehearses):
    """The CPU seconds of the comparison and of the last step, and the process's peak memory in MB."""
    seconds = {}

    def timed(name, method):
        def call(*args, **kwargs):
            start = time.process_time()
            result = method(*args, **kwargs)
            seconds[name] = time.process_time() - start
            return result

        return call

    rows = [
        {"prompt": kit.FILLER * fillers + question, "completion": " " + answer} for question, answer, _ in kit.facts()
    ]
    extra = {"peft_config": kit.lora(r=8, target_modules="all-linear", lora_dropout=0.05)} if has_adapter else {}
    with tempfile.TemporaryDirectory() as folder:
        trainer = kit.sft(
            TrainGuard(rehearse=rehearses, quiet=True),
            rows,
            tok=hf.AutoTokenizer.from_pretrained(MODEL),
            model=hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype),
            extra=extra,
            output_dir=folder,
            gradient_checkpointing=True,
            learning_rate=1e-5,
        )
        trainer.remove_callback(hf.PrinterCallback)
        with (
            mock.patch.object(PlainGradient, "look", timed("comparison", PlainGradient.look)),
            mock.patch.object(hf.Trainer, "training_step", timed("step", hf.Trainer.training_step)),
        ):
            trainer.train()
    return seconds.get("comparison"), seconds["step"], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def in_a_new_process(*settings):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(measure, *settings).result()


def table():
    print("| SmolLM2-135M under SFTTrainer | The comparison | In training steps | Peak memory | With no rehearsal |")
    print("|---|---|---|---|---|")
    for name, settings in RUNS.items():
        (comparison, step, peak), (_, _, usual) = (
            in_a_new_process(*settings, rehearses) for rehearses in (True, False)
        )
        print(f"| {name} | {comparison:.1f} s | {comparison / step:.1f} | {peak:,} MB | {usual:,} MB |")
