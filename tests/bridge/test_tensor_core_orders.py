"""`mma:CHIP` takes each product's format from its dtype. `runs:fma` reaches the products too."""

import runpy
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import exactgrad as eg
from exactgrad import softfloat as sf
from exactgrad.backends.backend import observe_calls
from exactgrad.recipes.accuracy import errors_of
from exactgrad.recipes.datasets import example_of
from exactgrad.recipes.pretrained import ScoreSettings
from exactgrad.torch import exact
from support.tiny_models import tiny_model
from support.torch_cases import bits, normal
from support.torch_llama import llama_loss

X, W = normal(3, 40), normal(40, 2)
WORK = {
    "linear": (functional.linear, X, normal(4, 40), normal(4)),
    "bmm": (torch.bmm, normal(2, 3, 9), normal(2, 9, 2)),
    "convolution": (functional.conv2d, normal(1, 2, 4, 4), normal(2, 2, 3, 3)),
    "attention": (functional.scaled_dot_product_attention, *normal(3, 1, 2, 5, 8)),
    "unfused attention": (functional.scaled_dot_product_attention, *normal(3, 2, 5, 8)),
    "bilinear": (functional.bilinear, normal(2, 3), normal(2, 4), normal(2, 3, 4)),
}


def products(order, name, dtype, context=nullcontext):
    """The format of each product, forward and backward, or None; and the results' bits."""
    function, *values = WORK[name]
    operands, formats = [x.to(dtype, copy=True).requires_grad_() for x in values], set()

    def note(call):
        if call.primitive == "matmul":
            formats.add(getattr(call.backend.order, "format", None))

    with exact(), eg.use_order(order), observe_calls(note):
        with context():
            y = function(*operands)
        y.backward(y.detach())
    return formats, bits([x.detach().double() for x in (y, *(x.grad for x in operands))])


@pytest.mark.parametrize("name", WORK)
def test_the_format_is_the_dtypes(name):
    for dtype, format in ((torch.bfloat16, "bfloat16"), (torch.float16, "binary16")):
        found = products("mma:a100", name, dtype)
        assert found == products(f"mma:a100:{format}", name, dtype)
        assert found[0] == {format}
    for dtype in (torch.float32, torch.float64):
        assert products("mma:a100", name, dtype) == products("runs", name, dtype)


@pytest.mark.parametrize("name", ["linear", "convolution", "attention", "unfused attention"])
def test_autocast_needs_no_edit(name):
    formats, _ = products("mma:h100", name, torch.float32, lambda: torch.autocast("cpu"))
    assert formats == {"bfloat16"}


@pytest.mark.parametrize("name", WORK)
def test_a_dtype_that_the_chip_lacks_is_refused(name):
    with pytest.raises(eg.NotCoveredError, match="'bfloat16'; there are v100 with binary16"):
        products("mma:v100", name, torch.bfloat16)


@pytest.mark.parametrize(
    ("groups", "settings"),
    [
        (4, {"is_causal": True, "scale": -0.3}),
        (2, {"enable_gqa": True, "attn_mask": normal(5, 6) > 0}),
        (1, {"attn_mask": normal(5, 6).half()}),
    ],
)
def test_attention_with_dropout_is_pytorchs_but_on_tensor_cores(groups, settings):
    values = normal(2, 4, 5, 8), *normal(2, 2, groups, 6, 8)
    attend = partial(functional.scaled_dot_product_attention, dropout_p=0.25, **settings)

    def results(order):
        operands = [x.half().requires_grad_() for x in values]
        with exact(), eg.use_order(order):
            torch.manual_seed(0)
            y = attend(*operands)
            y.backward(y.detach())
            with torch.inference_mode():
                torch.manual_seed(0)
                assert torch.equal(attend(*operands), y)
        return y, *(x.grad for x in operands)

    for ours, pytorchs in zip(results("mma:h100"), results("runs"), strict=True):
        assert not torch.equal(ours, pytorchs)
        torch.testing.assert_close(ours, pytorchs, atol=0.02, rtol=0.01)


def test_torch_func_is_refused_on_unfused_attention():
    attend, *values = WORK["unfused attention"]
    with exact(), eg.use_order("mma:h100"), pytest.raises(eg.NotCoveredError, match="unfused"):
        torch.func.grad(lambda *qkv: attend(*qkv).sum())(*(x.half() for x in values))


def test_only_products_need_the_format():
    with exact(), eg.use_order("mma:v100"):
        assert torch.ones(3, dtype=torch.bfloat16).sum().item() == 3


def test_a_named_format_takes_float32_products():
    x, w = (t.bfloat16().float() for t in (X, W))
    rows, columns = (t.contiguous().numpy().view("u4").tolist() for t in (x, w.T))
    with exact(), eg.use_order("mma:h100:bfloat16"):
        found = (X @ W).numpy().view("u4").tolist()
    assert found == [[sf.mma(row, column, 0) for column in columns] for row in rows]


def test_a_factorisation_is_no_matrix_product():
    a = X @ X.T
    with exact():
        right = torch.linalg.cholesky(a)
        with eg.use_order("mma:h100:bfloat16"):
            assert torch.equal(torch.linalg.cholesky(a), right)


def test_the_comparison_with_a_gpu_tells_emulated_chips_apart():
    compare = runpy.run_path(str(Path(__file__).parents[1] / "cuda" / "compare_tensor_cores.py"))

    def h100(a, b):
        with exact(), eg.use_order("mma:h100:tf32" if a.dtype is torch.float32 else "mma:h100"):
            return a @ b

    _, *rows = compare["report"](h100, compare["DTYPES"], [(16, 64, 16)])
    assert [row[2] for row in rows] == ["h100, h200, b200"] * 3
    _, row = compare["report"](lambda a, b: h100(a, b) + 1, ["bfloat16"], [(2, 8, 2)])
    assert row[2].startswith("none; ")


def test_scores_errors_are_those_against_pytorchs_binary64():
    model, ids = tiny_model(tie_word_embeddings=True), [3, 1, 4, 1, 5]
    with eg.use_backend("numpy"), eg.use_order("mma:h100:bfloat16"):
        found = errors_of(ScoreSettings(8, 4, grads=True), model, [example_of(ids)])
        model.zero_grad()
        model.loss(ids).backward()
    named = dict(model.named_parameters())
    wide = {name: torch.tensor(x.numpy()).double().requires_grad_() for name, x in named.items()}
    loss = llama_loss(wide, torch.tensor(ids), model.config)
    loss.backward()
    true = torch.cat([x.grad.flatten() for x in wide.values()])
    ours = torch.cat([torch.tensor(x.grad.numpy()).flatten() for x in named.values()])
    assert found.binary64_loss == pytest.approx(loss.item(), rel=1e-9)
    assert found.gradient_error == pytest.approx(
        float((ours - true).norm() / true.norm()), rel=1e-4
    )


def test_products_are_fused_under_runs_fma():
    a = 1 + 2.0**-12
    x, y = torch.tensor([[-1 - 2.0**-11, a]]), torch.tensor([[1, a]])
    with exact(), eg.use_order("runs:fma"):
        found = x @ y.T, x[0] @ y[0], functional.conv1d(x[None], y[None]), (x * y).sum()
    assert [value.item() for value in found] == [2.0**-24] * 3 + [0]
