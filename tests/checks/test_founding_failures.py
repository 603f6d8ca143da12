"""Each of the five failures that the library began with: raw without the guard, and named with it."""

import json
import math

import pytest
import torch
import transformers as hf
import trl

from tests import kit
from tests.checks.token_files import test_token_files as token_files
from trainguard import GuardedKTOTrainer, TrainGuard, TrainGuardError, guard_generation

TOK = kit.tokenizer()


class PythonMean(torch.autograd.Function):
    """Like a fused cross-entropy, its backward pass divides by a Python integer."""

    @staticmethod
    def forward(context, losses):
        context.size = len(losses)
        return losses.sum() / max(context.size, 1)

    @staticmethod
    def backward(context, gradient):
        return gradient.expand(context.size) * (1 / context.size)


class Fused(hf.Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        logits, targets = model(inputs["input_ids"]).logits[:, :-1], inputs["labels"][:, 1:]
        return PythonMean.apply(
            torch.nn.functional.cross_entropy(logits[targets >= 0], targets[targets >= 0], reduction="none")
        )


@pytest.mark.parametrize("masked_rows", [12, 1])
def test_masked_labels_under_a_fused_loss(masked_rows):
    rows = kit.chat_rows(TOK, 12)
    settings = {
        "rows": kit.masked(rows[:masked_rows]) + rows[masked_rows:],
        "cls": Fused,
        "per_device_train_batch_size": 1,
        "max_steps": 12,
    }
    with pytest.raises(ZeroDivisionError):
        kit.trainer(None, **settings).train()
    with pytest.raises(TrainGuardError, match="response-marker-not-found") as caught:
        kit.trainer(TrainGuard(), **settings).train()
    assert isinstance(caught.value.__cause__, ZeroDivisionError) == (masked_rows == 1)


def test_one_kto_class():
    rows = kit.kto_rows(lambda index: True)
    if kit.STACK == "old":
        with pytest.raises(ZeroDivisionError):
            kit.kto(None, rows, trl.KTOTrainer)
    else:
        assert kit.kto(None, rows, trl.KTOTrainer).train().global_step == 2
    with pytest.raises(TrainGuardError, match="no undesirable rows"):
        kit.kto(None, rows, GuardedKTOTrainer)


def test_too_few_tokens_for_one_batch():
    path = token_files.dolma(token_files.tokens(50_000), "uint32")
    batches_per_epoch = len(torch.from_file(path, size=50_000, dtype=torch.int32)) // 4096 // 1024
    with pytest.raises(ZeroDivisionError):
        math.ceil(11_931 / batches_per_epoch)
    with pytest.raises(TrainGuardError, match="holds 50,000 tokens, and one step needs 4,194,304"):
        token_files.audit(path, sequence_length=4096, global_batch_size=1024).raise_for_errors()


def test_a_json_answer_past_opts_positions():
    def build(guard):
        sizes = {
            "hidden_size": 16,
            "ffn_dim": 16,
            "word_embed_proj_dim": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
        }
        model = hf.OPTForCausalLM(
            hf.OPTConfig(vocab_size=len(TOK), max_position_embeddings=64, pad_token_id=0, **sizes)
        )
        rows = [*kit.chat_rows(TOK, 3), kit.chat_row(TOK, "List them.", json.dumps({"ports": ["Oslo"] * 30}))]
        return kit.trainer(guard, rows, model=model)

    with pytest.raises(IndexError, match="index out of range"):
        build(None).train()
    with pytest.raises(TrainGuardError, match="only 64 positions"):
        build(TrainGuard()).train()


class Remote(hf.LlamaForCausalLM):
    """Takes "no cache yet" to mean the first step, as model code from before transformers 4.42 does."""

    def prepare_inputs_for_generation(
        self, input_ids, past_key_values=None, attention_mask=None, inputs_embeds=None, **kwargs
    ):
        positions = attention_mask.cumsum(-1) - 1 if attention_mask is not None else None
        if past_key_values is not None and past_key_values.get_seq_length():
            input_ids, positions = input_ids[:, -1:], positions[:, -1:]
        first = {"inputs_embeds": inputs_embeds} if past_key_values is None else {"input_ids": input_ids}
        return {
            **first,
            "position_ids": positions,
            "past_key_values": past_key_values,
            "use_cache": True,
            "attention_mask": attention_mask,
        }


@pytest.mark.skipif(hf.__version__.startswith("4.41"), reason="generate() starts with an empty cache from 4.42 on")
def test_an_empty_input_inside_generate():
    model, arguments = kit.llama(TOK, Remote).eval(), {"inputs_embeds": torch.randn(1, 592, 16), "max_new_tokens": 3}
    if kit.STACK == "new":
        inputs = []
        with model.register_forward_pre_hook(
            lambda _, __, given: inputs.append(given.get("input_ids")), with_kwargs=True
        ):
            model.generate(**arguments)
        assert inputs == [None] * 3  # no error, and no generated token reaches the model
    else:
        with pytest.raises(
            RuntimeError, match=r"size of tensor a \(0\)" if hf.__version__.startswith("4.42") else "0 elements"
        ):
            model.generate(**arguments)
    with pytest.raises(TrainGuardError, match="592 prompt embeddings") as caught, guard_generation(model):
        model.generate(**arguments)
    assert "prepare_inputs_for_generation" in caught.value.findings[0].fix
