"""A case, its operands and its digests. No floating-point arithmetic goes into an operand."""

import hashlib
import zlib
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch

from exactgrad import use_order
from exactgrad.random import Generator
from exactgrad.torch import exact

aten = torch.ops.aten

OTHER_ORDERS = ("lanes:8:fma", "pairwise")
_SIGN, _INF, _NAN = 0x80000000, 0x7F800000, 0x7FC00000
# 0, ∞, NaN, two subnormals and a number just above them, then 1, 1.5, 2.5, 3, 6 and 100.3.
_SPECIAL = np.array(
    [
        *(0, _INF, _NAN, 0x00000003, 0x00512345, 0x00812345),
        *(0x3F800000, 0x3FC00000, 0x40200000, 0x40400000, 0x40C00000, 0x42C8999A),
    ]
)


def _from_bits(bits):
    return torch.from_numpy(np.array(bits, np.uint32).view(np.float32))


class Floats:
    """Sizes in [2^low, 2^high), of whose significand the first `bits` are random."""

    def __init__(self, *shape, low=-3, high=2, signed=True, bits=23, grad=True):
        self.shape, self.low, self.high = shape, low, high
        self.signed, self.bits, self.grad = signed, bits, grad

    def draw(self, source, special=0):
        words = source.integers(0, 1 << 62, self.shape)
        fraction = words % (1 << self.bits) << (23 - self.bits)
        exponent = 127 + self.low + (words >> 24) % (self.high - self.low)
        bits = exponent << 23 | fraction
        if special:
            is_special = (words >> 48) % special == 0
            bits = np.where(is_special, _SPECIAL[(words >> 36) % len(_SPECIAL)], bits)
        sign = (words >> 23 & 1) * _SIGN if self.signed else 0
        return _from_bits(bits | sign).requires_grad_(self.grad)


def positive(*shape, **options):
    return Floats(*shape, signed=False, **options)


def fractions(*shape, **options):
    return positive(*shape, low=-5, high=0, **options)


def tied(*shape):
    """Few values, so that many elements are equal."""
    return Floats(*shape, low=0, high=2, bits=1)


class Integers:
    """From 0 to `stop` − 1."""

    def __init__(self, stop, *shape, dtype=torch.int64):
        self.stop, self.shape, self.dtype = stop, shape, dtype

    def draw(self, source, special=0):
        return torch.tensor(source.integers(0, self.stop, self.shape)).to(self.dtype)


def booleans(*shape):
    return Integers(2, *shape, dtype=torch.bool)


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable
    args: tuple
    kwargs: dict
    backward: bool
    repeats: int
    order: str | None = None
    special: int = 0


class Cases(list):
    def add(self, label, function, *args, sums=False, special=0, backward=True, repeats=1, **kw):
        """Add `function(*args, **kw)`, in which `Floats` and `Integers` stand for tensors.

        `sums` adds a case for each of `OTHER_ORDERS`. `special=n` adds one in which every n-th
        float, on average, is a special value. A result with few elements needs `repeats`, since
        one number often survives a change of rounding.
        """
        if isinstance(function, torch._ops.OpOverload):
            label = f"{str(function).removeprefix('aten.').removesuffix('.default')} {label}"
        case = Case(label.strip(), function, args, kw, backward, repeats)
        self.append(case)
        if sums:
            self.extend(replace(case, name=f"{case.name} [{o}]", order=o) for o in OTHER_ORDERS)
        if special:
            self.append(replace(case, name=f"{case.name} [special]", special=special))


def _drawn(value, source, special):
    if isinstance(value, Floats | Integers):
        return value.draw(source, special)
    return [_drawn(item, source, special) for item in value] if type(value) is list else value


def _leaves(value):
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _leaves(item)]
    return [value]


def _encoded(values):
    """Types, shapes and bits, with one pattern for every NaN of float32 and float64."""
    parts = []
    for x in values:
        if not isinstance(x, torch.Tensor):
            assert x is None or isinstance(x, bool), f"cannot pin {x!r}"
            parts.append(repr(x).encode())
            continue
        is_narrow = x.dtype in (torch.bfloat16, torch.float16)
        array = (x.view(torch.int16) if is_narrow else x).numpy(force=True)
        if x.dtype is torch.float32:
            bits = array.view(np.uint32)
            array = np.where(bits & (_SIGN - 1) > _INF, _NAN, bits)
        elif x.dtype is torch.float64:
            array = np.where(np.isnan(array), np.nan, array).view(np.int64)
        parts += [f"{x.dtype}{list(x.shape)}".encode(), array.astype("<i8").tobytes()]
    return b"".join(parts)


def _run(case, source):
    """Yields each stage's name and bytes. "forward" includes the operands after the call."""
    args = _drawn(list(case.args), source, case.special)
    kwargs = {name: _drawn(value, source, case.special) for name, value in case.kwargs.items()}
    operands = [x for x in _leaves([args, *kwargs.values()]) if isinstance(x, torch.Tensor)]
    yield "inputs", _encoded(operands)
    with exact(), torch.set_grad_enabled(case.backward):
        results = _leaves(case.function(*args, **kwargs))
    yield "forward", _encoded(results + operands)
    sources = [x for x in operands if x.requires_grad]
    if case.backward and sources:
        ends = [y for y in results if y is not None and y.requires_grad]
        seeds = [Floats(*y.shape, grad=False).draw(source) for y in ends]
        with exact():
            gradients = torch.autograd.grad(ends, sources, seeds)
        yield "backward", _encoded(gradients)


def digests(case):
    """Run the case on the current backend, and digest its inputs, results and gradients."""
    seed, hashes = zlib.crc32(case.name.encode()), {}
    source = Generator(seed)
    order = use_order(case.order) if case.order else nullcontext()
    with torch.random.fork_rng(devices=[]), order:
        torch.default_generator.manual_seed(seed)
        for _ in range(case.repeats):
            for stage, data in _run(case, source):
                hashes.setdefault(stage, hashlib.sha256()).update(data)
    return {stage: state.hexdigest()[:16] for stage, state in hashes.items()}
