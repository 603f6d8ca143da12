"""Read a tokenizer, and use it without changing what it would save."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from typing import Any

from trainguard.core.facts.model import ChatFormat, TokenizerFacts
from trainguard.hf.protocols import Tokenizer
from trainguard.hf.tokenizer.chat_template import chat_format


def text_tokenizer(processing_class: Any) -> Tokenizer | None:
    """The tokenizer itself, a processor's tokenizer, or None."""
    for candidate in (processing_class, getattr(processing_class, "tokenizer", None)):
        if hasattr(candidate, "convert_ids_to_tokens") and hasattr(candidate, "added_tokens_decoder"):
            return candidate
    return None


@contextmanager
def settings_kept(tokenizer: Tokenizer) -> Iterator[None]:
    """Put back a fast tokenizer's truncation and padding, which each call resets and tokenizer.json saves."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    truncation, padding = (backend.truncation, backend.padding) if backend else (None, None)
    try:
        yield
    finally:
        if backend:
            backend.no_truncation()
            backend.no_padding()
            if truncation:
                backend.enable_truncation(**truncation)
            if padding:
                backend.enable_padding(**padding)


def encode(tokenizer: Tokenizer, texts: Sequence[str], *, add_special_tokens: bool = False) -> list[list[int]]:
    if not texts:
        return []
    with settings_kept(tokenizer):
        encoded = tokenizer(
            list(texts), add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False
        )
    return list(encoded["input_ids"])


@contextmanager
def bulk_encoder(tokenizer: Tokenizer) -> Iterator[Callable[[list[Any], bool], list[list[int]]]]:
    """A function that tokenizes texts or pairs on all cores, with no offsets, and that another thread may call."""
    if not hasattr(getattr(tokenizer, "backend_tokenizer", None), "encode_batch_fast"):
        yield lambda texts, add_special_tokens: encode(tokenizer, texts, add_special_tokens=add_special_tokens)
        return
    backend = tokenizer.backend_tokenizer
    with settings_kept(tokenizer):
        backend.no_truncation()
        backend.no_padding()
        yield lambda texts, special: [
            encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=special)
        ]


def read_tokenizer(tokenizer: Tokenizer) -> TokenizerFacts:
    size, added = len(tokenizer), tokenizer.added_tokens_decoder
    highest = max([size - 1, *added])

    def decode(ids: Sequence[int]) -> str:
        return "".join(
            tokenizer.decode(list(run), skip_special_tokens=False, clean_up_tokenization_spaces=False)
            if known
            else "".join(f"<id {token}>" for token in run)
            for known, run in groupby(ids, key=lambda token: 0 <= token <= highest)
        )

    # Some tokenizers add runs of spaces as tokens, which are ordinary text.
    special = frozenset(token for token, entry in added.items() if str(entry).strip())
    loaded = {int(token) for token in tokenizer.init_kwargs.get("added_tokens_decoder") or ()}
    named = (tokenizer.pad_token_id, tokenizer.bos_token_id, tokenizer.eos_token_id)
    return TokenizerFacts(
        name=str(tokenizer.name_or_path),
        size=highest + 1,
        base_size=tokenizer.vocab_size,
        decode=decode,
        encode=lambda text: encode(tokenizer, [text])[0],
        pad_id=tokenizer.pad_token_id,
        bos_id=tokenizer.bos_token_id,
        eos_id=tokenizer.eos_token_id,
        unk_id=None if tokenizer.unk_token_id in named else tokenizer.unk_token_id,
        special_ids=special,
        new_ids=frozenset(token for token in special - loaded if token >= tokenizer.vocab_size and loaded),
        chat=_chat_in_tokens(tokenizer, special),
    )


def _chat_in_tokens(tokenizer: Tokenizer, special: frozenset[int]) -> ChatFormat | None:
    if (found := chat_format(tokenizer)) is None:
        return None
    chat, example = found
    endings = encode(tokenizer, chat.closers[-1:])
    ends = [token for ending in endings for token in ending if token in special]
    return replace(
        chat,
        response_ids=_ids_in_context(tokenizer, example, chat.response_marker.strip()),
        instruction_ids=_ids_in_context(tokenizer, example, chat.instruction_marker.strip()),
        end_of_turn_id=tokenizer.eos_token_id if tokenizer.eos_token_id in ends else next(reversed(ends), None),
    )


def _ids_in_context(tokenizer: Tokenizer, text: str, marker: str) -> tuple[int, ...]:
    """The marker's tokens as they stand in a chat, where they can differ from its tokens alone."""
    if not marker or not tokenizer.is_fast:
        return tuple(encode(tokenizer, [marker])[0])
    with settings_kept(tokenizer):
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    start = text.find(marker)
    spans = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
    return tuple(token for token, (left, right) in spans if right > start and left < start + len(marker))
