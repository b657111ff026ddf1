"""What the names of a first course do beyond their values: tests/bridge holds those to PyTorch."""

import copy

import numpy as np
import pytest

import exactgrad as eg
from exactgrad import nn, suggestions
from exactgrad.nn import functional
from support.expressions import EXPRESSIONS, IDS, evaluate, operands
from support.floats import assert_same_bits

OWNERS = {
    "Tensor": eg.ones(2),
    **{m.__name__: m for m in (eg, nn, functional, eg.optim, eg.autograd)},
}


@pytest.fixture(autouse=True)
def _on_numpy():
    with eg.use_backend("numpy"):
        yield


def run(expression):
    tensors = {name: eg.tensor(x) for name, x in operands().items()}
    return evaluate(expression, eg, tensors, np.array(IDS))


def test_every_expression_runs_without_pytorch():
    assert all(run(expression) is not None for expression in EXPRESSIONS)


def test_a_name_that_we_lack_is_answered_with_ours():
    for (owner, name), advice in suggestions._SUGGESTIONS.items():
        if hasattr(OWNERS[owner], name):
            assert (owner, name) == ("Tensor", "square")
            continue
        with pytest.raises(AttributeError) as caught:
            getattr(OWNERS[owner], name)
        assert str(caught.value).endswith(f"has no attribute {name!r}: {advice}")
    with pytest.raises(AttributeError, match=r"x = x\.clamp\("):
        run("x.clamp_(0)")
    with pytest.raises(AttributeError, match=r"has no attribute 'nonsense'$"):
        run("x.nonsense")


def test_draws_are_the_generators():
    eg.manual_seed(3)
    same = eg.random.Generator(3)
    assert_same_bits(eg.randn(2, 3), same.normal((2, 3)))
    assert_same_bits(eg.rand_like([1, 2]), same.uniform(2))
    assert eg.randint(9, (20,)).tolist() == same.integers(0, 9, 20).tolist()
    assert eg.randperm(20).tolist() == np.argsort(same.integers(0, 2**63, 20)).tolist()


def test_dropout_keeps_the_mean_and_masks_the_gradient():
    x = eg.ones(10_000, requires_grad=True)
    y = nn.Dropout(0.75, generator=eg.random.Generator(0))(x)
    y.sum().backward()
    assert set(y.tolist()) == {0, 4}
    assert abs(y.mean().item() - 1) < 0.06
    assert_same_bits(x.grad, y)


def test_running_statistics_are_saved_and_are_no_parameters():
    trained, fresh = (nn.Sequential(nn.BatchNorm1d(2)) for _ in range(2))
    before = trained.state_dict()
    trained([[1, 2], [3, 8]])
    assert before["0.running_mean"].tolist() == [0, 0]
    assert len(list(trained.parameters())) == 2
    fresh.load_state_dict(trained.state_dict())
    for model in (fresh, copy.deepcopy(trained)):
        assert_same_bits(model.eval()([[5, 5]]), trained.eval()([[5, 5]]))
    with pytest.raises(eg.ArgumentError, match=r"no value for 0\.running_mean"):
        fresh.load_state_dict(dict(trained.named_parameters()))


@pytest.mark.parametrize("function", [eg.std, eg.norm, lambda x: eg.norm(x, 3)])
def test_a_kink_at_zero_has_no_gradient(function):
    assert eg.autograd.vjp(function, eg.zeros(3))[1].tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("torch.arange(0, 1, 0)", "do not lead"),
        ("torch.arange(1, 0)", "do not lead"),
        ("torch.arange(1e12)", "limit"),
        ("torch.linspace(0, 1, -1)", "at least 0"),
        ("torch.randint(0, 5)", "needs a size"),
        ("x.clamp()", "min or max"),
        ("x.var(0, True, correction=0)", "not both"),
        ("x.norm('nuc')", "number or 'fro'"),
        ("x[:0].min()", "no largest or least"),
        ("x.dot(z)", "two 1-D"),
        ("b.t()", "at most two axes"),
        ("v.tril()", "two axes"),
        ("v.masked_fill(x > 0, 0)", "does not fit"),
        ("x.split([1, 1])", "do not add up"),
        ("x.split(0)", "at least 1"),
        ("x.__setitem__(0, 1)", "never changed in place"),
        ("torch.einsum('ij,jk', x)", "2 operands, not 1"),
        ("torch.einsum('ij,jk', x, z)", "'j' has different sizes"),
        ("torch.einsum('ii', x[:1])", "'i' has different sizes"),
        ("torch.einsum('i', x)", "do not fit"),
        ("torch.einsum('ij->k', x)", "has a new one"),
        ("torch.einsum('i1', x)", "letters"),
        ("F.binary_cross_entropy(x, t)", "between 0 and 1"),
        ("F.binary_cross_entropy(p, t, b)", "do not fit"),
        ("F.binary_cross_entropy_with_logits(x[:, :1], t[:, 0])", "same shape"),
        ("F.l1_loss(x[:, :1], z[:, 0])", "same shape"),
        ("nn.MSELoss(reduction='avg')", "reduction"),
        ("F.cross_entropy(x, [0, 1, 4])", "out of range"),
        ("F.cross_entropy(x, p[:, 0])", "whole numbers"),
        ("F.cross_entropy(b, [[0, 1, 2]] * 2)", "axis 1"),
        ("F.one_hot(ids, 2)", "out of range"),
        ("nn.Dropout(1.5)", "at most 1"),
        ("nn.BatchNorm1d(3)(x)", "cannot take shape"),
        ("nn.BatchNorm1d(4)(x[:1])", "two values"),
    ],
)
def test_bad_input_is_refused(expression, words):
    with pytest.raises(eg.ExactGradError, match=words):
        run(expression)


def test_importing_every_name_keeps_pythons_min():
    names = {}
    exec("from exactgrad import *\nleast = min(3, 4)", names)
    assert names["least"] == 3
    assert names["std"] is eg.std


@pytest.mark.parametrize("extreme", [eg.max, eg.min, eg.Tensor.max])
def test_the_extreme_of_two_tensors_is_told_its_name(extreme):
    with pytest.raises(eg.ArgumentTypeError, match="use maximum or minimum"):
        extreme(eg.ones(2), eg.zeros(2))
