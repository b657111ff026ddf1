"""Values against textbook definitions, and gradients against their high-precision differences."""

import zlib

import mpmath
import numpy as np
import pytest

import exactgrad as eg
from exactgrad import formula, ops
from exactgrad.ops.define import OPERATIONS
from support import floats, textbook
from support.calls import SHORT_CALLS, Call, each
from support.watching import operations_differentiated

# Relative to the largest element. One binary32 operation is off by up to 6e-8.
TOLERANCE = 3e-6
NEEDS_POSITIVE = ("sqrt", "log", "log1p", "pow")


@pytest.fixture(autouse=True)
def _high_precision():
    with mpmath.workprec(160), eg.use_backend("numpy"):  # the other backends have the same bits
        yield


def error(actual, wanted):
    wanted = np.asarray(wanted).astype(float)
    assert actual.shape == wanted.shape
    return np.abs(actual.numpy() - wanted).max() / np.abs(wanted).max()


def differences(function, operands, which):
    """The slope of `function` along each element of one operand."""
    step, x, centre = mpmath.mpf(2) ** -60, operands[which], function(*operands)
    slopes = np.empty(x.shape, object)
    for i in np.ndindex(x.shape):
        moved = x.copy()
        moved[i] += step
        slopes[i] = (function(*operands[:which], moved, *operands[which + 1 :]) - centre) / step
    return slopes


def differentiate(call, library=ops):
    rng = np.random.default_rng(zlib.crc32(call.name.encode()))
    values = [floats.in_binades(rng, shape, -2, 1) for shape in call.shapes]
    if call.name.split()[0] in NEEDS_POSITIVE:
        values[0] = np.abs(values[0])
    leaves = [eg.tensor(x, requires_grad=True) for x in values]
    y = call.function(library, *leaves)
    g = floats.in_binades(rng, y.shape, -1, 1)
    y.backward(g)
    return leaves, y, g


def errors(call, library=ops):
    """Of the value, then of each gradient."""
    leaves, y, g = differentiate(call, library)
    operands, weights = [textbook.exact(x.numpy()) for x in leaves], textbook.exact(g)

    def weighted(*operands):
        return np.sum(call.function(textbook, *operands) * weights)

    slopes = [error(x.grad, differences(weighted, operands, i)) for i, x in enumerate(leaves)]
    return [error(y, call.function(textbook, *operands)), *slopes]


@pytest.mark.parametrize(**each(SHORT_CALLS))
def test_values_and_gradients_are_the_true_ones(call):
    assert all(each_error < TOLERANCE for each_error in errors(call))


def test_every_operation_is_checked():
    seen = operations_differentiated(lambda: [differentiate(call) for call in SHORT_CALLS])
    assert seen == set(OPERATIONS)


@pytest.mark.parametrize(
    ("slope", "is_right"),
    [
        (lambda g, x: g * formula.cos(x), True),
        (lambda g, x: -(g * formula.cos(x)), False),
        (lambda g, x: formula.cos(x), False),
        (lambda g, x: g * formula.cos(x) * 1.0001, False),
    ],
)
def test_a_planted_wrong_rule_is_caught(slope, is_right):
    class Planted:
        @eg.operation
        def sin(be, x):
            return be.map(formula.sin, x), lambda g, dx: dx.add(slope, g, x)

    value_error, gradient_error = errors(Call("sin", lambda m, x: m.sin(x), ((3, 4),)), Planted)
    assert value_error < TOLERANCE
    assert (gradient_error < TOLERANCE) == is_right


@pytest.mark.parametrize("shape", [(1, 1), (1, 7), (2, 3), (16, 8), (17, 6), (12, 33), (2, 5, 4)])
def test_fnet_is_the_discrete_fourier_transform(shape):
    x = floats.moderate(np.random.default_rng(0), shape)
    assert error(eg.fnet(x), textbook.fnet(textbook.exact(x))) < 1e-6


def test_a_large_fnet_stays_accurate():
    x = floats.moderate(np.random.default_rng(0), (257, 128))
    assert error(eg.fnet(x), np.fft.fft2(x.astype(float)).real) < 1e-6
