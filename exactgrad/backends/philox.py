"""Philox4x32-10 in numpy's integers. Block i has the counter (i, stream), under the key `seed`."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

# 32-bit words, held in 64 bits so that a product has room.
Words = NDArray[np.uint64]

MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
KEY_STEPS = 0x9E3779B9, 0xBB67AE85
ROUNDS = 10
_WORD, _LOW_WORD = np.uint64(32), np.uint64(0xFFFFFFFF)
# Blocks at a time, so that the temporaries stay in the cache.
_CHUNK = 1 << 14


def philox(counter: Sequence[Words], key: tuple[int, int]) -> list[Words]:
    """The four words of each counter's block."""
    (c0, c1, c2, c3), (k0, k1) = counter, key
    for _ in range(ROUNDS):
        p0, p1 = c0 * np.uint64(MULTIPLIERS[0]), c2 * np.uint64(MULTIPLIERS[1])
        c0, c2 = (p1 >> _WORD) ^ c1 ^ np.uint64(k0), (p0 >> _WORD) ^ c3 ^ np.uint64(k1)
        c1, c3 = p1 & _LOW_WORD, p0 & _LOW_WORD
        k0, k1 = (k0 + KEY_STEPS[0]) & 0xFFFFFFFF, (k1 + KEY_STEPS[1]) & 0xFFFFFFFF
    return [c0, c1, c2, c3]


def blocks(seed: int, stream: int, first: int, count: int) -> Iterator[tuple[slice, list[Words]]]:
    """So many from block number `first` on, in parts."""
    for start in range(0, count, _CHUNK):
        size = min(_CHUNK, count - start)
        index = np.arange(size, dtype=np.uint64) + np.uint64(first + start)
        streams = np.full(size, stream, np.uint64)
        counter = [index & _LOW_WORD, index >> _WORD, streams & _LOW_WORD, streams >> _WORD]
        yield slice(start, start + size), philox(counter, (seed & 0xFFFFFFFF, seed >> 32))
