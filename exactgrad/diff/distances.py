"""Element by element: whether two numbers differ, in what way, and by how many ULP."""

from typing import NamedTuple

import numpy as np

from exactgrad.diff.encodings import Encoding, Float, Integers, Mask, Parts

_POWERS_OF_TWO = np.array([1 << n for n in range(64)], np.uint64)


class Gaps(NamedTuple):
    """A pair that differs has a distance above zero, or else is in exactly one of four masks."""

    ulps: Integers
    zero_sign: Mask
    nan_bits: Mask
    nan_and_number: Mask
    rounding: Mask  # the finer number is not the coarser, but rounds to it
    out_of_range: Mask  # besides: the finer number is too large for the coarser format


def are_comparable(a: Encoding, b: Encoding) -> bool:
    return isinstance(a, Float) == isinstance(b, Float)


def coarser(a: Encoding, b: Encoding) -> Encoding:
    """The format in which ULPs are counted."""
    if isinstance(a, Float) and isinstance(b, Float):
        return min(a, b, key=lambda kind: (kind.format.fraction_bits, kind.name))
    return a


def bit_lengths(numbers: Integers) -> Integers:
    if numbers.dtype == object:
        return np.array([n.bit_length() for n in numbers], object)
    return np.searchsorted(_POWERS_OF_TWO, numbers.astype(np.uint64), "right").astype(np.int64)


def gaps(a: Encoding, a_bits: Integers, b: Encoding, b_bits: Integers) -> Gaps:
    if not (isinstance(a, Float) and isinstance(b, Float)):
        none = np.zeros(len(a_bits), bool)
        return Gaps(_apart(a.whole_numbers(a_bits), b.whole_numbers(b_bits)), *[none] * 5)
    if coarser(a, b) is a:
        return _float_gaps(a, a.parts(a_bits), b, b.parts(b_bits))
    return _float_gaps(b, b.parts(b_bits), a, a.parts(a_bits))


def _float_gaps(coarse: Float, x: Parts, fine: Float, y: Parts) -> Gaps:
    rounded, inexact = _rounded(y.magnitude, fine, coarse)
    numbers, other_sign = ~(x.is_nan | y.is_nan), x.negative != y.negative
    ulps = _apart(
        np.where(x.negative, -x.magnitude, x.magnitude), np.where(y.negative, -rounded, rounded)
    )
    ulps[~numbers] = 0
    level = numbers & (ulps == 0)
    return Gaps(
        ulps,
        zero_sign=level & ~inexact & other_sign,
        nan_bits=x.is_nan & y.is_nan & _nans_differ(coarse, x, fine, y),
        nan_and_number=x.is_nan != y.is_nan,
        rounding=level & inexact,
        out_of_range=numbers & inexact & (rounded == coarse.format.overflow),
    )


def _apart(x: Integers, y: Integers) -> Integers:
    if np.result_type(x.dtype, y.dtype).kind not in "iu":  # int64 and uint64 would meet in floats
        x, y = x.astype(object), y.astype(object)
        distances: Integers = abs(x - y)
    else:  # what wraps around comes back
        distances = np.maximum(x, y).astype(np.uint64) - np.minimum(x, y).astype(np.uint64)
    return distances


def _nans_differ(coarse: Float, x: Parts, fine: Float, y: Parts) -> Mask:
    """Widening keeps a NaN's sign and fills its payload up with zeros, if both formats have one."""
    differ: Mask = x.negative != y.negative
    if coarse.format.variant or fine.format.variant:
        return differ & (coarse.format.variant != "fnuz" and fine.format.variant != "fnuz")
    payload = (x.magnitude - coarse.format.overflow).astype(y.magnitude.dtype)
    widened = payload << (fine.format.fraction_bits - coarse.format.fraction_bits)
    differ |= widened != y.magnitude - fine.format.overflow
    return differ


def _rounded(magnitude: Integers, source: Float, target: Float) -> tuple[Integers, Mask]:
    """The nearest magnitudes of `target`, ties to even, and which of them are not exact."""
    if source.name == target.name:
        return magnitude, np.zeros(len(magnitude), bool)
    significand, exponent = source.unpack(magnitude)
    quantum = exponent + bit_lengths(significand) - 1 - target.format.fraction_bits
    quantum = np.where(
        magnitude == 0, target.format.min_quantum, np.maximum(quantum, target.format.min_quantum)
    )
    # Two more bits than the significand has leave less than half a step.
    dropped = np.clip(quantum - exponent, 0, source.format.fraction_bits + 2)
    kept = significand >> dropped
    twice_rest = (significand - (kept << dropped)) << 1
    rounds_up = twice_rest + (kept & 1) > 1 << dropped
    kept = (kept << np.clip(exponent - quantum, 0, target.format.fraction_bits)) + rounds_up
    result = ((quantum - target.format.min_quantum) << target.format.fraction_bits) + kept
    is_infinite = magnitude == source.format.overflow
    overflows = is_infinite | (result >= target.format.overflow)
    result[overflows] = target.format.overflow
    return result, np.where(is_infinite, bool(target.format.variant), overflows | (twice_rest != 0))
