"""Picking elements and rows. Gradients of repeated picks are added one at a time, in order."""

from math import prod
from typing import Any

import numpy as np

from exactgrad.backends.arrays import Array, Indices, Shape, checked_ids
from exactgrad.backends.backend import Backend
from exactgrad.errors import ArgumentTypeError, OutOfRangeError, ShapeError
from exactgrad.ops.define import Result, operation
from exactgrad.tape import Gradient
from exactgrad.tensors import Tensor


def positions_of(shape: Shape) -> Indices:
    """Each element's row-major position."""
    return np.arange(prod(shape), dtype=np.int64).reshape(shape)


def add_at_positions(dx: Gradient, positions: Indices, g: Array) -> None:
    flat = dx.backend.scatter_add(dx.array.reshape(-1), positions.reshape(-1), g.reshape(-1))
    dx.total = flat.reshape(dx.shape)


@operation(operands=1)
def embedding(be: Backend, w: Array, ids: Any) -> Result:
    """The rows w[ids], for ids in 0 … rows − 1."""
    if w.ndim == 0:
        raise ShapeError("embedding needs a table of rows, not shape ()")
    rows = checked_ids(ids, len(w))

    def backward(g: Array, dw: Gradient) -> None:
        dw.total = be.scatter_add(dw.array, rows, g)

    return be.take(w, rows), backward


@operation(operands=1)
def index(be: Backend, x: Array, key: Any) -> Result:
    """x[key], by numpy's rules: integers, slices, None, `...`, lists or arrays of ids, masks."""
    parts = key if isinstance(key, tuple) else (key,)
    for part in parts:
        if isinstance(part, Tensor | float | str):
            kind = type(part).__name__
            raise ArgumentTypeError(f"index with integers, slices, lists or arrays, not a {kind}")
    if not any(part is ... for part in parts):
        parts = (*parts, ...)  # one element is then an array of shape (), not a numpy scalar
    if all(_is_basic(part) for part in parts):
        return _slice(be, x, parts)
    positions = _pick(positions_of(x.shape), parts)

    def backward(g: Array, dx: Gradient) -> None:
        add_at_positions(dx, positions, g)

    return be.take(x.reshape(-1), positions), backward


def _is_basic(part: Any) -> bool:
    is_integer = isinstance(part, int | np.integer) and not isinstance(part, bool)
    return is_integer or part is None or part is ... or isinstance(part, slice)


def _pick(x: Array, parts: tuple[Any, ...]) -> Array:
    try:
        return x[parts]
    except (IndexError, OverflowError) as error:
        raise OutOfRangeError(f"cannot index shape {x.shape}: {error}") from None
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"cannot index shape {x.shape}: {error}") from None


def _slice(be: Backend, x: Array, parts: tuple[Any, ...]) -> Result:
    def backward(g: Array, dx: Gradient) -> None:
        dx.total = be.put(dx.array, parts, be.map(lambda dx, g: dx + g, dx.array[parts], g))

    return _pick(x, parts), backward
