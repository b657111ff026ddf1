"""Random tensors come from our generator, and follow PyTorch's seeds and state."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.nn import init
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import exactgrad as eg
from exactgrad.torch import exact
from support.torch_cases import bits, normal

N = 4000
BLANK, WEIGHTS = torch.zeros(N), torch.tensor([0.5, 0.0, 2.0, 1.5])
WITH_GENERATOR = [
    partial(torch.rand, N),
    partial(torch.randn, N),
    partial(torch.rand_like, BLANK),
    partial(torch.randn_like, BLANK),
    partial(torch.randint, 7, (N,)),
    partial(torch.randint, -3, 4, (N,), dtype=torch.float32),
    partial(torch.randperm, N),
    partial(torch.normal, 2.0, 3.0, (N,)),
    partial(torch.normal, BLANK + 1, 2.0),
    partial(torch.normal, 1.0, BLANK + 2),
    partial(torch.normal, BLANK + 1, BLANK + 2),
    partial(torch.bernoulli, BLANK + 0.2),
    partial(torch.bernoulli, BLANK, 0.7),
    partial(torch.multinomial, WEIGHTS, N, True),
    partial(torch.multinomial, WEIGHTS.expand(N, 4), 1),
    partial(torch.multinomial, WEIGHTS.expand(N, 4), 2),
    lambda **given: torch.rand(N, out=torch.empty(0), **given),
    lambda **given: BLANK.clone().exponential_(2, **given),
    lambda **given: BLANK.bool().bernoulli_(BLANK + 0.3, **given),
    lambda **given: BLANK.byte().random_(**given),
    lambda **given: BLANK.long().random_(5, **given),
    lambda **given: BLANK.long().random_(-5, None, **given),
    lambda **given: init.trunc_normal_(BLANK.clone(), **given),
    lambda **given: init.trunc_normal_(BLANK.clone(), a=1, b=2, **given),
    lambda **given: init.kaiming_uniform_(torch.empty(N // 10, 10), **given),
]
DRAWS = [
    *WITH_GENERATOR,
    partial(torch.randint_like, BLANK, 5),
    partial(torch.randint_like, BLANK, 2, 5),
    partial(F.dropout, BLANK + 1, 0.25),
    lambda: torch.native_dropout(BLANK + 1, 0.25, True)[0],
]


def calls():
    """For the check that no kernel goes untested."""
    for draw in DRAWS:
        draw()
    for draw in WITH_GENERATOR:
        draw(generator=torch.Generator())


@pytest.mark.parametrize("draw", DRAWS)
def test_has_pytorchs_distribution(draw):
    torch.manual_seed(1)
    plain = draw()
    with exact():
        ours = draw()
    assert (ours.dtype, ours.shape) == (plain.dtype, plain.shape)
    # Kolmogorov and Smirnov's distance, which chance takes past this limit once in 10,000 times.
    a, b = (np.sort(x.double().numpy().ravel()) for x in (ours, plain))
    gaps = np.searchsorted(a, a, "right") - np.searchsorted(b, a, "right")
    assert abs(gaps).max() / len(a) < 0.05


@pytest.mark.parametrize("draw", WITH_GENERATOR)
def test_follows_the_seed_and_a_given_generator(draw):
    torch.manual_seed(5)
    with exact():
        first, second = draw(), draw()
        torch.manual_seed(5)
        with eg.use_backend("numpy"):
            given = draw(generator=torch.Generator().manual_seed(5))
        again = draw()
    assert bits([first]) == bits([given]) == bits([again]) != bits([second])


def test_is_our_generator_seeded_with_one_of_pytorchs_integers():
    torch.manual_seed(3)
    seed = torch.empty((), dtype=torch.int64).random_().item()
    torch.manual_seed(3)
    with exact():
        ours = torch.empty(5, 3).T.normal_(1, 2)
    assert np.array_equal(ours.numpy(), eg.random.Generator(seed).normal((3, 5), 1, 2).numpy())


def test_state_can_be_saved_and_forked():
    with exact():
        state = torch.get_rng_state()
        with torch.random.fork_rng():
            forked = torch.randn(4)
        first = torch.randn(4)
        torch.set_rng_state(state)
        assert bits([forked]) == bits([first]) == bits([torch.randn(4)])


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_repeats_the_dropout(reentrant):
    def block(x):
        return F.dropout(x.sin(), 0.5).exp()

    x, gradients = normal(50).requires_grad_(), []
    for run in (block, partial(checkpoint, block, use_reentrant=reentrant)):
        torch.manual_seed(0)
        with exact():
            run(x).backward(torch.ones(50))
        gradients.append(x.grad)
        x.grad = None
    assert torch.equal(*gradients)


def test_a_loader_shuffles_by_the_seed():
    def epoch(seed):
        torch.manual_seed(seed)
        with exact():
            return torch.cat(list(DataLoader(range(20), batch_size=6, shuffle=True))).tolist()

    assert epoch(0) == epoch(0) != epoch(1)
    assert sorted(epoch(0)) == list(range(20))
