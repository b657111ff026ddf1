"""The matrix product against a BLAS."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module

import numpy as np
from threadpoolctl import threadpool_info

from exactgrad import ops
from exactgrad.backends.selection import current_backend, use_order
from exactgrad.bench.timing import Result, in_turns
from exactgrad.errors import MissingDependencyError
from exactgrad.random import Generator
from exactgrad.tensors import Tensor

_SIZES = ((256, 256, 256), (1024, 1024, 1024), (128, 576, 1536))
_FORMS = {"a b": (False, False), "aᵀ b": (True, False), "a bᵀ": (False, True)}
_GOAL = 1.15
_ORDER_GOALS = {"runs:fma": 1.1, "mma:h100:bfloat16": 5.0}
_DEVICE_GOALS = {1024: None, 4096: 2.5}


def products(threads: int, rounds: int) -> Iterator[Result]:
    generator, blas = Generator(0), _blas_name()
    for m, k, n in _SIZES:
        for form, (turn_a, turn_b) in _FORMS.items():
            a, b = (
                generator.normal(shape[::-1]).T if turned else generator.normal(shape)
                for shape, turned in (((m, k), turn_a), ((k, n), turn_b))
            )
            arrays = [
                np.asarray(x.numpy(), order="F" if turned else "C")
                for x, turned in ((a, turn_a), (b, turn_b))
            ]
            sides = {"ours": partial(ops.matmul, a, b), blas: partial(np.matmul, *arrays)}
            times = in_turns(sides, rounds, threads)
            work = f"{form}, {m} × {k} × {n}"
            yield Result(work, threads, times["ours"], blas, times[blas], _GOAL)
    m, k, n = _SIZES[1]
    a, b = generator.normal((m, k)), generator.normal((k, n))
    for order, goal in _ORDER_GOALS.items():
        theirs = partial(np.matmul, a.numpy(), b.numpy())
        times = in_turns({"ours": partial(_under, order, a, b), blas: theirs}, rounds, threads)
        work = f"a b, {m} × {k} × {n}, {order}"
        yield Result(work, threads, times["ours"], blas, times[blas], goal)


def _under(order: str, a: Tensor, b: Tensor) -> Tensor:
    with use_order(order):
        return ops.matmul(a, b)


def device_products(rounds: int) -> Iterator[Result]:
    """Against cuBLAS in plain binary32. Each call waits for the device."""
    os.environ["CUPY_TF32"] = "0"
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    cupy, generator = import_module("cupy"), Generator(0)

    def finished(multiply: Callable[..., object], *operands: object) -> None:
        multiply(*operands)
        current_backend().kernels.synchronize()

    for size, goal in _DEVICE_GOALS.items():
        a, b = (generator.normal((size, size)) for _ in range(2))
        try:
            arrays = [cupy.asarray(x.numpy()) for x in (a, b)]
            cupy.matmul(*arrays)
        except (ImportError, OSError, RuntimeError) as error:
            cause = str(error).partition("\n")[0]
            hint = f"pip install 'cupy-cuda{cupy.cuda.runtime.runtimeGetVersion() // 1000}x[ctk]'"
            raise MissingDependencyError(f"cuBLAS cannot run ({cause}); try {hint}") from error
        sides = {
            "ours": partial(finished, ops.matmul, a, b),
            "cuBLAS": partial(finished, cupy.matmul, *arrays),
        }
        times = in_turns(sides, rounds)
        work = f"a b, {size} × {size} × {size}"
        yield Result(work, None, times["ours"], "cuBLAS", times["cuBLAS"], goal)


def _blas_name() -> str:
    """With its kernel family, because OPENBLAS_CORETYPE can restrict it."""
    for library in threadpool_info():
        if library["user_api"] == "blas" and "torch" not in library["filepath"]:
            name = {"openblas": "OpenBLAS", "mkl": "MKL"}.get(library["internal_api"], "BLAS")
            return f"{name} {library.get('architecture', '')}".strip()
    return "numpy's BLAS"
