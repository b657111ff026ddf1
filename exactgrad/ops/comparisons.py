"""Whole tensors compared, by IEEE's rules: −0 equals +0, and NaN equals nothing."""

from exactgrad.backends.formula import Number
from exactgrad.shapes import plain_number
from exactgrad.tensors import Mask, TensorLike, as_tensor


def isnan(input: TensorLike) -> Mask:
    x = as_tensor(input)
    mask: Mask = x != x
    return mask


def equal(input: TensorLike, other: TensorLike) -> bool:
    """To tell the zeros apart and match NaN, compare `bits()`."""
    a, b = as_tensor(input), as_tensor(other)
    return a.shape == b.shape and bool((a == b).all())


def allclose(
    input: TensorLike,
    other: TensorLike,
    rtol: Number = 1e-5,
    atol: Number = 1e-8,
    equal_nan: bool = False,
) -> bool:
    """|a − b| ≤ atol + rtol · |b| throughout. An infinity is close only to itself."""
    a, b = as_tensor(input).detach(), as_tensor(other).detach()
    gap, allowed = abs(a - b), abs(b) * plain_number(rtol, "rtol") + plain_number(atol, "atol")
    is_close = (a == b) | ((gap <= allowed) & (gap < "inf"))
    return bool((is_close | (isnan(a) & isnan(b) & equal_nan)).all())
