"""Fine-tune small pretrained models on each task, with several seeds, and count the verdicts and the warnings.

This is where the thresholds of the scorecard and of the checks over time are held against real runs. It downloads the
models. The text is Python's own language reference, which every installation has.
"""

import contextlib
import io
import random
import re
import tempfile
from collections import Counter
from functools import cache, partial
from pydoc_data.topics import topics

import torch
import transformers as hf
import trl
from peft import LoraConfig, get_peft_model

from tests import kit
from trainguard import TrainGuard, TrainGuardError

PYTHIA, GPT2, T5 = "EleutherAI/pythia-14m", "distilbert/distilgpt2", "google-t5/t5-small"
BERT, RESNET = "google/bert_uncased_L-2_H-128_A-2", "microsoft/resnet-50"
SEEDS = 3


@cache
def _sentences():
    text = " ".join(" ".join(topics.values()).split())
    return sorted({one for one in re.split(r"(?<=[a-z]\.) ", text) if 40 < len(one) < 110 and "**" not in one})


def sentences(count):
    return random.sample(_sentences(), count)


def tokenizer(name):
    tok = hf.AutoTokenizer.from_pretrained(name)
    tok.pad_token = tok.pad_token or tok.eos_token
    return tok


def causal_model(name=PYTHIA, adapter=False):
    model = hf.AutoModelForCausalLM.from_pretrained(name).float()
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")) if adapter else model


def supervised(guard, model, tok, rows, collator, held_out, settings):
    if held_out:
        settings = {"eval_strategy": "steps", "eval_steps": settings["max_steps"] // 8, **settings}
    train, held_out = rows[held_out:], rows[:held_out] or None
    return kit.trainer(guard, train, tok=tok, model=model, collator=collator, held_out=held_out, **settings)


def language(guard, settings, rows=400, adapter=False, read_by=PYTHIA, answer=None, held_out=0):
    tok, texts = tokenizer(PYTHIA), sentences(rows + held_out)
    end, encode = [tok.eos_token_id], tokenizer(read_by).encode
    made = [
        kit.row(encode(f"{text}\nAnswer:"), encode(answer(text)) + end) if answer else kit.row([], encode(text) + end)
        for text in texts
    ]
    return supervised(
        guard, causal_model(adapter=adapter), tok, made, hf.DataCollatorForSeq2Seq(tok), held_out, settings
    )


def seq2seq(guard, settings):
    tok, config = tokenizer(T5), LoraConfig(task_type="SEQ_2_SEQ_LM")
    model = get_peft_model(hf.AutoModelForSeq2SeqLM.from_pretrained(T5), config)
    made = [dict(tok(" ".join(text.split()[:6]), text_target=first_words(text))) for text in sentences(256)]
    return supervised(guard, model, tok, made, hf.DataCollatorForSeq2Seq(tok), 0, settings)


def masked(guard, settings):
    tok, model = tokenizer(BERT), hf.AutoModelForMaskedLM.from_pretrained(BERT)
    made = [dict(tok(text)) for text in sentences(400)]
    return supervised(guard, model, tok, made, hf.DataCollatorForLanguageModeling(tok), 0, settings)


def classifier(guard, settings, label, held_out=96, **head):
    tok, model = tokenizer(BERT), hf.AutoModelForSequenceClassification.from_pretrained(BERT, **head)
    made = [{**tok(text), "label": label(text)} for text in sentences(480 + held_out)]
    return supervised(guard, model, tok, made, hf.DataCollatorWithPadding(tok), held_out, settings)


def tagger(guard, settings):
    tok, model = tokenizer(BERT), hf.AutoModelForTokenClassification.from_pretrained(BERT)
    nouns = set(tok.convert_tokens_to_ids(["object", "class", "function", "method", "name", "value"]))
    made = [
        {"input_ids": ids, "labels": [-100, *(int(one in nouns) for one in ids[1:-1]), -100]}
        for ids in tok(sentences(400))["input_ids"]
    ]
    return supervised(guard, model, tok, made, hf.DataCollatorForTokenClassification(tok), 0, settings)


def images(guard, settings):
    """A new head on a frozen body tells reddish noise from bluish noise."""
    model = hf.AutoModelForImageClassification.from_pretrained(RESNET, num_labels=2, ignore_mismatched_sizes=True)
    model.base_model.requires_grad_(False).eval()
    # Batch norm must not use the statistics of such small batches.
    model.base_model.train = lambda mode=True: model.base_model
    tints = torch.tensor([[1.0, 0, -1], [-1, 0, 1]]).reshape(2, 3, 1, 1)
    made = [{"pixel_values": tints[at % 2] + torch.randn(3, 32, 32) / 3, "label": at % 2} for at in range(256)]
    return kit.trainer(guard, made, model=model, collator=hf.default_data_collator, as_table=False, **settings)


def preferences(guard, settings, kind="DPO", is_noise=False):
    """The chosen answer goes on with the sentence, and the rejected one has the same words in reverse."""
    rows = []
    for words in (text.split() for text in sentences(320)):
        sides = [" " + " ".join(words[3:8]), " " + " ".join(reversed(words[3:8]))]
        chosen, rejected = random.sample(sides, 2) if is_noise else sides
        rows.append({"prompt": " ".join(words[:3]), "chosen": chosen, "rejected": rejected})
    model = causal_model()
    if kind == "Reward":
        model = hf.AutoModelForSequenceClassification.from_pretrained(PYTHIA, num_labels=1).float()
    evaluation = {"eval_strategy": "steps", "eval_steps": settings["max_steps"], "per_device_eval_batch_size": 16}
    args = kit.arguments(getattr(trl, f"{kind}Config"), **evaluation, **settings)
    data = {"train_dataset": kit.table(rows[96:]), "eval_dataset": kit.table(rows[:96])}
    trainer = getattr(trl, f"{kind}Trainer")
    return trainer(model, args=args, processing_class=tokenizer(PYTHIA), callbacks=[guard], **data)


def reinforcement(guard, settings):
    def letters(completions, **_):
        return [sum(map(str.isalpha, text)) / 20 for text in completions]

    def no_digits(completions, **_):
        return [float(not re.search(r"[\d\W]{3}", text)) for text in completions]

    prompts = kit.table([{"prompt": " ".join(text.split()[:3])} for text in sentences(128)])
    args = kit.arguments(trl.GRPOConfig, num_generations=4, max_completion_length=4, **settings)
    return trl.GRPOTrainer(
        causal_model(), [letters, no_digits], args, prompts, processing_class=tokenizer(PYTHIA), callbacks=[guard]
    )


def quotes_code(text):
    return int('"' in text)


def names_an_object(text):
    return int("object" in text)


def at_random(text):
    return random.Random(text).randrange(2)


def noisy_score(text):
    return quotes_code(text) + random.gauss(0, 0.3)


def three_topics(text):
    return [float(word in text) for word in ('"', " is ", " of ")]


def first_words(text):
    return " " + " ".join(text.split()[2::-1])


def yes_or_no(label):
    return lambda text: (" no", " yes")[label(text)]


SCORES = partial(classifier, label=noisy_score, num_labels=1)
TOPICS = partial(classifier, label=three_topics, num_labels=3, problem_type="multi_label_classification")
# A name, what to train, and its learning rate, batch size and steps.
HEALTHY = [
    ("causal, all weights", partial(language, held_out=16), 5e-5, 4, 64),
    ("causal, one row a step", language, 1e-4, 1, 200),
    ("causal, LoRA", partial(language, adapter=True), 2e-4, 4, 64),
    ("causal, yes or no", partial(language, adapter=True, answer=yes_or_no(quotes_code)), 2e-3, 4, 96),
    ("seq2seq, LoRA, T5", seq2seq, 1e-3, 8, 40),
    ("masked", masked, 1e-4, 4, 64),
    ("classes", partial(classifier, label=quotes_code), 3e-4, 8, 64),
    ("classes, at BERT-Base's rate", partial(classifier, label=quotes_code), 5e-5, 8, 128),
    ("classes, one row a step", partial(classifier, label=quotes_code, held_out=0), 1e-4, 1, 256),
    ("classes, a rare one", partial(classifier, label=names_an_object), 3e-4, 8, 128),
    ("several labels", TOPICS, 3e-4, 8, 96),
    ("regression", SCORES, 3e-4, 8, 96),
    ("tags", tagger, 3e-4, 4, 96),
    ("images, ResNet-50", images, 2e-3, 8, 48),
    ("DPO", preferences, 1e-5, 4, 64),
    ("KTO", partial(preferences, kind="KTO"), 1e-5, 4, 64),
    ("reward model", partial(preferences, kind="Reward"), 1e-4, 4, 64),
    ("GRPO", reinforcement, 2e-5, 8, 32),
]
FAULTY = [
    ("causal, all weights", language, 2e-2, 4, 40),
    ("causal, LoRA", partial(language, adapter=True), 2e-7, 4, 32),
    ("causal, GPT-2's ids", partial(language, read_by=GPT2), 5e-5, 4, 2),
    ("causal, 26 epochs", partial(language, rows=16, held_out=16), 1e-4, 4, 104),
    ("causal, yes or no at random", partial(language, adapter=True, answer=yes_or_no(at_random)), 2e-3, 4, 96),
    ("masked", masked, 5e-2, 4, 48),
    ("classes", partial(classifier, label=quotes_code), 2e-2, 8, 64),
    ("classes", partial(classifier, label=quotes_code), 2e-6, 8, 64),
    ("classes, labels at random", partial(classifier, label=at_random), 3e-4, 8, 64),
    ("tags", tagger, 5e-2, 4, 64),
    ("DPO, preferences at random", partial(preferences, is_noise=True), 1e-5, 4, 112),
]


def report_of(build, rate, batch_size, steps, seed):
    hf.set_seed(seed)
    hf.logging.set_verbosity_error()
    guard = TrainGuard()
    settings = {"learning_rate": rate, "per_device_train_batch_size": batch_size, "max_steps": steps, "seed": seed}
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.suppress(TrainGuardError),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        build(guard, {**settings, "output_dir": folder, "warmup_steps": steps // 20}).train()
    return guard.report


def _tally(values):
    return ", ".join(f"{value} ({count})" for value, count in Counter(values).most_common()) or "none"


def table():
    for kind, runs, seeds in (("Healthy", HEALTHY, SEEDS), ("Faulty", FAULTY, 1)):
        print(f"\n| {kind} run | Rate | Batch | Steps | Verdicts | Warnings and errors |\n|---|---|---|---|---|---|")
        for name, build, rate, batch_size, steps in runs:
            reports = [report_of(build, rate, batch_size, steps, seed) for seed in range(seeds)]
            verdicts = _tally(report.scorecard.outcome for report in reports if report.scorecard)
            codes = _tally(f"`{code}`" for report in reports for code in kit.codes(report.findings))
            print(f"| {name} | {rate:g} | {batch_size} | {steps} | {verdicts} | {codes} |", flush=True)
