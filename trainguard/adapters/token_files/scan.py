"""Scan every token of a file, through a window that is mapped and let go in turn."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trainguard.adapters.paths import PathLike, UnreadableInput, expand
from trainguard.adapters.token_files.formats import Layout, read_layout
from trainguard.facts.base import Array
from trainguard.facts.token_files import TokenFile

_WINDOW_TOKENS, _CHUNK_TOKENS = 1 << 23, 1 << 19
_SAMPLE_TOKENS = 96


def token_paths(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """A Megatron dataset may be named by its .bin, its .idx or their common prefix."""

    def with_suffix(path: PathLike) -> PathLike:
        return f"{path}.bin" if not Path(path).exists() and Path(f"{path}.bin").exists() else path

    def in_folder(folder: Path) -> list[Path]:
        return sorted(path for path in folder.rglob("*") if path.suffix in (".npy", ".bin") and path.is_file())

    found = expand(map(with_suffix, [paths] if isinstance(paths, str | Path) else paths), in_folder)  # type: ignore[arg-type]
    named = [path for path in found if not (path.name.endswith(".csv.gz") and len(found) > 1)]
    # A file may be listed twice on purpose, to weight it. An index beside its own .bin is no second listing.
    return [
        path.with_suffix(".bin") if path.suffix == ".idx" else path
        for path in named
        if path.suffix != ".idx" or path.with_suffix(".bin") not in named
    ]


def scan_file(
    path: Path,
    stated: np.dtype[Any] | None,
    vocab_size: int | None,
    eos_id: int | None,
    advance: Callable[[int], object],
) -> TokenFile:
    try:
        if not path.is_file():
            raise UnreadableInput(f"{path}: no such regular file")
        return _scan(path, read_layout(path, stated), stated, vocab_size, eos_id, advance)
    except OSError as error:
        raise UnreadableInput(f"{error.filename or path}: {error.strerror or error}") from None


def _scan(
    path: Path,
    layout: Layout,
    stated: np.dtype[Any] | None,
    vocab_size: int | None,
    eos_id: int | None,
    advance: Callable[[int], object],
) -> TokenFile:
    tokens, stray = divmod(path.stat().st_size - layout.header_bytes, layout.dtype.itemsize)
    highest = bad_ids = 0
    first_bad, last_used, has_separator = None, None, False
    for offset, chunk in _chunks(path, layout, tokens):
        low, high = int(chunk.min()) if layout.dtype.kind == "i" else 0, int(chunk.max())
        highest = max(highest, high)
        if low or high:
            last_used = (offset, len(chunk))
        if low < 0 or (vocab_size is not None and high >= vocab_size):
            bad = np.flatnonzero((chunk < 0) | (chunk > min(high, (vocab_size or high + 1) - 1)))
            first_bad = first_bad or (offset + int(bad[0]), int(chunk[bad[0]]))
            bad_ids += len(bad)
        has_separator = has_separator or (eos_id is not None and eos_id <= high and bool((chunk == eos_id).any()))
        advance(chunk.nbytes)

    def read(offset: int, count: int) -> Array:
        return np.fromfile(path, layout.dtype, count, offset=layout.header_bytes + offset * layout.dtype.itemsize)

    used = 0 if last_used is None else last_used[0] + int(np.flatnonzero(read(*last_used))[-1]) + 1
    endings = Counter(int(read(end - 1, 1)[0]) for end in layout.document_ends if 0 < end <= tokens)
    commonest = [token for token, count in endings.most_common(1) if count >= max(4, 0.9 * endings.total())]
    return TokenFile(
        path=str(path),
        format=layout.format,
        dtype=layout.dtype.name,
        dtype_source=layout.dtype_source,
        tokens=tokens,
        stated_dtype=stated.name if stated is not None and stated.itemsize != layout.dtype.itemsize else None,
        stray_bytes=stray,
        promised_tokens=layout.promised_tokens,
        promised_by=layout.promised_by,
        index_fault=layout.index_fault,
        id_max=highest,
        bad_ids=bad_ids,
        first_bad=first_bad,
        zero_tail=tokens - used,
        has_separator=has_separator,
        document_end_id=commonest[0] if commonest else None,
        sample=tuple(read(0, min(tokens, _SAMPLE_TOKENS)).tolist()),
    )


def _chunks(path: Path, layout: Layout, tokens: int) -> Iterator[tuple[int, Array]]:
    for start in range(0, tokens, _WINDOW_TOKENS):
        offset, count = layout.header_bytes + start * layout.dtype.itemsize, min(_WINDOW_TOKENS, tokens - start)
        window = np.asarray(np.memmap(path, layout.dtype, "r", offset, (count,)))
        for at in range(0, count, _CHUNK_TOKENS):
            yield start + at, window[at : at + _CHUNK_TOKENS]
