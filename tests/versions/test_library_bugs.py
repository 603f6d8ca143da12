"""Correct scripts on releases that have a bug. Each is named where the bug is, and is quiet on the other stacks."""

import pytest
import torch
import transformers as hf

from tests import kit
from tests.checks.gradient.library import TOK, language, uneven_rows
from tests.versions.build import build, grpo, needs_trl
from trainguard import TrainGuard
from trainguard.hf.compat import is_at_least

SIZES = {"vocab_size": len(TOK), "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
IDS = {"eos_token_id": TOK.eos_token_id, "pad_token_id": TOK.pad_token_id}


def is_named(code, make_trainer):
    guard = TrainGuard(rehearse=True, fail_on="never")
    torch.manual_seed(0)
    make_trainer(guard).train()
    found = {finding.code for finding in guard.report.findings}
    assert code in {*found, *guard.report.passed} and not guard.report.crashed
    return code in found


def test_accumulation_averages_the_means_of_micro_batches():
    def make(guard):
        return language(guard, per_device_train_batch_size=1, gradient_accumulation_steps=4)

    assert is_named("targets-weighted-unevenly", make) != is_at_least("transformers", 4, 46)


def test_the_last_micro_batches_of_an_epoch_are_never_trained():
    def make(guard):
        return language(guard, gradient_accumulation_steps=5, max_steps=-1, num_train_epochs=1)

    assert is_named("epoch-leaves-rows-out", make) != is_at_least("transformers", 4, 52)


@needs_trl(0, 15)
def test_grpo_scores_without_the_temperature():
    assert is_named("scored-policy-differs", lambda guard: grpo(guard, temperature=0.6)) != is_at_least("trl", 0, 16)


def test_a_roformer_decoder_sees_ahead():
    def make(guard):
        config = hf.RoFormerConfig(**SIZES, **IDS, num_hidden_layers=1, is_decoder=True)
        return language(guard, hf.RoFormerForCausalLM(config))

    has_bug = is_at_least("transformers", 5, 4) and not is_at_least("transformers", 5, 27)
    assert is_named("logits-read-later-tokens", make) == has_bug


@pytest.mark.skipif(not is_at_least("transformers", 5), reason="it needs Gemma 3n, and a Trainer with the cache off")
def test_gemma3n_shares_keys_and_values_only_with_a_cache():
    def make(guard):
        config = hf.Gemma3nTextConfig(
            **SIZES, **IDS, num_hidden_layers=2, num_kv_shared_layers=1, layer_types=["full_attention"] * 2,
            head_dim=8, num_key_value_heads=2, vocab_size_per_layer_input=len(TOK), hidden_size_per_layer_input=2,
            laurel_rank=2, activation_sparsity_pattern=[0.0] * 2,
        )  # fmt: skip
        return language(guard, hf.Gemma3nForCausalLM(config), uneven_rows())

    assert is_named("training-differs-from-generation", make) != is_at_least("transformers", 5, 6)


@needs_trl(0, 12)
@pytest.mark.parametrize(("name", "rows"), [("SFT", kit.chats), ("DPO", kit.pairs), ("KTO", kit.kto_rows)])
def test_trls_trainers_compute_the_plain_gradient(name, rows):
    assert not is_named("gradient-differs", lambda guard: build(name, guard, rows(), gradient_accumulation_steps=2))
