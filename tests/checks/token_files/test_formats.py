import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import kit
from tests.checks.token_files.test_token_files import audit, dolma, llmc, megatron, numpy_file, raw, tokens
from trainguard.checks.token_files import read as token_scan
from trainguard.core.paths import UnreadableInput

WRITERS = [
    *((writer, dtype) for writer in (dolma, raw, llmc, numpy_file) for dtype in ("uint16", "uint32")),
    *((megatron, "uint16"), (megatron, "int32"), (raw, "int64"), (numpy_file, "int16")),
]


@given(st.sampled_from(WRITERS), st.integers(5, 40), st.data())
def test_every_format_gives_its_tokens_its_dtype_and_the_first_bad_offset(writer, documents, data):
    for leftover in Path().iterdir():
        leftover.unlink()
    ids = tokens(250 * documents)
    offset = data.draw(st.integers(0, len(ids) - 1))
    ids[offset] = 20_000
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(token_scan, "_WINDOW_TOKENS", 3000)
        patch.setattr(token_scan, "_CHUNK_TOKENS", 700)
        report = audit(writer[0](ids, writer[1]))
    assert report.figures["tokens"] == len(ids) and writer[1] in report.summary[0]
    assert [finding.code for finding in report.findings] == ["token-file-id-out-of-range"]
    assert f"offset {offset:,};" in report.findings[0].evidence


@given(
    st.sampled_from([(dolma, ".csv.gz"), (megatron, ".idx"), (llmc, ".bin"), (numpy_file, ".npy")]),
    st.integers(0, 140),
    st.binary(min_size=1, max_size=8),
    st.booleans(),
)
def test_a_damaged_header_gives_a_report_or_a_clear_error(writer, at, noise, cut):
    for leftover in Path().iterdir():
        leftover.unlink()
    path = writer[0](tokens())
    header = Path(Path(path).stem + writer[1])
    content = header.read_bytes()
    header.write_bytes(content[:at] if cut else content[:at] + noise + content[at + len(noise) :])
    try:
        assert not any(entry.crashed for entry in audit(path).skipped)
    except UnreadableInput as error:
        assert Path(path).stem in str(error)


def test_false_lengths_allocate_nothing():
    megatron(tokens())
    Path("train.idx").write_bytes(struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, 2**60, 2**60))
    with pytest.raises(UnreadableInput, match="its header counts"):
        audit("train.bin")
    Path("huge.npy").write_bytes(b"\x93NUMPY\x02\x00\xff\xff\xff\xff")
    with pytest.raises(UnreadableInput, match="header is corrupt"):
        audit("huge.npy")
    with open("false.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<u2", "fortran_order": False, "shape": (2**50,)})
    assert "token-file-cut" in kit.codes(audit("false.npy").findings)


def test_an_ambiguous_dtype_is_asked_for():
    path = raw(np.arange(4000) % 7)
    with pytest.raises(UnreadableInput, match="give the dtype"):
        audit(path)
    assert audit(path, dtype="uint16", eos_token_id=6).ok


def test_folders_globs_prefixes_and_the_plan():
    Path("shards").mkdir()
    for index in range(3):
        dolma(tokens(1000), name=f"shards/part-{index}")
    plan = {"tokens": 3000, "instances": 21, "tokens_lost": 312, "steps_per_epoch": 2, "epochs": 5.0}
    assert audit("shards", max_steps=10).figures == audit("shards/*", max_steps=10).figures == plan
    assert audit("shards", global_batch_size=11, world_size=2, drop_last=False).figures["steps_per_epoch"] == 2
    megatron(tokens())
    assert [audit(name).figures["tokens"] for name in ("train", "train.idx", "train.*")] == [8000] * 3


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"paths": "nowhere/*.npy"}, "no such file"),
        ({"dtype": "float32"}, "integer type"),
        ({"sequence_length": 0}, "1 or more"),
    ],
)
def test_bad_arguments_are_refused(settings, says):
    with pytest.raises(ValueError, match=says):
        audit(**{"paths": raw(tokens()), **settings})
