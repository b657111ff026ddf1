"""The small kernels of a replay, for what Python would do between the others.

A guard's last array is the list of doubts, whose count it raises to stop the replay.
"""

from functools import cache

from exactgrad.backends.arrays import CANONICAL_NAN
from exactgrad.backends.axes import FLOAT_BYTES, parts
from exactgrad.backends.native import vectors
from exactgrad.backends.native.compiler import address_of
from exactgrad.backends.native.ir import F32, I64, Type
from exactgrad.backends.native.launch import Kernel, Plan, count_tasks, part_size
from exactgrad.backends.threads import get_num_threads


@cache
def rounding() -> Plan:
    """Of a float64 to a float32, whatever state the calling thread is in."""
    f = Kernel()
    result, number = f.data(2)
    result.store(number.load(Type("double")).convert("fptrunc", F32))
    return Plan(address_of(f), 1, 1, ())


def no_flag(count: int) -> Plan:
    return Plan(_flags_kernel(), 1, 1, [count])


@cache
def _flags_kernel() -> int:
    f = Kernel()
    (count,), (flags, doubts) = f.words(1), f.data(2)
    for index, mask in vectors.each_vector(f, 0, count):
        with f.when(vectors.any_lane(~vectors.load(flags + index * FLOAT_BYTES, mask).equals(0))):
            doubts.store(1)
    return address_of(f)


def no_overlap(bytes_of_a: int, bytes_of_b: int, may_be_one: bool) -> Plan:
    """With `may_be_one`, the two may begin at the same address."""
    return Plan(_overlap_kernel(), 1, 1, [bytes_of_a, bytes_of_b, may_be_one])


@cache
def _overlap_kernel() -> int:
    f = Kernel()
    (bytes_of_a, bytes_of_b, may_be_one), (*arrays, doubts) = f.words(3), f.data(3)
    a, b = (x.convert("ptrtoint", I64) for x in arrays)
    with f.when((b - a < bytes_of_a) & (a - b < bytes_of_b) & ~(a.equals(b) & (may_be_one > 0))):
        doubts.store(1)
    return address_of(f)


def one_nan(count: int) -> Plan:
    """Makes every NaN among so many adjacent floats the canonical one."""
    threads = get_num_threads()
    width = part_size(count, count_tasks(count / 32, threads), vectors.LINE_BYTES)
    return Plan(_nan_kernel(), parts(count, width), threads, [count, width])


@cache
def _nan_kernel() -> int:
    f, words = Kernel(), vectors.vector_of("i32")
    (count, width), (x,) = f.words(2), f.data(1)
    first = f.task * width
    for index, mask in vectors.each_vector(f, first, (first + width).min(count)):
        values = vectors.load(x + index * FLOAT_BYTES, mask)
        with f.when(vectors.any_lane(is_nan := ~values.equals(values))):
            vectors.store(x + index * FLOAT_BYTES, f.lift(CANONICAL_NAN, words), is_nan)
    return address_of(f)
