"""Complex arithmetic, as real operations on the two parts.

PyTorch's own fuses a product's steps on some processors. A real operand has no imaginary part, so
it is never multiplied by a zero.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from exactgrad.errors import NotCoveredError
from exactgrad.torch.kernels.table import COMPLEX_KERNELS, Kernel, Operator, aten, rewrites

Parts: TypeAlias = tuple[Any, Any]  # the second is None for a real number


def _on_complex(*operators: Operator) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Like `rewrites`, for the calls of an operator that have a complex operand."""

    def declare(function: Callable[..., Any]) -> Callable[..., Any]:
        COMPLEX_KERNELS.update(dict.fromkeys(operators, Kernel(function, "tensors")))
        return function

    return declare


def parts(z: Any) -> Parts:
    if not z.is_complex():
        return z, None
    re, im = torch.view_as_real(z.resolve_conj().resolve_neg()).unbind(-1)
    return re, im


@rewrites(aten.complex.default, widened=False)
def joined(re: Any, im: Any) -> Any:
    if re.dtype != im.dtype:
        raise RuntimeError(f"the two parts must have one dtype, not {re.dtype} and {im.dtype}")
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(re, im), -1).contiguous())


def _promoted(a: Any, b: Any) -> tuple[Parts, Parts]:
    dtype = torch.result_type(a, b)

    def cast(x: Any) -> Parts:
        is_complex = x.is_complex() if torch.is_tensor(x) else isinstance(x, complex)
        own = dtype if is_complex else dtype.to_real()
        return parts(x.to(own) if torch.is_tensor(x) else torch.scalar_tensor(x, dtype=own))

    return cast(a), cast(b)


def _product(z: Parts, w: Parts, times: Callable[[Any, Any], Any]) -> Any:
    (a, b), (c, d) = z, w
    if b is None:
        return joined(times(a, c), times(a, d))
    if d is None:
        return joined(times(a, c), times(b, c))
    return joined(times(a, c) - times(b, d), times(a, d) + times(b, c))


@_on_complex(aten.mul.Tensor, aten.mul.Scalar)
def mul(z: Any, w: Any) -> Any:
    return _product(*_promoted(z, w), torch.mul)


@_on_complex(aten.add.Tensor, aten.add.Scalar)
def add(z: Any, w: Any, alpha: Any = 1) -> Any:
    (a, b), (c, d) = _promoted(z, w if alpha == 1 else w * alpha)
    return joined(a + c, d if b is None else b if d is None else b + d)


@_on_complex(aten.sub.Tensor, aten.sub.Scalar)
def sub(z: Any, w: Any, alpha: Any = 1) -> Any:
    (a, b), (c, d) = _promoted(z, w if alpha == 1 else w * alpha)
    return joined(a - c, -d if b is None else b if d is None else b - d)


@_on_complex(aten.rsub.Tensor, aten.rsub.Scalar)
def rsub(z: Any, w: Any, alpha: Any = 1) -> Any:
    return sub(w, z, alpha)


@_on_complex(aten.div.Tensor, aten.div.Scalar)
def div(z: Any, w: Any) -> Any:
    """Smith's method, which squares neither part of the divisor."""
    (a, b), (c, d) = _promoted(z, w)
    if d is None:
        return joined(a / c, b / c)
    b, is_wide = torch.zeros_like(a) if b is None else b, c.abs() >= d.abs()
    large, small = torch.where(is_wide, c, d), torch.where(is_wide, d, c)
    ratio = torch.where(small == 0, small, small / large)
    re = torch.where(is_wide, a + b * ratio, a * ratio + b)
    im = torch.where(is_wide, b - a * ratio, b * ratio - a)
    divisor = large + small * ratio
    return joined(re / divisor, im / divisor)


@_on_complex(aten.reciprocal.default)
def reciprocal(z: Any) -> Any:
    return div(1, z)


def _part_by_part(operator: Operator) -> None:
    @_on_complex(operator)
    def kernel(z: Any, *args: Any, dtype: Any = None, **kwargs: Any) -> Any:
        if dtype not in (None, z.dtype):
            raise NotCoveredError(f"it converts {z.dtype} to {dtype}")
        return joined(*(operator(part, *args, **kwargs) for part in parts(z)))


def _bilinear(operator: Operator) -> None:
    @_on_complex(operator)
    def kernel(z: Any, w: Any) -> Any:
        if z.dtype != w.dtype:
            raise RuntimeError(f"the factors must have one dtype, not {z.dtype} and {w.dtype}")
        return _product(parts(z), parts(w), operator)


for _operator in (
    aten.neg.default,
    aten.sum.default,
    aten.sum.dim_IntList,
    aten.mean.default,
    aten.mean.dim,
    aten.cumsum.default,
    aten.unfold_backward.default,
):
    _part_by_part(_operator)
for _operator in (aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default):
    _bilinear(_operator)


@rewrites(aten._conj_physical.default, widened=False)
def conjugate(z: Any) -> Any:
    re, im = parts(z)
    return z.clone() if im is None else joined(re, -im)


@rewrites(aten.polar.default, widened=False)
def polar(size: Any, angle: Any) -> Any:
    return joined(size * angle.cos(), size * angle.sin())


@_on_complex(aten.exp.default)
def exp(z: Any) -> Any:
    re, im = parts(z)
    size = re.exp()
    return joined(size * im.cos(), torch.where(im == 0, im, size * im.sin()))


@_on_complex(aten.abs.default)
def modulus(z: Any) -> Any:
    return torch.hypot(*parts(z))


@_on_complex(aten.sgn.default)
def direction(z: Any) -> Any:
    size = modulus(z)
    return joined(*(torch.where(size == 0, 0, part / size) for part in parts(z)))


@rewrites(aten.angle.default, widened=False)
def angle(z: Any) -> Any:
    re, im = parts(z)
    if im is None:
        re = re if re.is_floating_point() else re.to(torch.get_default_dtype())
        return torch.where(re.isnan(), re, torch.where(re < 0, re.new_full((), torch.pi), 0))
    return torch.atan2(im, re)


@_on_complex(aten.pow.Tensor_Scalar)
def power(z: Any, exponent: Any) -> Any:
    """Whole exponents, by squaring from the highest bit down."""
    if isinstance(exponent, complex) or exponent % 1 != 0:
        raise NotCoveredError("only whole powers of complex numbers are covered")
    y = z.clone() if exponent else torch.ones_like(z)
    for bit in f"{abs(int(exponent)):b}"[1:]:
        y = mul(mul(y, y), z) if bit == "1" else mul(y, y)
    return reciprocal(y) if exponent < 0 else y
