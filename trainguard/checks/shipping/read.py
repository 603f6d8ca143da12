"""Describe a config, a tokenizer, a processor and some trained rows. A run and a shipped model are read alike."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

import transformers

from trainguard.checks.shipping.facts import Probe, Shared, TrainedFormat, digest
from trainguard.core.facts.base import IGNORE_INDEX, Task
from trainguard.core.facts.model import TokenizerFacts
from trainguard.core.facts.rows import stop_ids_of
from trainguard.core.wording import ENOUGH_ROWS
from trainguard.hf.protocols import Tokenizer
from trainguard.hf.tokenizer.chat_template import template_of
from trainguard.hf.tokenizer.vocabulary import encode, text_tokenizer
from trainguard.scan.rows.setup import Setup

# The token ids and the labels of one row.
Row = tuple[list[int], list[int]]
# What differs between a run and a right copy, or acts only in training.
_NOT_OF_THE_FORWARD_PASS = re.compile(
    r"^_|dtype|version|architectures|auto_map|name_or_path|quantization|use_cache|^output_(att|hid|router|past)"
    r"|return_dict|torchscript|drop|^init|checkpointing|loss|^mask_(time|feature)|spec_augment|jitter|label2id"
    r"|id2label|num_labels|task_specific|finetuning|tokenizer_class|tie_encoder|pretraining_tp|attn_implementation|unsloth"
    r"|^(bos|eos|sep)_token_id|^prefix$|chunk_size_feed|^custom_|chat_template|_class$|processor_type|extractor_type"
    r"|^ctc_|smoothing|_cost$|eos_coefficient"
)
_OF_AN_ADAPTER = (
    "r", "lora_alpha", "alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern", "init_lora_weights",
    "target_modules",
)  # fmt: skip
_OF_A_DECODERS_START = ("decoder_start_token_id", "forced_bos_token_id", "language", "task")
_MAX_NAME = 64
# Fingerprints hold what a tokenizer made of these texts, so a change to one needs a new version of the format.
_TEXT = "The ferry's 1,024 crates weigh 3.5 t.\n\n  Ünïcode, CAPITALS and\ttabs: 渡し船 🚢 <b>x_y</b>?"
_QUESTION, _ANSWER = "Where is the ferry?", "At the pier."
_ASKED, _ANSWERED = {"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}
_TOOL = {"name": "tide", "description": "The tide.", "parameters": {"type": "object", "properties": {}}}
_CHATS: dict[str, tuple[list[Any], dict[str, Any]]] = {
    "a question": ([_ASKED], {"add_generation_prompt": True}),
    "a chat of several turns": ([_ASKED, _ANSWERED, _ASKED, _ANSWERED], {}),
    "a system prompt": ([{"role": "system", "content": "Be brief."}, _ASKED], {"add_generation_prompt": True}),
    "tools": ([_ASKED], {"add_generation_prompt": True, "tools": [{"type": "function", "function": _TOOL}]}),
}
_WITH_IMAGE = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": _QUESTION}]}]
_CLOSING_TOKENS = 3


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Those that shape the forward pass, as JSON holds them. A text that is more than a name is left out."""
    generation = vars(transformers.GenerationConfig()).keys() - {"pad_token_id", "decoder_start_token_id"}

    def kept(settings: Mapping[str, Any]) -> dict[str, Any]:
        return {
            key: kept(value) if isinstance(value, dict) else value
            for key, value in settings.items()
            if not _NOT_OF_THE_FORWARD_PASS.search(key) and key not in generation and not _holds_text([key, value])
        }

    return kept(json.loads(json.dumps(dict(config), default=_plain, skipkeys=True)))


def adapter_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Those of an adapter's config that say what its tensors add, and where."""
    kept = {key: config[key] for key in _OF_AN_ADAPTER if key in config}
    if isinstance(targets := kept.get("target_modules"), list | set):
        kept["target_modules"] = sorted(targets)
    # Only a method that is given by its name, such as PiSSA, changes the base.
    if kept.get("init_lora_weights") in (False, "gaussian"):
        kept["init_lora_weights"] = True
    return dict(json.loads(json.dumps(kept, default=_plain)))


def generation_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a generation config that choose the tokens which a decoder starts from."""
    return {key: config.get(key) for key in _OF_A_DECODERS_START}


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else getattr(value, "__dict__", None)


def _holds_text(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_holds_text, value))
    return isinstance(value, str) and not re.fullmatch(rf"[!-~]{{0,{_MAX_NAME}}}", value)


def differences(trained: Mapping[str, Any], shipped: Mapping[str, Any], path: str = "") -> dict[str, tuple[Any, Any]]:
    """The settings that both have, with other values. Versions of transformers differ in which they have."""
    found = {}
    for key in [key for key in trained if key in shipped]:
        if isinstance(trained[key], dict) and isinstance(shipped[key], dict):
            found.update(differences(trained[key], shipped[key], f"{path}{key}."))
        elif trained[key] != shipped[key]:
            found[path + key] = trained[key], shipped[key]
    return found


def class_names_of(config: Mapping[str, Any]) -> list[str]:
    names = config.get("id2label") or {}
    return [str(names[number]) for number in sorted(names, key=int)]


def processor_settings(processor: Any) -> dict[str, Any]:
    """The settings of an image processor or a feature extractor, alone or inside a processor."""
    if processor is None or text_tokenizer(processor) is processor:
        return {}
    parts: list[Any] = [getattr(processor, name, None) for name in ("image_processor", "feature_extractor")]
    found: dict[str, Any] = {}
    for part in [processor, *parts]:
        if hasattr(part, "to_dict"):
            found.update(settings_of(part.to_dict()))
    # The slow and the fast class of one processor differ in what they leave unset.
    nested = ("image_processor", "feature_extractor", "video_processor", "tokenizer")
    return {key: value for key, value in found.items() if value is not None and key not in nested}


def probe_of(processor: Any, tokenizer: Any, base_size: int | None = None) -> Probe:
    """`base_size` is that of the tokenizer to compare with. Its class may count the added tokens otherwise."""
    tokens = {number: token for token, number in tokenizer.get_vocab().items()}
    base_size = tokenizer.vocab_size if base_size is None else base_size
    (ids,), (whole,) = encode(tokenizer, [_TEXT]), encode(tokenizer, [_TEXT], add_special_tokens=True)
    start = next((start for start in range(len(whole)) if whole[start : start + len(ids)] == ids), 0)
    chats = dict(_rendered_chats(processor, tokenizer))
    return Probe(
        size=max(tokens) + 1,
        base_size=base_size,
        vocabulary=digest([tokens.get(number) for number in range(base_size)]),
        added={str(number): digest(tokens[number]) for number in sorted(tokens) if number >= base_size},
        ids=ids,
        before=whole[:start],
        after=whole[start + len(ids) :],
        chats={name: digest(encode(tokenizer, [text])[0]) for name, text in chats.items()},
        generation_prompt=next(iter(chats.values()), "").partition(_QUESTION)[2][:_MAX_NAME],
    )


def _rendered_chats(processor: Any, tokenizer: Tokenizer) -> Iterator[tuple[str, str]]:
    """A processor has a template of its own, which may take only lists of parts."""
    own = None if processor is tokenizer else template_of(processor)
    chats = {**_CHATS, "an image": (_WITH_IMAGE, {"add_generation_prompt": True})} if own else _CHATS
    for name, (messages, options) in chats.items() if own or template_of(tokenizer) else ():
        if own and messages is not _WITH_IMAGE:
            messages = [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in messages]
        with suppress(Exception):  # a template can raise anything
            # Some templates write today's date.
            options = {**options, "chat_template": own, "strftime_now": lambda _: "1 Jan 2000"}
            yield name, str(tokenizer.apply_chat_template(messages, tokenize=False, **options))


def leading_bos(ids: Sequence[int], bos_id: int | None) -> int:
    return next((index for index, token in enumerate(ids) if token != bos_id), len(ids))


def trained_format(setup: Setup, rows: Sequence[Row], *, has_chats: bool) -> TrainedFormat:
    """From a run's first rows. An online trainer has none, and `has_chats` says whether its prompts are messages."""
    tokenizer, live = setup.tokenizer, setup.live_tokenizer
    if tokenizer is None or live is None:
        return TrainedFormat()
    chat, bos = tokenizer.chat, getattr(live, "bos_token", None) or ""
    texts = {strip_bos(tokenizer.decode(ids), bos) for ids, _ in rows}
    counts = {leading_bos(ids, tokenizer.bos_id) for ids, _ in rows}
    found = TrainedFormat(
        uses_template=(has_chats or any(chat.response_marker.strip() in text for text in texts)) if chat else None,
        leading_bos=counts.pop() if len(counts) == 1 else None,
        stop_tokens={str(token): tokenizer.decode([token]) for token in _stop_ids(setup, tokenizer, rows)},
    )
    start = _common_start(texts)
    if chat is None or found.uses_template is False:
        # A format ends with a line break or a colon. What follows may be a word that the rows happen to share.
        start = re.sub(r"[^\n:]*\Z", "", start)
        end = _last_line_of_prompts(tokenizer, rows) if setup.task.predicts_next_token else ""
        return replace(found, start=_shared(start), end=_shared(end))
    plain = strip_bos(next((text for _, text in _rendered_chats(live, live)), ""), bos)
    marker = strip_bos(chat.instruction_marker, bos).strip()
    start = "".join(start.rpartition(marker)[:2]) if marker and "strftime_now" not in str(template_of(live)) else ""
    return replace(
        found,
        instruction_marker=marker,
        response_marker=chat.response_marker,
        closers=chat.closers,
        has_system_prompt=not plain.startswith(start),
        start=_shared(start),
    )


def strip_bos(text: str, bos: str) -> str:
    """SentencePiece decodes a space after it."""
    return re.sub(rf"\A(?:{re.escape(bos)} ?)*", "", text) if bos else text


def _shared(text: str) -> Shared | None:
    return Shared(len(text), digest(text)) if text.strip() else None


def _common_start(texts: set[str]) -> str:
    """Empty if there are too few to tell a format from chance."""
    return os.path.commonprefix(list(texts)) if len(texts) >= ENOUGH_ROWS else ""  # noqa: RUF071 (they are no paths)


def _last_line_of_prompts(tokenizer: TokenizerFacts, rows: Sequence[Row]) -> str:
    """If the prompts are masked, and all have the same one."""
    lengths = (len(list(takewhile(lambda label: label == IGNORE_INDEX, labels))) for _, labels in rows)
    prompts = {tokenizer.decode(ids[:length]) for (ids, _), length in zip(rows, lengths, strict=True)}
    line = re.search(r"\n[^\n]*\S\s*\Z", _common_start({prompt[::-1] for prompt in prompts})[::-1])
    return line.group() if line else ""


def _stop_ids(setup: Setup, tokenizer: TokenizerFacts, rows: Sequence[Row]) -> list[int]:
    """The special tokens among the last that are trained, in a quarter of the rows or more. Some rows are truncated."""
    if setup.task is Task.ONLINE:
        return [] if tokenizer.eos_id is None else [tokenizer.eos_id]
    stops = stop_ids_of(setup.model, tokenizer) | {tokenizer.chat and tokenizer.chat.end_of_turn_id}
    special = (tokenizer.special_ids | stops) - {tokenizer.unk_id}
    endings = [[label for label in labels if label >= 0][-_CLOSING_TOKENS:] for _, labels in rows]
    counts = Counter(token for ending in endings for token in dict.fromkeys(ending) if token in special)
    found = [token for token, count in counts.items() if 4 * count >= len(rows)]
    # An added token such as </answer> may stand just before the one that ends the turn.
    return [token for token in found if token in stops] or found[-1:]
