"""bfloat16 and float16: the float32 kernel's results, rounded once, in PyTorch's own types."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

import exactgrad as eg
from exactgrad.torch import exact
from exactgrad.torch.kernels.table import KERNELS
from exactgrad.torch.mode import compute, observing, outputs
from support.bridge_pins import CASES as PINNED
from support.bridge_pins import digests
from support.torch_cases import bits, normal

aten = torch.ops.aten
ORACLES = {torch.bfloat16: ml_dtypes.bfloat16, torch.float16: np.float16}
each_type = pytest.mark.parametrize("dtype", ORACLES, ids=str)
X, W = normal(6, 5), normal(5)


def rounded(x, dtype):
    """By the oracle, and back in float32."""
    with np.errstate(all="ignore"):
        return torch.from_numpy(x.numpy(force=True).astype(ORACLES[dtype]).astype(np.float32))


def same(ours, wanted):
    return bits([ours.float().nan_to_num(7, 8, 9)]) == bits([wanted.float().nan_to_num(7, 8, 9)])


def calls():
    """For the check that no kernel goes untested."""
    test_grad_scaler_skips_and_scales_as_pytorchs_does(False)
    torch._grouped_mm(normal(2, 4, 4), normal(2, 4, 4))
    for ends in ((W[0], W[1]), (W[0], 3), (3, W[0])):
        torch.linspace(*ends, 3)


def _cast(values, dtype):
    def cast(x):
        return x.detach().to(dtype, copy=True) if x.is_floating_point() else x

    return tree_map_only(torch.Tensor, cast, values)


@pytest.fixture(scope="module")
def one_call_of_each_kernel():
    found = {}

    def keep(operator, args, kwargs, results):
        kernel, leaves = KERNELS.get(operator), tree_leaves((args, kwargs))
        dtypes = {x.dtype for x in leaves if torch.is_tensor(x) and x.is_floating_point()}
        is_plain = kernel and kernel.style != "random" and kernel.widened and not kernel.typed
        names_a_type = any(isinstance(x, torch.dtype) for x in leaves)
        if is_plain and dtypes == {torch.float32} and not names_a_type:
            found.setdefault(operator, _cast((args, kwargs), torch.float32))

    with observing(keep):
        for case in PINNED.values():
            if not (case.order or case.special):
                digests(case)
    return found


@each_type
def test_every_kernel_rounds_its_float32_results_once(dtype, one_call_of_each_kernel):
    assert len(one_call_of_each_kernel) > 150
    wrong, refused = [], []
    for operator, call in one_call_of_each_kernel.items():
        narrow = _cast(call, dtype)
        try:
            wide = compute(operator, *_cast(narrow, torch.float32))
        except RuntimeError:  # the rounded operands are not valid
            continue
        try:
            ours = compute(operator, *narrow)
        except eg.NotCoveredError:
            refused.append(operator)
            continue
        for got, want in zip(ours, wide, strict=True):
            if not same(got, rounded(want, dtype) if got.dtype is dtype else want):
                wrong.append(f"the bits of {operator}")
        try:
            theirs = outputs(operator, *narrow, operator(*narrow[0], **narrow[1]))
        except RuntimeError:  # PyTorch has no such kernel
            continue
        if len(theirs) == len(ours) and [x.dtype for x in ours] != [x.dtype for x in theirs]:
            wrong.append(f"the types of {operator}")
    # PyTorch adds bincount's narrow weights up in float64.
    assert (wrong, refused) == ([], [aten.bincount.default])


MIXTURES = {
    "with float32": lambda x: x * W,
    "with the other": lambda x: x + W.to(next(iter(ORACLES.keys() - {x.dtype}))),
    "with integers": lambda x: x * torch.arange(5),
    "with no axes": lambda x: (x * W[0], x * W[0].double(), x[0, 0] * W, x[0, 0] * W[0]),
    "in place": lambda x: (x.clone().add_(W), X.clone().mul_(x)),
    "out": lambda x: (torch.exp(x, out=torch.empty(0)), torch.exp(X, out=x.clone())),
    "dtype": lambda x: (x.sum(dtype=torch.float32), X.sum(0, dtype=x.dtype), x.cumsum(0)),
    "softmax dtype": lambda x: x.softmax(1, dtype=torch.float32),
    "sum out": lambda x: torch.sum(x, 0, out=torch.empty(0)),
    "transposed": lambda x: (x.T.exp(), x.T[::2] + x[:1, :1].expand(3, 6)),
    "layer norm": lambda x: aten.native_layer_norm(x, [5], W, W, 1e-5),
    "batch norm": lambda x: aten.native_batch_norm(x, W, W, W.clone(), W.abs(), True, 0.1, 1e-5),
    "losses": lambda x: (functional.mse_loss(x, X), functional.huber_loss(x, X)),
    "foreach": lambda x: [*torch._foreach_mul([x, X], 0.3), *torch._foreach_norm([x, X])],
    "largest": lambda x: (x / 0).nan_to_num(),
    "empty": lambda x: (x[:0].exp(), x[:0].sum(0)),
}


@each_type
@pytest.mark.parametrize("mix", MIXTURES.values(), ids=MIXTURES)
def test_mixtures_have_pytorchs_types_and_layouts(mix, dtype):
    theirs = tree_leaves(mix(X.to(dtype)))
    for _ in range(2):  # PyTorch is asked only the first time
        with exact():
            ours = tree_leaves(mix(X.to(dtype)))
        torch.testing.assert_close(ours, theirs, rtol=0.02, atol=0.02, check_stride=True)


@each_type
def test_a_mixture_that_pytorch_refuses_gets_its_error(dtype):
    with exact(), pytest.raises(RuntimeError, match=r"same dtype|expected scalar type"):
        X.to(dtype) @ X.T


@each_type
def test_numbers_and_wider_operands_are_not_rounded_first(dtype):
    x, other = normal(500).to(dtype), normal(500)
    with exact():
        ours = x + 0.1, x + torch.tensor(0.1), x.clone().add_(other)
    for got, addend in zip(ours, (0.1, 0.1, other), strict=True):
        assert same(got, rounded(x.float() + addend, dtype))


@each_type
def test_random_tensors_are_the_float32_ones_rounded(dtype):
    def draw(function, dtype):
        with exact():
            return function(20000, dtype=dtype, generator=torch.Generator().manual_seed(1))

    assert same(draw(torch.randn, dtype), rounded(draw(torch.randn, torch.float32), dtype))
    uniform = rounded(draw(torch.rand, torch.float32), dtype)
    assert uniform.max() == 1
    assert same(draw(torch.rand, dtype), uniform % 1)


@each_type
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_a_fused_step_rounds_once_and_foreach_is_the_plain_form(kind, dtype):
    def step(own, **form):
        p = X.to(dtype).to(own).requires_grad_()
        p.grad = X.flip(0).to(dtype).to(own)
        with exact():
            kind([p], lr=0.1, weight_decay=0.3, **form).step()
        return p.detach()

    assert same(step(dtype, fused=True), rounded(step(torch.float32), dtype))
    assert same(step(dtype, foreach=True), step(dtype, foreach=False))


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_skips_and_scales_as_pytorchs_does(fused):
    def train():
        p, scales = W.clone().requires_grad_(), []
        optimizer = torch.optim.SGD([p], lr=0.01, fused=fused)
        scaler = torch.amp.GradScaler("cpu", 1e5, 1.7, 0.3, growth_interval=2)
        for _ in range(12):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = (X @ p[:, None]).float().sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return p.detach(), scales

    with exact():
        ours, scales = train()
    theirs, their_scales = train()
    assert scales == their_scales != sorted(scales, reverse=True)
    assert not torch.equal(ours, W)
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)


def test_no_widened_copy_outlives_its_call():
    weights = [torch.ones(256, 256).bfloat16().requires_grad_() for _ in range(20)]
    optimizer, x = torch.optim.SGD(weights, fused=True), torch.zeros(1, 256).bfloat16()
    for weight in weights:
        weight.grad = torch.zeros_like(weight)
    with eg.use_backend("numpy"), exact():
        (x @ weights[0]).sum()
        tracemalloc.start()
        try:
            for weight in weights:
                x = x @ weight
            optimizer.step()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < sum(4 * weight.numel() for weight in weights) / 2


@pytest.mark.parametrize("dtype", [torch.float32, *ORACLES], ids=str)
@pytest.mark.parametrize("ranks", [(2, 3), (3, 2), (2, 2), (3, 3)], ids=str)
def test_grouped_products_are_pytorchs_where_every_sum_is_exact(ranks, dtype):
    def run():
        a, b = (x.clone().requires_grad_() for x in operands)
        y = torch._grouped_mm(a, b, offs)
        return y, *torch.autograd.grad(y, (a, b), y.detach().sign())

    operands = [normal(*(3, 16, 16)[-rank:]).round().to(dtype) for rank in ranks]
    offs = None if ranks == (3, 3) else torch.tensor([8, 8, 16], dtype=torch.int32)
    with exact():
        ours = run()
    torch.testing.assert_close(ours, run(), rtol=0, atol=0, check_stride=True)
