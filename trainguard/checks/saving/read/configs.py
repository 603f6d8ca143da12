"""Have the libraries write each config of a run to a scratch folder, and note what they refuse."""

from __future__ import annotations

import io
import json
import pickle
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedModel

from trainguard.checks.saving.facts import Refusal
from trainguard.findings import Edit
from trainguard.hf import compat
from trainguard.hf.model.parts import base_model
from trainguard.hf.protocols import Trainer
from trainguard.weights.save_plan import silenced, stand_in_for


def refused_configs(trainer: Trainer, *, writes_checkpoints: bool) -> tuple[Refusal, ...]:
    with silenced():
        attempts = [*_of_model(trainer.model), _of_tokenizer(trainer), _of_pickle("args", trainer.args)]
        if writes_checkpoints and not trainer.args.save_only_model and hasattr(trainer.lr_scheduler, "state_dict"):
            attempts.append(_of_pickle("lr_scheduler", trainer.lr_scheduler.state_dict()))
    return tuple(refusal for refusal in attempts if refusal)


def _of_model(model: Any) -> Iterator[Refusal | None]:
    base = base_model(model)
    if not isinstance(base, PreTrainedModel):
        return
    # With transformers' own add_adapter, the generation config is saved beside the adapter. A PeftModel leaves it out.
    is_wrapped = hasattr(model, "get_base_model")
    has_adapter = is_wrapped or getattr(base, "_hf_peft_config_loaded", False)
    for name, adapter in getattr(model, "peft_config", {}).items() if has_adapter else ():
        yield _of_json(f"model.peft_config[{name!r}]", stand_in_for(adapter), vars(adapter))
    # With no auto class, the source files of a custom model are not copied.
    config = stand_in_for(base.config, _auto_class=None)
    generation = getattr(base, "generation_config", None) if base.can_generate() else None
    if generation is not None:
        generation = stand_in_for(generation)
        compat.move_generation_settings(config, generation)
    if refusal := _of_model_config(config):
        yield replace(refusal, needs_merge=has_adapter)
    if refusal := _of_generation_config(generation):
        yield replace(refusal, needs_merge=is_wrapped)


def _of_model_config(config: Any) -> Refusal | None:
    refusal = _of_json("model.config", config, vars(config))
    if refusal and not refusal.culprits and (misplaced := compat.refused_generation_settings(config)):
        edits = tuple(Edit(name, value) for name, value in misplaced.items())
        return replace(refusal, culprits=tuple(misplaced), edits=edits)
    return refusal


def _of_generation_config(config: Any) -> Refusal | None:
    refusal = None if config is None else _of_json("model.generation_config", config, vars(config))
    if refusal is None or refusal.culprits:
        return refusal
    if _accepts(config, {"do_sample": True}):
        return replace(refusal, edits=(Edit("do_sample", True),))
    # Reset every field that the error names, and then take back each reset that is not needed.
    defaults = vars(type(config)())
    resets = {name: value for name, value in defaults.items() if f"`{name}`" in refusal.error}
    if not _accepts(config, resets):
        return refusal
    for name in list(resets):
        if _accepts(config, others := {key: value for key, value in resets.items() if key != name}):
            resets = others
    return replace(refusal, edits=tuple(Edit(name, value) for name, value in resets.items()))


def _accepts(config: Any, changes: Mapping[str, Any]) -> bool:
    return _error_of(_save, stand_in_for(config, **changes)) is None


def _of_tokenizer(trainer: Trainer) -> Refusal | None:
    given = compat.processing_class_of(trainer)
    tokenizer = getattr(given, "tokenizer", given)
    # A class with a save of its own may change the tokenizer in it, as RoFormer's does.
    save = getattr(type(tokenizer), "save_pretrained", None)
    if not getattr(save, "__module__", "").startswith("transformers.tokenization_utils"):
        return None
    without_vocabulary = stand_in_for(tokenizer, _auto_class=None, _save_pretrained=lambda *_, **__: ())
    return _of_json("tokenizer.init_kwargs", without_vocabulary, tokenizer.init_kwargs)


def _of_json(what: str, config: Any, fields: Mapping[str, Any]) -> Refusal | None:
    if (error := _error_of(_save, config)) is None:
        return None
    # The libraries convert some types by themselves, so only the type that the error names is to blame.
    culprits = [name for name, value in fields.items() if _error_of(json.dumps, value) == error]
    return Refusal(what=what, error=error, culprits=tuple(culprits))


def _of_pickle(what: str, value: Any) -> Refusal | None:
    if (error := _error_of(_pickle, value)) is None:
        return None
    fields = value if isinstance(value, Mapping) else vars(value)
    culprits = [str(name) for name, field in fields.items() if _error_of(_pickle, field)]
    return Refusal(what=what, error=error, culprits=tuple(culprits), is_trainers_file=True)


def _error_of(write: Callable[[Any], object], value: Any) -> str | None:
    try:
        write(value)
    except (OSError, MemoryError):  # the scratch folder or the machine is at fault, and not the value
        raise
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _save(config: Any) -> None:
    with tempfile.TemporaryDirectory(prefix="trainguard-") as folder:
        config.save_pretrained(folder)


class _PicklerWithoutTensors(pickle.Pickler):
    def persistent_id(self, value: Any) -> str | None:
        return "tensor" if isinstance(value, torch.Tensor) else None


def _pickle(value: Any) -> None:
    _PicklerWithoutTensors(io.BytesIO(), torch.serialization.DEFAULT_PROTOCOL).dump(value)
