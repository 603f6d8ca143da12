"""Synthetic data of a chosen size, for a real tokenizer."""

import json
import random

import datasets
import numpy as np
import pyarrow as pa

from tests import kit

_WORDS = (kit.FILLER + " ".join(" ".join(row) for row in kit.facts(200))).split()


def input_embeddings(tokenizer, rows, path):
    """Memory-mapped, shuffled chats of 500 tokens on average, with the prompt masked."""
    rng = np.random.default_rng(0)
    opening, turn, ending = (
        kit.ids(tokenizer, text) for text in ("<|im_start|>user\n", "<|im_end|>\n" + kit.MARKER, "<|im_end|>\n")
    )
    schema = pa.schema({"input_ids": pa.list_(pa.int32()), "labels": pa.list_(pa.int64())})
    with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_stream(sink, schema) as writer:
        for _ in range(rows // 1000):
            lengths = rng.integers(100, 901, 1000)
            offsets = np.append(0, lengths.cumsum())
            ids = rng.integers(300, len(tokenizer), offsets[-1])
            answers = offsets[:-1] + lengths // 2
            for starts, run in (
                (offsets[:-1], opening),
                (answers - len(turn), turn),
                (offsets[1:] - len(ending), ending),
            ):
                ids[starts[:, None] + np.arange(len(run))] = run
            labels = np.where(np.arange(len(ids)) >= np.repeat(answers, lengths), ids, -100)
            columns = [
                pa.ListArray.from_arrays(offsets.astype(np.int32), values) for values in (ids.astype(np.int32), labels)
            ]
            writer.write_batch(pa.record_batch(columns, schema=schema))
    return datasets.Dataset.from_file(str(path)).shuffle(seed=0)


def chats(rows):
    rng = random.Random(0)
    for _ in range(rows):
        turns = (
            role(" ".join(rng.choices(_WORDS, k=rng.randint(10, most))))
            for role, most in [(kit.user, 60), (kit.assistant, 160)] * 2
        )
        yield list(turns)


def chat_file(rows, path):
    with open(path, "w") as file:
        file.writelines(json.dumps({"messages": chat}) + "\n" for chat in chats(rows))
    return path


def token_file(tokens, path):
    block = np.random.default_rng(0).integers(1, 50_256, 1_000_000).astype(np.uint16)
    block[999::1000] = 50_256
    with open(path, "wb") as file:
        for _ in range(tokens // len(block)):
            block.tofile(file)
    return path
