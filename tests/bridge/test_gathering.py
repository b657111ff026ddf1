"""Pooling in three axes, reductions at indices, distances, and the losses that pick by class."""

from math import inf

import pytest
import torch
from torch.nn import functional as fn

from exactgrad.torch import exact
from support.torch_cases import case, check_against_pytorch, check_backends_agree, normal

pytestmark = pytest.mark.filterwarnings("ignore:.*(is in beta|reduce argument of torch.scatter)")

aten = torch.ops.aten
ids = torch.tensor
volume, table, source, scores = normal(1, 2, 3, 4, 5), normal(4, 3), normal(3, 3), normal(3, 4)
index = ids([[0, 1, 1], [0, 3, 1], [0, 1, 2]])
words, offsets = ids([1, 3, 3, 0, 2, 1]), ids([0, 3, 3])


def with_offsets(pool, x, *sizes):
    samples = torch.linspace(0.1, 0.9, 2 * (x.ndim - 2), dtype=x.dtype).view(1, 2, -1)
    return pool(x, *sizes, samples)


def ctc(x, *args, **options):
    return fn.ctc_loss(x.log_softmax(-1), *args, **options)


def ctc_backward(x):
    x, settings = x.log_softmax(-1), (labels, (5, 4), (3, 0))
    return aten._ctc_loss_backward(x[0, :, 0], x, *settings, *aten._ctc_loss(x, *settings), 0)


labels, frames = ids([[1, 1, 2], [2, 1, 1]]), normal(5, 2, 3)

CASES = [
    case(fn.max_pool3d, volume, 2, 2, 1, ceil_mode=True, return_indices=True),
    case(fn.adaptive_max_pool3d, volume[0], (2, 3, 2), True),
    case(fn.avg_pool3d, volume, 3, 2, 1, True),
    case(fn.adaptive_avg_pool3d, volume, (2, 3, 2)),
    case(with_offsets, aten.fractional_max_pool2d, normal(1, 2, 7, 9), (2, 3), (4, 5)),
    case(with_offsets, aten.fractional_max_pool3d, volume, (1, 2, 2), (2, 2, 3)),
    case(lambda x: fn.max_unpool2d(*fn.max_pool2d_with_indices(x, 2), 2), normal(2, 4, 6)),
    case(lambda x: fn.max_unpool3d(*fn.max_pool3d_with_indices(x, 2), 2), normal(1, 2, 2, 4)),
    *(
        case(torch.scatter_reduce, table, 0, index, source, how, **options)
        for how in ("sum", "prod", "mean", "amax", "amin")
        for options in ({"backward": how != "prod"}, {"include_self": False, "backward": False})
    ),
    case(torch.index_reduce, table, 1, ids([2, 0, 2]), normal(4, 3), "mean"),
    case(torch.scatter, table, 0, index, source, reduce="multiply", backward=False),
    case(torch.scatter, table, 0, index, 0.3, reduce="add", backward=False),
    *(
        case(fn.embedding_bag, words, table, offsets, mode=mode, padding_idx=0)
        for mode in ("sum", "mean", "max")
    ),
    case(fn.embedding_bag, words, table, ids([0, 2, 6]), include_last_offset=True, backward=False),
    case(lambda *a: aten.embedding_bag(*a)[0], table, words, offsets, False, 0, False, normal(6)),
    case(fn.embedding, words, table, max_norm=1.2),
    *(case(torch.cdist, normal(2, 2, 3), table, p) for p in (0, 0.5, 1, 2, 3, inf)),
    case(torch.cdist, source, table, compute_mode="use_mm_for_euclid_dist"),
    case(fn.pdist, table, 1.5),
    case(torch._weight_norm, frames, normal(5, 1, 1), 0),
    case(torch._weight_norm, frames, normal(1, 1, 3), 2),
    case(fn.bilinear, source, scores, normal(2, 3, 4)),
    case(ctc, frames, labels, (5, 4), (3, 0)),
    case(ctc, frames, ids([1, 1, 2, 2, 1]), ids([5, 2]), ids([3, 2]), reduction="none"),
    case(ctc, frames, labels, ids([3, 5]), ids([3, 3]), zero_infinity=True),
    case(ctc_backward, frames, backward=False),
    case(lambda x: fn.soft_margin_loss(x, torch.ones_like(x).tril() * 2 - 1), scores),
    case(lambda x: fn.multi_margin_loss(x, ids([3, 0, 1]), 2, 0.7, x[0].detach()), scores),
    case(fn.multi_margin_loss, scores[0], ids(2), reduction="none"),
    case(fn.multilabel_margin_loss, scores, ids([[3, 0, -1, 1], [-1, 0, 0, 0], [2, 2, 1, -1]])),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_it_agrees_with_pytorch_in_float64(case):
    check_against_pytorch(case)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_backends_give_the_same_bits(case):
    check_backends_agree(case)


@pytest.mark.parametrize("scale", [2.0**100, 2.0**-100])
def test_lengths_survive_squares_that_are_out_of_range(scale):
    x = torch.tensor([[3 * scale, 4 * scale]])
    with exact():
        assert torch.cdist(x, 0 * x).item() == 5 * scale
        assert torch._weight_norm(x, torch.tensor([[5.0]])).tolist() == [[3, 4]]


def test_a_large_soft_margin_does_not_overflow():
    with exact():
        assert fn.soft_margin_loss(torch.tensor([-200.0]), torch.ones(1)) == 200
