import math
import subprocess
import sys
import zlib

import mpmath
import numpy as np
import pytest

import exactgrad as eg
from exactgrad import ops
from exactgrad.formula import erf, exp, select
from exactgrad.observers import Observer, observe
from exactgrad.teach.verdicts import in_ulp
from support.calls import SHORT_CALLS, each


@pytest.fixture(autouse=True)
def _nothing_to_compile():
    with eg.use_backend("numpy"):
        yield


def unary(value, slope):
    @eg.operation
    def own(be, x):
        return be.map(value, x), lambda g, dx: dx.add(slope, g, x)

    return own


@pytest.mark.parametrize(**each(SHORT_CALLS))
def test_every_operation_is_right(call):
    random = np.random.default_rng(zlib.crc32(call.name.encode()))
    low = 0.25 if call.name.split()[0] in ("sqrt", "log", "log1p", "pow") else -2
    inputs = [random.uniform(low, 2, shape) for shape in call.shapes]
    check = eg.gradcheck(lambda *xs: call.function(ops, *xs), *inputs)
    assert check.verdict == ("jump" if call.name.startswith("round_to") else "right"), check
    assert not any("constants" in note for note in check.notes)
    assert np.median([element.ulp for element in check.elements]) < 8


@pytest.mark.parametrize(
    "slope",
    [
        lambda g, x: g * (2 * x * x),
        lambda g, x: g * (3.003 * x * x),
        lambda g, x: g * (3 * x * x) * 1.000001,
        lambda g, x: g * (3 * x * x + 1e-20),
        lambda g, x: 3 * x * x,
        lambda g, x: abs(g) * (3 * x * x),
        lambda g, x: g * select(x == 2, 12.001, 3 * x * x),
        lambda g, x: select(g > 3, 3, select(g < -3, -3, g)) * (3 * x * x),
        lambda g, x: select(g > 1e6, 1e6, g) * (3 * x * x),
        lambda g, x: select(g < -1e6, -1e6, g) * (3 * x * x),
        lambda g, x: select(abs(g) < 1e-6, 0, g) * (3 * x * x),
    ],
)
@pytest.mark.parametrize("x", [2, [0.5, 2, -1]])
def test_wrong_rules_fail(slope, x):
    check = eg.gradcheck(unary(lambda x: x * x * x, slope), x)
    assert not check
    assert str(check).startswith("WRONG")


def test_the_wrong_element_is_named():
    square = unary(lambda x: x * x, lambda g, x: g * select(x == 3, 5, 2 * x))
    check = eg.gradcheck(lambda w: square(w).sum(), [[1, 2], [3, 4]])
    assert [(e.name, e.rule, e.right) for e in check.elements if e.verdict == "wrong"] == [
        ("w[1, 0]", 5, 6)
    ]


def test_the_error_is_that_of_an_independent_calculation():
    check = eg.gradcheck(eg.log, 3)
    assert check.max_ulp == pytest.approx(abs(float(np.float32(1 / 3)) - 1 / 3) * 2**25)


def test_cancellation_and_overflow_are_rounding():
    check = eg.gradcheck(eg.tanh, 12)
    assert (check.verdict, check.worst.tape) == ("right", 0)
    assert check.worst.right == pytest.approx(math.cosh(12) ** -2)
    assert eg.gradcheck(eg.exp, 100).max_ulp == math.inf
    assert eg.gradcheck(lambda x: 1 / x, 1e-30).verdict == "right"
    assert eg.gradcheck(lambda x, y: x + y, 3e38, 1e-45).max_ulp == 0


@pytest.mark.parametrize("c", [2 / math.sqrt(math.pi), 1.1283792, "1.1283792", 1.128])
def test_constants_need_only_binary32s_digits(c):
    check = eg.gradcheck(unary(erf, lambda g, x: g * c * exp(-x * x)), [0.5, -2])
    assert check.ok == (c != 1.128)


@pytest.mark.parametrize(
    ("f", "x", "verdict"),
    [
        (eg.relu, [1, 0, -1], "kink"),
        (eg.abs, -0.0, "kink"),
        (eg.max, [2, 2, 1], "kink"),
        (lambda x: eg.maximum(x, 0.1), 0.1, "kink"),
        (lambda x: eg.relu(x) - eg.relu(-x), 0, "wrong"),
        (lambda x: eg.relu(x) + eg.log(1 + eg.exp(-eg.abs(x))), 0, "wrong"),
        (lambda x: eg.relu(x) + eg.log(1 + eg.exp(-eg.abs(x))), [0.5, -1], "right"),
        (lambda x: eg.relu(x) - 2 * eg.relu(-x), 0, "kink"),
        (lambda x: eg.abs(x) ** 2, 0, "right"),
        (lambda x: eg.softmax(x - x.max()), [1, 1, 0], "right"),
        (lambda x: (x * x).sum().sqrt() ** 2, [0, 0], "wrong"),
        (lambda x: x if x > 0 else 2 * x, 0, "kink"),
        (eg.relu, 1e-45, "right"),
        (eg.softmax, [1, 1, -math.inf], "right"),
        (lambda x: x**2, [0, -3], "right"),
        (lambda x: eg.where(x > 0, x + 1, x), 0, "jump"),
        (lambda x: x.round_to("bf16") ** 2, 0.3, "jump"),
        (eg.log, -1, "undefined"),
        (eg.sqrt, 0, "undefined"),
        (lambda x: 1 / x, 0, "undefined"),
        (lambda x: x**0.5, -1, "undefined"),
        (lambda x: (x * x).sum().sqrt(), [0, 0], "undefined"),
        (lambda x: x.exp().exp().exp(), 100, "undefined"),
        (eg.sin, math.nan, "undefined"),
        (lambda x: x * x.item(), 2, "wrong"),
        (lambda x: eg.tensor(x.numpy() ** 2), [2, 3], "wrong"),
        (lambda x: x * x if x.item() > 0 else x, 2, "right"),
        (lambda x: x * x.detach(), 2, "wrong"),
        (lambda x: eg.where(x > 0, x.sqrt(), 0), -1, "wrong"),
        (unary(lambda x: select(x > 0, x, 0), lambda g, x: select(x > 0, 2 * g, 0)), 0, "wrong"),
        (unary(abs, lambda g, x: g * select(x == 0, 5, x / abs(x))), 0, "wrong"),
        (lambda x: unary(exp, lambda g, x: g)(x.round_to("bf16")), 0.3, "wrong"),
    ],
)
def test_special_points(f, x, verdict):
    check = eg.gradcheck(f, x)
    assert check.verdict == verdict, check
    assert bool(check) == (verdict in ("right", "kink", "jump"))


def test_parameters_are_checked_in_place_and_left_alone():
    model = eg.nn.Sequential(eg.nn.Linear(2, 3), eg.nn.SiLU(), eg.nn.Linear(3, 2))
    before = [(p._array, p._node) for p in model.parameters()]
    check = eg.gradcheck(lambda *_: eg.cross_entropy(model([[1, 2]]), [1]), *model.parameters())
    assert (check.verdict, check.elements[0].name) == ("right", "0.weight[0, 0]")
    assert all(element.right for element in check.elements)
    assert eg.gradcheck(model, [[1, 2]])
    for p, (array, node) in zip(model.parameters(), before, strict=True):
        assert p._array is array
        assert p._node is node
        assert p.grad is None


def test_surroundings_neither_matter_nor_change():
    table, seen, digits = eg.rope_table(2, 2), [], mpmath.mp.dps
    freed = eg.tensor(2, requires_grad=True).exp()
    freed.backward()

    class Spy(Observer):
        def forward(self, op, *_):
            seen.append(op)

    def f(x, ids):
        noise = eg.random.Generator(1).normal((2, 2))
        with eg.use_backend("reference"), eg.use_order("pairwise"):
            return eg.cross_entropy(eg.rope(x * freed + noise, table=table) - x.max().item(), ids)

    with eg.no_grad(), observe(Spy()):
        check = eg.gradcheck(f, eg.tensor([[0.1, 0.2], [0.4, 0.3]], requires_grad=True), [0, 1])
    assert (check.verdict, seen, mpmath.mp.dps) == ("right", [], digits)
    with pytest.raises(eg.BackendError), eg.use_backend("precise"):
        pass


def test_refusals():
    @eg.operation
    def with_numpy(be, x):
        return x * x, lambda g, dx: None

    calls, big = iter(range(9)), eg.ones(400, 400)
    for f, x, message in [
        (eg.exp, np.zeros(5000), "4,096"),
        (lambda x: big @ big * x, 1, "limit"),
        (lambda x: x.item(), 1, "must return a tensor"),
        (lambda x: x * next(calls), 1, "another result"),
        (eg.add, 1, "cannot take 1"),
        (with_numpy, [1], "backend's primitives"),
    ]:
        with pytest.raises(eg.ExactGradError, match=message):
            eg.gradcheck(f, x)


def test_it_is_loaded_on_first_use():
    code = "import sys, exactgrad as eg; eg.tensor; sys.exit('exactgrad.teach' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_errors_in_ulp_are_written_out():
    errors = [0, 0.001, 441.454, 20_132_659.2, 1e38, float("inf")]
    assert [in_ulp(error).removesuffix(" ULP") for error in errors] == [
        *("0", "under 0.01", "441.45", "20,132,659"),
        *["over 1,000,000,000,000"] * 2,
    ]


def test_a_rule_that_returns_its_gradient_is_told_where_it_goes():
    @eg.operation
    def square(be, x):
        return be.map(lambda x: x * x, x), lambda g, dx: be.map(lambda g, x: g * 2 * x, g, x)

    check = eg.gradcheck(square, 3)
    assert check.verdict == "wrong"
    assert "dx.add" in str(check)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: ((x * x).sum(), 3 * x),
        lambda x: [3 * x, (x * x).sum()],
        lambda x: ((x * x).sum(), 3 * x.numpy()),
        lambda x: ((x * x).sum(), {"x": 3 * x}),
    ],
)
def test_a_gradient_among_the_outputs_is_not_called_right(f):
    check = eg.gradcheck(f, [1, 2])
    assert (check.verdict, check.ok) == ("inconclusive", False)
    assert "two outputs" in str(check)
    assert "gradient=" in str(check)


@pytest.mark.parametrize(
    "form", [eg.Tensor.tolist, eg.Tensor.flatten, eg.Tensor.t, lambda dx: dx[0, 0].item()]
)
def test_a_gradient_among_the_outputs_may_have_any_form(form):
    x = [[1.5]] if isinstance(form(eg.ones(1, 1)), float) else [[1.5, 2]]
    assert eg.gradcheck(lambda x: ((x**3).sum(), form(2 * x * x)), x).verdict == "inconclusive"


def test_tied_maxima_must_share_the_gradient():
    @eg.operation
    def top(be, x):
        y = be.max(x)
        return y, lambda g, dx: dx.add(lambda g, x, y: eg.formula.select(x == y, g, 0), g, x, y)

    check = eg.gradcheck(top, [2, 2, 1])
    assert check.verdict == "inconclusive"
    assert "does each get all of g?" in str(check)
    assert eg.gradcheck(eg.max, [2, 2, 1]).verdict == "kink"


def test_other_outputs_are_checked_together():
    check = eg.gradcheck(lambda x: (eg.sin(x), eg.cos(x)), [1, 2])
    assert check.verdict == "right"
    assert "two outputs" in str(check)


@eg.operation
def soft_loss(be, x, t, slip=1):
    logits, labels = eg.tensors.wrap(x), eg.tensors.wrap(t)
    p = eg.softmax(logits)

    def backward(g, dx, dt):
        dx.add(lambda g, p, t: g * (p - slip * t), g, p._array, t)
        dt.add(lambda g, log_p: -g * log_p, g, p.log()._array)

    return (-(labels * p.log()).sum())._array, backward


@pytest.mark.parametrize("t", [[0.7, 0.2, 0.1], [1 / 3] * 3, [0.9, 0.1, 0]])
@pytest.mark.parametrize("is_input", [True, False])
def test_rounded_labels_explain_a_gap_and_no_more(t, is_input):
    def check(slip):
        if is_input:
            return eg.gradcheck(lambda x, t: soft_loss(x, t, slip), [0.3, -1, 2], t)
        return eg.gradcheck(lambda x: soft_loss(x, t, slip), [0.3, -1, 2])

    assert check(1).verdict == "right"
    assert "the inputs' own rounding explains the gap" in str(check(1))
    assert check(1.00001).verdict == "wrong"


@pytest.mark.parametrize(
    ("f", "kind"),
    [
        (unary(exp, lambda g, x: -g * exp(x)), "sign"),
        (unary(exp, lambda g, x: g * exp(x) / 3), "factor"),
        (unary(exp, lambda g, x: exp(x)), "forgotten g"),
        (unary(exp, lambda g, x: select(g > 3, 3, g) * exp(x)), "nonlinear"),
        (lambda x: x.exp() / x.exp().sum().detach(), None),
        (unary(exp, lambda g, x: g * x), None),
    ],
)
def test_the_kind_of_mistake_on_the_tape(f, kind):
    check = eg.gradcheck(f, [0.5, -1, 2])
    assert check.verdict == "wrong"
    assert [mistake.kind for mistake in check.mistakes] == [kind] * bool(kind)
