"""Runs of the real LLaMA-Factory, through its own entry point. `tests/run llamafactory` installs it."""

import json
from pathlib import Path

import pytest

pytest.importorskip("llamafactory")

from llamafactory.train.tuner import run_exp
from safetensors.torch import load_file

from tests import kit
from tests.frameworks.scenarios import assert_healthy, fault
from trainguard import TrainGuard

COLUMNS = {
    "sft": {"prompt": "question", "response": "right", "query": None},
    "pt": {"prompt": "document", "response": None, "query": None},
    "kto": {"prompt": "question", "response": "answer", "query": None, "kto_tag": "liked"},
    "dpo": {"prompt": "question", "chosen": "right", "rejected": "wrong", "query": None},
}
COLUMNS["rm"] = COLUMNS["dpo"]


def rows(n=32, **changes):
    """Each change is a function of the row and its number."""
    made = []
    for number, (question, right, wrong) in enumerate(kit.facts(n)):
        liked = number % 2 == 0
        row = {"question": question, "right": right, "wrong": wrong, "answer": right if liked else wrong}
        row.update(liked=liked, document=f"{question} {right}")
        made.append({**row, **{name: change(row, number) for name, change in changes.items()}})
    return made


def train(guard, stage="sft", data=None, tok=None, **settings):
    tok = tok or kit.tokenizer()
    tok.save_pretrained("model")
    kit.llama(tok, max_position_embeddings=2048).save_pretrained("model")
    Path("rows.json").write_text(json.dumps(data or rows()))
    about = {"file_name": "rows.json", "ranking": stage in ("dpo", "rm"), "columns": COLUMNS[stage]}
    Path("dataset_info.json").write_text(json.dumps({"ships": about}))
    arguments = {
        "model_name_or_path": "model",
        "stage": stage,
        "do_train": True,
        "finetuning_type": "full",
        "dataset": "ships",
        "dataset_dir": ".",
        "cache_dir": "cache",
        "template": "chatml",
        "cutoff_len": 128,
        "output_dir": "out",
        "overwrite_output_dir": True,
        "max_steps": 3,
        "per_device_train_batch_size": 2,
        "learning_rate": 1e-5,
        "report_to": "none",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    run_exp({**arguments, **settings}, callbacks=[guard] if guard else [])


EVALUATING = {"val_size": 8, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}
HEALTHY = {
    "sft": ({**EVALUATING, "compute_accuracy": True}, "no-supervised-tokens", "template-of-another-model"),
    "sft lora": ({**EVALUATING, "finetuning_type": "lora"}, "prompts-truncated", "eval-rows-in-train"),
    "sft freeze": ({"finetuning_type": "freeze", "freeze_trainable_layers": 1}, "no-stop-token"),
    "sft packing": ({"packing": True}, "rows-identical", "padding-trained", "stop-token-truncated"),
    "sft neat_packing": ({"neat_packing": True}, "packed-examples-attend", "attention-mask-not-causal"),
    "sft on the prompt too": ({"train_on_prompt": True}, "no-stop-token"),
    "sft with the tokenizer's template": ({"template": None}, "template-of-another-model"),
    "sft with its own loss": ({"use_dft_loss": True}, "no-supervised-tokens"),
    "pt": ({"cutoff_len": 32}, "no-supervised-tokens", "stop-token-truncated"),
    "pt unpacked": ({"packing": False}, "no-stop-token"),
    "dpo": (EVALUATING, "pairs-identical", "beta-zero", "no-supervised-tokens"),
    "dpo lora": ({"finetuning_type": "lora"}, "pairs-identical", "reference-shares-weights"),
    "dpo orpo": ({"pref_loss": "orpo"}, "pairs-identical"),
    "dpo simpo": ({"pref_loss": "simpo"}, "pairs-identical"),
    "kto": (EVALUATING, "kto-one-class", "kto-labels-not-boolean", "no-supervised-tokens"),
    "kto lora": ({"finetuning_type": "lora"}, "kto-imbalance"),
    "rm": (EVALUATING, "pairs-identical", "token-id-out-of-range"),
    "rm lora": ({**EVALUATING, "finetuning_type": "lora"}, "pairs-identical", "token-id-out-of-range"),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_run_is_scanned_in_full_and_quiet(name):
    settings, *near_misses = HEALTHY[name]

    def run(guard):
        train(guard, name.split()[0], **settings)
        assert "cannot all be read" not in str([entry.reason for entry in guard.report.skipped])
        assert guard.report.summary[0].startswith("train_dataset: ") and "sample" not in guard.report.summary[0]

    assert_healthy(run, *near_misses)


@pytest.mark.parametrize("stage", ["sft", "kto"])
def test_the_guard_changes_no_weight(stage):
    train(None, stage, output_dir="plain")
    train(TrainGuard(), stage, output_dir="guarded")
    assert kit.same_weights(load_file("plain/model.safetensors"), load_file("guarded/model.safetensors"))


@fault("info", "packed-examples-attend", "neat_packing=True")
def test_plain_packing_is_a_choice(guard, fix):
    train(guard, **fix.settings(packing=True))


@fault("warning", "template-of-another-model", "template='alpaca'", "<|im_start|>assistant")
def test_plain_template_on_a_chat_model(guard, fix):
    train(guard, **fix.settings(template="alpaca"))


@fault("error", "template-of-another-model", "template='llama3'", "<|eot_id|>")
def test_template_whose_stop_word_the_model_lacks(guard, fix):
    train(guard, "dpo", **fix.settings(template="llama3"))


def test_a_base_model_may_be_taught_any_format():
    base = kit.tokenizer(eos_token="<|mask|>")
    assert_healthy(lambda guard: train(guard, tok=base, template="default"), noted=["template-of-another-model"])


@fault("error", "token-id-out-of-range", "resize_vocab=True")
def test_stop_word_added_to_a_model_with_no_template(guard, fix):
    train(guard, tok=kit.tokenizer(chat_template=None), **fix.settings(template="llama3"))


@fault("warning", "prompts-truncated", "cutoff_len=16")
def test_tiny_cutoff(guard, fix):
    train(guard, **fix.settings(cutoff_len=16))


@fault("warning", "prompts-truncated", "cutoff_len=")
def test_tiny_cutoff_under_packing(guard, fix):
    train(guard, **fix.settings(cutoff_len=16, neat_packing=True))


@fault("warning", "prompts-truncated", "cutoff_len=64")
def test_long_prompts_of_a_reward_model(guard, fix):
    data = rows(question=lambda row, _: kit.FILLER + row["question"])
    train(guard, "rm", data, **fix.settings(cutoff_len=64))


@fault("warning", "stop-token-truncated", "cutoff_len=96")
def test_long_answers(guard, fix):
    train(guard, data=rows(right=lambda row, _: row["right"] + kit.FILLER), **fix.settings(cutoff_len=96))


@fault("error", "pairs-identical-after-truncation", "cutoff_len")
def test_pairs_that_differ_past_the_cutoff(guard, fix):
    data = rows(right=lambda row, _: kit.FILLER + row["right"], wrong=lambda row, _: kit.FILLER + row["wrong"])
    train(guard, "dpo", data, **fix.settings(cutoff_len=96))


@fault("error", "pairs-identical-after-truncation", "cutoff_len")
def test_pairs_that_a_tiny_cutoff_leaves_alike(guard, fix):
    data = rows(right=lambda row, _: "Well, " * 9 + row["right"], wrong=lambda row, _: "Well, " * 9 + row["wrong"])
    train(guard, "dpo", data, **fix.settings(cutoff_len=16))


@fault("error", "pairs-identical", "before step 1")
def test_reward_pairs_read_from_one_field(guard, fix):
    train(guard, "rm", rows() if fix.says("different fields") else rows(wrong=lambda row, _: row["right"]))


@fault("error", "kto-one-class", "no undesirable rows", "before step 1")
def test_kto_with_one_class(guard, fix):
    train(guard, "kto", rows() if fix.says("kto_tag") else rows(liked=lambda *_: True))


@fault("warning", "kto-imbalance", "kto_rejected_weight=")
def test_kto_with_few_rejections(guard, fix):
    train(guard, "kto", rows(liked=lambda _, number: number % 8 > 0), **fix.settings())


@fault("error", "beta-zero", "pref_beta=0.1")
def test_dpo_with_no_beta(guard, fix):
    train(guard, "dpo", **fix.settings(pref_beta=0.0))


@fault("warning", "padding-trained", "ignore_pad_token_for_loss=True")
def test_padding_left_in_the_loss(guard, fix):
    train(guard, **fix.settings(ignore_pad_token_for_loss=False))
