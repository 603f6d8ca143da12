"""Hash every row of a chunk at once, to find equal rows and equal answers."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from trainguard.facts.base import Array
from trainguard.facts.ragged import Ragged, reduce_spans

HASH_BASE = 0x5851F42D4C957F2D


@lru_cache(maxsize=2)
def _powers(bits: int) -> tuple[Array, Array]:
    """The hash base's powers and their inverses, modulo 2**64."""
    tables = []
    for base in (HASH_BASE, pow(HASH_BASE, -1, 2**64)):
        factors = np.full(1 << bits, base, np.uint64)
        factors[0] = 1
        tables.append(np.cumprod(factors).view(np.int64))
    return tables[0], tables[1]


def row_hashes(text: Ragged, middle: Array, end: Array) -> tuple[Array, Array, Array]:
    """Polynomial hashes of each row before `middle`, from there to `end`, and as a whole.

    Tokens are weighted by their place in the chunk, and each sum is then divided by its first weight. That takes one
    multiplication a token, and no array of positions within rows.
    """
    size, starts = len(text.values), text.offsets[:-1]
    powers, inverses = _powers(max(size.bit_length(), 12) if size < 1 << 16 else max(size.bit_length(), 20))
    cuts = np.full(3 * len(text) + 1, size)
    cuts[0:-1:3], cuts[1::3], cuts[2::3] = starts, middle, end
    # Widened first, since NumPy multiplies two arrays of one type faster.
    weighted = text.values.astype(np.int64)
    weighted *= powers[:size]
    before, between, after = reduce_spans(np.add, weighted, cuts).reshape(-1, 3).T
    row_inverse = inverses[starts]
    # The length is mixed in because trailing zeros add nothing to a sum.
    return (
        before * row_inverse + ((middle - starts) << 40),
        between * inverses[middle] + ((end - middle) << 40),
        (before + between + after) * row_inverse + (text.lengths << 40),
    )
