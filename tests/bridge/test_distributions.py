"""The samplers behind `torch.distributions` against their laws, with fixed seeds."""

import mpmath
import pytest
import torch
from torch import distributions as d
from torch import tensor

import exactgrad as eg
from exactgrad.torch import exact
from support.torch_cases import bits

N = 3000
# Kolmogorov's statistic passes this once in a thousand samples.
LIMIT = 1.95 / N**0.5


def drawn(make, count=N):
    with exact():
        torch.manual_seed(0)
        return make().sample((count,))


def calls():
    """Also what the kernel table's coverage counts."""
    a = tensor([0.3, 4.0], requires_grad=True)
    samples = [d.Gamma(a, 2.0).rsample(), d.Dirichlet(a).rsample()]
    samples += torch.autograd.grad((samples[0] * samples[1]).sum(), a)
    samples += [torch.poisson(a * 9), torch.binomial(tensor([5.0, 500]), tensor([0.8, 0.3]))]
    samples += [torch.empty(3).cauchy_(), torch.empty(3).log_normal_()]
    return [*samples, torch.empty(3).geometric_(0.3), torch.rrelu(-a, training=True)]


def distance(shares):
    """From the uniform distribution."""
    return (shares.sort().values - (torch.arange(N) + 0.5) / N).abs().max() + 0.5 / N


def beta_cdf(a, b, x):
    return mpmath.betainc(a, b, 0, x, regularized=True)


@pytest.mark.parametrize("a", [0.1, 0.9, 1.0, 7.5, 1e5])
def test_gamma(a):
    x = drawn(lambda: d.Gamma(a, 2.0)).double()
    assert distance(torch.igamma(tensor(a).double(), 2 * x)) < LIMIT


@pytest.mark.parametrize(("a", "b"), [(0.5, 0.5), (2.0, 5.0)])
def test_beta(a, b):
    x = drawn(lambda: d.Beta(a, b))
    assert distance(tensor([mpmath.fp.betainc(a, b, 0, y, True) for y in x.tolist()])) < LIMIT


def test_a_dirichlet_of_tiny_concentrations_picks_one_corner():
    x = drawn(lambda: d.Dirichlet(tensor([1e-5, 3e-5])), 1000)
    assert (x > 0).all()
    assert (x < 1).all()
    assert (x.sum(1) - 1).abs().max() < 1e-6
    assert abs(x[:, 0].mean() - 0.25) < 0.045


@pytest.mark.parametrize(
    ("law", "fill"), [(d.Cauchy, torch.Tensor.cauchy_), (d.LogNormal, torch.Tensor.log_normal_)]
)
def test_continuous_fills(law, fill):
    with exact():
        torch.manual_seed(0)
        x = fill(torch.empty(N), 0.3, 1.7)
    assert distance(law(0.3, 1.7).cdf(x.double())) < LIMIT


def count_distance(x, law):
    counts = torch.arange(int(x.max()) + 1, dtype=torch.float64)
    found = torch.bincount(x.long()).cumsum(0) / N
    return (found - law.log_prob(counts).exp().cumsum(0)).abs().max()


@pytest.mark.parametrize(
    ("law", "parameters"),
    [
        *((d.Poisson, [rate]) for rate in (0.2, 9.9, 10, 1e6)),
        *((d.Binomial, pair) for pair in ((1, 0.3), (12, 0.9), (20, 0.5), (1e6, 0.7), (1e6, 3e-6))),
    ],
)
def test_counts(law, parameters):
    x = drawn(lambda: law(*tensor(parameters, dtype=torch.float32)))
    assert count_distance(x, law(*tensor(parameters, dtype=torch.float64))) < LIMIT


def test_geometric_counts_trials():
    with exact():
        torch.manual_seed(0)
        x = torch.empty(N, dtype=torch.int64).geometric_(0.2)
    assert count_distance(x - 1, d.Geometric(tensor(0.2).double())) < LIMIT


def test_rrelu_draws_uniform_slopes_below_zero():
    with exact():
        torch.manual_seed(0)
        x = tensor([-2.0, 3.0]).repeat(N, 1).requires_grad_()
        y = torch.rrelu(x, 0.25, 0.75, training=True)
        y.sum().backward()
    assert distance(2 * x.grad[:, 0] - 0.5) < LIMIT
    assert (x.grad[:, 1] == 1).all()
    assert y.equal(x * x.grad)


def test_certain_outcomes():
    with exact():
        assert torch.poisson(torch.zeros(2)).tolist() == [0, 0]
        assert torch.binomial(tensor([0.0, 50, 50]), tensor([0.5, 0, 1])).tolist() == [0, 0, 50]
        assert torch._standard_gamma(torch.zeros(1)) == torch.finfo().tiny
        assert torch._sample_dirichlet(torch.ones(0, 3)).shape == (0, 3)


@pytest.mark.parametrize("value", [-1.0, float("nan"), float("inf")])
def test_a_bad_concentration_is_refused(value):
    with exact(), pytest.raises(eg.NotCoveredError, match="a concentration must be between"):
        torch._standard_gamma(tensor([value]))


@pytest.mark.parametrize("a", [2**-7, 0.5, 1, 6, 900])
def test_gamma_gradient_keeps_the_quantile(a):
    x = tensor([a / 1024, a * 0.9, a + 0.99, a + 1, a + 4 * a**0.5 + 9])
    with exact():
        found = torch._standard_gamma_grad(torch.full_like(x, a), x)
    with mpmath.workprec(200):
        for y, slope in zip(map(mpmath.mpf, x.tolist()), found.tolist(), strict=True):
            change = mpmath.diff(lambda a, y=y: mpmath.gammainc(a, 0, y, regularized=True), a)
            density = y ** (a - 1) * mpmath.exp(-y) / mpmath.gamma(a)
            assert slope == pytest.approx(float(-change / density), rel=2e-7, abs=0)


@pytest.mark.parametrize(("a", "b"), [(2**-6, 2**-5), (0.5, 3), (1, 1), (7, 2), (300, 200)])
def test_dirichlet_gradient_keeps_the_quantile(a, b):
    x = tensor([0.001, 0.4, 0.59, 0.61, 0.7] if a > 99 else [1e-20, 0.1, 0.5, 0.8, 0.9999])
    with exact():
        found = torch._dirichlet_grad(x, torch.full_like(x, a), torch.full_like(x, a + b))
    with mpmath.workprec(200):
        for y, slope in zip(map(mpmath.mpf, x.tolist()), found.tolist(), strict=True):
            change = mpmath.diff(lambda a, y=y: beta_cdf(a, b, y), a)
            density = y ** (a - 1) * (1 - y) ** (b - 1) / mpmath.beta(a, b)
            assert slope == pytest.approx(float(-change / density / (1 - y)), rel=2e-7, abs=0)


def test_every_backend_draws_the_same():
    found = []
    for name in {"reference", "numpy", "native"}.intersection(eg.available_backends()):
        with eg.use_backend(name), exact():
            torch.manual_seed(0)
            found.append(bits(calls()))
    assert all(own == found[0] for own in found)
