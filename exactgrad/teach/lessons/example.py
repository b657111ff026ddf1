"""A worked example: the real operation, forward and backward, beside the formulas' values."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from exactgrad import softfloat as sf
from exactgrad.errors import ShapeError
from exactgrad.softfloat.rounding import round_to_format
from exactgrad.teach.lessons.evaluation import (
    DIGITS,
    NotEvaluatedError,
    applied,
    exactly,
    given_values,
    mp,
    tables_of,
)
from exactgrad.teach.lessons.lesson import Lesson
from exactgrad.tensors import Tensor

MAX_ELEMENTS = 4096
# The formulas cost up to the square of this, at high precision.
MAX_EVALUATED = 128
_FAR_OUT_OF_RANGE = 1000
_MANY_ULP = 16


class Example(NamedTuple):
    inputs: dict[str, Tensor]  # the operands, then g
    results: dict[str, Tensor]  # y, then each operand's gradient
    tables: Mapping[str, Any]
    # The formulas' results, rounded once; or none, for the reason in the verdict.
    expected: dict[str, Any]
    verdict: str


def forward(lesson: Lesson) -> tuple[dict[str, Tensor], Tensor]:
    operands = {name: Tensor(value, True) for name, value in lesson.operands.items()}
    _check_sizes(operands)
    y = lesson.operation(**operands, **lesson.settings)
    y = y if isinstance(y, Tensor) else y.values
    _check_sizes({"y": y})
    return operands, y


def output_gradient(lesson: Lesson, y: Tensor) -> Tensor:
    """One number stands for all elements."""
    g = Tensor(np.arange(1, y.numel() + 1).reshape(y.shape) if lesson.g is None else lesson.g)
    if g.shape != y.shape and g.numel() != 1:
        raise ShapeError(f"g must have the output's shape {y.shape}, not {g.shape}")
    return g if g.shape == y.shape else g.reshape(()).expand(y.shape)


def worked_example(lesson: Lesson) -> Example:
    operands, y = forward(lesson)
    g = output_gradient(lesson, y)
    y.backward(g)
    inputs = {**operands, "g": g}
    results = {"y": y, **{f"d{name}": x.grad for name, x in operands.items()}}
    try:
        expected = _expected(lesson, inputs, results)
    except NotEvaluatedError as why:
        return Example(inputs, results, {}, {}, f"The formulas are not evaluated here: {why}.")
    verdict = _verdict({name: ulps(results[name], bits) for name, bits in expected.items()})
    return Example(inputs, results, tables_of(lesson), expected, verdict)


def _verdict(distances: dict[str, int]) -> str:
    formulas = f"formulas above, evaluated with {DIGITS} digits and rounded once"
    if not any(distances.values()):
        return f"The {formulas}, give these same values."
    errors = ", ".join(f"{distance:,} for {name}" for name, distance in distances.items())
    verdict = (
        f"The operation rounds on the way. Against the {formulas}, "
        f"its largest error in ULP is {errors}."
    )
    if max(distances.values()) > _MANY_ULP:
        verdict += " So many usually mean that nearly equal numbers were subtracted."
    return verdict


def ulps(result: Tensor, expected: Any) -> int:
    pairs = zip(result.bits().flat, expected.flat, strict=True)
    return max(int(sf.ulp_distance(int(a), int(b))) for a, b in pairs)


def _check_sizes(tensors: Mapping[str, Tensor]) -> None:
    for name, x in tensors.items():
        if not 0 < x.numel() <= MAX_ELEMENTS:
            raise ShapeError(
                f"{name} has {x.numel():,} elements: a worked example takes 1 to {MAX_ELEMENTS:,}"
            )


def _expected(lesson: Lesson, inputs: dict[str, Tensor], results: dict[str, Tensor]) -> Any:
    tensors = [*inputs.values(), *results.values()]
    if any(x.numel() > MAX_EVALUATED for x in tensors):
        raise NotEvaluatedError(f"an array has more than {MAX_EVALUATED} elements")
    if not all(np.isfinite(x.numpy()).all() for x in tensors):
        raise NotEvaluatedError("they speak of real numbers, and an infinity or a NaN is none")
    try:
        values = applied(lesson, {**given_values(lesson), "g": exactly(inputs["g"])}, results)
    except ZeroDivisionError:
        raise NotEvaluatedError("they divide by zero") from None
    return {
        name: np.array([_rounded(x) for x in array.flat], np.uint32).reshape(array.shape)
        for name, array in values.items()
    }


def _rounded(x: Any) -> int:
    if not isinstance(x, mp.mpf) or not mp.isfinite(x):
        raise NotEvaluatedError("they have no real value at these numbers")
    exponent = min(max(int(x.exp), -_FAR_OUT_OF_RANGE), _FAR_OUT_OF_RANGE)
    return round_to_format(x < 0, abs(int(x.man)), exponent, None)
