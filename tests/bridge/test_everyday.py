"""Everyday expressions and their derivatives, against PyTorch in float64 and against the bridge."""

import re
from functools import partial

import numpy as np
import pytest
import torch

import exactgrad as eg
import exactgrad.torch
from exactgrad import ops
from support import floats, torch_textbook
from support.calls import SHORT_CALLS, each
from support.expressions import BRIDGED, EXPRESSIONS, IDS, evaluate, operands
from support.floats import assert_same_bits

OPERANDS = operands()


@pytest.fixture(autouse=True)
def _on_numpy():  # the golden holds the other backends to the same bits
    with eg.use_backend("numpy"):
        yield


@pytest.fixture
def _float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def as_array(x):
    return np.asarray(x.detach() if isinstance(x, torch.Tensor) else x)


def assert_close(ours, theirs, tolerance=3e-6, floor=0.0):
    if isinstance(theirs, tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_close(*pair, tolerance, floor)
        return
    ours, theirs = (as_array(x).astype(float) for x in (ours, theirs))
    assert ours.shape == theirs.shape
    assert np.abs(ours - theirs).max(initial=0) <= tolerance * np.abs(theirs).max(initial=floor)


def function_of(expression, library):
    """Of the operands that the expression names; and those operands."""
    names = [name for name in OPERANDS if re.search(rf"(?<![.\w]){name}\b(?![=(])", expression)]
    ids = torch.tensor(IDS) if library is torch else np.array(IDS)

    def function(*tensors):
        return evaluate(expression, library, dict(zip(names, tensors, strict=True)), ids)

    return function, tuple(library.tensor(OPERANDS[name].tolist()) for name in names)


def derivatives(library, function, inputs):
    """Of every kind. The loss is not linear in the result, so the result's tangent counts."""
    autograd = library.autograd.functional
    rng = np.random.default_rng(0)
    v = tuple(library.tensor(floats.in_binades(rng, x.shape, -1, 1).tolist()) for x in inputs)

    def loss(*tensors):
        return (function(*tensors) + 1).sin().sum()

    return (
        autograd.vjp(loss, inputs)[1],
        autograd.jvp(function, inputs, v)[1],
        autograd.hvp(loss, inputs, v)[1],
    )


@pytest.mark.usefixtures("_float64")
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_an_expression_and_its_derivatives_are_pytorchs(expression):
    (ours, x), (theirs, y) = (function_of(expression, library) for library in (eg, torch))
    assert_close(ours(*x), theirs(*y))
    if y and getattr(theirs(*(a.clone().requires_grad_() for a in y)), "requires_grad", 0):
        assert_close(derivatives(eg, ours, x), derivatives(torch, theirs, y), 2e-5, floor=1)


@pytest.mark.usefixtures("_float64")
@pytest.mark.parametrize(**each(SHORT_CALLS))  # tests/ops holds these to be all the operations
def test_every_operation_has_pytorchs_derivatives(call):
    rng = np.random.default_rng(0)
    values = [floats.in_binades(rng, shape, -2, 0) for shape in call.shapes]
    if call.name.startswith(("sqrt", "log", "pow")):
        values[0] = np.abs(values[0])
    results = [
        derivatives(
            library, partial(call.function, m), tuple(library.tensor(x.tolist()) for x in values)
        )
        for library, m in ((eg, ops), (torch, torch_textbook))
    ]
    assert_close(*results, 2e-5, floor=1)


@pytest.mark.parametrize("expression", BRIDGED)
def test_an_expression_has_the_bridges_bits(expression):
    (ours, x), (theirs, y) = (function_of(expression, library) for library in (eg, torch))
    with exactgrad.torch.exact():
        wanted = theirs(*y)
    pairs = zip(ours(*x), wanted, strict=True) if type(wanted) is tuple else [(ours(*x), wanted)]
    for actual, expected in pairs:
        assert_same_bits(eg.tensor(actual), as_array(expected).astype(np.float32))


@pytest.mark.usefixtures("_float64")
@pytest.mark.parametrize(
    ("offset", "scale"), [(1e6, 1), (0, 1e30), (0, 1e-30)], ids=["offset", "huge", "tiny"]
)
@pytest.mark.parametrize(
    "expression",
    [
        "x.std(1)",
        "x.norm(dim=1)",
        "x.norm(3, 1)",
        "x.logsumexp(1)",
        "x.log_softmax(1)",
        "F.cross_entropy(x, ids)",
        "F.binary_cross_entropy_with_logits(x, torch.eye(3, 4))",
        "F.softplus(x)",
        "x.abs().log1p()",
        "nn.BatchNorm1d(4)(x)",
    ],
)
def test_hard_inputs(expression, offset, scale):
    x = OPERANDS["x"] * np.float32(scale) + np.float32(offset)
    results = []
    for library in (eg, torch):
        function, leaf = function_of(expression, library)[0], library.tensor(x.tolist())
        if library is torch and scale > 1 and "logsumexp" in expression:
            function = lambda x: (x.softmax(1).detach() * x).sum(1)  # noqa: E731 (its own fails)
        shape = function(leaf).shape
        g = library.tensor(np.resize(OPERANDS["z"], shape).tolist())
        results.append(library.autograd.functional.vjp(function, leaf, g))
    assert_close(*results, tolerance=1e-5)


@pytest.mark.usefixtures("_float64")
@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_training_loop_follows_pytorchs(momentum):
    states = []
    for library in (eg, torch):
        nn, x = library.nn, library.tensor(OPERANDS["x"].tolist())
        model = nn.Sequential(nn.BatchNorm1d(4, momentum=momentum), nn.Tanh())
        optimizer = library.optim.Adam(model.parameters(), lr=0.1, weight_decay=0.5)
        for step in range(4):
            optimizer.zero_grad()
            nn.CrossEntropyLoss()(model(x + step), library.tensor(IDS)).backward()
            optimizer.step()
        states.append({**model.state_dict(), "y": model.eval()(x)})
    assert list(states[0]) == list(states[1])
    assert_close(*(tuple(state.values()) for state in states), tolerance=3e-5)


@pytest.mark.usefixtures("_float64")
@pytest.mark.parametrize(
    "expression",
    [
        "x.relu() * x",
        "x.abs() * x",
        "x.detach() * x * x",
        "x.detach().requires_grad_() * x",
        "x[x > 0].exp()",
        "torch.where(x > 0, x * x, x**3)",
        "x.max() ** 2",
        "x**2 + x**1 + x**0",
        "(x * 100).sigmoid() + F.silu(x * 100) / 100",
        "x.cumsum(0).sigmoid() ** 2",
    ],
)
def test_hessians_at_kinks_and_through_masks(expression):
    results = []
    for library in (eg, torch):
        function, x = function_of(expression, library)[0], library.tensor([0.0, -1.5, 2.0, 0.5])
        autograd = library.autograd.functional
        hessian = autograd.hessian(lambda x, f=function: f(x).sum(), x)
        results.append((hessian, autograd.jvp(function, x, x + 1)[1]))
    assert_close(*results, floor=1)


@pytest.mark.usefixtures("_float64")
def test_tuples_nest_as_in_pytorch():
    results = []
    for library in (eg, torch):
        autograd, inputs = library.autograd.functional, function_of("x, w, v", library)[1]

        def function(x, w, unused):
            return (x @ w).tanh(), x.sum(0), x

        jacobian = autograd.jacobian(function, inputs)
        forward = (
            autograd.jacobian(function, inputs, strategy="forward-mode")
            if library is eg
            else jacobian
        )
        hessian = autograd.hessian(lambda *xs: function(*xs)[0].sum(), inputs)
        results.append((jacobian, forward, hessian))
    assert_close(*results, floor=1)
