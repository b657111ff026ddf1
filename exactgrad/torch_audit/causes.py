"""Why a kernel's bits differ: which variant of our arithmetic reproduces them, or else a guess."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.dlpack import from_dlpack, to_dlpack

from exactgrad.backends.arrays import Array, Bits, canonical_bits
from exactgrad.backends.backend import Backend, Call
from exactgrad.backends.formula import Formula, Operand, Scalar, fma, results_of
from exactgrad.backends.kernels import Kernels
from exactgrad.backends.orders import Order, TermOrder, find_order, lanes, plus
from exactgrad.backends.selection import current_backend, current_numerics, impose, use_backend
from exactgrad.torch.arrays import host_view
from exactgrad.torch.kernels.table import Operator, aten
from exactgrad.torch.mode import compute, outputs
from exactgrad.torch.schemas import Args, Kwargs, map_tensors, name_of, tensors_in
from exactgrad.torch_audit.deviation import (
    FLUSHED,
    INTEGERS,
    NAN_AND_NUMBER,
    NAN_BITS,
    ZERO_SIGN,
    Deviation,
)

_REPRODUCED, _OBSERVED, _GUESS = "reproduced", "observed", "guess"
_ENOUGH = 16  # differing elements; one sum that is 1 ULP off would match some order by luck
_WORTH_A_GUESS = 4
_MAX_TRIALS = 32
_PATIENCE = 8
_MAX_TERMS = 1 << 19
_OBSERVABLE = {
    ZERO_SIGN: "only the signs of zeros",
    NAN_BITS: "only the bits of NaNs",
    FLUSHED: "subnormals flushed to zero",
    INTEGERS: "other indices, as among equal values",
}


class Cause(NamedTuple):
    text: str
    evidence: str

    def __str__(self) -> str:
        return f"{self.text} ({'a guess' if self.evidence == _GUESS else self.evidence})"


class CauseSearch:
    """For one operator on one set of shapes. A candidate goes once it gets one bit wrong."""

    def __init__(self, operator: Operator, trials: int = _MAX_TRIALS) -> None:
        self.operator, self.profile = operator, Profile()
        self._trials_left, self._explained = trials, 0
        self.agreeing = 0  # calls since the last that differed
        self._candidates: list[tuple[str, Callable[[Sample], list[torch.Tensor]]]] | None = None

    @property
    def is_open(self) -> bool:
        return self._trials_left > 0 and self._explained < _ENOUGH and self._candidates != []

    @property
    def is_promising(self) -> bool:
        return self.is_open and self.agreeing < _PATIENCE

    def examine(self, sample: Sample, theirs: Sequence[Any], ours: Sequence[Any]) -> None:
        self._trials_left -= 1
        wanted = _bits([sample.crop(x) for x in theirs])
        differing = int(np.count_nonzero(wanted != _bits([sample.crop(x) for x in ours])))
        if not differing:
            return
        if self._candidates is None:
            is_cheap = sample.is_cropped or self.profile.terms <= _MAX_TERMS
            is_wide = any(x.dtype is torch.float64 for x in ours)
            found = _variants(name_of(self.operator), self.profile, is_wide) if is_cheap else ()
            self._candidates = [(cause, partial(self._on, be)) for cause, be in found]
            if not is_wide:
                self._candidates.append(("more than float32's precision inside", self._in_float64))
        left = []
        for candidate in self._candidates:
            with suppress(Exception):  # a variant that cannot run explains nothing
                if np.array_equal(_bits(candidate[1](sample)), wanted):
                    left.append(candidate)
                    if self._explained + differing >= _ENOUGH:
                        break
        self._candidates, self._explained = left, self._explained + differing

    def cause(self, deviation: Deviation) -> Cause:
        seen = [text for kind, text in _OBSERVABLE.items() if deviation.kinds[kind]]
        if sum(deviation.kinds[kind] for kind in _OBSERVABLE) == deviation.differing:
            return Cause(", and ".join(seen), _OBSERVED)
        if self._candidates and self._explained >= _WORTH_A_GUESS:
            text, is_shown = self._candidates[0][0], self._explained >= _ENOUGH
            return Cause(text, _REPRODUCED) if is_shown else Cause(f"perhaps {text}", _GUESS)
        if deviation.kinds[NAN_AND_NUMBER]:
            return Cause("NaN on one side only", _OBSERVED)
        profile, functions = self.profile, self.profile.functions
        if functions and profile.scalar_ops == {functions[0]} and not profile.terms:
            bound = f"{deviation.largest_ulp:,} ULP"
            return Cause(f"PyTorch's {functions[0]} is off by up to {bound}", _OBSERVED)
        guesses = []
        if profile.longest_sum > 1 or profile.scatters:
            guesses.append("another order of summation")
        if functions := [name for name in functions if name != "sqrt" or not guesses]:
            guesses.append(f"an approximate {' or '.join(functions)}")
        if len(guesses) < 2 and (profile.has_products or profile.can_fuse):
            guesses.append("fused multiply-adds")
        return Cause(f"perhaps {', or '.join(guesses) or 'another formula'}", _GUESS)

    def _on(self, backend: Backend, sample: Sample) -> list[torch.Tensor]:
        with impose(backend):
            return compute(self.operator, sample.args, sample.kwargs)

    def _in_float64(self, sample: Sample) -> list[torch.Tensor]:
        wider = {torch.float32: torch.float64, torch.complex64: torch.complex128}
        args, kwargs = map_tensors(
            lambda x: x.to(wider.get(x.dtype, x.dtype), copy=True),
            (sample.args, sample.kwargs),
        )
        results = outputs(self.operator, args, kwargs, self.operator(*args, **kwargs))
        return [x.float() for x in results if x.is_floating_point()]


def _bits(tensors: Sequence[torch.Tensor]) -> Bits:
    """Of all the floats, in one row and with one NaN."""
    floats = [host_array(x.double()).ravel() for x in tensors if x.is_floating_point()]
    return canonical_bits(np.concatenate([np.zeros(0), *floats]))


_FUNCTIONS = ("exp", "log", "sin", "cos", "tanh", "erf", "pow", "sqrt")


class Profile:
    """What one of our kernels computes with, found by observing its primitives."""

    def __init__(self) -> None:
        self.scalar_ops: set[str] = set()
        self.terms = self.longest_sum = 0
        self.has_products = self.scatters = False

    def __call__(self, call: Call) -> None:
        a, b, *_ = (*call.arguments, None)
        if call.primitive in ("map", "scan"):
            with suppress(Exception):  # a formula with wider steps runs only on a backend
                results_of(
                    a, *[_OpRecorder(self.scalar_ops)] * (len(b) + (call.primitive == "scan"))
                )
        elif call.primitive in ("sum", "matmul"):
            self.terms += call.result.size * a.shape[-1]
            self.longest_sum = max(self.longest_sum, a.shape[-1])
            self.has_products |= b is not None
        self.scatters |= call.primitive == "scatter_add"

    @property
    def functions(self) -> list[str]:
        return [name for name in _FUNCTIONS if name in self.scalar_ops]

    @property
    def can_fuse(self) -> bool:
        return "mul" in self.scalar_ops and bool({"add", "sub"} & self.scalar_ops)


class _OpRecorder(Scalar):
    def __init__(self, ops: set[str]) -> None:
        self._ops = ops

    def apply(self, op: str, *operands: Operand) -> Scalar:
        self._ops.add(op)
        return self


_WIDTHS = (4, 8, 16, 32, 64)
_BLOCKS = (128, 192, 256, 384, 512)
_MAX_FUSED_STEPS = 2048  # each is a call from Python
# Other ways to write an operation that is one formula, with our kernel's operands.
_FORMULAS: dict[str, dict[str, Formula]] = {
    "addcmul": {"x + (value * a) * b": lambda x, a, b, value: x + (value * a) * b},
    "addcdiv": {"x + (value * a) / b": lambda x, a, b, value: x + (value * a) / b},
    "tanh_backward": {"g * (1 - y * y)": lambda g, y: g * (1 - y * y)},
    "sigmoid_backward": {"(g * (1 - y)) * y": lambda g, y: (g * (1 - y)) * y},
}


def _variants(name: str, profile: Profile, is_wide: bool) -> Iterator[tuple[str, Backend]]:
    """With its cause, each arithmetic that can change this kernel's result, the simplest first."""
    with use_backend("numpy"):  # which has nothing to compile
        plain = current_backend().binary64 if is_wide else current_backend()
    rewriting = partial(_Rewriting, plain.kernels, plain.order)
    if profile.can_fuse:
        yield "a fused multiply-add", rewriting("fuse left")
        yield "a fused multiply-add", rewriting("fuse right")
    for text, formula in _FORMULAS.get(name.removeprefix("_foreach_").rstrip("_"), {}).items():
        yield f"the formula {text}", rewriting("", formula)
        yield f"the formula {text}, with a fused multiply-add", rewriting("fuse right", formula)
    if "div" in profile.scalar_ops:
        yield "a product with the reciprocal for a division", rewriting("reciprocal")
    for cause, order in _orders(profile.longest_sum, profile.has_products):
        yield cause, Backend(plain.kernels, order, plain.numerics)


def _orders(n: int, has_products: bool) -> Iterator[tuple[str, Order]]:
    if has_products and 1 < n <= _MAX_FUSED_STEPS:
        yield "one chain of fused multiply-adds", find_order("lanes:1:fma")
        for length in (length for length in _BLOCKS if length < n):
            order = TermOrder(f"blocks:{length}", None, partial(_fused_blocks, length))
            yield f"chains of fused multiply-adds, in blocks of {length}", order
    names = ["sequential", "pairwise", "exact"] if n > 2 else []
    for width in (width for width in _WIDTHS if width <= n):
        names += [f"lanes:{width}", f"warp:{width}", f"strided:{width}"]
        if has_products and n // width <= _MAX_FUSED_STEPS:
            names.append(f"lanes:{width}:fma")
    for name in names:
        yield f"sums in the order {name}", find_order(name)


def _fused_blocks(length: int, kernels: Kernels, factors: Sequence[Array]) -> Array:
    """As a BLAS does: a chain of fused multiply-adds for each block, then the blocks one by one."""
    total = None
    for start in range(0, len(factors[0]), length):
        block = lanes(1, True, kernels, [x[start : start + length] for x in factors])
        total = block if total is None else plus(kernels, total, block)
    return total


class _Rewriting(Backend):
    def __init__(
        self, kernels: Kernels, order: Order, rewrite: str, substitute: Formula | None = None
    ) -> None:
        super().__init__(kernels, order, current_numerics())
        self._rewrite, self._substitute = rewrite, substitute

    def map(self, formula: Formula, *operands: Any, **options: Any) -> Array:
        def rewritten(*scalars: Scalar) -> tuple[Scalar, ...]:
            results: Any = results_of(
                self._substitute or formula, *(_Rewritten(x, self._rewrite) for x in scalars)
            )
            return tuple(result.value for result in results)

        return super().map(rewritten, *operands, **options)


class _Rewritten(Scalar):
    """A value of a formula that remembers its factors, if it is a product."""

    def __init__(self, value: Any, rewrite: str, factors: Sequence[Any] = ()) -> None:
        self.value, self.rewrite, self.factors = value, rewrite, factors
        self.format = value.format

    def apply(self, op: str, *operands: Operand) -> Scalar:
        plain = [self._plain(x) for x in operands]
        return _Rewritten(self._result(op, operands, plain), self.rewrite, plain * (op == "mul"))

    def _plain(self, x: Any) -> Any:
        return x.value if isinstance(x, _Rewritten) else x

    def _result(self, op: str, operands: Sequence[Operand], plain: list[Any]) -> Any:
        if self.rewrite == "reciprocal" and op == "div" and isinstance(plain[1], Scalar):
            return plain[0] * (1 / plain[1])
        if self.rewrite.startswith("fuse") and op in ("add", "sub"):
            signs = (1, -1 if op == "sub" else 1)
            for side in (0, 1) if self.rewrite == "fuse left" else (1, 0):
                if factors := getattr(operands[side], "factors", ()):
                    a, b = factors if isinstance(factors[0], Scalar) else factors[::-1]
                    c = plain[1 - side]
                    c = c if isinstance(c, Scalar) else a.apply("select", a < a, a, c)
                    return fma(a * signs[side], b, c * signs[1 - side])
        return self.value.apply(op, *plain)


_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)
_CORNER = 8  # rows and columns of a product
_ELEMENTS = 1 << 12  # of an element-wise call
_WHOLE = 1 << 19  # elements of any other call
_LIST_PREFIXES = ("_foreach_", "_fused_adam", "_fused_sgd")


class Sample(NamedTuple):
    args: Args
    kwargs: Kwargs
    crop: Callable[[torch.Tensor], torch.Tensor]  # from an output of the whole call to the sample's

    @property
    def is_cropped(self) -> bool:
        return self.crop is not _whole


def sample_of(operator: Operator, args: Args, kwargs: Kwargs) -> Sample | None:
    """Made of copies, since the call may write to its arguments. None if it cannot be small."""
    tensors = list(tensors_in((*args, *kwargs.values())))
    name = name_of(operator)
    crop: Callable[[torch.Tensor], torch.Tensor] = _whole
    if operator in _PRODUCTS:
        *bias, a, b = args
        bias = [_corner(x.expand(*a.shape[:-1], b.shape[-1])) for x in bias]
        a, b = (x[:1] if x.ndim == 3 else x for x in (a, b))
        args, crop = [*bias, a[..., :_CORNER, :], b[..., :_CORNER]], _corner
    elif torch.Tag.pointwise in operator.tags and "out" not in kwargs and tensors:
        shape = torch.broadcast_tensors(*tensors)[0].shape
        args, kwargs = _mapped(lambda x: _head(x.expand(shape)) if x.ndim else x, args, kwargs)
        crop = _head
    elif name.startswith(_LIST_PREFIXES) and "norm" not in name:
        each = max(_ELEMENTS // len(args[0]), 16)
        crop = partial(_head, count=each)
        args = [[crop(x) for x in xs] if _is_tensor_list(xs) else xs for xs in args]
    if sum(x.numel() for x in tensors_in((*args, *kwargs.values()))) > _WHOLE:
        return None
    return Sample(*_mapped(torch.clone, args, kwargs), crop)


def _mapped(function: Callable[[Any], Any], args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    args, kwargs = map_tensors(function, (list(args), dict(kwargs)))
    return args, kwargs


def _is_tensor_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(x, torch.Tensor) for x in value)


def _whole(x: torch.Tensor) -> torch.Tensor:
    return x


def _corner(x: torch.Tensor) -> torch.Tensor:
    return (x[:1] if x.ndim == 3 else x)[..., :_CORNER, :_CORNER]


def _head(x: torch.Tensor, count: int = _ELEMENTS) -> torch.Tensor:
    return x.reshape(-1)[:count] if x.ndim else x


def aliased(values: Any) -> Any:
    """The same memory under new storages: PyTorch never again resizes one that numpy has seen."""
    return map_tensors(_alias, values)


def host_array(tensor: torch.Tensor) -> NDArray[Any]:
    return host_view(_alias(tensor))


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    if tensor._is_zerotensor() or tensor.numel() == 0:  # which have no memory
        return torch.zeros(tensor.shape, dtype=tensor.dtype)
    return from_dlpack(to_dlpack(tensor.resolve_conj().resolve_neg()))
