"""Tiny real tokenizers, models and trainers, made with no network."""

import atexit
import inspect
import random
import shutil
import tempfile
from functools import cache

import pytest
import tokenizers
import torch
import transformers as hf
import trl
from datasets import Dataset

STACKS = ("old", "mid", "new")
STACK = "new" if hf.__version__ >= "5" else "mid" if hasattr(hf.Trainer, "get_batch_samples") else "old"
TOKENIZER = "processing_class" if "processing_class" in inspect.signature(hf.Trainer).parameters else "tokenizer"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MARKER = "<|im_start|>assistant\n"
FILLER = "The ferry left the north pier at dawn and the crew logged the tide. " * 6
_PORTS = ["Oslo", "Cork", "Bari", "Riga", "Faro", "Kiel", "Nice", "Vigo"]


def has_stack(oldest):
    return STACKS.index(STACK) >= STACKS.index(oldest)


def needs(oldest):
    return pytest.mark.skipif(not has_stack(oldest), reason=f"needs the {oldest} stack or a newer one")


def facts(n=24, seed=0):
    """Distinct (question, right answer, wrong answer) triples of differing lengths."""
    rng = random.Random(seed)
    rows = []
    for number in rng.sample(range(100, 100_000), n):
        port, days = rng.choice(_PORTS), rng.randint(2, 400)
        question = f"When does ship {number} reach {port}?" + " Be brief." * rng.randint(0, 2)
        rows.append((question, f"It docks in {days} days.", f"It never docks in {port}."))
    return rows


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@cache
def tokenizer_folder():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    # Punctuation runs and line breaks merge, as they do in real vocabularies.
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    special = ["<|pad|>", "<|im_start|>", "<|im_end|>", "<|bos|>", "<|mask|>", "<|unk|>"]
    corpus = [" ".join(row) for row in facts(64)] + [
        FILLER,
        'system\nuser\nassistant\nQuestion: Answer:"yes" None\n\n\n',
    ] * 8
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        corpus,
        tokenizers.trainers.BpeTrainer(
            vocab_size=480, special_tokens=special, initial_alphabet=alphabet, show_progress=False
        ),
    )
    folder = tempfile.mkdtemp(prefix="trainguard-tokenizer-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    names = dict(zip(("pad_token", None, "eos_token", "bos_token", "mask_token", "unk_token"), special, strict=True))
    del names[None]
    made = hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=CHATML, model_input_names=["input_ids", "attention_mask"], **names
    )
    made.save_pretrained(folder)
    llama_config(made).save_pretrained(folder)
    return folder


def tokenizer(**overrides):
    loaded = hf.PreTrainedTokenizerFast.from_pretrained(tokenizer_folder())
    for name, value in overrides.items():
        setattr(loaded, name, value)
    return loaded


def _special_ids(tok):
    return {name: getattr(tok, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")}


def llama_config(tok, **overrides):
    sizes = {
        "vocab_size": len(tok),
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    return hf.LlamaConfig(**{**sizes, **_special_ids(tok), **overrides})


def llama(tok, cls=hf.LlamaForCausalLM, **overrides):
    torch.manual_seed(0)
    return cls(llama_config(tok, **overrides))


def gpt2(tok, **overrides):
    torch.manual_seed(0)
    sizes = {"vocab_size": len(tok), "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 256}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**{**sizes, **_special_ids(tok), **overrides}))


def bert(tok, cls=hf.BertForSequenceClassification, **overrides):
    torch.manual_seed(0)
    return cls(
        hf.BertConfig(
            vocab_size=len(tok),
            hidden_size=16,
            intermediate_size=32,
            num_hidden_layers=1,
            num_attention_heads=2,
            **overrides,
        )
    )


def t5(tok):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    return hf.T5ForConditionalGeneration(
        hf.T5Config(
            vocab_size=len(tok), decoder_start_token_id=0, pad_token_id=0, eos_token_id=tok.eos_token_id, **sizes
        )
    )


def lora(**overrides):
    from peft import LoraConfig

    return LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM", **overrides})


def ids(tok, text):
    return tok(text, add_special_tokens=False)["input_ids"]


def render(tok, messages, **options):
    return tok.apply_chat_template(messages, tokenize=False, **options)


def row(prompt, answer):
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


def chat_row(tok, question, answer, end="<|im_end|>"):
    return row(ids(tok, render(tok, [user(question)], add_generation_prompt=True)), ids(tok, answer + end))


def chat_rows(tok, n=24, seed=0, end="<|im_end|>"):
    return [chat_row(tok, question, answer, end) for question, answer, _ in facts(n, seed)]


def masked(rows):
    return [{**one, "labels": [-100] * len(one["labels"])} for one in rows]


def chats(n=24, seed=0):
    return [{"messages": [user(question), assistant(answer)]} for question, answer, _ in facts(n, seed)]


def kto_rows(label=lambda index: index % 2 == 0, n=24):
    return [
        {"prompt": q, "completion": " " + (right if index % 2 == 0 else wrong), "label": label(index)}
        for index, (q, right, wrong) in enumerate(facts(n))
    ]


def pairs(rows=None):
    return [{"prompt": q + "\n", "chosen": good, "rejected": bad} for q, good, bad in rows or facts()]


def table(rows):
    return Dataset.from_list([dict(one) for one in rows]) if isinstance(rows, list) else rows


def arguments(cls=hf.TrainingArguments, **overrides):
    settings = {
        "output_dir": "out",
        "max_steps": 2,
        "per_device_train_batch_size": 2,
        "learning_rate": 1e-3,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
        "seed": 0,
    }
    if cls.__module__.startswith("trl"):
        settings["gradient_checkpointing"] = False
    return cls(**{**settings, **overrides})


def trainer(
    guard,
    rows=None,
    *,
    tok=None,
    model=None,
    collator=None,
    cls=hf.Trainer,
    held_out=None,
    as_table=True,
    extra=None,
    **settings,
):
    """A plain Trainer on a tiny Llama and healthy chats, unless told otherwise. `guard` may be None."""
    tok = tok or tokenizer()
    rows = chat_rows(tok) if rows is None else rows
    args = arguments(
        hf.Seq2SeqTrainingArguments if issubclass(cls, hf.Seq2SeqTrainer) else hf.TrainingArguments, **settings
    )
    return cls(
        model=llama(tok) if model is None else model,
        args=args,
        data_collator=collator or hf.DataCollatorForSeq2Seq(tok),
        train_dataset=table(rows) if as_table else rows,
        eval_dataset=table(held_out),
        callbacks=[guard] if guard else [],
        **{TOKENIZER: tok, **(extra or {})},
    )


def sft(guard, rows=None, *, tok=None, model=None, cls=None, held_out=None, extra=None, **settings):
    tok = tok or tokenizer()
    return (cls or trl.SFTTrainer)(
        llama(tok) if model is None else model,
        args=arguments(trl.SFTConfig, **settings),
        train_dataset=table(chats() if rows is None else rows),
        eval_dataset=table(held_out),
        processing_class=tok,
        callbacks=[guard] if guard else [],
        **(extra or {}),
    )


def with_reference(cls, config, guard, rows, *, models=None, extra=None, **settings):
    tok = tokenizer()
    args = arguments(config, **{"learning_rate": 1e-5, "max_length": 256, "remove_unused_columns": False, **settings})
    models = models(tok) if models else (llama(tok), llama(tok))
    return cls(
        *models,
        args=args,
        train_dataset=table(rows),
        callbacks=[guard] if guard else [],
        **{TOKENIZER: tok, **(extra or {})},
    )


def kto(guard, rows=None, cls=None, **settings):
    return with_reference(cls or trl.KTOTrainer, trl.KTOConfig, guard, kto_rows() if rows is None else rows, **settings)


def dpo(guard, rows=None, cls=None, **settings):
    return with_reference(cls or trl.DPOTrainer, trl.DPOConfig, guard, pairs() if rows is None else rows, **settings)


def stream(rows):
    return table(rows).to_iterable_dataset()


class OneShot(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = iter(rows)

    def __iter__(self):
        return self.rows


def loss_changed(change, base=hf.Trainer):
    """A trainer class whose loss is `change(loss, step)`, with steps counted from 1."""

    class Changed(base):
        def compute_loss(self, model, inputs, *args, **kwargs):
            return change(super().compute_loss(model, inputs, *args, **kwargs), self.state.global_step + 1)

    return Changed


def nan_at(bad_step, base=hf.Trainer):
    return loss_changed(lambda loss, step: loss * torch.nan if step == bad_step else loss, base)


def weights(model):
    return {name: tensor.detach().clone() for name, tensor in model.state_dict().items()}


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def codes(findings):
    return [finding.code for finding in findings if finding.severity != "info"]
