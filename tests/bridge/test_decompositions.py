"""The operators that run as PyTorch's decompositions."""

import pytest
import torch
from torch.nn import functional

from support.torch_cases import case, check_against_pytorch, check_backends_agree, normal

X = normal(4, 3)
CASES = [
    *(case(f, X) for f in (torch.deg2rad, torch.rad2deg, torch.trace)),
    *(case(f, X, 0.3) for f in (functional.hardshrink, functional.softshrink)),
    case(torch.heaviside, X.round(), X, backward=False),
    case(torch.ops.aten._unsafe_masked_index, X, X > 0, [torch.tensor([3, 0, 3, 1])], 0.3),
    case(torch.dist, X, normal(3), 3),
    case(torch.linalg.cross, X, normal(4, 3)),
    case(torch.renorm, X, 2, 0, 1.5, backward=False),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_is_right_and_the_same_on_every_backend(case):
    check_against_pytorch(case)
    check_backends_agree(case)
