"""Build TRL's trainers on any release, with each setting where that release takes it."""

import dataclasses
import inspect

import pytest
import transformers as hf
import trl

import trainguard
from tests import kit
from trainguard.hf.compat import is_at_least

CHATS_SINCE = {"SFT": (0,), "DPO": (0, 12), "KTO": (0, 12), "Reward": (0, 12)}


def needs_trl(*release):
    return pytest.mark.skipif(not is_at_least("trl", *release), reason="an older TRL lacks this")


def build(name, guard, rows, *, is_guarded=False, tok=None, extra=None, **settings):
    """`name` is as in "SFT". `guard` may be None."""
    if not hasattr(trl, f"{name}Trainer"):
        pytest.skip(f"this TRL has no {name}Trainer")
    stock, config = getattr(trl, f"{name}Trainer"), getattr(trl, f"{name}Config", hf.TrainingArguments)
    if name == "DPO" and not is_at_least("trl", 0, 9):
        config = hf.TrainingArguments
    tok, fields = tok or kit.tokenizer(), {field.name for field in dataclasses.fields(config)}
    parameters = {name for cls in stock.__mro__ for name in inspect.signature(cls.__init__).parameters}
    settings = {"learning_rate": 1e-5, **({} if name == "GRPO" else {"max_length": 256}), **settings}
    if name == "SFT" and "max_length" not in fields:
        settings["max_seq_length"] = settings.pop("max_length")
    given = {setting: settings.pop(setting) for setting in set(settings) - fields if setting in parameters}
    given["processing_class" if "processing_class" in parameters else "tokenizer"] = tok
    if name in ("DPO", "KTO"):
        given["ref_model"] = kit.llama(tok)
    if name in ("DPO", "KTO", "Reward"):
        settings["remove_unused_columns"] = False
    model = kit.llama(tok, hf.LlamaForSequenceClassification, num_labels=1) if name == "Reward" else kit.llama(tok)
    return (getattr(trainguard, f"Guarded{name}Trainer") if is_guarded else stock)(
        model=model,
        args=kit.arguments(config, **settings),
        train_dataset=kit.table(rows),
        callbacks=[guard] if guard else [],
        **given,
        **(extra or {}),
    )


def chat_rows(name, system=None):
    """Rows of messages for this trainer."""
    if not is_at_least("trl", *CHATS_SINCE[name]):
        pytest.skip(f"this TRL's {name}Trainer takes no messages")
    opening, rows = [{"role": "system", "content": system}] if system else [], []
    for number, (question, right, wrong) in enumerate(kit.facts()):
        prompt, good, bad = [*opening, kit.user(question)], [kit.assistant(right)], [kit.assistant(wrong)]
        is_desirable = number % 2 == 0
        layouts = {
            "SFT": {"messages": prompt + good},
            "KTO": {"prompt": prompt, "completion": good if is_desirable else bad, "label": is_desirable},
        }
        rows.append(layouts.get(name, {"chosen": prompt + good, "rejected": prompt + bad}))
    return rows


def by_length(completions, **_):
    return [float(len(text)) for text in completions]


def grpo(guard, rewards=by_length, **settings):
    rows = [{"prompt": question, "solution": answer} for question, answer, _ in kit.facts()]
    usual = {"per_device_train_batch_size": 8, "num_generations": 2, "max_completion_length": 4, "beta": 0.0}
    return build("GRPO", guard, rows, extra={"reward_funcs": rewards}, **{**usual, **settings})
