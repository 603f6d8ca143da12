"""Guarded runs on a tiny base. Each is trained once, and copied into the folder of each test that ships it."""

import atexit
import json
import os
import shutil
import tempfile
from functools import cache, wraps
from pathlib import Path

import torch
import transformers as hf
from peft import PeftModel, get_peft_model

from tests import kit
from trainguard import TrainGuard

TOK = kit.tokenizer()
CLASSES = {0: "cargo", 1: "liner", 2: "tanker"}
ALL_LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "up_proj", "gate_proj", "down_proj"]


def trained_once(train):
    @cache
    def folder(*args):
        made, before = tempfile.mkdtemp(prefix="trainguard-run-"), os.getcwd()
        atexit.register(shutil.rmtree, made, ignore_errors=True)
        os.chdir(made)
        try:
            train(*args)
        finally:
            os.chdir(before)
        return made

    @wraps(train)
    def copy_here(*args):
        shutil.copytree(folder(*args), ".", dirs_exist_ok=True)

    return copy_here


def save_base(model=None, tok=TOK):
    """Most checkpoints hold bfloat16 values."""
    model = model or kit.llama(tok, hidden_size=32, num_hidden_layers=2)
    model.to(torch.bfloat16).float().save_pretrained("base")
    tok.save_pretrained("base")


def base(folder="base", cls=hf.AutoModelForCausalLM, **settings):
    return cls.from_pretrained(folder, **settings)


def fit(model, rows=None, *, guard=None, resume=None, **settings):
    """Train into "out", and save the result in "final"."""
    guard = guard or TrainGuard(quiet=True, fail_on="never")
    trainer = kit.trainer(guard, rows, model=model, **{"max_steps": 6, "per_device_train_batch_size": 4, **settings})
    trainer.train(resume_from_checkpoint=resume)
    assert not guard.report.crashed, str(guard.report)
    trainer.save_model("final")
    return trainer


@trained_once
def lora(learning_rate=1e-2):
    save_base()
    model = get_peft_model(base(), kit.lora(target_modules=ALL_LINEAR, lora_dropout=0.1))
    fit(model, learning_rate=learning_rate, save_strategy="steps", save_steps=2)


@trained_once
def full():
    save_base()
    fit(base(), save_strategy="steps", save_steps=2)


@trained_once
def classifier(has_adapter=False):
    save_base(kit.bert(TOK, hf.BertModel))
    model = base(cls=hf.AutoModelForSequenceClassification, id2label=CLASSES, label2id=by_name(CLASSES))
    if has_adapter:
        model = get_peft_model(model, kit.lora(task_type="SEQ_CLS", target_modules=["query", "value"]))
    rows = [{"input_ids": kit.ids(TOK, q), "label": index % 3} for index, (q, _, _) in enumerate(kit.facts())]
    fit(model, rows, collator=hf.DataCollatorWithPadding(TOK))


def by_name(classes):
    return {name: number for number, name in classes.items()}


def adapted(model=None, folder="final"):
    return PeftModel.from_pretrained(model or base(), folder)


def saved(model, tok=TOK, folder="shipped", **options):
    model.save_pretrained(folder, **options)
    if tok is not None:
        tok.save_pretrained(folder)
    return folder


def edit(path, **changes):
    path = Path(path)
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))
    return path.parent
