"""What the figures were measured on, and holding every side to one number of threads."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from threadpoolctl import threadpool_info, threadpool_limits

from exactgrad.backends.machine import processor_name
from exactgrad.backends.selection import current_backend
from exactgrad.backends.threads import using_threads


def describe_machine() -> str:
    return f"{current_backend().kernels.describe()}, on {processor_name()}, {os.cpu_count()} cores"


def blas_name() -> str:
    """With its kernel family, because OPENBLAS_CORETYPE can hold it back."""
    for library in threadpool_info():
        if library["user_api"] == "blas" and "torch" not in library["filepath"]:
            name = {"openblas": "OpenBLAS", "mkl": "MKL"}.get(library["internal_api"], "BLAS")
            return f"{name} {library.get('architecture', '')}".strip()
    return "numpy's BLAS"


@contextmanager
def held_to(threads: int) -> Iterator[None]:
    with using_threads(threads), threadpool_limits(threads):
        yield
