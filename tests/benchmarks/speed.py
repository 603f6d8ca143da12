"""CPU time against a baseline in the same run, on one thread, with every check on."""

import json
import statistics
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import datasets
import numpy as np
import psutil
import pyarrow as pa
import torch
import transformers as hf

import trainguard
from tests import kit
from tests.benchmarks import data
from trainguard.runtime.watchers.updates import is_watched
from trainguard.runtime.wraps import Wrap

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
pa.set_cpu_count(1)


def cpu_seconds(work, repeats=3):
    """The least of a few runs."""
    times = []
    for _ in range(repeats):
        started = time.process_time()
        work()
        times.append(time.process_time() - started)
    return min(times)


def clean(report):
    assert not kit.codes(report.findings) and not any(entry.crashed for entry in report.skipped), str(report)


# Each gives (the guard's work, the baseline) at `scale` times its standard size.


def scan(tokenizer, folder, scale):
    table = data.token_table(tokenizer, 100_000 * scale, folder / "rows.arrow")
    trainer = kit.trainer(None, table, tok=tokenizer, output_dir=str(folder))
    unshuffled = datasets.Dataset.from_file(str(folder / "rows.arrow"))
    options = {"load_from_cache_file": False, "keep_in_memory": True}
    return lambda: clean(trainguard.audit(trainer)), lambda: unshuffled.filter(
        lambda row: any(label != -100 for label in row["labels"]), **options
    )


def check_file(tokenizer, folder, scale):
    path = data.chat_file(10_000 * scale, folder / "chats.jsonl")

    def baseline():
        with open(path) as file:
            texts = [tokenizer.apply_chat_template(json.loads(line)["messages"], tokenize=False) for line in file]
        for at in range(0, len(texts), 1000):
            tokenizer(texts[at : at + 1000], add_special_tokens=False, return_attention_mask=False)

    return lambda: clean(trainguard.audit_data(path, tokenizer, max_length=4096, show_progress=False)), baseline


def check_tokens(tokenizer, folder, scale):
    path = data.token_file(400_000_000 * scale, folder / "tokens.bin")
    settings = {
        "sequence_length": 4096,
        "global_batch_size": 1024,
        "vocab_size": 50_257,
        "eos_token_id": 50_256,
        "show_progress": False,
    }
    return lambda: clean(trainguard.audit_tokens(path, **settings)), lambda: np.memmap(path, np.uint16, "r").max()


def mask(tokenizer, folder, scale):
    texts = [kit.render(tokenizer, chat) for chat in data.chats(10_000)]

    def tokenise():
        return [
            tokenizer(texts[at : at + 1000], return_attention_mask=False)["input_ids"]
            for at in range(0, len(texts), 1000)
        ]

    table = datasets.Dataset.from_dict({"input_ids": [ids for chunk in tokenise() for ids in chunk]})
    datasets.concatenate_datasets([table] * scale).save_to_disk(folder / "ids")
    table = datasets.load_from_disk(folder / "ids")
    return lambda: trainguard.mask_responses(table, tokenizer), tokenise


WORK = {
    "`audit(trainer)`, 100,000 shuffled rows, 50M tokens": (scan, "`dataset.filter` for masked rows", 0.1),
    "`audit_data`, 10,000 chats": (check_file, "parse, render, tokenise", 1.3),
    "`audit_tokens`, 400M tokens": (check_tokens, "one NumPy `max()`", 10),
    "`mask_responses`, 10,000 chats": (mask, "tokenise the same text", 1),
}


class Stopwatch:
    """CPU time inside the guard's wraps and events, less the time in the methods that they wrap."""

    def __init__(self):
        self.seconds, self._since = 0.0, None

    @contextmanager
    def counting(self, is_guard):
        was_guard = self._switch(is_guard)
        try:
            yield
        finally:
            self._switch(was_guard)

    def timed(self, function, is_guard):
        def call(*args, **kwargs):
            with self.counting(is_guard):
                return function(*args, **kwargs)

        return call

    def _switch(self, is_guard):
        now, was_guard = time.process_time(), self._since is not None
        self.seconds += now - self._since if was_guard else 0
        self._since = now if is_guard else None
        return was_guard


def step_cost(tokenizer, folder):
    """The guard's seconds in each step, those of a forward and backward pass, and its fixed cost before step 1."""
    model, guard, watch, marks = (
        hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        trainguard.TrainGuard(quiet=True),
        Stopwatch(),
        [],
    )
    rows = [kit.chat_row(tokenizer, q, a) for q, a, _ in kit.facts(64)]

    class Marks(hf.TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            for owner in (trainer, trainer.accelerator, trainer.optimizer):
                for name, wrap in vars(owner).items():
                    if isinstance(wrap, Wrap) and name != "train":
                        wrap._around = watch.timed(
                            lambda original, *given, around=wrap._around, **named: around(
                                watch.timed(original, False), *given, **named
                            ),
                            True,
                        )
            # These run inside the trainer's own fetch.
            loop, reader = guard._loop, guard._loop._reader
            for owner, name in (
                (loop, "_add"),
                (loop, "_judge_batches"),
                (reader, "from_loader"),
                (reader._host, "_note"),
            ):
                setattr(owner, name, watch.timed(getattr(owner, name), True))
            marks.append(watch.seconds)

        def on_step_end(self, args, state, control, **kwargs):
            marks.append(watch.seconds)

    for event in ("on_train_begin", "on_pre_optimizer_step", "on_step_end"):
        setattr(guard, event, watch.timed(getattr(guard, event), True))
    settings = {
        "max_steps": 63,
        "learning_rate": 1e-5,
        "logging_strategy": "no",
        "save_strategy": "steps",
        "output_dir": str(folder),
    }
    trainer = kit.trainer(guard, rows, tok=tokenizer, model=model, **settings)
    trainer.add_callback(Marks())
    trainer.remove_callback(hf.PrinterCallback)
    trainer.train()
    clean(guard.report)
    batch = trainer.data_collator(rows[:2])
    return np.diff(marks), cpu_seconds(lambda: model(**batch).loss.backward()), marks[0]


def ratios():
    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL)
    print("| Work | Time | Baseline | Its time | Ratio | Target |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        added, baseline, fixed = step_cost(tokenizer, Path(folder))
    usual = [seconds for step, seconds in enumerate(added, 1) if step > 32 and not is_watched(step)]
    for name, seconds, target in (("a step", usual, "0.1%"), ("each of the first 16 steps", added[:16], "")):
        middle = statistics.median(seconds)
        print(
            f"| Added to {name} | {middle * 1000:.2f} ms | SmolLM2-135M forward and backward "
            f"| {baseline:.2f} s | {middle / baseline:.3%} | {target} |"
        )
    print(f"| Before step 1, 64 rows, SmolLM2-135M | {fixed:.2f} s | | | | 0.5 s |")
    for name, (prepare, baseline_name, target) in WORK.items():
        with tempfile.TemporaryDirectory() as folder:
            ours, theirs = map(cpu_seconds, prepare(tokenizer, Path(folder), 1))
        print(
            f"| {name} | {ours:.2f} s | {baseline_name} | {theirs:.2f} s | {ours / theirs:.2f} | {target} |", flush=True
        )


def with_peak_memory(work):
    """Seconds, and the most memory added that is not a mapped file, which the kernel can drop at any time."""
    process, is_done, peaks = psutil.Process(), threading.Event(), []

    def watch():
        while True:
            memory = process.memory_info()
            peaks.append(memory.rss - memory.shared)
            if is_done.wait(0.02):
                return

    watcher = threading.Thread(target=watch)
    watcher.start()
    seconds = cpu_seconds(work, repeats=2)
    is_done.set()
    watcher.join()
    return seconds, (max(peaks) - peaks[0]) / 1e6


def scaling():
    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL)
    print("| Work, at ten times this size | Time | Growth | Memory added |\n|---|---|---|---|")
    for name, (prepare, _, _) in WORK.items():
        with tempfile.TemporaryDirectory() as folder:
            large, megabytes = with_peak_memory(prepare(tokenizer, Path(folder), 10)[0])
        with tempfile.TemporaryDirectory() as folder:
            small = cpu_seconds(prepare(tokenizer, Path(folder), 1)[0], repeats=2)
        print(f"| {name} | {large:.1f} s | {large / small:.1f} times | {megabytes:.0f} MB |", flush=True)
