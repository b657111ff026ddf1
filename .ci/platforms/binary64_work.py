"""Every primitive in binary64, on operands that include those which the x87 rounds wrongly."""

import hashlib
from collections.abc import Iterator

import numpy as np

from exactgrad.arith.rounding import nearest
from exactgrad.backends import formula as f
from exactgrad.backends.arrays import Array, canonical_bits, floats_from_bits
from exactgrad.backends.backend import Backend
from exactgrad.backends.selection import current_backend, use_backend
from exactgrad.random import Generator
from exactgrad.softfloat.formats import BINARY64

DIGEST = "06b8665f5778feb0"

# Each result is so near a tie that rounding it to 64 bits first sends it the wrong way.
_NEAR_TIES = [
    (0x3FF0000000000000, 0x3CA0000000000001),  # a + b
    (0x3FF5E581E055B84F, 0x3FFC71EC5C725692),  # a · b
    (0x3FFAB0398CBF0548, 0x3FF488DDE377FDB7),  # a / b
    (0x3FFD09BB0178B848, 0x3FF2696CB5A513F8),  # √a
    (0x1FF7B252BDB3CF45, 0x1FF3E28F694F08E2),  # a subnormal a · b
]


def _arithmetic(a: f.Scalar, b: f.Scalar) -> tuple[f.Scalar, ...]:
    return a + b, a - b, a * b, a / b, f.sqrt(a), f.fma(a, b, "0.1"), nearest(a)


def _functions(a: f.Scalar, b: f.Scalar) -> tuple[f.Scalar, ...]:
    return f.exp(a), f.log(a), f.sin(a), f.cos(a), f.tanh(a), f.erf(a), f.power(a, b)


def _results(be: Backend, narrow: Backend) -> Iterator[Array]:
    source = Generator(64)

    def numbers(*shape: int) -> Array:
        """From 2⁻⁸ to 2⁸ in size."""
        sizes = source.integers(BINARY64.one - (8 << 52), BINARY64.one + (8 << 52), shape)
        signs = source.integers(0, 2, shape).astype(np.uint64) << np.uint64(63)
        return floats_from_bits((sizes.astype(np.uint64) | signs).tolist(), shape, BINARY64)

    pairs = floats_from_bits(_NEAR_TIES, (len(_NEAR_TIES), 2), BINARY64)
    yield from be.map(_arithmetic, pairs[:, 0], pairs[:, 1])
    yield be.sum(pairs)
    yield be.matmul(pairs[:, :1], pairs[:, 1:].T)
    yield be.scan(lambda total, x: total + x, pairs.T)
    yield be.scatter_add(pairs[:, :1], np.arange(len(pairs)), pairs[:, 1:])
    yield be.cast(narrow.cast(pairs))
    yield be.cast(source.integers(-(1 << 62), 1 << 62, 50))
    yield from be.map(_arithmetic, numbers(200), numbers(200))
    yield from be.map(_functions, numbers(50), numbers(50))
    yield be.dot(numbers(2, 600), numbers(600))
    yield be.matmul(numbers(3, 300), numbers(300, 2))
    yield be.max(numbers(5, 20))
    yield be.exact(be.argsort(numbers(5, 20)))
    yield from be.unit_roots(np.arange(7), 7)


def digest(backend: str) -> str:
    with use_backend(backend):
        be = current_backend()
    parts = (canonical_bits(x).astype("<u8").tobytes() for x in _results(be.binary64, be))
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]
