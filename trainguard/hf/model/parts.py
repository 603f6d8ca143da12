"""Find a model inside its wrappers, and its parts inside it: its forward, its embeddings and its head."""

import inspect
from contextlib import suppress
from typing import Any

import torch

from trainguard.core.facts.base import Task
from trainguard.core.facts.training import IdleAdapter
from trainguard.hf.compat import uncompiled
from trainguard.hf.frameworks import is_defined_in, is_library_code
from trainguard.hf.protocols import Model

INPUT_EMBEDDINGS_NAMES = ("embed_tokens", "wte", "word_embeddings", "tokens_embed")
_PARALLEL_WRAPPERS = ("DistributedDataParallel", "DataParallel", "DeepSpeedEngine", "FullyShardedDataParallel")
PREDICT_TOKENS = (Task.CAUSAL, Task.MASKED, Task.SEQ2SEQ)


def base_model(model: Any) -> Any:
    """The model inside DDP, DeepSpeed, FSDP, torch.compile and PEFT."""
    if type(model).__name__ in _PARALLEL_WRAPPERS:
        return base_model(model.module)
    inner = uncompiled(model)
    if inner is model and hasattr(type(model), "get_base_model"):
        inner = model.get_base_model()
    return model if inner is model else base_model(inner)


def class_of(model: Any) -> type:
    """Its class, without the one that FSDP2 derives from that."""
    return next(cls for cls in type(model).__mro__ if not is_defined_in(cls, "torch.distributed"))


def peft_configs(model: Model) -> list[Any]:
    configs = getattr(model, "peft_config", None)
    return list(configs.values()) if isinstance(configs, dict) else []


def inner_layer(module: Any) -> Any:
    """The layer inside PEFT's wrappers."""
    for name in ("original_module", "token_adapter", "base_layer"):
        if getattr(module, "_modules", {}).get(name) is not None:
            return inner_layer(module._modules[name])
    return module


def part_from(model: Model, getter: str) -> Any:
    """What a method such as `get_encoder` returns, or None where the model does not implement it."""
    with suppress(AttributeError, NotImplementedError):
        return getattr(model, getter)()
    return None


def name_of(part: Any, model: Model) -> str:
    return next((name.rpartition(".")[2] for name, module in model.named_modules() if module is part), "")


def input_embeddings(model: Model) -> Any:
    """The model's own; or in a plain module, that of its one pretrained model, or its only embedding."""
    # CSM offers the table of its audio codes as its input embeddings.
    if (text_table := getattr(model, "embed_text_tokens", None)) is not None:
        return text_table
    # A value head's wrapper does not look inside an adapter for it.
    if (under_value_head := getattr(model, "_modules", {}).get("pretrained_model")) is not None:
        return input_embeddings(under_value_head)
    if hasattr(model, "get_input_embeddings"):
        return part_from(model, "get_input_embeddings")
    pretrained = [child for child in model.children() if hasattr(child, "get_input_embeddings")]
    if len(pretrained) == 1:
        return input_embeddings(pretrained[0])
    tables = {name: module for name, module in model.named_modules() if isinstance(module, torch.nn.Embedding)}
    named = [module for name, module in tables.items() if name.rpartition(".")[2] in INPUT_EMBEDDINGS_NAMES]
    return next(iter(named or tables.values())) if len(named or tables) == 1 else None


def text_stack(model: Any) -> Any:
    """The innermost pretrained model that holds the input embeddings: no head, and no vision or audio tower."""
    table = input_embeddings(model)
    for name, module in model.named_modules():
        if module is table:
            path = name.split(".")
            parents = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
            return next((parent for parent in reversed(parents) if hasattr(parent, "get_input_embeddings")), model)
    return model


def setting(model: Model, name: str, default: Any = None) -> Any:
    """A field of the model's config. A plain module has no config."""
    return getattr(getattr(model, "config", None), name, default)


def is_encoder_decoder(model: Model) -> bool:
    return bool(setting(model, "is_encoder_decoder"))


def forward_owner(model: Model) -> type:
    return next((cls for cls in type(model).__mro__ if "forward" in vars(cls)), type(model))


def has_own_forward(model: Any) -> bool:
    """Whether the user or a model's repository wrote it, in a class or as a patch over a framework's."""
    forward = inspect.unwrap(model.forward)
    # Liger's patches fuse the head with the loss, and read the batch as the stock forward does.
    is_liger = is_defined_in(forward, "liger_kernel")
    return not is_library_code(forward_owner(model)) or not (is_library_code(forward) or is_liger)


def forward_lacks(model: Model, argument: str) -> bool:
    """Only stock signatures are trusted, since a patch may take anything as **kwargs."""
    # A subclass may pass the argument on to the forward of its base.
    classes = [cls for cls in type(model).__mro__ if is_defined_in(cls, "transformers") and "forward" in vars(cls)]
    forwards = [inspect.unwrap(vars(cls)["forward"]) for cls in classes]
    return bool(forwards) and all(
        is_defined_in(forward, "transformers") and argument not in inspect.signature(forward).parameters
        for forward in forwards
    )


def input_size(model: Model) -> int | None:
    table = inner_layer(input_embeddings(model))
    if not (size := rows_of(table)):
        return None
    # IDEFICS keeps its added tokens in a second table, which continues the first.
    return max(size + int(getattr(table, "num_additional_embeddings", 0)), _sharded_size(model) or 0)


def output_size(model: Model) -> int | None:
    if size := _sharded_size(model):
        return size
    head = part_from(model, "get_output_embeddings")
    # DeBERTa with legacy=False offers the layer before its head. The head itself multiplies by the input embeddings.
    if head is not None and name_of(head, model) == "dense":
        return input_size(model)
    layer = inner_layer(head)
    size = _true_size(layer, getattr(layer, "out_features", None), getattr(layer, "in_features", None))
    return size and size + int(getattr(layer, "out_additional_features", 0))


def rows_of(table: Any) -> int | None:
    """The number of rows in an embedding table."""
    # I-BERT's quantized table has a name of its own for the size.
    declared = getattr(table, "num_embeddings", None) or getattr(table, "num_", None)
    return _true_size(table, declared, getattr(table, "embedding_dim", None))


def _true_size(layer: Any, declared: object, width: int | None) -> int | None:
    """The declared size comes first, because sharded and quantized weights have other shapes."""
    if not isinstance(declared, int):
        return None
    weight = getattr(layer, "weight", None)
    if isinstance(weight, torch.Tensor) and weight.ndim == 2 and weight.shape[1] == width:
        return max(declared, int(weight.shape[0]))
    return declared


def _sharded_size(model: Model) -> int | None:
    """Under tensor parallelism a layer holds one rank's share, and only the config has the whole size."""
    if not getattr(model, "_tp_size", None):
        return None
    size: int | None = getattr(setting(model, "text_config"), "vocab_size", None) or setting(model, "vocab_size")
    return size


def idle_adapter(model: Model) -> IdleAdapter | None:
    layers = [module for module in model.modules() if "lora_B" in module._modules]
    if not layers:
        return None
    if all(getattr(layer, "merged", False) for layer in layers):
        return IdleAdapter.MERGED
    if all(getattr(layer, "disable_adapters", False) for layer in layers):
        return IdleAdapter.DISABLED
    scales = [scale for layer in layers for scale in getattr(layer, "scaling", {}).values()]
    return IdleAdapter.SCALED_BY_ZERO if scales and not any(scales) else None


def modules_with_dropout(model: Model) -> dict[str, Any]:
    """By name, the modules whose dropout probability is above 0. Many keep only that, and call the function."""
    found = {}
    for name, module in model.named_modules():
        fields = ("p",) if isinstance(module, torch.nn.Dropout) else ("attention_dropout", "dropout")
        if any(isinstance(value := vars(module).get(field), float) and value > 0 for field in fields):
            found[name or type(module).__name__] = module
    return found


def heads_of(model: Model, task: Task) -> list[Any]:
    """The layers that may be the head. PEFT keeps a frozen and a trained copy of it, and calls one of them."""
    base = base_model(model)
    if task not in (Task.CLASSES, Task.TAGS) and (head := part_from(base, "get_output_embeddings")) is not None:
        return [head] if isinstance(head, torch.nn.Module) else []
    if task in PREDICT_TOKENS:
        return []
    layers = [
        module for name, module in base.named_modules() if isinstance(module, torch.nn.Linear) and "lora_" not in name
    ]
    if not layers:
        return []
    outputs = getattr(base, "num_labels", None)
    if not any(layer.out_features == outputs for layer in layers):
        outputs = layers[-1].out_features
    return [layer for layer in layers if layer.out_features == outputs]


def embeddings_before_head(model: Model) -> Any | None:
    """The input embeddings that feed the head. In an encoder-decoder, they are the decoder's."""
    base = base_model(model)
    if is_encoder_decoder(base):
        table = part_from(part_from(base, "get_decoder"), "get_input_embeddings")
    else:
        table = input_embeddings(base)
    return table if isinstance(table, torch.nn.Module) else None
