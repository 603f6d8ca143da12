"""Load a tokenizer and a model's shape by name, with no weights."""

import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

from trainguard.core.facts.base import Task
from trainguard.core.facts.model import ModelFacts, TokenizerFacts
from trainguard.core.paths import UnreadableInput
from trainguard.hf.protocols import Tokenizer
from trainguard.hf.tokenizer.vocabulary import text_tokenizer


def load_tokenizer(given: Any, *, trust_remote_code: bool) -> Tokenizer:
    if not isinstance(given, str | os.PathLike):
        if (tokenizer := text_tokenizer(given)) is None:
            raise TypeError(f"a tokenizer or its name is needed, not {type(given).__name__}")
        return tokenizer
    from transformers import AutoTokenizer

    try:
        loaded: Tokenizer = AutoTokenizer.from_pretrained(os.fspath(given), trust_remote_code=trust_remote_code)
    except Exception as error:
        reason = " ".join(str(error).split())[:300]
        if "trust_remote_code" in str(error):
            reason = "it needs the repository's own code, which runs only with --trust-remote-code"
        raise UnreadableInput(f"{given}: the tokenizer cannot be loaded: {reason}") from None
    return loaded


def load_model_facts(given: Any, tokenizer: TokenizerFacts, *, trust_remote_code: bool) -> ModelFacts:
    """From a model, a config or a name. Where there is no config to read, the checks that need one are skipped."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

    from trainguard.hf.model.architecture import read_model

    if isinstance(given, torch.nn.Module):
        return replace(read_model(given, tokenizer), custom_loss="", custom_inputs="")
    is_name = isinstance(given, str | os.PathLike)
    with suppress(OSError, ValueError, KeyError, AttributeError, ImportError):
        config = AutoConfig.from_pretrained(given, trust_remote_code=trust_remote_code) if is_name else given
        # A config.json may name a kernel on the Hub as its attention, which building the model would import.
        attention = {"attn_implementation": "eager"} if is_name else {}
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code, **attention)
        with suppress(OSError):
            model.generation_config = GenerationConfig.from_pretrained(given) if is_name else model.generation_config
        return replace(read_model(model, tokenizer), custom_loss="", custom_inputs="")
    end_of_turn = tokenizer.chat.end_of_turn_id if tokenizer.chat else None
    return ModelFacts(task=Task.CAUSAL, stop_ids=frozenset([] if end_of_turn is None else [end_of_turn]))
