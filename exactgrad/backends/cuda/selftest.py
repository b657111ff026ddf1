"""A few results that a device or compiler with the wrong settings cannot give."""

from collections.abc import Callable

from exactgrad.backends.arrays import CANONICAL_NAN, Array, canonical_bits, floats_from_bits
from exactgrad.backends.formula import Formula, exp, select, sqrt
from exactgrad.backends.kernels import Kernels
from exactgrad.backends.reference import ReferenceKernels
from exactgrad.errors import BackendError
from exactgrad.softfloat.formats import INFINITY, ONE

_BIG, _MINUS_ZERO = 0x4B800000, 0x80000000
# a · a + c is 0, or 2⁻²⁴ if it is fused.
_A, _C = 0x3F800800, 0xBF801000


def _row(kernels: Kernels, bits: list[int]) -> Array:
    return kernels.adopt(floats_from_bits(bits, (1, len(bits))))


def _mapped(formula: Formula, *rows: list[int]) -> Callable[[Kernels], Array]:
    shape = (1, len(rows[0]))
    return lambda k: k.map(formula, [_row(k, bits) for bits in rows], shape, None)[0]


def _dot(left: list[int], right: list[int]) -> Callable[[Kernels], Array]:
    def both_ways(k: Kernels) -> Array:
        a, b = _row(k, left), _row(k, right)
        product = k.matmul(a, b.swapaxes(0, 1), None, None, None, None)
        return k.concat([product[0], k.sum(a, b, None, None, None)], 0)

    return both_ways


_SPREAD = [ONE + 104729 * step for step in range(1, 65)]
_CHECKS = {
    "subnormals in a formula": _mapped(lambda a, b: a * b, [3, 0x00C00000], [_BIG, 0x3F000000]),
    "subnormals in a sum": _dot([0x00C00000, 0x80800000, 1], [ONE] * 3),
    "a product and a sum left unfused": _mapped(lambda a, c: a * a + c, [_A], [_C]),
    "the terms of a sum left unfused": _dot([_C, _A], [ONE, _A]),
    "NaN": _mapped(lambda x: select(x - x == 0, x, x * 0), [CANONICAL_NAN, INFINITY, ONE]),
    "a choice between zeros": _mapped(lambda x: select(x < 0, x, 0), [_MINUS_ZERO, CANONICAL_NAN]),
    "division and square roots": _mapped(lambda x: sqrt(x) / (x + 1), [1, *_SPREAD]),
    "exp": _mapped(exp, [ONE, 0xC2C80000, *_SPREAD]),
}


def check(kernels: Kernels) -> None:
    for what, compute in _CHECKS.items():
        found, right = (canonical_bits(compute(k)).ravel() for k in (kernels, ReferenceKernels()))
        for ours, theirs in zip(found.tolist(), right.tolist(), strict=True):
            if ours != theirs:
                raise BackendError(
                    f"the {kernels.name} backend failed its self-test of {what}: "
                    f"it gives {ours:08X} for {theirs:08X}"
                )
