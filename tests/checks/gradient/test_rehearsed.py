"""The trainer's passes against the plain ones, in a rehearsal."""

import pytest
import torch
import transformers as hf
from peft import AdaLoraConfig, PromptTuningConfig, get_peft_model
from transformers.models.llama import modeling_llama

from tests import kit
from tests.checks.gradient.library import TOK, labeled_rows, language, llama, rehearsing, train_with_bug, uneven_rows
from tests.checks.preference.test_rollouts import online
from tests.checks.scenarios import error, healthy, warning
from trainguard import TrainGuard
from trainguard.checks.gradient.rows import MAX_TOKENS

DIFFERS, AHEAD = "gradient-differs", "logits-read-later-tokens"
GENERATION, POLICY = "training-differs-from-generation", "scored-policy-differs"
ALL = (DIFFERS, AHEAD, GENERATION)


def packed(guard, **settings):
    rows = [{"prompt": question, "completion": answer} for question, answer, _ in kit.facts()]
    return kit.sft(guard, rows, model=llama(), **{"packing": True, "max_length": 96, **settings})


@warning(DIFFERS, "gradient checkpointing", stack="mid")
def checkpointing_cuts_a_block_off(guard, fix):
    def detaching(forward, block, states):
        return forward(block, states.detach() if trainer.model.model.gradient_checkpointing else states)

    trainer = language(rehearsing(guard), **fix.settings(gradient_checkpointing=True))
    train_with_bug(trainer, modeling_llama.LlamaMLP, "forward", detaching)


@warning(DIFFERS, "other dropout masks")
def checkpointing_does_not_keep_the_random_state(guard, fix):
    options = {"use_reentrant": False, "preserve_rng_state": fix.says("leave preserve_rng_state on")}
    return language(
        rehearsing(guard), kit.gpt2(TOK), gradient_checkpointing=True, gradient_checkpointing_kwargs=options
    )


@warning(DIFFERS, "is cleared or lost", stack="mid")
def gradients_are_cleared_for_each_micro_batch(guard, fix):
    def clearing(step, trainer, model, *args, **kwargs):
        model.zero_grad()
        return step(trainer, model, *args, **kwargs)

    trainer = language(rehearsing(guard), **fix.settings(gradient_accumulation_steps=3))
    train_with_bug(trainer, hf.Trainer, "training_step", clearing)


@error(DIFFERS, "copy its own token", stack="new")
def fused_loss_does_not_shift(guard, fix):
    def unshifted(compute_loss, trainer, model, inputs, *args, **kwargs):
        return compute_loss(trainer, model, {**inputs, "shift_labels": inputs["labels"]}, *args, **kwargs)

    trainer = kit.sft(rehearsing(guard), model=llama())
    train_with_bug(trainer, type(trainer), "compute_loss", unshifted, is_fixed=fix.says("upgrade"))


@warning(DIFFERS, "padding")
def encoder_ignores_its_mask(guard, fix):
    model, collator = kit.bert(TOK, initializer_range=0.2), hf.DataCollatorWithPadding(TOK)
    settings = fix.settings(per_device_train_batch_size=4, learning_rate=1e-4)
    trainer = kit.trainer(rehearsing(guard), labeled_rows(), model=model, collator=collator, **settings)
    train_with_bug(trainer, hf.BertModel, "forward", lambda forward, *args, attention_mask, **kw: forward(*args, **kw))


@warning(DIFFERS, "padding on the left")
def absolute_positions_count_left_padding(guard, fix):
    tok = kit.tokenizer(**fix.settings(padding_side="left"))
    return kit.trainer(rehearsing(guard), uneven_rows(), tok=tok, model=kit.gpt2(tok), learning_rate=1e-4)


@warning(DIFFERS, "packed into one row", stack="new")
def mask_between_examples_is_lost(guard, fix):
    def without_positions(build, *args, position_ids=None, **kwargs):
        return build(*args, **kwargs)

    train_with_bug(packed(rehearsing(guard), **fix.settings()), modeling_llama, "create_causal_mask", without_positions)


@warning(DIFFERS, "fused loss", stack="new")
def fused_head_leaves_out_a_scale(guard, fix):
    def scaling(forward, *args, **kwargs):
        output = forward(*args, **kwargs)
        output.logits = 3 * output.logits
        return output

    def cross_entropy(output, labels, num_items_in_batch):
        losses = torch.nn.functional.cross_entropy(
            output.logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="sum"
        )
        return losses / num_items_in_batch

    class Built:
        def train(self):
            extra = {"compute_loss_func": cross_entropy} if fix.says("compute_loss_func") else {}
            kit.sft(rehearsing(guard), model=llama(), extra=extra).train()

    train_with_bug(Built(), hf.LlamaForCausalLM, "forward", scaling)


@warning(DIFFERS, "other rows", stack="mid")
def rows_leak_into_each_other(guard, fix):
    def centering(forward, block, states):
        return forward(block, states - (states.sum(0) - states) / 2)

    trainer = language(rehearsing(guard), **fix.settings())
    train_with_bug(trainer, modeling_llama.LlamaMLP, "forward", centering)


@warning(DIFFERS, "leaves out some rows", stack="mid")
def loss_reads_only_the_first_row(guard, fix):
    def first_row(forward, model, *args, labels=None, **kwargs):
        if labels is not None:
            labels = labels.index_fill(0, torch.arange(1, len(labels)), -100)
        return forward(model, *args, labels=labels, **kwargs)

    trainer = language(rehearsing(guard), **fix.settings())
    train_with_bug(trainer, hf.LlamaForCausalLM, "forward", first_row)


@error(AHEAD, "learns to copy")
def a_layer_mixes_in_the_next_position(guard, fix):
    def mixing(forward, block, states):
        return forward(block, states + states.roll(-1, 1))

    is_fixed = fix.says("upgrade transformers")
    train_with_bug(language(rehearsing(guard)), modeling_llama.LlamaMLP, "forward", mixing, is_fixed=is_fixed)


@warning(GENERATION, "training mode")
def a_block_is_scaled_only_in_training(guard, fix):
    def scaling(forward, block, states):
        return forward(block, states) * (2 if block.training else 1)

    is_fixed = fix.says("upgrade transformers")
    train_with_bug(language(rehearsing(guard)), modeling_llama.LlamaMLP, "forward", scaling, is_fixed=is_fixed)


@warning(GENERATION, "with the cache off", stack="new")
def attention_differs_without_a_cache(guard, fix):
    def halving(forward, *args, **kwargs):
        output = forward(*args, **kwargs)
        output.last_hidden_state = output.last_hidden_state / (2 if output.past_key_values is None else 1)
        return output

    train_with_bug(language(rehearsing(guard), **fix.settings()), hf.LlamaModel, "forward", halving)


@warning(GENERATION, "decodes from the cache", stack="mid")
def decoding_starts_at_position_zero(guard, fix):
    def restarting(forward, rope, states, position_ids):
        return forward(rope, states, position_ids - position_ids[:, :1])

    is_fixed = fix.says("upgrade transformers")
    trainer = language(rehearsing(guard))
    train_with_bug(trainer, modeling_llama.LlamaRotaryEmbedding, "forward", restarting, is_fixed=is_fixed)


@warning(POLICY, "temperature of 0.5", "scored at 1", stack="mid")
def only_the_sampler_is_given_a_temperature(guard, fix):
    return online(rehearsing(guard), policy=kit.llama, max_steps=1, generation_kwargs=fix.settings(temperature=0.5))


@warning(POLICY, "padding to the left", stack="mid")
def scoring_counts_left_padding_as_positions(guard, fix):
    return online(rehearsing(guard), policy=kit.llama if fix.says("rotary") else kit.gpt2, max_steps=1)


@healthy(POLICY, stack="mid")
def sampling_with_a_temperature_and_top_p(guard):
    settings = {"temperature": 0.6, "top_p": 0.8, "gradient_checkpointing": True}
    return online(rehearsing(guard), policy=kit.llama, max_steps=1, **settings)


@healthy(*ALL)
def dropout_and_checkpointing(guard):
    return language(rehearsing(guard), kit.gpt2(TOK), gradient_checkpointing=True, neftune_noise_alpha=5)


@healthy(*ALL, stack="mid")
def bfloat16_with_accumulation(guard):
    return language(rehearsing(guard), bf16=True, gradient_accumulation_steps=3)


@healthy(*ALL)
def label_smoothing(guard):
    return language(rehearsing(guard), label_smoothing_factor=0.1)


@healthy(*ALL, stack="new")
def packed_examples_that_are_kept_apart(guard):
    return packed(rehearsing(guard))


@healthy(*ALL)
def experts_with_an_auxiliary_loss(guard):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.MixtralConfig(
        vocab_size=len(TOK), num_key_value_heads=2, eos_token_id=TOK.eos_token_id, **sizes,
        output_router_logits=True, router_aux_loss_coef=0.5, router_jitter_noise=0.1,
    )  # fmt: skip
    return language(rehearsing(guard), hf.MixtralForCausalLM(config))


@healthy(*ALL, stack="mid")
def prompt_tuning(guard):
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    rows = [{**row, "labels": row["input_ids"]} for row in uneven_rows()]
    return language(rehearsing(guard), get_peft_model(llama(), config), rows, learning_rate=1e-2)


@healthy(*ALL, stack="mid")
def adapter_with_a_penalty_of_its_own(guard):
    config = AdaLoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], total_step=2)
    return language(rehearsing(guard), get_peft_model(llama(), config), gradient_accumulation_steps=2)


@healthy(*ALL)
def answers_of_two_tokens(guard):
    return language(rehearsing(guard), rows=[kit.chat_row(TOK, q, q[-3]) for q, _, _ in kit.facts()])


@healthy(*ALL)
def encoder_and_decoder(guard):
    rows = [{"input_ids": kit.ids(TOK, q), "labels": kit.ids(TOK, a + "<|im_end|>")} for q, a, _ in kit.facts()]
    return language(rehearsing(guard), kit.t5(TOK), rows)


@healthy(*ALL, stack="mid")
def preference_pairs(guard):
    return kit.dpo(rehearsing(guard), gradient_checkpointing=True, gradient_accumulation_steps=2)


@healthy(DIFFERS)
def random_masks(guard):
    rows = [{"input_ids": row["input_ids"]} for row in uneven_rows()]
    collator = hf.DataCollatorForLanguageModeling(TOK, mlm_probability=0.3)
    return language(rehearsing(guard), kit.bert(TOK, hf.BertForMaskedLM), rows, collator=collator)


@healthy(DIFFERS)
def batch_norm(guard):
    model = hf.ResNetForImageClassification(hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1]))
    rows = [{"pixel_values": torch.randn(3, 16, 16), "labels": number % 2} for number in range(16)]
    settings = {"collator": hf.default_data_collator, "as_table": False, "per_device_train_batch_size": 4}
    return language(rehearsing(guard), model, rows, **settings)


@healthy(DIFFERS)
def loss_that_compares_rows(guard):
    class Spreading(hf.Trainer):
        def compute_loss(self, model, inputs, *_, **__):
            output = model(**inputs)
            return output.loss - output.logits.var(0, correction=0).sum()

    settings = {"collator": hf.DataCollatorWithPadding(TOK), "cls": Spreading, "per_device_train_batch_size": 4}
    return language(rehearsing(guard), kit.bert(TOK, initializer_range=0.2), labeled_rows(), **settings)


@healthy(skipped=ALL)
def stream_that_can_be_read_once(guard):
    return language(rehearsing(guard), rows=kit.OneShot(uneven_rows()), as_table=False)


@pytest.mark.parametrize("is_packed", [False, pytest.param(True, marks=kit.needs("new"))])
def test_long_rows_are_shortened_and_keep_their_targets(is_packed):
    guard, widths = TrainGuard(rehearse=True), []
    rows = [kit.chat_row(TOK, kit.FILLER * 2 + question, answer) for question, answer, _ in kit.facts()]
    trainer = kit.sft(guard, rows, packing=True, max_length=1024) if is_packed else language(guard, rows=rows)
    trainer.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: widths.append(ids[0].numel()) if guard.run_of(trainer) is None else None
    )
    trainer.train()
    assert set(ALL) <= set(guard.report.passed)
    assert min(len(row["input_ids"]) for row in rows) > MAX_TOKENS and max(widths) <= 4 * MAX_TOKENS


def test_hooks_on_the_weights_see_nothing_of_it():
    guard, seen = TrainGuard(rehearse=True), []
    trainer = language(guard)
    trainer.model.lm_head.weight.register_post_accumulate_grad_hook(seen.append)
    trainer.train()
    assert len(seen) == trainer.state.global_step and DIFFERS in guard.report.passed


@healthy(noted=[DIFFERS])
def own_penalty_at_every_position(guard):
    class Penalizing(hf.Trainer):
        def compute_loss(self, model, inputs, *_, **__):
            output = model(**inputs)
            return output.loss + output.logits.square().mean()

    return language(rehearsing(guard), cls=Penalizing)
