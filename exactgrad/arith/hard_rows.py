"""How version 2 of the numerics finds the rows on which a plain formula fails.

A test on a row's own statistics, in a pass that runs anyway, says whether the row is hard. Only if
some row is does a careful formula run, and its result is taken only where the plain one has lost
eight bits. No threshold names a format, so all of this holds in binary64 too.
"""

from typing import Any

from exactgrad.backends.arrays import Array
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Formula, Number, Scalar, is_nan, select

EIGHT_BITS = 256
# Each tested formula's plain one. A test's roundings reach no result, so a lesson leaves them out.
UNTESTED: dict[Formula, Formula] = {}


def flag(condition: Scalar) -> Scalar:
    return select(condition, 1, 0)


def flagging_map(
    be: Backend, plain: Formula, tested: Formula, *operands: Array | Number
) -> tuple[Array, ...]:
    """The results of `plain`, and from version 2 on a `flag` for each hard row.

    `tested` is `plain` with the flag as one more result.
    """
    UNTESTED[tested] = plain
    results = be.map(plain if be.numerics == 1 else tested, *operands)
    return results if type(results) is tuple else (results,)


def with_hard_flags(be: Backend, results: tuple[Array, ...]) -> tuple[Any, ...]:
    """Those of a `flagging_map`, with None for its flags if there is no hard row."""
    if be.numerics == 1:
        return (*results, None)
    return results if be.any(results[-1]) else (*results[:-1], None)


def tested_map(
    be: Backend, plain: Formula, tested: Formula, *operands: Array | Number
) -> tuple[Any, ...]:
    return with_hard_flags(be, flagging_map(be, plain, tested, *operands))


def hard_flags(be: Backend, test: Formula, *statistics: Array | Number) -> Array | None:
    """The same flags, where no pass over the statistics runs anyway."""
    if be.numerics == 1:
        return None
    flags = be.map(test, *statistics)
    return flags if be.any(flags) else None


def is_finite(x: Scalar) -> Scalar:
    return abs(x) < "inf"


def is_out_of_range(mean_square: Scalar) -> Scalar:
    """It overflowed, or is within 20 bits of the least subnormal, where its terms underflow."""
    return ~(mean_square < "inf") | (mean_square * 2**-20 == 0)


def is_offset(centre: Scalar, spread: Scalar) -> Scalar:
    return abs(centre) > EIGHT_BITS * spread


def has_lost_bits(plain: Scalar, careful: Scalar) -> Scalar:
    """Plain is over 128 ULP off, which is 256 roundings' worth, or misses a zero or an infinity."""
    is_off = careful + (plain - careful) / EIGHT_BITS != careful
    is_better = is_finite(careful) | (is_nan(plain) & ~is_nan(careful))
    return is_better & (is_off | ((careful == 0) & (plain != 0)))


def corrected(is_hard: Scalar, plain: Scalar, careful: Scalar) -> Scalar:
    return select((is_hard > 0) & has_lost_bits(plain, careful), careful, plain)


def _scale(top: Scalar, one: Scalar) -> Scalar:
    """A power of 2¹⁶ within 2¹⁶ of top. A step past the format's range is never taken."""
    up = down = one
    for bits in (512, 256, 128, 64, 32, 16):
        half_step = 2 ** (bits // 2)
        higher, lower = (up * half_step) * half_step, (down / half_step) / half_step
        up = select(higher < top, higher, up)
        down = select((top > 0) & (top < lower), lower, down)
    return up * down


def scaled(be: Backend, rows: Array) -> tuple[Array, Array]:
    """A power of two for each row, and the rows divided by it, whose squares are then in range."""
    scale = be.map(_scale, be.max(be.map(lambda x: abs(x), rows)), 1)
    return scale, be.map(lambda x, scale: x / scale, rows, scale[..., None])
