import gzip
import struct
from pathlib import Path

import numpy as np

from tests.checks.scenarios import error, healthy, warning
from trainguard import audit_tokens

EOS, DOCUMENT = 999, 250


def tokens(count=8000, vocab=1000, eos=EOS):
    ids = np.random.default_rng(0).integers(1, min(vocab, eos) - 1, count)
    ids[DOCUMENT - 1 :: DOCUMENT] = eos
    return ids


def dolma(ids, dtype="uint16", name="part-0", described=None):
    """A headerless .npy with its sidecar, which describes this many tokens."""
    np.asarray(ids, dtype).tofile(f"{name}.npy")
    total = len(ids) if described is None else described
    lines = (
        f"{start},{min(start + DOCUMENT, total)},doc{start},source.json,1\n" for start in range(0, total, DOCUMENT)
    )
    Path(f"{name}.csv.gz").write_bytes(gzip.compress("".join(lines).encode()))
    return f"{name}.npy"


def raw(ids, dtype="uint16"):
    np.asarray(ids, dtype).tofile("train.bin")
    return "train.bin"


def megatron(ids, dtype="uint16"):
    lengths = np.full(len(ids) // DOCUMENT, DOCUMENT, "<i4")
    pointers = np.arange(len(lengths), dtype="<i8") * DOCUMENT * np.dtype(dtype).itemsize
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, {"uint16": 8, "int32": 4}[dtype], len(lengths), len(lengths) + 1)
    Path("train.idx").write_bytes(
        header + lengths.tobytes() + pointers.tobytes() + np.arange(len(lengths) + 1, dtype="<i8").tobytes()
    )
    return raw(ids, dtype)


def llmc(ids, dtype="uint16"):
    header = np.zeros(256, "<i4")
    header[:3] = {"uint16": 20240520, "uint32": 20240801}[dtype], 1, len(ids)
    Path("shard.bin").write_bytes(header.tobytes() + np.asarray(ids, dtype).tobytes())
    return "shard.bin"


def numpy_file(ids, dtype="uint16"):
    np.save("saved.npy", np.asarray(ids, dtype))
    return "saved.npy"


def audit(paths, **settings):
    usual = {"sequence_length": 128, "global_batch_size": 8, "vocab_size": 1000, "eos_token_id": EOS}
    return audit_tokens(paths, **{**usual, **settings})


@error("too-few-tokens", "8,000 tokens", "4,194,304", "global_batch_size=1 ", "sequence_length=4")
def olmo_2_settings_on_a_small_file(guard, fix):
    return audit(dolma(tokens()), sequence_length=4096, **fix.settings(global_batch_size=1024))


@error("too-few-tokens", "4 instances")
def enough_tokens_but_for_the_remainders(guard, fix):
    paths = [dolma(tokens(500), name=f"part-{index}") for index in range(4)]
    return audit(paths, sequence_length=150 if fix.says("set sequence_length=150") else 300, global_batch_size=6)


@healthy(
    "too-few-tokens", "data-repeats-too-often", "token-file-empty", "token-file-has-header", "token-index-disagrees"
)
def exactly_one_batch_read_four_times(guard):
    return audit(dolma(tokens(1024)), token_budget=4096, maps_raw=True)


@warning("data-repeats-too-often", "139,509 times")
def budget_of_a_larger_corpus(guard, fix):
    return audit(dolma(tokens()), **fix.settings(token_budget=10**9))


@error("token-dtype-wrong", "set dtype=uint32")
def wide_file_read_narrow(guard, fix):
    return audit(raw(tokens(), "uint32"), **fix.settings(dtype="uint16"))


@error("token-dtype-wrong", "set dtype=uint16", "sidecar")
def narrow_file_read_wide(guard, fix):
    return audit(dolma(tokens()), **fix.settings(dtype="uint32"))


@healthy("token-dtype-wrong", "vocabulary-exceeds-dtype", "token-file-id-out-of-range", "no-document-separator")
def large_vocabulary_in_a_wide_file(guard):
    return audit(
        megatron(tokens(vocab=100_278, eos=100_277), "int32"), dtype="uint32", vocab_size=100_278, eos_token_id=100_277
    )


@error("vocabulary-exceeds-dtype", "uint32")
def large_vocabulary_in_a_narrow_file(guard, fix):
    dtype = "uint32" if fix.says("tokenize again with dtype uint32") else "uint16"
    ids = tokens(vocab=100_278, eos=100_257).astype(dtype)
    return audit(raw(ids, dtype), vocab_size=100_278, eos_token_id=100_257)


@error("token-file-id-out-of-range", "shard.bin at token offset 7,001")
def one_id_past_the_vocabulary(guard, fix):
    ids = tokens()
    ids[7001] = 1000
    return audit(llmc(ids), vocab_size=1001 if fix.says("set the vocabulary size to 1001") else 1000)


@warning("token-file-empty", "part-1.npy")
def one_empty_shard(guard, fix):
    paths = [dolma(tokens()), dolma([], name="part-1")]
    return audit(paths[:1] if fix.says("remove it from the paths") else paths)


@error("token-file-zeros", "all zeros")
def preallocated_and_never_written(guard, fix):
    return audit(dolma(tokens()) if fix.says("tokenize it again") else dolma(np.zeros(8000), described=0))


@error("token-file-zeros", "8,000 zeros", "after token 8,000")
def never_cut_to_length(guard, fix):
    end = 8000 if fix.says("cut it after token 8,000") else None
    return audit(dolma(np.append(tokens(), np.zeros(8000))[:end], described=8000))


@healthy("token-file-zeros", "token-file-cut")
def short_zero_padding_in_a_numpy_file(guard):
    return audit(numpy_file(np.append(tokens(), np.zeros(100)), "int64"))


@error("token-file-cut", "its header says 8,000")
def copy_cut_short(guard, fix):
    path = Path(llmc(tokens(), "uint32"))
    if not fix.says("copy or write it again"):
        path.write_bytes(path.read_bytes()[:20_001])
    return audit(path)


@error("token-index-disagrees", "sidecar says 5,000")
def sidecar_of_another_run(guard, fix):
    return audit(dolma(tokens(), described=None if fix.says("write both again in one run") else 5000))


@warning("no-document-separator", "documents end with id 500")
def separator_of_another_tokenizer(guard, fix):
    return audit(megatron(tokens(eos=EOS if fix.says("tokenize again with the model's tokenizer") else 500)))


@warning("token-file-has-header", "tofile")
def numpy_header_under_olmo(guard, fix):
    path = numpy_file(tokens())
    if fix:
        fix.run("array.tofile(", array=np.load(path), path=path)
    return audit(path, maps_raw=True)
