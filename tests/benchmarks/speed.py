"""CPU time against a baseline in the same run, on one thread, with every check on."""

import json
import tempfile
import threading
import time
from pathlib import Path

import datasets
import numpy as np
import psutil
import pyarrow as pa
import transformers as hf

import trainguard
from tests import kit
from tests.benchmarks import data, step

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
    table = data.input_embeddings(tokenizer, 100_000 * scale, folder / "rows.arrow")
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

    def tokenize():
        return [
            tokenizer(texts[at : at + 1000], return_attention_mask=False)["input_ids"]
            for at in range(0, len(texts), 1000)
        ]

    table = datasets.Dataset.from_dict({"input_ids": [ids for chunk in tokenize() for ids in chunk]})
    datasets.concatenate_datasets([table] * scale).save_to_disk(folder / "ids")
    table = datasets.load_from_disk(folder / "ids")
    return lambda: trainguard.mask_responses(table, tokenizer), tokenize


WORK = {
    "`audit(trainer)`, 100,000 shuffled rows, 50M tokens": (scan, "`dataset.filter` for masked rows", 0.05),
    "`audit_data`, 10,000 chats": (check_file, "parse, render, tokenize", 1.3),
    "`audit_tokens`, 400M tokens": (check_tokens, "one NumPy `max()`", 10),
    "`mask_responses`, 10,000 chats": (mask, "tokenize the same text", 1),
}


def ratios():
    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL)
    print("| Work | Time | Baseline | Its time | Ratio | Target |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        report, fixed, steps, one_pass = step.measure(MODEL, tokenizer, Path(folder))
    clean(report)
    baseline = cpu_seconds(one_pass)
    for name, chosen, target in (
        ("a step", step.ordinary(steps), "0.05%"),
        ("a watched step", step.watched(steps), ""),
    ):
        middle = step.median(chosen)
        print(
            f"| Added to {name} | {middle * 1000:.2f} ms | SmolLM2-135M forward and backward "
            f"| {baseline:.2f} s | {middle / baseline:.3%} | {target} |"
        )
    print(f"| Before step 1, 64 rows, SmolLM2-135M | {fixed:.2f} s | | | | 0.5 s |")
    for name, (prepare, baseline_name, target) in WORK.items():
        with tempfile.TemporaryDirectory() as folder:
            ours, theirs = map(cpu_seconds, prepare(tokenizer, Path(folder), 1))
        print(
            f"| {name} | {ours:.2f} s | {baseline_name} | {theirs:.2f} s | {ours / theirs:.3f} | {target} |", flush=True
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
