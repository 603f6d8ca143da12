"""Rows for each way in which a model can read its labels, and a tokenizer to go with them."""

import random
from enum import Enum
from functools import cache

import tokenizers
import transformers as hf

from tests.architectures.tiny import BOS, EOS, FIRST_PLACEHOLDER, MASK, VOCABULARY

LENGTH = 16
PROMPT = 4
IGNORED = -100


class Labels(Enum):
    IN_PLACE = "the model shifts them"
    SHIFTED = "the data shifts them"
    ANSWER = "seq2seq"
    MASKED = "masked"
    CLASS = "classes"
    TAGS = "tags"


@cache
def tokenizer():
    special = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "mask_token": "<mask>", "unk_token": "?"}
    words = [*special.values(), *(f"word{number}" for number in range(len(special), VOCABULARY))]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, **special)


def sentence(seed, length=LENGTH):
    return [BOS, *random.Random(seed).choices(range(10, FIRST_PLACEHOLDER), k=length - 2), EOS]


def make_rows(model, labels, length=LENGTH):
    rows = [_row(number, labels, length) for number in range(16)]
    for row in rows:
        row["attention_mask"] = [1] * length
        # PaliGemma's processor marks the answer, which is the part that attends causally.
        if model.config.model_type == "paligemma":
            row["token_type_ids"] = [0] * PROMPT + [1] * (length - PROMPT)
        # FSMT would make these from input_ids. Its collator makes them from the labels.
        if model.config.model_type == "fsmt":
            row["decoder_input_ids"] = [EOS, *row["labels"][:-1]]
    return rows


def _row(number, labels, length):
    ids = sentence(number, length)
    if labels is Labels.MASKED:
        inputs, targets = list(ids), [IGNORED] * length
        for at in range(2, length, 5):
            inputs[at], targets[at] = MASK, ids[at]
        return {"input_ids": inputs, "labels": targets}
    answer_only = [IGNORED] * PROMPT + ids[PROMPT:]
    targets = {
        Labels.IN_PLACE: answer_only,
        Labels.SHIFTED: [*answer_only[1:], IGNORED],
        Labels.ANSWER: sentence(100 + number),
        Labels.CLASS: number % 2,
        Labels.TAGS: [token % 2 for token in ids],
    }
    return {"input_ids": ids, "labels": targets[labels]}
