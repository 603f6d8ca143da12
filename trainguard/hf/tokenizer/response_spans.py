"""Find the assistant's turns in token ids by the text that they spell, so that merged tokens cannot hide a marker."""

import re
from collections.abc import Iterable
from functools import cache
from itertools import pairwise

import numpy as np

from trainguard.core.facts.base import IGNORE_INDEX, Array, Origin
from trainguard.core.facts.model import ChatFormat
from trainguard.core.facts.ragged import Ragged, offsets_of
from trainguard.core.facts.raw import MarkerFacts
from trainguard.hf.compat import training_template
from trainguard.hf.protocols import Tokenizer
from trainguard.hf.tokenizer.chat_template import USUAL_ROLE, chat_format, has_generation_tags, template_of
from trainguard.hf.tokenizer.vocabulary import encode

_EXAMPLE_TOKENS = 200


class Spelling:
    """The bytes that each token adds to a text, looked up the first time that it is seen."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._anchor = encode(tokenizer, ["a"])[0][-1:]
        # The last entry stands for every id that the tokenizer does not have.
        size = max([len(tokenizer), *(token + 1 for token in tokenizer.added_tokens_decoder)]) + 1
        self._pieces = np.array([b"\0"] * size, object)  # np.full would strip the null byte
        self._sizes = np.append(np.full(size - 1, -1), 1)

    def spell(self, ids: Array) -> tuple[bytes, Array]:
        """The text, and the offset at which each token starts in it, followed by its length."""
        ids = np.where((ids >= 0) & (ids < len(self._sizes)), ids, -1)
        sizes = self._sizes[ids]
        if (sizes < 0).any():
            self._learn(np.unique(ids[sizes < 0]).tolist())
            sizes = self._sizes[ids]
        return b"".join(self._pieces[ids].tolist()), offsets_of(sizes)

    def variants(self, text: str) -> set[bytes]:
        """The text as written, and as it comes back from tokens: some tokenizers add or drop spaces, or fold case."""
        ids = encode(self._tokenizer, [text])[0]
        has_unknown = self._tokenizer.unk_token_id in ids and str(self._tokenizer.unk_token) not in text
        again = b"" if has_unknown else self.spell(np.array(ids, np.int64))[0].lstrip(b" ")
        return {variant for variant in (text.encode(), again) if variant.strip()}

    def _learn(self, tokens: list[int]) -> None:
        # After an anchor, since a tokenizer may drop the space at the start of a text.
        runs = [self._anchor, *([*self._anchor, token] for token in tokens)]
        if self._tokenizer.is_fast:
            anchor, *texts = self._tokenizer.backend_tokenizer.decode_batch(runs, skip_special_tokens=False)
        else:
            anchor, *texts = (self._tokenizer.decode(run, clean_up_tokenization_spaces=False) for run in runs)
        for token, text in zip(tokens, texts, strict=True):
            piece = text.removeprefix(anchor)
            self._pieces[token] = self._raw_bytes(token) if "\ufffd" in piece else piece.encode()
            self._sizes[token] = len(self._pieces[token])

    def _raw_bytes(self, token: int) -> bytes:
        """For a token that is only part of a character."""
        name = self._tokenizer.convert_ids_to_tokens(token)
        if fallback := re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", name):
            return bytes.fromhex(fallback[1])
        alphabet = _byte_level_alphabet()
        return bytes(alphabet[letter] for letter in name) if set(name) <= alphabet.keys() else str(name).encode()


@cache
def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others as the characters from 256 on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = sorted(set(range(256)) - set(printable))
    return {**{chr(byte): byte for byte in printable}, **{chr(256 + index): byte for index, byte in enumerate(others)}}


class ResponseFinder:
    """Makes response-only labels chunk by chunk, and counts the rows in which each marker was found."""

    def __init__(self, tokenizer: Tokenizer, response_marker: str | None, instruction_marker: str | None) -> None:
        found = chat_format(tokenizer, _tagged_twin(tokenizer))
        self._chat = chat = found[0] if found else ChatFormat("", "")
        self._spelling = Spelling(tokenizer)
        self._marker, self._instruction = response_marker or chat.response_marker or None, instruction_marker
        is_template_marker = self._marker == chat.response_marker
        self._opener = re.compile(self._any_of(chat.openers if is_template_marker else [self._marker or ""]))
        closers = self._any_of([*chat.closers, tokenizer.eos_token or ""])
        headers = self._any_of([*chat.other_headers, instruction_marker or "", self._marker or ""])
        self._ender = re.compile(b"(" + closers + b")|" + headers)
        self._instruction_pattern = re.compile(self._any_of([instruction_marker or ""]))
        self._rows = self._with_response = self._with_instruction = 0
        self._example = self._first_row = ""
        self.fingerprint = (self._opener.pattern, self._ender.pattern, tokenizer.name_or_path, len(tokenizer))

    def labels(self, ids: Ragged, attention_mask: Ragged | None = None) -> Ragged:
        text, starts = self._spelling.spell(ids.values)
        edges = starts[ids.offsets].tolist()
        spans: list[int] = []
        for start, end in pairwise(edges):
            found = len(spans)
            self._find_answers(text, start, end, spans)
            self._with_response += len(spans) > found
            self._with_instruction += bool(self._instruction and self._instruction_pattern.search(text, start, end))
        if not self._rows and len(ids):
            self._first_row = text[: edges[1]].decode(errors="replace")
            self._example = text[: starts[min(ids.offsets[1], _EXAMPLE_TOKENS)]].decode(errors="replace")
        self._rows += len(ids)

        # A token that reaches into an answer is trained, as it is under generation tags.
        begins, ends = np.array(spans, np.int64).reshape(-1, 2).T
        begins, ends = begins[ends > begins], ends[ends > begins]
        depth = np.zeros(len(starts), np.int8)
        np.add.at(depth, starts.searchsorted(begins, "right") - 1, 1)
        np.add.at(depth, starts.searchsorted(ends, "left"), -1)
        trained = depth.cumsum(dtype=np.int8)[:-1] > 0
        if attention_mask is not None and attention_mask.same_shape(ids):
            trained &= attention_mask.values != 0
        return ids.like(np.where(trained, ids.values, IGNORE_INDEX))

    def facts(self, origin: Origin) -> MarkerFacts:
        chat = self._chat
        return MarkerFacts(
            origin=origin,
            rows=self._rows,
            response_marker=self._marker,
            instruction_marker=self._instruction,
            rows_with_response=self._with_response,
            rows_with_instruction=self._with_instruction,
            suggested_response=chat.response_marker if chat.response_marker != self._marker else None,
            suggested_instruction=chat.instruction_marker if chat.instruction_marker != self._instruction else None,
            example=self._example,
            other_role=self._other_role(),
        )

    def _other_role(self) -> str:
        marker = self._chat.response_marker.strip()
        others = (role for role, usual in USUAL_ROLE.items() if usual == "assistant" and "assistant" in marker)
        return next((role for role in others if marker.replace("assistant", role) in self._first_row), "")

    def _find_answers(self, text: bytes, at: int, end: int, spans: list[int]) -> None:
        while opener := self._opener.search(text, at, end):
            ender = self._ender.search(text, opener.end(), end)
            # An end-of-turn token belongs to the answer, and the next header does not.
            at = end if ender is None else ender.end() if ender.lastindex else ender.start()
            spans += (opener.end(), at)

    def _any_of(self, texts: Iterable[str]) -> bytes:
        variants = {variant for text in texts if text for variant in self._spelling.variants(text)}
        return b"|".join(map(re.escape, sorted(variants, key=lambda piece: (-len(piece), piece)))) or b"(?!)"


def _tagged_twin(tokenizer: Tokenizer) -> str | None:
    """TRL's copy of a template that has no generation tags of its own."""
    template = template_of(tokenizer)
    return None if template is None or has_generation_tags(template) else training_template(tokenizer)
