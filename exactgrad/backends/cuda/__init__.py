"""The `cuda` backend. NVRTC compiles its kernels, and CuPy gives it memory and starts them."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from exactgrad.backends.arrays import Array, Indices, Shape, floats_from_bits, number_bits
from exactgrad.backends.cuda import driver, primitives, selftest
from exactgrad.backends.cuda.arrays import DeviceArray, copy_into
from exactgrad.backends.cuda.primitives import ADD, PUT, TAKE, move_rows
from exactgrad.backends.formula import Formula, Number
from exactgrad.backends.host import unit_roots
from exactgrad.backends.kernels import Kernels, Product, product_in_parts
from exactgrad.backends.spans import Spans
from exactgrad.backends.trace import trace
from exactgrad.softfloat.tensor_cores import Core


@lru_cache(maxsize=4096)
def _constant(bits: int) -> DeviceArray:
    return DeviceArray.holding(floats_from_bits(bits, ()))


def _on_device(array: Array) -> Any:
    """None stays None. A user's operation may hand a primitive an array of the host."""
    return DeviceArray.holding(array) if isinstance(array, np.ndarray) else array


class CudaKernels(Kernels):
    name = "cuda"

    def __init__(self) -> None:
        self._device = driver.open_device()
        selftest.check(self)

    def describe(self) -> str:
        return self._device

    def synchronize(self) -> None:
        driver.synchronize()

    def adopt(self, array: Array) -> Array:
        return _on_device(array)

    def constant(self, number: Number) -> Array:
        return _constant(number_bits(number))

    def unit_roots(self, steps: Indices, n: int) -> tuple[Array, Array]:
        cosines, sines = unit_roots(steps, n)
        return _on_device(cosines), _on_device(sines)

    def map(
        self, formula: Formula, operands: Sequence[Array], shape: Shape, spans: Spans | None
    ) -> tuple[Array, ...]:
        return primitives.map_formula(formula, [_on_device(x) for x in operands], shape, spans)

    def scan(
        self, formula: Formula, operands: Sequence[Array], shape: Shape, reverse: bool
    ) -> Array:
        program = trace(formula, 1 + len(operands))
        if program.doubt is None:
            return primitives.scan_formula(
                program, [_on_device(x) for x in operands], shape, reverse
            )
        return super().scan(formula, operands, shape, reverse)

    def sum(
        self, a: Array, b: Array | None, start: Array | None, spans: Spans | None, run: int | None
    ) -> Array:
        return primitives.row_sums(_on_device(a), _on_device(b), _on_device(start), spans, run)

    def matmul(
        self,
        a: Array,
        b: Array,
        start: Array | None,
        terms: Spans | None,
        wanted: Spans | None,
        run: int | None,
    ) -> Array:
        product = (_on_device(a), _on_device(b), _on_device(start), terms, wanted)
        return product_in_parts(self, primitives.multiply, product, run)

    def fused_dot(
        self, a: Array, b: Array, start: Array | None, spans: Spans | None, run: int
    ) -> Array:
        a, b, start = map(_on_device, (a, b, start))
        return primitives.row_sums(a, b, start, spans, run, is_fused=True)

    def fused_matmul(self, product: Product, run: int) -> Array:
        a, b, start = map(_on_device, product[:3])
        multiply = partial(primitives.multiply, is_fused=True)
        return product_in_parts(self, multiply, (a, b, start, *product[3:]), run)

    def mma(self, a: Array, b: Array, live: Array | None, core: Core) -> Array:
        mask = None if live is None else _on_device(np.ascontiguousarray(live, np.float32))
        return primitives.tensor_core_product(_on_device(a), _on_device(b), mask, core)

    def max(self, x: Array, spans: Spans | None) -> Array:
        return primitives.tops(_on_device(x), spans)[0]

    def argmax(self, x: Array) -> Indices:
        return primitives.tops(_on_device(x), None)[1].read(x.shape[:-1], np.int64)

    def argsort(self, x: Array, descending: bool) -> Indices:
        return primitives.sorted_indices(_on_device(x), descending)

    def scatter_add(self, base: Array, ids: Indices, rows: Array) -> Array:
        result = _on_device(base).copy()
        move_rows(ADD, result, ids, _on_device(rows))
        return result

    def take(self, x: Array, ids: Indices) -> Array:
        rows = DeviceArray.empty((ids.size, *x.shape[1:]))
        move_rows(TAKE, _on_device(x), ids.ravel(), rows)
        return rows.reshape(ids.shape + x.shape[1:])

    def put(self, base: Array, index: Any, values: Array) -> Array:
        result, values = _on_device(base).copy(), _on_device(values)
        if isinstance(index, np.ndarray):
            rows = values.broadcast_to(index.shape + base.shape[1:])
            move_rows(PUT, result, index.ravel(), rows.reshape(index.size, *base.shape[1:]))
        else:
            copy_into(result[index], values)
        return result

    def concat(self, arrays: Sequence[Array], axis: int) -> Array:
        sizes = list(arrays[0].shape)
        sizes[axis] = sum(array.shape[axis] for array in arrays)
        result, first = DeviceArray.empty(tuple(sizes)), 0
        for array in arrays:
            part = result.swapaxes(0, axis)[first : first + array.shape[axis]]
            copy_into(part.swapaxes(0, axis), _on_device(array))
            first += array.shape[axis]
        return result

    def broadcast_to(self, x: Array, shape: Shape) -> Array:
        return _on_device(x).broadcast_to(shape)
