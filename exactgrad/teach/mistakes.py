"""What kind of mistake a wrong gradient is, where the numbers show it."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import prod
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from exactgrad.backends.arrays import Shape
from exactgrad.teach.differences import Doubles

Kind: TypeAlias = Literal[
    "sign", "factor", "transpose", "broadcast", "shape", "forgotten g", "nonlinear", "diagonal"
]

_CLOSE = 2.0**-19


@dataclass(frozen=True)
class Mistake:
    input: str
    kind: Kind
    text: str

    def __str__(self) -> str:
        return f"the gradient of {self.input} {self.text}"


class Evidence(NamedTuple):
    """About one input. `seeds` and the three arrays after it have a row for each seed."""

    name: str
    shape: Shape
    seeds: Doubles
    claimed: Doubles  # in the shape that the rule gave
    true: Doubles
    error: Doubles  # of their difference
    jacobian: Doubles | None  # [element, output]


def mistake_in(evidence: Evidence, shapes: Sequence[Shape]) -> Mistake | None:
    """`shapes` are those of all inputs and the output, whose sizes may explain a factor."""
    with np.errstate(all="ignore"):
        if evidence.claimed.shape[1:] != evidence.shape:
            found: tuple[Kind, str] | None = _of_shape(evidence)
        else:
            found = _of_seed(evidence) or _of_factor(evidence, shapes) or _of_terms(evidence)
    return found and Mistake(evidence.name, *found)


def _equal(a: Doubles, b: Doubles, error: Doubles | float = 0) -> bool:
    return a.shape == b.shape and bool(np.all(abs(a - b) <= error + _CLOSE * abs(b)))


def _is_transposed(e: Evidence) -> bool:
    return e.claimed.ndim > 2 and _equal(e.claimed.swapaxes(-1, -2), e.true, e.error)


def _of_shape(e: Evidence) -> tuple[Kind, str]:
    given = e.claimed.shape[1:]
    start = f"has shape {given}, not {e.shape}"
    if _is_transposed(e):
        return "transpose", f"{start}: it is transposed"
    if e.jacobian is not None and prod(given) == e.jacobian.size:
        matrix = e.claimed[0].reshape(e.jacobian.shape[::-1])
        if len(e.seeds) == 1 and _equal(matrix, e.jacobian.T, e.error[0].max()):
            return "shape", f"{start}: it is the Jacobian; take g last, and return Jᵀ g"
    padded = (1,) * (len(given) - len(e.shape)) + e.shape
    if len(padded) == len(given):
        axes = [axis for axis, size in enumerate(given) if size != padded[axis] == 1]
        summed = e.claimed.sum(tuple(axis + 1 for axis in axes), keepdims=True)
        if summed.shape[1:] == padded and _equal(summed.reshape(e.true.shape), e.true, e.error):
            where = f"axis {axes[0]}" if len(axes) == 1 else f"axes {tuple(axes)}"
            return "broadcast", f"{start}: sum it over {where}, along which {e.name} is broadcast"
    return "shape", start


def _of_seed(e: Evidence) -> tuple[Kind, str] | None:
    if len(e.seeds) < 2 or not e.claimed.any() or not np.isfinite(e.claimed).all():
        return None
    if np.all(e.claimed == e.claimed[0]):
        return "forgotten g", "is the same for every g: does the rule multiply by g?"
    for seed, claimed, error in zip(e.seeds[2:], e.claimed[2:], e.error[2:], strict=True):
        scale = seed[0] / e.seeds[1, 0]
        if not _equal(claimed, scale * e.claimed[1], error):
            return (
                "nonlinear",
                "is not linear in g: does the rule clip g, drop its sign or add to it?",
            )
    return None


def _of_factor(e: Evidence, shapes: Sequence[Shape]) -> tuple[Kind, str] | None:
    largest = np.argmax(abs(e.true[0]))
    factor = float(e.claimed[0].flat[largest] / e.true[0].flat[largest])
    doubt = float(e.error[0].flat[largest] / abs(e.true[0].flat[largest]))
    if not doubt < 0.01 or not 0 < abs(factor) < np.inf:
        return None
    if _equal(-e.claimed, e.true, e.error):
        return "sign", "has the wrong sign"
    # One number is always some multiple of another.
    is_constant = _equal(e.claimed / factor, e.true, 2 * e.error + doubt * abs(e.true))
    if not is_constant or np.sum(abs(e.true[0]) > e.error[0]) < 2 or abs(factor - 1) < _CLOSE:
        return None
    ratio = Fraction(factor).limit_denominator(4096 if abs(factor) < 0.1 else 12)
    if abs(ratio / factor - 1) > doubt + _CLOSE:
        return "factor", f"is {factor:.6g} times the derivative throughout"
    text = f"is {ratio} times the derivative throughout"
    sizes = {size for shape in shapes for size in (*shape, prod(shape))} - {1}
    if ratio in sizes:
        text += f": is a division by {ratio}, such as a mean's by the batch size, missing?"
    elif 1 / ratio in sizes:
        text += f": is there a division by {1 / ratio} too many, such as a mean for a sum?"
    return "factor", text


def _of_terms(e: Evidence) -> tuple[Kind, str] | None:
    """The derivative is a sum with a term for each output. Has the rule picked other terms?"""
    if _is_transposed(e):
        return "transpose", "is transposed"
    if e.jacobian is None or not e.claimed.any():
        return None
    claimed, error = (a.reshape(len(e.seeds), -1) for a in (e.claimed, e.error))
    if e.jacobian.shape[0] == e.jacobian.shape[1]:
        if _equal(claimed, e.seeds * e.jacobian.diagonal(), error):
            return (
                "diagonal",
                "has only the Jacobian's diagonal: an element moves other outputs too",
            )
        if _equal(claimed, np.array([(g * e.jacobian.T).sum(1) for g in e.seeds]), error):
            return "transpose", "is J g, not Jᵀ g: a matrix in the rule lacks a transpose"
    if len(e.seeds) > 1:
        term = np.argmin(abs(e.seeds[1] * e.jacobian - claimed[1][:, None]), axis=1)
        picked = e.seeds[:, term] * e.jacobian[np.arange(len(term)), term]
        if _equal(claimed, picked, error):
            return (
                "broadcast",
                f"has one term of a sum: add up all the places where {e.name} is used",
            )
    return None
