"""Compare a framework's chat template with the one that the tokenizer was loaded with."""

import copy
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from difflib import SequenceMatcher

from trainguard.checks.fidelity.facts import TemplateFacts
from trainguard.core.facts.base import Origin
from trainguard.core.facts.model import ChatFormat, TokenizerFacts
from trainguard.hf.frameworks.profile import Templates
from trainguard.hf.protocols import Tokenizer
from trainguard.hf.tokenizer.chat_template import chat_format
from trainguard.hf.tokenizer.vocabulary import settings_kept
from trainguard.scan.rows.setup import Setup

_TURNS = (("user", "Hi."), ("assistant", "Hello."), ("user", "Bye."), ("assistant", "Goodbye."))
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
# No template means these as plain text.
_CONTROL_TAG = re.compile(r"<[|｜][^<>\s]+>")


def read_template(templates: Templates, setup: Setup) -> TemplateFacts:
    live, tokenizer = setup.live_tokenizer, setup.tokenizer
    assert live is not None and tokenizer is not None
    with settings_kept(live):
        ids = templates.encode(_chat())
    text, loaded = tokenizer.decode(ids), _as_loaded(live)
    facts = TemplateFacts(
        task=setup.task,
        origin=Origin(detail="the training arguments"),
        setting=templates.setting,
        chosen=templates.chosen,
        text=text,
    )
    if (found := chat_format(loaded)) is None:
        return facts
    own, own_text = found[0], str(loaded.apply_chat_template(_chat(), tokenize=False))
    known = {tokenizer.decode([token]) for token in tokenizer.special_ids - tokenizer.new_ids}
    stops = [str(live.init_kwargs.get("eos_token")), *(tokenizer.decode([stop]) for stop in setup.model.stop_ids)]
    size = setup.model.input_size

    def read_fitting() -> str | None:
        with settings_kept(live):
            return _nearest(templates.others, tokenizer, own, own_text)

    return replace(
        facts,
        own_text=own_text,
        missing=_missing(own, text),
        is_chat_model=any(stop in closer for stop in stops for closer in own.closers),
        unknown_tags=tuple(tag for tag in dict.fromkeys(_CONTROL_TAG.findall(text)) if tag not in known),
        is_past_embeddings=size is not None and tokenizer.base_size <= size <= max(ids),
        read_fitting=read_fitting,
    )


def _chat() -> list[dict[str, str]]:
    return [{"role": role, "content": content} for role, content in _TURNS]


def _as_loaded(tokenizer: Tokenizer) -> Tokenizer:
    """A framework may have put its own template on the tokenizer, which remembers what it was given."""
    loaded = copy.copy(tokenizer)
    loaded.chat_template = tokenizer.init_kwargs.get("chat_template")
    return loaded


def _missing(own: ChatFormat, text: str) -> tuple[str, ...]:
    """Tags are sought where there are any, as copies of one format differ in their spaces."""
    packed = "".join(text.split())

    def parts_of(marker: str) -> list[str]:
        return _TAG.findall(marker) or ["".join(marker.split())]

    opens_answers = all(part in packed for part in parts_of(own.response_marker))
    missing = [] if opens_answers else [own.response_marker.strip()]
    if own.closers and not any(parts_of(closer)[0] in packed for closer in own.closers):
        missing.append(own.closers[-1].strip())
    return tuple(missing)


def _nearest(
    others: Mapping[str, Callable[[list[dict[str, str]]], list[int]]],
    tokenizer: TokenizerFacts,
    own: ChatFormat,
    own_text: str,
) -> str | None:
    likeness = {}
    for name, encode in others.items():
        # Some need tokens that this tokenizer does not have.
        with suppress(Exception):
            if not _missing(own, text := tokenizer.decode(encode(_chat()))):
                likeness[name] = SequenceMatcher(None, text, own_text, autojunk=False).ratio()
    return max(likeness, key=likeness.__getitem__, default=None)
