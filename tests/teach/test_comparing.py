import math

import numpy as np
import pytest

import exactgrad as eg
from exactgrad.teach.identities import EXAMPLES


@pytest.fixture(autouse=True)
def _nothing_to_compile():
    with eg.use_backend("numpy"):
        yield


def compare(left, right, **settings):
    return eg.teach.compare(left, right, **{"trials": 40, **settings})


@pytest.mark.parametrize("example", EXAMPLES.values(), ids=EXAMPLES)
def test_each_example_is_true_and_has_other_bits(example):
    found = compare(*example[1:3], shapes=dict(example.shapes), gradient=example.gradient)
    assert (found.equal, found.same_bits, bool(found)) == (True, False, False)
    assert 0 < found.different <= found.trials
    assert found.counterexample.bits[0] != found.counterexample.bits[1]


@pytest.mark.parametrize(
    ("left", "right", "names"),
    [
        ("sum(a * b)", "sum(a) * sum(b)", "ab"),
        ("mean(a * a)", "mean(a)^2", "a"),
        ("max(a + b)", "max(a) + max(b)", "ab"),
        ("norm(a)", "abs(sum(a))", "a"),
        ("mse(a, b)", "sum((a - b) * (a - b))", "ab"),
        (lambda a: a.exp().mean(), lambda a: a.mean().exp(), "a"),
    ],
)
def test_a_sum_of_one_term_proves_nothing(left, right, names):
    found = compare(left, right, trials=5, within=(2, 3))
    assert found.equal is None
    assert "CANNOT TELL" in str(found)
    assert "--shape" in str(found)
    shapes = dict.fromkeys(names, 3)
    assert compare(left, right, trials=5, shapes=shapes, within=(2, 3)).equal is False


def test_gradients_of_a_constant_sum_prove_nothing():
    settings = {"gradient": True, "trials": 3, "within": (2, 3)}
    found = compare("softmax(x)", "softmax(2 * x)", shapes={"x": 2}, **settings)
    assert found.equal is None
    assert "multiply by weights" in str(found)
    assert (
        compare("g * softmax(x)", "g * softmax(2 * x)", shapes={"x": 2, "g": 2}, **settings).equal
        is False
    )
    assert compare("2 * x", "x + x", shapes={"x": 2}, **settings)


def test_e_is_an_input():
    assert "write exp(1)" in str(compare("e^x", "exp(x)", trials=3, within=(2, 3)))


def test_the_counterexample_is_simple_and_numpy_agrees():
    found = compare("a / b", "a * (1 / b)")
    a, b = (x.numpy() for x in found.counterexample.inputs.values())
    assert {float(a), float(b)} <= set(range(11))
    by_numpy = np.array([a / b, a * (np.float32(1) / b)]).view(np.uint32)
    assert tuple(by_numpy) == found.counterexample.bits
    assert found.max_ulp == 1


@pytest.mark.parametrize(
    ("left", "right", "equal", "same_bits"),
    [
        ("a * b", "b × a", True, True),
        ("-a^2", "-(a * a)", True, True),
        ("a / 10", "a * 0.1", True, False),
        ("0.1 + 0.2", "0.3", True, True),
        ("a + 0", "a", True, False),
        ("a * (1 + 1e-30)", "a", False, True),
        ("a + 1e-50", "a", False, False),
        ("abs(a)", "a", False, False),
        ("min(a, 1000)", "a", False, False),
        ("exp(log(a))", "a", True, False),
        ("sqrt(-1 - a * a)", "a", None, False),
        ("softplus(a)", "relu(a) + log1p(exp(-abs(a)))", True, False),
        ("fma(a, a, 1)", "a * a + 1", True, False),
        ("gelu(a)", "a / 2 * (1 + erf(a / sqrt(2)))", True, False),
        (lambda x: x / 3, lambda y: y * (1 / 3), True, False),
        (lambda x: x * math.pi, "pi * x", True, True),
        (lambda x: x / 3, lambda x: x * 0.33333333, False, False),
    ],
)
def test_verdicts(left, right, equal, same_bits):
    found = compare(left, right)
    assert (found.equal, found.same_bits) == (equal, same_bits), found
    assert (found.counterexample is None) == bool(found)


def test_a_range_and_shapes_are_kept():
    assert compare("abs(a)", "a", within=(1, 2))
    assert not compare("x[0] + x[1] + x[2]", "x[2] + x[1] + x[0]", shapes={"x": 3}).same_bits


@pytest.mark.parametrize(
    "text",
    [
        "",
        "a +",
        "a.real",
        "print(a)",
        "exp(a, a)",
        "'a'",
        "a[b]",
        "-" * 300 + "a",
        "a" * 3000,
        "1j",
    ],
    ids=lambda text: text[:9],
)
def test_only_formulas_are_read(text):
    with pytest.raises(eg.ArgumentError):
        compare(text, "a")


@pytest.mark.parametrize(
    ("left", "right", "reals"),
    [
        ("-2 / 3", "-5 / 3", ("-0.66666666666666667", "-1.6666666666666667")),
        ("1 + 1e-20", "1", ("1.00000000000000000001", "1")),
        ("1e30 * 1e30 * 1e-30", "1e30", ("1.0e+30", "1.0e+30")),
    ],
)
def test_the_values_over_the_reals_do_not_pass_through_a_double(left, right, reals):
    found = eg.teach.compare(left, right)
    assert found.counterexample.reals == reals
    assert str(found).endswith(f"over the reals {reals[1]}")
    assert "there are no inputs" in str(found)


@pytest.mark.parametrize(
    ("left", "right", "within", "equal"),
    [
        ("a * (1 + 1e-60)", "a", None, False),
        ("a * 1." + "0" * 60 + "1", "a", None, False),
        ("a * (1 + 1e-200)", "a", (1, 2), None),
        ("a * 1e-100 * 1e-100 * 1e-100", "0 * a", (1, 2), None),
        ("a * 1e-2000", "0 * a", (1, 2), None),
        ("cos(a * 1e-100)", "1", (1, 2), None),
        ("exp(-a)", "exp(-2 * a)", (300, 400), None),
        ("sigmoid(a)", "1", (1000, 2000), None),
        ("sigmoid(a)", "1", (1e19, 1.8e19), None),
        ("exp(-a * a)", "0", (1e10, 1e11), None),
        ("tanh(a)", "1", (1e4, 1e5), None),
        ("sin(a + pi)", "-sin(a)", (1, 2), True),
        ("(a / 3 * 3 - a) * a", "0", (1, 2), True),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_the_precision_hides_is_not_called_equal(left, right, within, equal):
    found = compare(left, right, within=within, trials=10)
    assert (found.equal, bool(found.unresolved)) == (equal, equal is None)


@pytest.mark.parametrize(
    ("left", "right", "domain"),
    [
        ("a / a", "1", "a != 0"),
        ("log(a * b)", "log(a) + log(b)", "a > 0 and b > 0"),
        ("sqrt(a - 1)^2", "a - 1", "both sides are defined (not at a = "),
    ],
)
def test_the_domain_is_named(left, right, domain):
    found = compare(left, right)
    assert found.domain.startswith(domain)
    assert not found


def test_a_fused_multiply_add_has_a_gradient():
    assert compare("fma(a, b, c)", "a * b + c", gradient=True, within=(2, 3))


def test_the_more_accurate_side_is_named_and_binary64_agrees():
    found = compare("x * x - 1", "(x - 1) * (x + 1)", within=(1, 1.01))
    left, right = found.accuracy
    assert found.more_accurate == "right"
    assert right.closer > 30
    assert 1 <= right.closer_within["x"][0] < right.closer_within["x"][1] <= 1.01
    x = left.max_error_at["x"].numpy()
    true = float(x) ** 2 - 1
    error = abs(float(x * x - np.float32(1)) - true) / float(np.spacing(np.float32(true)))
    assert left.max_error == pytest.approx(error)
    assert "the right is the more accurate" in str(found)
    assert compare("a * b", "b * a").accuracy is None
