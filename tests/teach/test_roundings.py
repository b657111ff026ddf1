import json
import pkgutil
import random
from fractions import Fraction

import gmpy2
import numpy as np
import pytest

import exactgrad as eg
from exactgrad import ops
from exactgrad import softfloat as sf
from exactgrad.backends.arrays import canonical_bits
from exactgrad.backends.numpy import NumpyKernels
from exactgrad.errors import ArgumentError, BackendError
from exactgrad.teach import Rounding, roundings
from exactgrad.teach.rounding import ROUNDED_OPERATIONS, Exact, describe_error
from support.calls import SHORT_CALLS
from support.softfloat_oracles import EDGES, mpfr_outcome, operand, value_of

_MPFR = {"pow": pow, "rsqrt": gmpy2.rec_sqrt, "sum": lambda *terms: gmpy2.fsum(terms)}


@pytest.fixture(autouse=True)
def quick_backend():
    with eg.use_backend("numpy"):
        yield


def in_mpfr(rounding):
    function = _MPFR.get(rounding.operation) or getattr(gmpy2, rounding.operation)
    return function(*(gmpy2.mpfr(value_of(bits), 24) for bits in rounding.operands))


def assert_correctly_rounded(rounding):
    assert mpfr_outcome(lambda: in_mpfr(rounding), "nearest_even")[0] == rounding.bits, rounding
    assert rounding.error is None or abs(rounding.error) <= Fraction(1, 2), rounding


def bits_in(tensor):
    return canonical_bits(tensor.numpy()).ravel().tolist()


@pytest.mark.parametrize("call", SHORT_CALLS, ids=lambda call: call.name)
def test_each_rounding_is_mpfrs_and_each_result_is_among_them(call):
    rng = np.random.default_rng(1)
    inputs = [eg.tensor(rng.uniform(0.25, 2, shape), requires_grad=True) for shape in call.shapes]
    with roundings() as made:
        y = call.function(ops, *inputs)
        y.backward(eg.tensor(rng.uniform(0.25, 2, y.shape)))
    assert not made.is_cut
    assert {r.phase for r in made} - {"forward"} == {"backward"}
    for rounding in made[:: len(made) // 60 + 1]:
        assert_correctly_rounded(rounding)
    known = {0, *(r.bits for r in made)}
    assert {bits for x in inputs for bits in bits_in(x.grad)} <= known
    known |= {bits for x in inputs for bits in bits_in(x)}
    assert {bits & 0x7FFFFFFF for bits in bits_in(y)} <= {bits & 0x7FFFFFFF for bits in known}


@pytest.mark.parametrize("name", sorted(ROUNDED_OPERATIONS - {"sum"}))
def test_the_exact_value_and_the_error_are_mpfrs(name):
    rng = random.Random(name)
    arity = 3 if name == "fma" else 2 if name in ("add", "sub", "mul", "div", "pow") else 1
    cases = [[edge, *rng.choices(EDGES, k=arity - 1)] for edge in EDGES]
    cases += [[operand(rng, 118, 132) for _ in range(arity)] for _ in range(40)]
    compared = 0
    for operands in cases:
        rounding = Rounding(name, tuple(operands), getattr(sf, name)(*operands))
        json.dumps(rounding.as_json(), allow_nan=False)
        if rounding.exact is None:
            assert {bits >> 23 & 255 for bits in (*operands, rounding.bits)} >= {255}
            continue
        assert sf.from_number(rounding.exact.value) in (rounding.bits, rounding.bits ^ 0x80000000)
        if rounding.error is not None and not rounding.exact.far_text:
            with gmpy2.context(precision=900) as ctx:
                true = in_mpfr(rounding)
                assert ctx.inexact or not rounding.exact.is_cut
                last_place = gmpy2.exp2(max(gmpy2.get_exp(true) - 24, -149))
                error = (value_of(rounding.bits) - true) / last_place
                assert abs(error - gmpy2.mpq(rounding.error)) < 2.0**-500, rounding
            compared += 1
    assert compared > 20


@pytest.mark.parametrize("backend", ["reference", "numpy"])
def test_a_dot_product_is_replayed_from_its_inputs(backend):
    w, x = eg.tensor([[0.1, 0.2]], requires_grad=True), eg.tensor([1, 3])
    with eg.use_backend(backend), roundings() as made:
        y = eg.matvec(w, x)
    first, second = map(sf.mul, bits_in(w), bits_in(x))
    assert [(r.operation, *r.operands) for r in made] == [
        *(("mul", *pair) for pair in zip(bits_in(w), bits_in(x), strict=True)),
        ("add", 0, first),
        ("add", first, second),
    ]
    assert [made[-1].bits] == bits_in(y)
    assert {(r.op, r.phase) for r in made} == {("matvec", "forward")}


@pytest.mark.parametrize("order", ["sequential", "pairwise", "exact", "lanes:2:fma", "warp:2"])
def test_the_last_rounding_of_a_sum_is_its_result_in_every_order(order):
    w, x = eg.tensor([[0.1, 1e6, 0.3, -1e6, 0.7, 0.9]]), eg.tensor([3, 7, 0.1, 7, 5, 0.3])
    with eg.use_order(order), roundings() as made:
        y = eg.matvec(w, x)
    assert [made[-1].bits] == bits_in(y)
    assert ("fma" in order) == any(r.operation == "fma" for r in made)
    for rounding in made:
        assert_correctly_rounded(rounding)


def test_an_optimizers_roundings_belong_to_no_operation():
    w = eg.tensor([0.1], requires_grad=True)
    with roundings() as made:
        eg.exp(w).backward()
        eg.optim.SGD([w], lr=0.1).step()
        eg.sqrt(w * w)
    headings = [line for line in str(made).splitlines() if not line.startswith(" ")]
    assert headings == [
        *("exp, forward", "starting from g, backward", "exp, backward", "outside any operation"),
        *("mul, forward", "sqrt, forward"),
    ]


def test_a_long_list_is_cut_and_says_so():
    x = eg.tensor([0.1, 0.2, 0.3])
    with roundings(3) as whole, roundings(2) as cut:
        y = x * x
    assert bits_in(y) == [r.bits for r in whole]
    assert (whole.is_cut, cut.is_cut, cut) == (False, True, whole[:2])
    assert str(cut).splitlines()[-1].startswith("cut short")
    with pytest.raises(ArgumentError, match="positive"), roundings(0):
        pass


def test_a_backend_that_rounds_otherwise_is_not_given_the_references_story(monkeypatch):
    monkeypatch.setattr(NumpyKernels, "map", lambda self, formula, arrays, *_: (arrays[0],))
    with pytest.raises(BackendError, match="differs"), roundings():
        eg.exp(eg.tensor([1]))


@pytest.mark.parametrize(
    ("exact", "count", "text"),
    [
        (Exact(Fraction(2, 3)), 4, "0.6666..."),
        (Exact(Fraction(-1, 1024)), None, "-0.0009765625"),
        (Exact(Fraction(1200)), None, "1200"),
        (Exact(Fraction(12345)), 3, "1.23...e+04"),
        (Exact(Fraction(1, 10**7)), None, "1e-07"),
        (Exact(Fraction(1, 2), is_cut=True), 3, "0.500..."),
    ],
)
def test_digits_are_true_and_marked_when_cut(exact, count, text):
    assert exact.digits(count) == text


def test_no_error_is_shown_as_none_or_as_a_tie_unless_it_is():
    errors = map(Fraction, ("0", "-1/2", "0.49999", "0.50001", "1e-9", "-1e-400"))
    shown = ["0", "-0.5", "+0.499", "+0.500...", "+1e-09", "-tiny"]
    assert list(map(describe_error, errors)) == shown


def test_a_failed_operations_roundings_are_not_blamed_on_the_next():
    @eg.operation
    def failing(be, x):
        be.map(lambda x: x / 3, x)
        raise ArgumentError("too late")

    with roundings() as made:
        with pytest.raises(ArgumentError, match="too late"):
            failing(eg.tensor(1))
        eg.sqrt(eg.tensor(2))
    assert [(r.operation, r.op) for r in made] == [("div", None), ("sqrt", "sqrt")]


def test_no_module_hides_a_public_name():
    modules = {module.name for module in pkgutil.iter_modules(eg.teach.__path__)}
    assert modules.isdisjoint(eg.teach.__all__)
