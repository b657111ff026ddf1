"""float64 has all of binary64's bits: against Python's floats, mpmath and PyTorch's own checks."""

import math
import operator
from functools import reduce

import mpmath
import pytest
import torch
from torch import nn

import exactgrad as eg
from exactgrad.torch import exact
from support.bridge_pins import digests, read_pins, wide

mp = mpmath.mp.clone()
mp.prec = 200


def doubles(*shape):
    source = torch.Generator().manual_seed(len(shape))
    return torch.randn(shape, dtype=torch.float64, generator=source)


@pytest.mark.parametrize("name", ["exp", "log", "sqrt", "sin", "cos", "tanh", "erf"])
def test_functions_are_correctly_rounded(name):
    x = doubles(200).abs() * 3
    with exact():
        y = getattr(x, name)()
    assert y.tolist() == [float(getattr(mp, name)(a)) for a in x.tolist()]


def test_sums_and_numbers_are_those_of_pythons_floats():
    x, y = doubles(2, 200)
    with exact():
        total, scaled = x @ y, x.add(y, alpha=0.1) / 0.3
    a, b = x.tolist(), y.tolist()
    assert total.item() == reduce(operator.add, map(operator.mul, a, b), 0.0)
    assert scaled.tolist() == [(p + 0.1 * q) / 0.3 for p, q in zip(a, b, strict=True)]


def test_mixed_types_round_once():
    one, tiny = torch.ones(1), torch.tensor([2.0**-24 + 2.0**-50], dtype=torch.float64)
    with exact():
        assert (one + tiny).item() == 1 + tiny.item()
        assert (one + tiny[0]).item() == 1  # a tensor without axes counts as a number
        assert one.clone().add_(tiny).item() == 1 + 2.0**-23
        assert torch.exp(one, out=tiny.clone()).item() == one.exp().item()
        assert (tiny * 0 + torch.tensor([2**53 - 1])).item() == 2**53 - 1
        assert torch.tensor([2.0**30, 1]).sum(dtype=torch.float64).item() == 2**30 + 1
        assert (one.bfloat16() / (one.double() * 3)).item() == 1 / 3


def test_float64_as_the_default_type():
    torch.set_default_dtype(torch.float64)
    try:
        with exact():
            assert (torch.arange(3) / 3).tolist() == [0, 1 / 3, 2 / 3]
            assert torch.arange(0, 0.25, 0.1).tolist() == [0, 0.1, 0.2]
            assert torch.tensor(2).sqrt().item() == math.sqrt(2)
    finally:
        torch.set_default_dtype(torch.float32)


def test_powers_have_whole_logarithms():
    twos, tens = range(-1074, 1024, 7), range(-307, 309, 3)
    with exact():
        assert torch.tensor([2.0**k for k in twos], dtype=float).log2().tolist() == [*twos]
        assert torch.tensor([float(f"1e{k}") for k in tens], dtype=float).log10().tolist() == [
            *tens
        ]


@pytest.mark.parametrize(("scale", "offset"), [(2.0**1000, 0), (2.0**-1000, 0), (1, 2.0**45)])
def test_hard_rows_are_corrected_in_binary64_too(scale, offset):
    x = doubles(50) * scale + offset
    with exact():
        std, norm = x.std(correction=0), x.norm()
        y = nn.functional.layer_norm(x, [50], eps=0)
    values = [mp.mpf(a) for a in x.tolist()]
    centred = [a - sum(values) / 50 for a in values]
    spread = mp.norm(centred) / mp.sqrt(50)
    assert max(abs(std.item() / spread - 1), abs(norm.item() / mp.norm(values) - 1)) < 1e-13
    assert max(abs(a - c / spread) for a, c in zip(y.tolist(), centred, strict=True)) < 1e-13


@pytest.mark.parametrize(
    ("name", "arguments", "cdf"),
    [
        ("uniform_", (-1, 3), lambda x: (x + 1) / 4),
        ("normal_", (1, 2), lambda x: torch.special.ndtr((x - 1) / 2)),
        ("exponential_", (2,), lambda x: 1 - (-2 * x).exp()),
    ],
)
def test_draws_have_their_distribution_far_below_float32s_last_bit(name, arguments, cdf):
    with exact():
        torch.manual_seed(0)
        x = getattr(torch.empty(2000, dtype=torch.float64), name)(*arguments)
    for shares in (cdf(x), (cdf(x) * 2**32).frac()):
        gap = shares.sort().values - torch.linspace(0, 1, len(x))
        assert gap.abs().max() < 2 / math.sqrt(len(x))  # Kolmogorov's test, at 0.1%


def test_weights_may_be_beyond_float32s_range():
    weights = torch.tensor([[1e308, 0, 1.5e308], [2e-320, 0, 3e-320]], dtype=torch.float64)
    with exact():
        torch.manual_seed(0)
        picks = weights.multinomial(2000, True)
    assert picks.unique().tolist() == [0, 2]
    assert ((picks == 2).double().mean(1) - 0.6).abs().max() < 0.04


@pytest.mark.filterwarnings("ignore:`torch.jit.trace")
def test_pytorchs_gradcheck_and_the_check_of_a_trace_pass():
    with exact():
        model = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.GELU(), nn.LogSoftmax(-1))
        torch.jit.trace(model, torch.ones(2, 3))
        assert torch.autograd.gradcheck(model.double(), doubles(2, 3).requires_grad_())


def test_the_reference_gives_the_pins():
    pins = read_pins()
    with eg.use_backend("reference"):
        assert [case.name for case in wide.cases if digests(case) != pins[case.name]] == []
