"""List transformers' text architectures, and build each one tiny from its default config."""

import copy
import re
from dataclasses import dataclass

import torch
import transformers as hf
from transformers.models.auto import modeling_auto

VOCABULARY = 256
POSITIONS = 64
BOS, PAD, EOS, MASK = 0, 1, 2, 3
# Image tokens and the like are moved to ids from here up, which no row uses.
FIRST_PLACEHOLDER = 200
MAX_PARAMETERS = 20_000_000

_HEADS = {
    "causal": "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    "seq2seq": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES",
    "image-text": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES",
    "masked": "MODEL_FOR_MASKED_LM_MAPPING_NAMES",
    "classes": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES",
    "tags": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES",
}
_SPECIAL_IDS = {"bos_token_id": BOS, "decoder_start_token_id": BOS, "pad_token_id": PAD, "eos_token_id": EOS}
_LAYER_COUNT = r"(?!.*(shared|nextn|dense))((num|n)_(\w+_)?layers?|(encoder_|decoder_)?layers|depth|num_blocks)"
# The largest value for each integer field, by its name. The first pattern that matches decides.
_LARGEST = (
    (r"num_kv_shared_layers|num_nextn_predict_layers", 0),
    (r"(.*_)?(n_groups?|shared_experts)|topk_group|first_k_dense_replace|num_dense_layers|.*_layer_offset", 1),
    (r"(.*_)?(heads|n_head|num_groups|num_query_groups)|.*_layer_period", 2),
    (r"num_experts_per_tok(en)?|moe_(k|topk|top_k)|top_k_experts", 2),
    (r"(.*_)?(num|n)_(.*_)?experts|zero_expert_num", 4),
    (r"qk_(rope|nope)_head_dim|rotary_dim|attention_window|(.*_)?(d_state|state_size|chunk_size)", 8),
    (r"(.*_)?(head_dim|head_size|d_head)|dim_head|d_kv|kv_channels", 16),
    (r"(.*_)?(hidden|emb|embed|embedding|proj|projection)_(size|dim)|d_model|d_embed|n_embe?d|dim|output_dim", 32),
    (r"(.*_)?(intermediate|inner|mlp|ffn?)(_hidden)?(_size|_dim)?(_mlp)?|dff|feed_forward_size", 32),
    (r"(.*_)?(lora_rank|low_rank_dim)|lru_width|hidden_size_per_layer_input", 32),
    (r"max_(.*_)?position_embeddings|max_(source|target)_positions|max_seq_len|n_positions|n_ctx", POSITIONS),
    (r"(.*_)?vocab_size(_per_layer_input)?", VOCABULARY),
)
# Some configs tie their widths to each other, so these exceptions to _LARGEST are tried in turn.
SHAPES = (
    (),
    ((r"num_heads|mamba_n_heads|mamba_num_heads|n_mamba_heads", 4), (r"mamba_d_ssm", 64)),
    ((r"qk_(rope|nope)_head_dim", 64), (r"(.*_)?head_dim", 128), (r"(.*_)?hidden_size", 256)),
    ((r"(.*_)?head_dim", 64), (r"(.*_)?hidden_size", 128)),
)
# Fields that a default config may leave as None although its model needs them.
_NEEDED = {
    "vocab_size": VOCABULARY,
    "head_dim": 16,
    "num_key_value_heads": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "default_language": "en_XX",
}
# The config computes these from the other fields.
_COMPUTED = {"attention_head_dim", "attention_hidden_size", "mamba_d_head", "mamba_headdim", "per_layer_config"}
# What no general rule gets right.
_FIELDS_BY_TYPE = {
    "canine": {"num_hash_buckets": POSITIONS},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "reformer": {"is_decoder": True, "axial_pos_embds": False, "attn_layers": ["local", "local"]},
}


@dataclass(frozen=True)
class Architecture:
    head: str
    model_type: str
    class_name: str

    def __str__(self):
        return f"{self.head}/{self.model_type}"


def architectures():
    """Each class once, under the first head that lists it. XLM's and Flaubert's are causal and masked."""
    by_class = {}
    for head, mapping in _HEADS.items():
        for model_type, names in getattr(modeling_auto, mapping, {}).items():
            class_name = names if isinstance(names, str) else names[0]
            key = (class_name, head) if model_type == "xlm" else class_name
            # Aliases such as code_llama share a class with the type that it is named after.
            is_namesake = class_name.lower().startswith(re.sub("[-_]", "", model_type))
            if key not in by_class or (is_namesake and by_class[key].head == head):
                by_class[key] = Architecture(head, model_type, class_name)
    flaubert = Architecture("causal", "flaubert", "FlaubertWithLMHeadModel")
    return [flaubert, *by_class.values()]


def build(architecture, shape=(), **settings):
    cls = getattr(hf, architecture.class_name)
    fields = _tiny_fields(cls.config_class(), (*shape, *_LARGEST), placeholders={})
    config = cls.config_class.from_dict(fields | settings)
    with torch.device("meta"):
        size = cls(copy.deepcopy(config)).num_parameters()
    if size > MAX_PARAMETERS:
        raise ValueError(f"it has {size:,} parameters when shrunk")
    torch.manual_seed(0)
    return cls(config).float()


def _tiny_fields(config, largest, placeholders):
    """`placeholders` collects the new id of each special token, so that nested configs agree on it."""
    fields = {name: value for name, value in config.to_dict().items() if not name.startswith("_")}
    tiny = {}
    for name, value in _with_one_layer_of_each_kind(fields).items():
        if name in _COMPUTED:
            continue
        if isinstance(vars(config).get(name), hf.PretrainedConfig):
            tiny[name] = _tiny_fields(vars(config)[name], largest, placeholders)
        elif name in _SPECIAL_IDS:
            tiny[name] = _SPECIAL_IDS[name]
        elif value is None:
            tiny[name] = _NEEDED.get(name)
        elif type(value) is not int:
            tiny[name] = value
        elif name.endswith(("token_id", "token_index")):
            tiny[name] = placeholders.setdefault(value, min(FIRST_PLACEHOLDER + len(placeholders), VOCABULARY - 1))
        else:
            tiny[name] = min(value, next((most for pattern, most in largest if re.fullmatch(pattern, name)), value))
    if "use_cache" in tiny:
        tiny["use_cache"] = False
    if tiny.get("is_encoder_decoder"):
        tiny["decoder_start_token_id"] = BOS
    return tiny | _FIELDS_BY_TYPE.get(config.model_type, {})


def _with_one_layer_of_each_kind(fields):
    """Keep two layers and the first of every other kind, in the counts and in each list that has an entry a layer."""
    kinds = fields.get("layer_types") or fields.get("layers_block_type") or []
    kept = sorted({0, 1} | {kinds.index(kind) for kind in kinds})
    counts = {name: value for name, value in fields.items() if type(value) is int and re.fullmatch(_LAYER_COUNT, name)}
    depths = {depth for depth in (len(kinds), *counts.values()) if depth > kept[-1]}
    shorter = {name: min(count, len(kept)) for name, count in counts.items()}
    for name, value in fields.items():
        if isinstance(value, list) and len(value) in depths:
            shorter[name] = [value[layer] for layer in kept]
    return fields | shorter
