"""Tiny image and speech models, their processors and their data, made with no network."""

import numpy as np
import torch
import transformers as hf

from tests import kit

SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZE = {"height": 16, "width": 16}
ROWS = 24
IMAGE = "<|mask|>"


def scenes():
    """Noisy images with a bright patch, each with the patch's class and its box as [x, y, width, height]."""
    rng = np.random.default_rng(0)
    for index in range(ROWS):
        image = rng.integers(0, 180, (16, 16, 3), dtype=np.uint8)
        x, y, width, height = (*rng.integers(1, 10, 2).tolist(), *rng.integers(3, 7, 2).tolist())
        image[y : y + height, x : x + width, index % 2] = 255
        yield image, index % 2, [x, y, width, height]


def fit(guard, model, rows, processor=None, collator=hf.default_data_collator, cls=hf.Trainer, **settings):
    args = kit.arguments(**{"per_device_train_batch_size": 4, "learning_rate": 1e-4, **settings})
    return cls(model, args, collator, rows, callbacks=[guard] if guard else [], **{kit.TOKENIZER: processor})


def vit():
    torch.manual_seed(0)
    return hf.ViTForImageClassification(hf.ViTConfig(**SMALL, image_size=16, patch_size=8))


def image_processor():
    return hf.ViTImageProcessorPil(size=SIZE)


def segformer(**config):
    torch.manual_seed(0)
    blocks = {"depths": [1], "sr_ratios": [1], "hidden_sizes": [8], "patch_sizes": [3], "strides": [4]}
    sizes = {"num_encoder_blocks": 1, "num_attention_heads": [1], "mlp_ratios": [1], "decoder_hidden_size": 8}
    return hf.SegformerForSemanticSegmentation(hf.SegformerConfig(**blocks, **sizes, **config))


def yolos(**config):
    torch.manual_seed(0)
    sizes = {"image_size": [16, 16], "patch_size": 8, "num_detection_tokens": 4, "use_mid_position_embeddings": False}
    return hf.YolosForObjectDetection(hf.YolosConfig(**SMALL, **sizes, **config))


def llava(tok):
    """An image takes 4 tokens."""
    torch.manual_seed(0)
    vision = hf.CLIPVisionConfig(**SMALL, image_size=16, patch_size=8)
    tokens = {"image_token_index": tok.convert_tokens_to_ids(IMAGE), "image_seq_length": 4, "vision_feature_layer": -1}
    model = hf.LlavaForConditionalGeneration(
        hf.LlavaConfig(vision_config=vision, text_config=kit.llama_config(tok), **tokens)
    )
    # Its last norm is not on the way to the features.
    model.model.vision_tower.requires_grad_(False)
    return model


def waves(samples=1600):
    rng = np.random.default_rng(0)
    return [
        (0.3 * np.sin(np.arange(samples) * (index + 5) / 40) + rng.normal(0, 0.01, samples)).astype("float32")
        for index in range(ROWS)
    ]


def wav2vec2(**config):
    """It gives a frame for each 100 samples, and its blank is 0."""
    torch.manual_seed(0)
    front = {
        "conv_dim": (8, 8),
        "conv_kernel": (10, 10),
        "conv_stride": (10, 10),
        "mask_time_prob": 0.0,
        "layerdrop": 0.0,
    }
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    return hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**SMALL, **positions, **{**front, "vocab_size": 12, **config}))


def whisper(tok):
    """Its window is one second."""
    torch.manual_seed(0)
    sizes = {
        f"{part}_{name}": size
        for part in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
    }
    tokens = {"pad_token_id": tok.pad_token_id, "bos_token_id": tok.eos_token_id, "eos_token_id": tok.eos_token_id}
    config = hf.WhisperConfig(
        vocab_size=len(tok),
        d_model=16,
        max_source_positions=50,
        decoder_start_token_id=tok.bos_token_id,
        **sizes,
        **tokens,
    )
    return hf.WhisperForConditionalGeneration(config)
