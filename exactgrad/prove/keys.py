"""What a proof is about, as a digest for each part. A stored proof is current while they agree.

A key is the same on every machine. It says nothing of numpy's, LLVM's or z3's version.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any, TypeAlias

import numpy as np

from exactgrad.backends.backend import Call, observe_calls
from exactgrad.backends.program import Program
from exactgrad.backends.reference import observe_scalars, operations
from exactgrad.backends.selection import KERNEL_CLASSES, use_backend
from exactgrad.backends.trace import trace
from exactgrad.errors import ArgumentError
from exactgrad.prove import sources
from exactgrad.prove.sources import digest_of, source_digest
from exactgrad.softfloat.formats import BINARY32
from exactgrad.tensors import Tensor, wrap

Key: TypeAlias = dict[str, str]

ELEMENTARY = ("exp", "log", "sin", "cos", "tanh", "erf", "pow", "power")

_BACKENDS = "exactgrad.backends"
# The programs stand for the tracer, and the reference has a part of its own.
_ELSEWHERE = (f"{_BACKENDS}.trace:trace", f"{_BACKENDS}.reference:evaluate")
# These see no operand's value, so the quick pass tries them as well as a sweep.
_PLUMBING = (
    f"{_BACKENDS}.native.maps:_plan_map",
    f"{_BACKENDS}.native.results:new_result",
    f"{_BACKENDS}.native.launch:Plan.run",
    f"{_BACKENDS}.native.launch:pool",
    f"{_BACKENDS}.native.launch:Launch",
    f"{_BACKENDS}.axes:layouts_of",
    f"{_BACKENDS}.threads:get_num_threads",
    f"{_BACKENDS}.native.target:target",
    f"{_BACKENDS}.fpstate:require_default",
)
_NATIVE_MAP = (
    f"{_BACKENDS}.native:NativeKernels.map",
    f"{_BACKENDS}.native.launch:Plan.run_and_settle",
    f"{_BACKENDS}.native.compiler:optimised",
)


def elementwise_key(
    operation: Callable[..., Tensor],
    arity: int,
    backends: Sequence[str],
    judges: Sequence[str] = (),
) -> Key:
    """The traced programs, the reference's functions that they use, and what runs them."""
    calls: list[Call] = []
    used: set[str] = set()
    inputs = np.arange(1, 1 + 2 * arity, dtype=np.float32).reshape(arity, 2)
    with (
        use_backend("reference"),
        observe_calls(calls.append),
        observe_scalars(lambda op, *_: used.add(op)),
    ):
        operation(*map(wrap, inputs))
    programs, steps = [], []
    for call in calls:
        formula, operands, *_ = call.arguments
        programs.append(trace(formula, len(operands)))
        steps.append((_text_of(programs[-1]), [x.view(np.uint32).tolist() for x in operands]))
    unused = [f"exactgrad.softfloat:{op}" for op in operations(BINARY32) if op not in used]
    return {
        "program": digest_of(ascii(steps)),
        "reference": source_digest([f"{_BACKENDS}.reference:evaluate", *judges], (), unused),
        **{backend: _map_digest(backend, programs) for backend in backends},
    }


def _text_of(program: Program) -> Any:
    return list(map(tuple, program.instructions)), program.results, program.doubt


def _map_digest(backend: str, programs: Sequence[Program]) -> str:
    if backend == "native":
        python = source_digest(_NATIVE_MAP, (), (*_ELSEWHERE, *_PLUMBING))
        return digest_of("\n".join([python, *native_code(programs)]))
    if backend == "numpy":
        return source_digest([f"{_kernels(backend)}.map"], (), (*_ELSEWHERE, *_PLUMBING))
    return _with_cuda_files([backend], source_digest([_kernels(backend)], ["map"], _ELSEWHERE))


def native_code(programs: Sequence[Program]) -> Iterator[str]:
    """The IR at every vector level, with each operand as a row and as one number."""
    from exactgrad.backends.native.ir import POINTER, Value
    from exactgrad.backends.native.launch import Kernel
    from exactgrad.backends.native.maps import Access, write_map
    from exactgrad.backends.native.target import LEVELS, writing_for

    class PortableKernel(Kernel):
        def data(self, count: int) -> list[Value]:
            """Where an array keeps its data depends on the version of Python."""
            return [Value(self, POINTER, f"%array{index}") for index in range(count)]

    ways: tuple[Access, ...] = ("adjacent", "same")
    for program, level in product(programs, LEVELS):
        for operands in product(ways, repeat=program.arity):
            with writing_for(level):
                accesses = (*ways[:1] * len(program.results), *operands)
                source = write_map(PortableKernel(), program, accesses, has_spans=False).source()
            yield f"; {level.cpu}\n{source}"


def kernels_key(check: str, backends: Sequence[str], unused: Sequence[str]) -> Key:
    """The source of all that a check reaches on these backends, generators of code included.

    `unused` are elementary functions, which the reference and the tracer only list.
    """
    every = ("reference", "numpy", *backends)
    tables = ("exactgrad.softfloat", f"{_BACKENDS}.estimates")
    left_out = [f"{table}:{name}" for table, name in product(tables, unused)]
    left_out.append("exactgrad.recipes.case:Samples")  # the results' digests cover the cases
    python = source_digest([check, *map(_kernels, every)], (), left_out)
    return {"kernels": _with_cuda_files(every, python)}


def _kernels(backend: str) -> str:
    if backend not in KERNEL_CLASSES:
        raise ArgumentError(f"there is no backend {backend!r:.40}")
    return f"{_BACKENDS}.{backend}:{KERNEL_CLASSES[backend]}"


def _with_cuda_files(backends: Sequence[str], digest: str) -> str:
    folder = sources.ROOT / "exactgrad" / "backends"
    files = [file for name in backends for file in sorted((folder / name).glob("*.cu"))]
    return digest_of(ascii([digest, sorted({*backends}), *(it.read_text("utf-8") for it in files)]))
