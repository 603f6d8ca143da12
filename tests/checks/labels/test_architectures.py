"""Models that are built unlike a Llama."""

import random

import torch
import transformers as hf
from peft import PrefixTuningConfig, PromptTuningConfig, get_peft_model

from tests import kit
from tests.checks.scenarios import error, healthy, warning
from tests.kit import tokenizer, trainer

TOK = tokenizer()
EOS, SIZE = TOK.eos_token_id, len(TOK)
LAYERS = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = {**LAYERS, "num_key_value_heads": 2, "head_dim": 8}
TEXT = {**DECODER, "vocab_size": SIZE, "eos_token_id": EOS}
VISION = {"intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}


def words(count, seed):
    return random.Random(seed).choices(range(10, SIZE - 10), k=count)


def train_on(guard, model, make_row, **settings):
    rows = [make_row(number) for number in range(16)]
    return trainer(guard, rows, model=model, collator=hf.default_data_collator, as_table=False, **settings)


def packed(guard, model, fix=None):
    packs = not (fix and fix.says("give each example a row of its own"))
    return trainer(guard, model=model, collator=hf.DataCollatorWithFlattening() if packs else None)


@healthy("model-sees-ahead", stack="new")
def paligemma_attends_both_ways_only_in_its_prompt(guard):
    image = SIZE - 1
    config = hf.PaliGemmaConfig(
        text_config={**TEXT, "model_type": "gemma"},
        vision_config={**VISION, "hidden_size": 16, "vision_use_head": False},
        image_token_index=image,
        projection_dim=16,
    )

    def row(number):
        return {
            **kit.row([image] * 4 + words(3, number), [*words(6, number + 50), EOS]),
            "token_type_ids": [0] * 7 + [1] * 7,
            "pixel_values": torch.randn(3, 8, 8),
        }

    return train_on(guard, hf.PaliGemmaForConditionalGeneration(config), row)


@error("model-sees-ahead", "use_bidirectional_attention=False", stack="new")
def gemma_set_up_for_embeddings(guard, fix):
    config = hf.Gemma3TextConfig(**TEXT, **fix.settings(use_bidirectional_attention=True))
    return trainer(guard, model=hf.Gemma3ForCausalLM(config))


def idefics(guard, image_token):
    config = hf.IdeficsConfig(
        **LAYERS,
        vocab_size=SIZE,
        eos_token_id=EOS,
        additional_vocab_size=2,
        alpha_initializer="ones",
        vision_config={**VISION, "embed_dim": 16},
    )

    def row(number):
        return {
            **kit.row([image_token, *words(3, number)], [*words(5, number + 50), EOS]),
            "attention_mask": [1] * 10,
            "pixel_values": torch.randn(1, 3, 8, 8),
            "image_attention_mask": torch.ones(10, 1, dtype=torch.bool),
        }

    # The model's own loss reshapes the logits to a width that leaves the second table out.
    def loss(output, labels, num_items_in_batch=None):
        return torch.nn.functional.cross_entropy(output.logits[:, :-1].transpose(1, 2), labels[:, 1:])

    return train_on(guard, hf.IdeficsForVisionText2Text(config), row, extra={"compute_loss_func": loss})


@healthy("token-id-out-of-range", stack="new")
def idefics_id_in_the_second_table(guard):
    return idefics(guard, SIZE + 1)


@error("token-id-out-of-range", f"{SIZE + 2} rows", stack="new")
def idefics_id_past_both_tables(guard, fix):
    return idefics(guard, SIZE + 1 if fix.says("tokenize the data again") else SIZE + 2)


def deberta(guard, last_label):
    def row(number):
        ids = words(8, number)
        return {
            "input_ids": [*ids[:6], TOK.mask_token_id, TOK.mask_token_id],
            "labels": [-100] * 6 + [ids[6], last_label],
        }

    return train_on(guard, hf.DebertaV2ForMaskedLM(hf.DebertaV2Config(**LAYERS, vocab_size=SIZE, legacy=False)), row)


@healthy("label-out-of-range", stack="new")
def deberta_head_is_the_input_embeddings(guard):
    return deberta(guard, SIZE - 1)


@error("label-out-of-range", f"{SIZE} outputs", stack="new")
def deberta_label_past_the_input_embeddings(guard, fix):
    return deberta(guard, SIZE - 1 if fix.says("tokenize the data again") else SIZE)


def tuned_bart(guard, method, *, source, answer):
    config = hf.BartConfig(
        vocab_size=SIZE,
        d_model=16,
        encoder_layers=1,
        decoder_layers=1,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        max_position_embeddings=32,
        eos_token_id=EOS,
    )
    model = get_peft_model(
        hf.BartForConditionalGeneration(config), method(task_type="SEQ_2_SEQ_LM", num_virtual_tokens=4)
    )

    def row(number):
        labels = [*words(answer - 1, number + 50), EOS]
        return {"input_ids": words(source, number), "attention_mask": [1] * source, "labels": labels}

    return train_on(guard, model, row)


@healthy("position-overflow")
def prefix_leaves_the_encoder_all_its_positions(guard):
    return tuned_bart(guard, PrefixTuningConfig, source=32, answer=28)


@error("position-overflow", "29 labels", "28 positions")
def prefix_takes_the_decoders_positions(guard, fix):
    return tuned_bart(guard, PrefixTuningConfig, source=32, answer=fix.settings(max_length=29)["max_length"])


@healthy("position-overflow")
def prompt_leaves_the_decoder_all_its_positions(guard):
    return tuned_bart(guard, PromptTuningConfig, source=28, answer=32)


@error("position-overflow", "29 tokens", "4 virtual tokens")
def prompt_takes_the_encoders_positions(guard, fix):
    return tuned_bart(guard, PromptTuningConfig, source=fix.settings(max_length=29)["max_length"], answer=8)


@healthy("token-id-out-of-range", stack="new")
def csm_labels_stand_for_audio_frames(guard):
    frame, end = SIZE - 2, SIZE - 1
    codes = {"vocab_size": 19, "num_codebooks": 2}
    codec = {"num_filters": 4, "codebook_size": 16, "codebook_dim": 8, "num_quantizers": 2, "upsample_groups": 16}
    config = hf.CsmConfig(
        **DECODER,
        **codes,
        text_vocab_size=SIZE,
        pad_token_id=0,
        codebook_pad_token_id=18,
        audio_token_id=frame,
        audio_eos_token_id=end,
        codec_config={**DECODER, **codec, "model_type": "mimi", "vector_quantization_hidden_dimension": 8},
        depth_decoder_config={**DECODER, **codes, "backbone_hidden_size": 16},
    )
    samples_per_frame = 1920

    def row(number):
        return {
            **kit.row(words(5, number), [frame] * 4 + [end]),
            "input_values": torch.randn(1, 4 * samples_per_frame),
            "input_values_cutoffs": [4 * samples_per_frame],
        }

    model = hf.CsmForConditionalGeneration(config)
    model.codec_model.requires_grad_(False)
    return train_on(guard, model, row)


@warning("packed-examples-attend", "recurrent", "do not pack", stack="new")
def packing_through_linear_attention(guard, fix):
    heads = {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    }
    config = hf.Qwen3_5TextConfig(**TEXT, **heads, layer_types=["linear_attention", "full_attention"])
    return packed(guard, hf.Qwen3_5ForCausalLM(config), fix)


@warning("packed-examples-attend", "convolution", stack="mid")
def packing_through_short_convolutions(guard, fix):
    return packed(guard, hf.Lfm2ForCausalLM(hf.Lfm2Config(**TEXT, layer_types=["conv", "full_attention"])), fix)


@healthy("packed-examples-attend", stack="mid")
def hybrid_model_with_only_attention_layers(guard):
    config = hf.Lfm2Config(**TEXT, layer_types=["full_attention"] * 2, use_cache=False)
    return packed(guard, hf.Lfm2ForCausalLM(config))


@warning("packed-examples-attend", "does not read position_ids", stack="new")
def packing_into_a_model_with_no_positions(guard, fix):
    return packed(guard, hf.BloomForCausalLM(hf.BloomConfig(vocab_size=SIZE, hidden_size=16, eos_token_id=EOS)), fix)
