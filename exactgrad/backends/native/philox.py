"""The blocks of `backends/philox.py` as vector code, with a block in each lane."""

from functools import cache

from exactgrad.backends.arrays import Array
from exactgrad.backends.axes import FLOAT_BYTES, parts
from exactgrad.backends.native import vectors
from exactgrad.backends.native.compiler import address_of
from exactgrad.backends.native.ir import Value
from exactgrad.backends.native.launch import Kernel, Plan, count_tasks, part_size
from exactgrad.backends.native.results import new_result
from exactgrad.backends.philox import KEY_STEPS, MULTIPLIERS, ROUNDS
from exactgrad.backends.threads import get_num_threads

_LOW_WORD = 0xFFFFFFFF


def draws(seed: int, stream: int, first: int, count: int, used: int) -> list[Array]:
    results, threads = [new_result((count,)) for _ in range(used)], get_num_threads()
    width = part_size(count, count_tasks(count, threads), vectors.LINE_BYTES)
    signed = [x - (x >> 63 << 64) for x in (seed, stream, first)]
    Plan(_kernel(used), parts(count, width), threads, [count, width, *signed]).run(*results)
    return results


def _high(x: Value, bits: int = 32) -> Value:
    return x.binary("lshr", "", bits)


@cache
def _kernel(used: int) -> int:
    """The high halves of the words hold rubbish, which only a product must leave out."""
    f, wide = Kernel(), vectors.vector_of("i64")
    (count, width, seed, stream, first), results = f.words(5), f.data(used)
    for index, mask in vectors.each_vector(f, f.task * width, ((f.task + 1) * width).min(count)):
        c0 = vectors.splat(first + index) + vectors.lane_numbers(f, "i64")
        c1, c2, c3 = _high(c0), vectors.splat(stream), vectors.splat(_high(stream))
        k0, k1 = seed, _high(seed)
        for _ in range(ROUNDS):
            p0, p1 = (c0 & _LOW_WORD) * MULTIPLIERS[0], (c2 & _LOW_WORD) * MULTIPLIERS[1]
            c0, c2 = _high(p1) ^ c1 ^ vectors.splat(k0), _high(p0) ^ c3 ^ vectors.splat(k1)
            c1, c3, k0, k1 = p1, p0, k0 + KEY_STEPS[0], k1 + KEY_STEPS[1]
        for result, word in zip(results, (c0, c1, c2, c3), strict=False):
            top = _high(word.convert("trunc", wide.of("i32")), 8)
            vectors.store(
                result + index * FLOAT_BYTES, top.convert("sitofp", wide.of("float")), mask
            )
    return address_of(f)
