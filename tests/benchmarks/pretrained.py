"""Fine-tune small pretrained models for a few hundred steps, at usual rates and at ruinous ones.

This is where the thresholds of the checks over time are held against real runs. It downloads the models. The text is
Python's own language reference, which every installation has.
"""

import contextlib
import io
import random
import re
import tempfile
from functools import partial
from pydoc_data.topics import topics

import torch
import transformers as hf
from peft import LoraConfig, get_peft_model

from tests import kit
from trainguard import TrainGuard, TrainGuardError

PYTHIA, GPT2 = "EleutherAI/pythia-14m", "distilbert/distilgpt2"
BERT, MINILM = "google/bert_uncased_L-2_H-128_A-2", "sentence-transformers/all-MiniLM-L6-v2"


def sentences(count):
    text = " ".join(" ".join(topics.values()).split())
    found = sorted({one for one in re.split(r"(?<=[a-z]\.) ", text) if 60 < len(one) < 160 and "**" not in one})
    random.Random(0).shuffle(found)
    return found[:count]


def language(name, rows=800, adapter=False, read_by=None, answers_only=False, held_out=0):
    tok = hf.AutoTokenizer.from_pretrained(name)
    tok.pad_token = tok.eos_token
    model = hf.AutoModelForCausalLM.from_pretrained(name).float()
    if adapter:
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear"))
    encoded = (hf.AutoTokenizer.from_pretrained(read_by) if read_by else tok)(sentences(rows + held_out))["input_ids"]
    made = [
        kit.row(ids[:-3] if answers_only else [], [*ids[-3 if answers_only else 0 :], tok.eos_token_id])
        for ids in encoded
    ]
    return model, tok, made[:rows], made[rows:], hf.DataCollatorForSeq2Seq(tok)


def masked(name, rows=800):
    tok = hf.AutoTokenizer.from_pretrained(name)
    made = [dict(tok(one)) for one in sentences(rows)]
    return hf.AutoModelForMaskedLM.from_pretrained(name), tok, made, [], hf.DataCollatorForLanguageModeling(tok)


def classifier(name, label, outputs=2, rows=800, held_out=0):
    tok = hf.AutoTokenizer.from_pretrained(name)
    made = [{**tok(one), "label": label(one)} for one in sentences(rows + held_out)]
    model = hf.AutoModelForSequenceClassification.from_pretrained(name, num_labels=outputs)
    return model, tok, made[:rows], made[rows:], hf.DataCollatorWithPadding(tok)


def tagger(name, rows=800):
    tok = hf.AutoTokenizer.from_pretrained(name)
    nouns = set(tok.convert_tokens_to_ids(["object", "class", "function", "method", "name", "value"]))
    made = [
        {"input_ids": ids, "labels": [-100, *(int(one in nouns) for one in ids[1:-1]), -100]}
        for ids in tok(sentences(rows))["input_ids"]
    ]
    model = hf.AutoModelForTokenClassification.from_pretrained(name)
    return model, tok, made, [], hf.DataCollatorForTokenClassification(tok)


def quotes_code(text):
    return int('"' in text)


def is_rare(text):
    return int("exception" in text)


def at_random(text):
    return random.Random(text).randrange(2)


def length_of(text):
    return len(text) / 30


# A name, whether it is healthy, what to train, and its rate, batch size and steps.
RUNS = [
    ("causal, all weights", True, partial(language, PYTHIA, held_out=32), 5e-5, 8, 200),
    ("causal, one row a step", True, partial(language, PYTHIA), 1e-4, 1, 400),
    ("causal, one short answer a step", True, partial(language, PYTHIA, answers_only=True), 5e-5, 1, 400),
    ("causal, 12 epochs", True, partial(language, PYTHIA, rows=64), 1e-4, 4, 200),
    ("causal, LoRA", True, partial(language, PYTHIA, adapter=True), 1e-3, 2, 300),
    ("causal, LoRA, distilgpt2", True, partial(language, GPT2, adapter=True), 2e-4, 2, 200),
    ("masked, small batches", True, partial(masked, BERT), 1e-4, 2, 300),
    ("classes", True, partial(classifier, BERT, quotes_code, held_out=64), 5e-5, 8, 300),
    ("classes, one row a step", True, partial(classifier, BERT, quotes_code), 1e-4, 1, 400),
    ("classes, a rare one", True, partial(classifier, BERT, is_rare), 3e-4, 8, 300),
    ("classes, labels at random", True, partial(classifier, BERT, at_random), 1e-4, 8, 300),
    ("classes, MiniLM", True, partial(classifier, MINILM, quotes_code), 3e-5, 8, 200),
    ("regression", True, partial(classifier, BERT, length_of, outputs=1), 1e-4, 4, 300),
    ("tags", True, partial(tagger, BERT), 1e-4, 4, 300),
    ("causal, all weights", False, partial(language, PYTHIA), 2e-2, 8, 40),
    ("causal, LoRA, distilgpt2", False, partial(language, GPT2, adapter=True), 1e-1, 2, 40),
    ("causal, GPT-2's ids", False, partial(language, PYTHIA, read_by=GPT2), 5e-5, 4, 2),
    ("causal, 25 epochs", False, partial(language, PYTHIA, rows=16, held_out=32), 1e-4, 4, 100),
    ("masked", False, partial(masked, BERT), 5e-2, 8, 60),
    ("classes", False, partial(classifier, BERT, quotes_code), 2e-2, 8, 100),
    ("classes, MiniLM", False, partial(classifier, MINILM, quotes_code), 3e-3, 8, 100),
    ("tags", False, partial(tagger, BERT), 5e-2, 4, 100),
]


def findings_of(build, rate, batch_size, steps):
    torch.manual_seed(0)
    model, tok, rows, held_out, collator = build()
    guard, evaluation = TrainGuard(), {"eval_strategy": "steps", "eval_steps": steps // 8} if held_out else {}
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(TrainGuardError):
        kit.trainer(
            guard,
            rows,
            tok=tok,
            model=model,
            collator=collator,
            held_out=held_out or None,
            output_dir=folder,
            learning_rate=rate,
            per_device_train_batch_size=batch_size,
            max_steps=steps,
            warmup_steps=steps // 20,
            **evaluation,
        ).train()
    return kit.codes(guard.report.findings)


def table():
    print("| Run | Meant to be | Rate | Batch | Steps | Warnings and errors |\n|---|---|---|---|---|---|")
    for name, is_healthy, *settings in RUNS:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            codes = ", ".join(f"`{code}`" for code in findings_of(*settings)) or "none"
        _, rate, batch_size, steps = settings
        kind = "healthy" if is_healthy else "faulty"
        print(f"| {name} | {kind} | {rate:g} | {batch_size} | {steps} | {codes} |", flush=True)
