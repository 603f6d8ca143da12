"""Read what is shipped, a folder or a loaded model, into the facts that compare it with a run's fingerprint."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from trainguard.checks.shipping import read
from trainguard.checks.shipping.compare import Comparison
from trainguard.checks.shipping.facts import (
    ShippedAnswerFacts,
    ShippedConfigFacts,
    ShippedModeFacts,
    ShippedProcessorFacts,
    ShippedPromptFacts,
    ShippedStopFacts,
    ShippedTokenizerFacts,
    ShippedWeightFacts,
)
from trainguard.checks.shipping.fingerprint import Fingerprint
from trainguard.core.facts.base import Facts, Unavailable
from trainguard.core.paths import DamagedFile, UnreadableInput
from trainguard.core.privacy import private
from trainguard.hf.model.checkpoint_files import read_json
from trainguard.hf.model.parts import base_model, modules_with_dropout
from trainguard.hf.tokenizer.chat_template import chat_format, template_of
from trainguard.hf.tokenizer.vocabulary import encode, text_tokenizer
from trainguard.weights.folder_layers import FolderLayers
from trainguard.weights.model_layers import ModelLayers
from trainguard.weights.save_plan import silenced

_TOKENIZER_FILES = ("tokenizer.json", "vocab.*", "*.model", "*.spm", "tekken.json", "tokenizer_config.json")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_LOCAL = {"local_files_only": True, "trust_remote_code": False}
_QUESTION, _MAX_NEW_TOKENS = "What is the capital of France?", 256
PICKLED = "the weights are in a .bin file, which is never unpickled; load the model, and pass it to trainguard.verify"


class Shipped:
    """`processor` is the tokenizer or the processor that goes with it, if the user gave one."""

    def __init__(self, shipped: Any, processor: Any, run: Fingerprint) -> None:
        self._run, self._given = run, processor
        self.folder = FolderLayers(shipped) if isinstance(shipped, Path) else None
        self._model: Any = None if self.folder else shipped
        self._layers = self.folder or ModelLayers(shipped)
        self._is_adapter = bool(self.folder and self.folder.adapter_config)
        self._why_unloaded: dict[Sequence[str], str] = {}

    def compared_with(self, run: Fingerprint) -> Comparison:
        return Comparison(run, [self._layers.layer(place) for place in run.places])

    def weights(self, found: Comparison, *, is_previous_run: bool) -> Facts:
        run, folder = self._run, self.folder
        if folder and folder.is_pickled:
            return Unavailable(kinds=(ShippedWeightFacts,), reason=PICKLED)
        why_no_update = ""
        if not found.trained_places:
            why_no_update = "none of the weights that the run could sample has moved"
        elif not (found.main or found.missing or found.not_finite or found.bare):
            why_no_update = "the trained weights are quantized, offloaded or stored in a form that is not read"
        elif found.is_hidden_by_quantization and not found.untrained:
            why_no_update = "the update is smaller than the rounding of the quantized weights"
        is_explained = is_previous_run or found.checkpoint is not None
        differing = [] if is_explained else found.differing
        frozen = [pair for pair in found.frozen if pair in found.off and not is_previous_run]
        new = [] if is_explained else [pair.place for pair in found.new]
        loaded = self._layers if isinstance(self._layers, ModelLayers) else None
        kinds = {place.kind for place in run.places}
        return ShippedWeightFacts(
            is_folder=folder is not None,
            holds_adapter=self._is_adapter or found.has_adapter,
            trained_adapter=bool(np.isfinite(run.base).any()) or "adapter" in kinds,
            base=run.base_name,
            step=run.step,
            has_finished=run.has_finished,
            compared=len(found.pairs),
            trained=len(found.trained) + len(found.bare),
            kept=found.kept,
            error=found.fit.error if np.isfinite(found.fit.error) else 0.0,
            gain=1.0 if is_explained else found.fit.gain,
            precision="" if is_explained else found.precision,
            is_scaled=found.is_scaled and not is_explained,
            checkpoint=found.checkpoint,
            best_step=run.best_step,
            is_previous_run=is_previous_run,
            untrained=() if is_explained else _names([pair.place for pair in found.untrained]) + found.bare,
            missing=_names([] if is_previous_run else found.missing),
            new=_names(new),
            is_new_trained=any(place in found.trained_places for place in (*found.missing, *new)),
            not_finite=_names(found.not_finite),
            differing=_names([pair.place for pair in differing]),
            frozen_differing=_names([pair.place for pair in frozen]),
            distance=found.distance([*frozen, *differing]),
            is_adapter_off=all(pair.has_same_base for pair in differing),
            is_tie_off=bool(frozen) and not differing and all(pair.place.tied for pair in frozen),
            adapter_changes=read.differences(run.adapter, read.adapter_settings(self._layers.adapter_config)),
            is_adapter_disabled=bool(loaded and loaded.has_disabled_adapter),
            inactive_adapters=tuple(sorted(loaded.adapters.keys() - loaded.active_adapters)) if loaded else (),
            why_no_update=why_no_update,
            why_no_base=self._no_base if folder and not folder.has_model else "",
        )

    @property
    def _no_base(self) -> str:
        name = private(self.folder.base_name if self.folder else "")
        return f"the adapter's base {name} is not on this machine as safetensors, and nothing is downloaded"

    def others(self) -> Iterator[Facts]:
        """All facts but those of the weights, the prompt and the answer."""
        run = self._run
        has_no_base = self.folder is not None and self.folder.model_path is None
        if run.config is not None:
            yield Unavailable(kinds=(ShippedConfigFacts,), reason=self._no_base) if has_no_base else self._config()
        if run.tokenizer is not None:
            yield self._tokenizer()
        if run.processor:
            yield self._processor()
        if run.generates and run.format.stop_tokens:
            yield Unavailable(kinds=(ShippedStopFacts,), reason=self._no_base) if has_no_base else self._stops()
        if self._model is not None:
            norms = {name: one for name, one in self._model.named_modules() if getattr(one, "track_running_stats", 0)}
            modules = modules_with_dropout(self._model) | norms
            yield ShippedModeFacts(in_training=tuple(name for name, module in modules.items() if module.training))

    def _config(self) -> Facts:
        trained = dict(self._run.config or {})
        generation = {"generation_config": trained.pop("generation_config", {})}
        config: Any = getattr(base_model(self._model), "config", None) if self._model is not None else None
        shipped = config.to_dict() if hasattr(config, "to_dict") else None
        if self.folder and self.folder.model_path and (path := self.folder.model_path / "config.json").exists():
            shipped = read_json(path)
            # A model with code of its own has only its file.
            if shipped.get("model_type") in transformers.CONFIG_MAPPING:
                config = _parsed(transformers.AutoConfig, path)
                shipped = config.to_dict()
        if shipped is None and self.folder is None:
            return Unavailable(kinds=(ShippedConfigFacts,), reason="the model has no config")
        # The run's version of transformers may have named or nested its settings otherwise.
        if config is not None and trained.get("model_type") == config.model_type:
            with suppress(Exception), silenced():
                as_read_today = read.settings_of(type(config).from_dict(read.settings_of(trained)).to_dict())
                trained = as_read_today | {key: trained[key] for key in trained if key not in as_read_today}
        changed = read.differences(trained, read.settings_of(shipped or {}))
        if generation["generation_config"] and (loaded := self._generation_config()):
            changed |= read.differences(generation, {"generation_config": read.generation_settings(loaded)})
        return ShippedConfigFacts(
            holds_adapter=self._is_adapter,
            differences={key: values for key, values in changed.items() if self._matters(key, *values)},
            trained_names=self._run.class_names,
            shipped_names=None if shipped is None else read.class_names_of(shipped),
        )

    def _matters(self, key: str, trained: Any, shipped: Any) -> bool:
        if key.endswith("vocab_size"):
            # Embeddings may be padded. But a config that belies the saved ones cannot be loaded.
            layers = (self._layers.layer(place) for place in self._run.places if place.kind == "table")
            sizes = {layer.weight.shape[0] for layer in layers if layer}
            return bool(self.folder and sizes and not self._is_adapter and shipped not in sizes)
        if key.endswith(("num_hidden_layers", "layer_types")) and self.folder and self.folder.adapter_config:
            return not self.folder.adapter_config.get("layer_replication")  # PEFT repeats the layers as it loads
        if key.endswith("tie_word_embeddings"):  # a merge may untie them, and then the weights show the head
            return bool(shipped)
        if key == "problem_type":  # a forward pass with labels sets it, and a pipeline then picks a sigmoid by it
            return "multi_label_classification" in (trained, shipped) or None not in (trained, shipped)
        # A decoder's classification head reads the last token that is not padding.
        return not key.endswith("pad_token_id") or (not self._run.generates and trained is not None)

    def _source_of(self, files: Sequence[str]) -> Path | None:
        """The folder that has one of these files: the shipped one, or else an adapter's base."""
        folders = (self.folder.path, self.folder.model_path) if self.folder else ()
        return next((path for path in folders if path and any(any(path.glob(name)) for name in files)), None)

    def _loaded(self, cls: Any, files: Sequence[str]) -> Any:
        if (path := self._source_of(files)) is None:
            return None
        try:
            with silenced():
                loaded = cls.from_pretrained(path, **_LOCAL)
                # A mistyped setting may show only in a call.
                if tokenizer := text_tokenizer(loaded):
                    encode(tokenizer, [_QUESTION])
                return loaded
        except Exception as error:  # each class fails in its own way
            self._why_unloaded.setdefault(files, " ".join(f"{type(error).__name__}: {error}".split())[:200])
            return None

    @cached_property
    def processor(self) -> Any:
        if self._run.processor and (self._given is None or text_tokenizer(self._given) is self._given):
            # Without a tokenizer's files, AutoProcessor raises or makes up an empty tokenizer.
            has_tokenizer = self._source_of(_TOKENIZER_FILES) is not None
            names = ["AutoProcessor"] if has_tokenizer else ["AutoImageProcessor", "AutoFeatureExtractor"]
            loaded = (self._loaded(getattr(transformers, name), _PROCESSOR_FILES) for name in names)
            return next(filter(None, loaded), self._given)
        return self._given

    @cached_property
    def tokenizer(self) -> Any:
        given = text_tokenizer(self._given) or text_tokenizer(self.processor)
        return self._loaded(transformers.AutoTokenizer, _TOKENIZER_FILES) if given is None else given

    def _why_not_judged(self, what: str, files: Sequence[str]) -> str:
        """Why a tokenizer or a processor that is not there is no finding, or ""."""
        if self.folder is None:
            return f"no {what} was given"
        failure = self._why_unloaded.get(files, "")
        if any(sign in failure for sign in ("custom code", "trust_remote_code", "ImportError")):
            return f"the {what} needs code of its own or another package; load it, and pass it to trainguard.verify"
        return self._no_base if self.folder.model_path is None and not failure else ""

    def _tokenizer(self) -> Facts:
        trained, tokenizer = self._run.tokenizer, self.tokenizer
        assert trained is not None
        is_encoder_decoder = bool((self._run.config or {}).get("is_encoder_decoder"))
        if tokenizer is None and (reason := self._why_not_judged("tokenizer", _TOKENIZER_FILES)):
            return Unavailable(kinds=(ShippedTokenizerFacts,), reason=reason)
        has_template = self._run.processor and text_tokenizer(self.processor) is not None
        shipped = None
        if tokenizer is not None:
            shipped = read.probe_of(self.processor if has_template else tokenizer, tokenizer, trained.base_size)
        return ShippedTokenizerFacts(
            trained=trained,
            shipped=shipped,
            why_missing=private(failure) if (failure := self._why_unloaded.get(_TOKENIZER_FILES)) else "",
            format=self._run.format,
            is_of_base=self._given is None and self._is_of_base(_TOKENIZER_FILES),
            generates=self._run.generates and not is_encoder_decoder,
            only_decodes=is_encoder_decoder and bool(self._run.processor),
        )

    def _is_of_base(self, files: Sequence[str]) -> bool:
        return self.folder is not None and self._source_of(files) != self.folder.path

    def _processor(self) -> Facts:
        settings = read.processor_settings(self.processor)
        if not settings and (reason := self._why_not_judged("processor", _PROCESSOR_FILES)):
            return Unavailable(kinds=(ShippedProcessorFacts,), reason=reason)
        changed = read.differences(self._run.processor, settings) if settings else None
        return ShippedProcessorFacts(differences=changed, is_of_base=self._is_of_base(_PROCESSOR_FILES))

    def _generation_config(self) -> dict[str, Any] | None:
        """The one that a load gives. Without a file of its own it is made of the model's config."""
        if self.folder is None:
            return getattr(getattr(base_model(self._model), "generation_config", None), "__dict__", None)
        path = self.folder.model_path
        files = [path / name for name in ("generation_config.json", "config.json") if path and (path / name).exists()]
        if not files:
            return None
        config = read_json(files[0])
        # A model's load passes over one that it cannot parse, such as one with a byte order mark.
        if files[0].name == "generation_config.json":
            _parsed(transformers.GenerationConfig, files[0])
        return (config.get("text_config") or {}) | {key: value for key, value in config.items() if value is not None}

    def _stops(self) -> Facts:
        if (config := self._generation_config()) is None:
            return Unavailable(kinds=(ShippedStopFacts,), reason="the model has no generation config")
        ids = [] if config.get("eos_token_id") is None else config["eos_token_id"]
        return ShippedStopFacts(
            trained={int(token): name for token, name in self._run.format.stop_tokens.items()},
            stop_ids=np.ravel(ids).tolist(),
            is_folder=self.folder is not None,
            holds_adapter=self._is_adapter,
        )

    def prompt(self, prompt: Any) -> Facts:
        if (tokenizer := self.tokenizer) is None:
            return Unavailable(kinds=(ShippedPromptFacts,), reason="there is no tokenizer")
        text, count = self._as_text_or_ids(prompt), None
        if not isinstance(text, str):
            count = read.leading_bos(text, tokenizer.bos_token_id)
            text = tokenizer.decode(text, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        chat = chat_format(tokenizer)
        return ShippedPromptFacts(
            text=read.strip_bos(text, tokenizer.bos_token or ""),
            leading_bos=count,
            format=self._run.format,
            has_template_markers=bool(chat and chat[0].response_marker.strip() in text),
        )

    def _as_text_or_ids(self, prompt: Any) -> str | list[int]:
        """Messages are rendered as a chat server would. Of a batch of ids the first row counts, unpadded."""
        if isinstance(prompt, str):
            return prompt
        if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            owner = self.processor if template_of(self.processor) else self.tokenizer
            if template_of(owner) is None:
                return "\n".join(str(message.get("content")) for message in prompt)
            return str(owner.apply_chat_template(list(prompt), tokenize=False, add_generation_prompt=True))
        given = prompt if isinstance(prompt, Mapping) else {"input_ids": prompt}
        try:
            ids = torch.atleast_2d(torch.as_tensor(given["input_ids"]))[0]
            mask = torch.atleast_2d(torch.as_tensor(given.get("attention_mask", torch.ones_like(ids))))[0]
        except (KeyError, TypeError, ValueError, RuntimeError):
            raise TypeError(f"prompt is a text, messages or token ids, not {type(prompt).__name__}") from None
        return list(ids[mask.bool()].tolist())

    def answer(self, prompt: Any) -> tuple[Facts, str]:
        """Load the model as an app would, and have it answer greedily. Returns the facts and the answer."""
        if not self._run.generates or (tokenizer := self.tokenizer) is None:
            reason = "there is no tokenizer" if self._run.generates else "the model does not generate"
            return Unavailable(kinds=(ShippedAnswerFacts,), reason=reason), ""
        ids = self._as_text_or_ids([{"role": "user", "content": _QUESTION}] if prompt is None else prompt)
        if isinstance(ids, str):
            has_bos = bool(tokenizer.bos_token) and ids.startswith(tokenizer.bos_token)
            is_chat = bool(self._run.format.response_marker) and not self._run.format.leading_bos
            (ids,) = encode(tokenizer, [ids], add_special_tokens=not has_bos and not is_chat)
        model = self._model if self.folder is None else self._load_model(self.folder)
        if (needed := getattr(model, "main_input_name", "input_ids")) != "input_ids":
            return Unavailable(kinds=(ShippedAnswerFacts,), reason=f"the model generates from {needed}, not a text"), ""
        inputs = torch.tensor([ids], device=next(model.parameters()).device)
        with silenced(), torch.no_grad():
            options = {"do_sample": False, "num_beams": 1, "max_new_tokens": _MAX_NEW_TOKENS}
            output = model.generate(input_ids=inputs, attention_mask=torch.ones_like(inputs), **options)
        new = output[0, 1 if model.config.is_encoder_decoder else len(ids) :].tolist()
        return ShippedAnswerFacts(tokens=len(new), has_stopped=len(new) < _MAX_NEW_TOKENS), tokenizer.decode(new)

    def _load_model(self, folder: FolderLayers) -> Any:
        cls = getattr(transformers, self._run.model_class, transformers.AutoModelForCausalLM)
        if folder.model_path is None or folder.is_pickled:
            raise UnreadableInput(PICKLED if folder.is_pickled else self._no_base)
        # A config.json may name a kernel on the Hub as its attention, which a load would import.
        options = {"use_safetensors": True, "attn_implementation": "eager", **_LOCAL}
        with silenced():
            model = cls.from_pretrained(
                folder.model_path, device_map="auto" if torch.cuda.is_available() else None, **options
            )
            if folder.adapter_config and folder.model_path != folder.path:
                from peft import PeftModel

                model = PeftModel.from_pretrained(model, folder.path)
        return model.eval()


def _parsed(cls: Any, path: Path) -> Any:
    try:
        with silenced():
            return cls.from_pretrained(path.parent, **_LOCAL)
    except Exception as error:  # each class fails in its own way
        raise DamagedFile(path, f"transformers refuses it ({private(' '.join(str(error).split())[:200])})") from error


def _names(places: Sequence[Any]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(place.name + (" (added tokens)" if place.kind == "added" else "") for place in places))
