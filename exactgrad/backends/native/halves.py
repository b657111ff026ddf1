"""The conversions of `backends/halves.py` as vector code. Here too they work on integers."""

from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np

from exactgrad.backends.arrays import CANONICAL_NAN, Floats
from exactgrad.backends.axes import parts
from exactgrad.backends.halves import LEAST_NORMAL_FIELD, Halves
from exactgrad.backends.native import vectors
from exactgrad.backends.native.compiler import address_of
from exactgrad.backends.native.ir import I32, Value
from exactgrad.backends.native.launch import PLANS_KEPT, Kernel, Plan, count_tasks, part_size
from exactgrad.backends.native.results import new_result
from exactgrad.backends.threads import get_num_threads
from exactgrad.softfloat.formats import BFLOAT16, BINARY16, INFINITY, MAGNITUDE, Format

_TWO_TO_MINUS_24 = (127 - 24) << 23

_Conversion = Callable[[Value, Format], Value]


def widen_halves(halves: Halves, fmt: Format) -> Floats:
    floats: Floats = new_result(halves.shape)
    _plan(_widened, fmt, len(halves), get_num_threads()).run(floats, halves)
    return floats


def round_to_halves(floats: Floats, fmt: Format) -> Halves:
    halves: Halves = new_result((parts(len(floats), 2),)).view(np.uint16)[: len(floats)]
    _plan(_rounded, fmt, len(floats), get_num_threads()).run(halves, floats)
    return halves


@lru_cache(maxsize=PLANS_KEPT)
def _plan(convert: _Conversion, fmt: Format, count: int, threads: int) -> Plan:
    width = part_size(count, count_tasks(count / 8, threads), vectors.LINE_BYTES)
    return Plan(_kernel(convert, fmt), parts(count, width), threads, (count, width))


@cache
def _kernel(convert: _Conversion, fmt: Format) -> int:
    f, (read, written) = Kernel(), (16, 32) if convert is _widened else (32, 16)
    count, width = f.words(2)
    result, operand = f.data(2)
    kind, first = vectors.vector_of(f"i{read}"), f.task * width
    for index, mask in vectors.each_vector(f, first, (first + width).min(count)):
        source = operand + index * (read // 8)
        if mask is None:
            x = source.load(kind)
        else:
            name = f"masked.load.{kind.suffix}.p0"
            x = f.call(name, source, f.lift(1, I32), mask, f.lift(0, kind), returns=kind)
        vectors.store(result + index * (written // 8), convert(x, fmt), mask)
    return address_of(f)


def _left(x: Value, places: Value | int) -> Value:
    return x.binary("shl", "", places)


def _right(x: Value, places: Value | int) -> Value:
    return x.binary("lshr", "", places)


def _widened(halves: Value, fmt: Format) -> Value:
    f, words, floats = halves.function, vectors.vector_of("i32"), vectors.vector_of()
    bits = halves.convert("zext", words)
    magnitude = bits & (fmt.sign_bit - 1)
    if fmt is BFLOAT16:
        wide = _left(bits, 16)
    else:
        # The product is exact, and normal.
        subnormal = magnitude.convert("sitofp", floats) * f.lift(_TWO_TO_MINUS_24, floats)
        normal = _left(magnitude, 13) + ((LEAST_NORMAL_FIELD - 1) << 23)
        wide = (magnitude < fmt.hidden_bit).select(subnormal.convert("bitcast", words), normal)
        wide = (magnitude < fmt.infinity).select(wide, INFINITY) | _left(bits & fmt.sign_bit, 16)
    return (magnitude <= fmt.infinity).select(wide, CANONICAL_NAN)


def _rounded(bits: Value, fmt: Format) -> Value:
    f, magnitude = bits.function, bits & MAGNITUDE
    is_number, shift = magnitude <= INFINITY, f.lift(23 - fmt.fraction_bits, bits.type)
    if fmt is BINARY16:
        field = _right(magnitude, 23).min(LEAST_NORMAL_FIELD)
        magnitude = magnitude + (1 << 23) - _left(field, 23)
        shift = (shift + LEAST_NORMAL_FIELD - field).min(31)
    below_half = _left(f.lift(1, bits.type), shift - 1) - 1
    rounded = _right(magnitude + below_half + (_right(magnitude, shift) & 1), shift)
    signed = rounded.min(fmt.infinity) | (_right(bits, 16) & fmt.sign_bit)
    halves = is_number.select(signed, fmt.infinity | fmt.quiet_bit)
    return halves.convert("trunc", vectors.vector_of("i16"))
