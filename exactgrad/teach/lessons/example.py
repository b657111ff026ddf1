"""A worked example: the real operation, forward and backward, beside the formulas' values."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from exactgrad import softfloat as sf
from exactgrad.backends.precise.reals import ulp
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
from exactgrad.teach.verdicts import in_ulp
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
    errors: dict[str, float]  # each result's largest, in ULP of the formula's true value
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
        values = _true_values(lesson, inputs, results)
        expected = {name: np.vectorize(_rounded, [np.uint32])(x) for name, x in values.items()}
    except NotEvaluatedError as why:
        verdict = f"The formulas are not evaluated here: {why}."
        return Example(inputs, results, {}, {}, {}, verdict)
    errors = {name: _largest_error(results[name], x) for name, x in values.items()}
    is_same = not any(steps_apart(results[name], bits) for name, bits in expected.items())
    return Example(inputs, results, tables_of(lesson), expected, errors, _verdict(errors, is_same))


def _verdict(errors: dict[str, float], is_same: bool) -> str:
    formulas = f"formulas above, evaluated with {DIGITS} digits"
    if is_same:
        return f"The {formulas} and rounded once, give these same values."
    listed = ", ".join(f"{in_ulp(error)} for {name}" for name, error in errors.items())
    verdict = (
        f"The operation rounds on the way. Against the {formulas}, its largest error is {listed}."
    )
    if max(errors.values()) > _MANY_ULP:
        verdict += " So many usually mean that nearly equal numbers were subtracted."
    return verdict


def _largest_error(result: Tensor, values: Any) -> float:
    pairs = zip(exactly(result).flat, values.flat, strict=True)
    return max(float(min(abs(x - true) / ulp(true), sys.float_info.max)) for x, true in pairs)


def steps_apart(result: Tensor, expected: Any) -> int:
    pairs = zip(result.bits().flat, expected.flat, strict=True)
    return max(int(sf.ulp_distance(int(a), int(b))) for a, b in pairs)


def _check_sizes(tensors: Mapping[str, Tensor]) -> None:
    for name, x in tensors.items():
        if not 0 < x.numel() <= MAX_ELEMENTS:
            raise ShapeError(
                f"{name} has {x.numel():,} elements: a worked example takes 1 to {MAX_ELEMENTS:,}"
            )


def _true_values(lesson: Lesson, inputs: dict[str, Tensor], results: dict[str, Tensor]) -> Any:
    tensors = [*inputs.values(), *results.values()]
    if any(x.numel() > MAX_EVALUATED for x in tensors):
        raise NotEvaluatedError(f"an array has more than {MAX_EVALUATED} elements")
    if not all(np.isfinite(x.numpy()).all() for x in tensors):
        raise NotEvaluatedError("they speak of real numbers, and an infinity or a NaN is none")
    try:
        return applied(lesson, {**given_values(lesson), "g": exactly(inputs["g"])}, results)
    except ZeroDivisionError:
        raise NotEvaluatedError("they divide by zero") from None


def _rounded(x: Any) -> int:
    if not isinstance(x, mp.mpf) or not mp.isfinite(x):
        raise NotEvaluatedError("they have no real value at these numbers")
    exponent = min(max(int(x.exp), -_FAR_OUT_OF_RANGE), _FAR_OUT_OF_RANGE)
    return round_to_format(x < 0, abs(int(x.man)), exponent, None)
