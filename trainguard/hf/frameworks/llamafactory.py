"""LLaMA-Factory: it formats, masks and truncates the rows before it builds a trainer, under settings of its own."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

from trainguard.core.facts.base import Task
from trainguard.findings import Edit
from trainguard.hf.frameworks.profile import Loss, Profile, Remedy, SettingNames, Templates, TrainerKind

_DEFAULT_CUTOFF = 2048
_TRUNCATION_CODES = (
    "answers-truncated-away",
    "pairs-identical-after-truncation",
    "prompts-truncated",
    "stop-token-truncated",
)
_SETTINGS = SettingNames(
    max_length=("cutoff_len",),
    renamed={
        "max_length": "cutoff_len",
        "beta": "pref_beta",
        "desirable_weight": "kto_chosen_weight",
        "undesirable_weight": "kto_rejected_weight",
    },
)


def _data_arguments(trainer: Any) -> Any:
    """No trainer keeps them, but `run_exp` gives each a callback that does. Under packing, cutoff_len is one less."""
    callbacks = getattr(getattr(trainer, "callback_handler", None), "callbacks", ())
    return next((callback.data_args for callback in callbacks if hasattr(callback, "data_args")), SimpleNamespace())


def _set(setting: str, value: Any, effect: str) -> Remedy:
    edit = Edit(setting, value)
    return Remedy(f"set {edit}, {effect}", (edit,))


def _remedies(trainer: Any) -> Mapping[str, Remedy]:
    data = _data_arguments(trainer)
    remedies = {
        "kto-one-class": Remedy("give the kto_tag column of dataset_info.json both true and false rows"),
        "kto-imbalance": Remedy(),
        "untrained-tokens-frozen": Remedy(
            "name the embedding table and the head in additional_target, as resize_vocab=True does when it is unset"
        ),
        "packed-examples-attend": replace(
            _set("neat_packing", True, "which keeps the examples of a row apart"), is_by_design=True
        ),
    }
    if getattr(data, "neat_packing", False):
        del remedies["packed-examples-attend"]
    if not getattr(data, "ignore_pad_token_for_loss", True):
        remedies["padding-trained"] = _set("ignore_pad_token_for_loss", True, "which masks the padding")
    if _lacks_added_tokens(trainer):
        resize = _set("resize_vocab", True, "or choose a template whose stop words the model has")
        remedies.update(dict.fromkeys(("token-id-out-of-range", "label-out-of-range"), resize))
    # The raw text is gone by now, so the length that would keep every row cannot be measured.
    usual = min(_DEFAULT_CUTOFF, getattr(trainer.model.config, "max_position_embeddings", _DEFAULT_CUTOFF))
    if getattr(data, "cutoff_len", usual) < usual - 1:
        longer = _set("cutoff_len", usual, "or any length that holds your rows, whose full length is not on record")
        remedies.update(dict.fromkeys(_TRUNCATION_CODES, longer))
    return remedies


def _lacks_added_tokens(trainer: Any) -> bool:
    size, tokenizer = getattr(trainer.model.config, "vocab_size", None), trainer.processing_class
    return size is not None and tokenizer.vocab_size <= size < len(tokenizer)


def _pretraining_remedies(trainer: Any) -> Mapping[str, Remedy]:
    """This stage's collator masks every pad id, and no setting changes that."""
    own_pad = Remedy("to train the EOS token, save the tokenizer with a pad token of its own", is_by_design=True)
    return {**_remedies(trainer), "stop-token-masked": own_pad}


def _reward_remedies(trainer: Any) -> Mapping[str, Remedy]:
    """Trainer saves only the value head of a model with an adapter, and a callback then adds the adapter."""
    remedies = dict(_remedies(trainer))
    if getattr(trainer.model, "is_peft_model", False):
        later = Remedy("nothing: LLaMA-Factory adds the adapter to the folder after each save", is_by_design=True)
        remedies.update(dict.fromkeys(("checkpoint-differs", "trained-weights-not-saved"), later))
    return remedies


def _templates(trainer: Any) -> Templates | None:
    chosen = getattr(trainer.data_collator, "template", None)
    if chosen is None:
        return None
    tokenizer, registered = trainer.processing_class, sys.modules["llamafactory.data.template"].TEMPLATES

    def encode(template: Any, messages: list[dict[str, str]]) -> list[int]:
        turns = template.encode_multiturn(tokenizer, messages)
        ending = [tokenizer.eos_token_id] if template.efficient_eos else []
        return [token for prompt, answer in turns for token in (*prompt, *answer)] + ending

    is_multimodal = trainer.data_collator.processor is not None
    return Templates(
        setting="template",
        chosen=next((name for name, template in registered.items() if template is chosen), None),
        encode=partial(encode, chosen),
        others={
            name: partial(encode, template)
            for name, template in registered.items()
            if is_multimodal == bool(template.mm_plugin.image_token or template.mm_plugin.audio_token)
        },
    )


# Its packing never splits an example, so a row that lacks its end was truncated there too.
_CHAT = TrainerKind(
    settings=_SETTINGS,
    cuts_prompts=True,
    read_settings=_data_arguments,
    read_remedies=_remedies,
    read_templates=_templates,
)
_PRETRAINING = TrainerKind(
    loss=Loss.OF_MODEL,
    settings=replace(_SETTINGS, packing="packing"),
    read_settings=_data_arguments,
    read_remedies=_pretraining_remedies,
)

PROFILE = Profile(
    "LLaMA-Factory",
    r"llamafactory\.",
    {
        "CustomTrainer": _PRETRAINING,
        "CustomSeq2SeqTrainer": replace(_CHAT, loss=Loss.OF_MODEL),
        "CustomDPOTrainer": replace(_CHAT, task=Task.PAIRS),
        "CustomKTOTrainer": replace(_CHAT, task=Task.KTO),
        "PairwiseTrainer": replace(_CHAT, task=Task.REWARD, read_remedies=_reward_remedies),
    },
)
