"""The mode keeps PyTorch's meaning, and fails closed."""

import io
import subprocess
import sys
from inspect import currentframe
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import special
from torch.nn.functional import binary_cross_entropy, interpolate, linear

import exactgrad as eg
from exactgrad.backends.backend import observe_calls
from exactgrad.torch import exact
from exactgrad.torch.mode import compute, observing
from support.torch_cases import bits, normal

aten = torch.ops.aten
X = normal(2, 3)
PIXELS = torch.ones(1, 3, 2, 2, dtype=torch.uint8)

REFUSED = {
    "aten.special_airy_ai.default.*neither replaced": lambda: special.airy_ai(X),
    "aten.special_bessel_j0.out.*neither replaced": lambda: special.bessel_j0(X, out=X.clone()),
    "aten.special_zeta.*neither replaced": lambda: special.zeta(torch.arange(3), 2),
    "aten._foreach_exp.*aten.exp": lambda: torch._foreach_exp([X.to(torch.float8_e5m2)]),
    "aten.add_.Tensor.*float8": lambda: X.to(torch.float8_e5m2).add_(1),
    "aten.exp.out.*float8": lambda: torch.exp(X, out=X.to(torch.float8_e5m2)),
    "aten.sin.default.*complex": lambda: (X * 1j).sin(),
    "aten.randn.*complex64": lambda: torch.randn(2, dtype=torch.complex64),
    "aten.ones.*runs on mps": lambda: aten.ones([2], device=torch.device("mps")),
    "aten.logspace": lambda: torch.logspace(0, 9, 4, dtype=torch.int64),
    "aten.upsample_bilinear2d": lambda: interpolate(PIXELS, 3, mode="bilinear"),
    "aten.put_": lambda: torch.arange(2).put_(torch.tensor([0, 0]), torch.arange(2)),
    "aten.mode": lambda: PIXELS.mode(),
    "aten._to_sparse": lambda: X.to_sparse(),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refuses_and_names_the_operation_and_the_line(message):
    with exact(), pytest.raises(eg.NotCoveredError, match=message) as caught:
        REFUSED[message]()
    assert f"{__file__}:{REFUSED[message].__code__.co_firstlineno} " in str(caught.value)


def test_blames_the_users_line_inside_a_module_and_in_the_backward_pass():
    layer, x = torch.nn.Linear(3, 2).to(torch.float8_e5m2), X.clone().requires_grad_()
    y, here = special.zeta(2, x), currentframe().f_lineno
    with exact(), pytest.raises(eg.NotCoveredError, match=f"test_mode.py:{here + 2} "):
        layer(X.to(torch.float8_e5m2))
    with exact(), pytest.raises(eg.NotCoveredError, match=f"ZetaBackward1 at .*:{here + 4} "):
        y.backward(X)


def test_flush_to_zero_is_refused_in_a_comparison():
    assert torch.set_flush_denormal(True)
    try:
        with exact(), pytest.raises(eg.FloatingPointStateError, match="flush-to-zero"):
            X.gt(0)
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: X + X.T,
        lambda: X[0].clone().add_(X),
        lambda: torch.arange(3).mul_(0.5),
        lambda: X[:1].expand(2, 3).clone().as_strided((2, 3), (0, 1)).add_(1),
        lambda: (x := X.clone().view(-1))[1:].add_(x[:-1]),
        lambda: (x := torch.ones(3, 3)).mul_(x.T),
        lambda: torch.exp((x := torch.ones(4))[1:], out=x[:-1]),
        lambda: X.clamp(),
        lambda: X - (X > 0),
        lambda: torch.arange(0, 1, -0.5),
        lambda: torch.nn.functional.gelu(X, approximate="cubic"),
        lambda: torch.empty(2).uniform_(1, 0),
        lambda: torch.randint(3, 3, (2,)),
        lambda: torch.multinomial(torch.zeros(3), 1),
        lambda: torch._foreach_add([X], [X, X]),
    ],
)
def test_mistakes_get_pytorchs_own_error(mistake):
    with pytest.raises(RuntimeError) as plain:
        mistake()
    with exact(), pytest.raises(RuntimeError) as ours:
        mistake()
    assert (ours.type, str(ours.value)) == (plain.type, str(plain.value))


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.mul_(2),
        lambda x: x[0].normal_(),
        lambda x: torch.exp(X, out=x),
        lambda x: torch._foreach_mul_([x], 2),
    ],
)
def test_a_change_in_place_shows_in_views_and_to_autograd(change):
    x = X.clone()
    with exact():
        view, y = x.T, X.clone().requires_grad_() * x
        change(x)
        assert x._version == 1
        assert torch.equal(view.T, x)
        assert not torch.equal(x, X)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.backward(X)


def test_operands_are_not_copied_and_results_are_their_own(backend):
    x, calls = X.clone(), []
    with exact(), observe_calls(calls.append):
        y = x**1
        assert np.shares_memory(calls[0].arguments[1][0], x.numpy())
        y.zero_()
        assert y.resize_(100)[:6].tolist() == [0] * 6
    assert torch.equal(x, X)


def test_what_a_script_does_beside_arithmetic_works():
    with exact():
        x = torch.from_numpy(np.array([0.1, 2.5])).float()
        assert str(x * 2) == "tensor([0.2000, 5.0000])"
        assert x.bfloat16().float().tolist() == [0.10009765625, 2.5]
        assert (torch.empty(2, 3, device="meta").double().lgamma() + 1).shape == (2, 3)
        torch.save({"x": x + 1}, file := io.BytesIO())
        assert torch.load(io.BytesIO(file.getvalue()))["x"][1] == 3.5
        assert (torch.arange(5) // 2 * 3).sum() == 12


def test_of_equal_indices_the_last_wins():
    x, count = torch.zeros(1), 200_000
    with exact():
        x[torch.zeros(count, dtype=torch.int64)] = torch.arange(count).float()
    assert x.item() == count - 1
    assert not torch.are_deterministic_algorithms_enabled()


def test_of_equal_integers_the_first_are_on_top():
    x = torch.arange(3000).view(2, -1) % 3
    with exact():
        values, indices = x.topk(40)
        assert x.T.topk(40, 0, largest=False).indices[:, 1].tolist() == list(range(0, 120, 3))
    assert (values.unique().tolist(), indices[0].tolist()) == ([2], list(range(2, 120, 3)))


def test_parts_of_one_tensor_that_pytorch_lets_meet_are_accepted():
    def change():
        x = torch.arange(1 << 18).float().view(4, -1)
        x[0].add_(x[1])
        x[:, ::2].mul_(x[:, 1::2])
        return x.sub_(x[:1].clone()).add_(x.view(4, -1)).T.mul_(2)

    with exact():
        ours = change()
    assert bits([ours]) == bits([change()])


def test_a_check_that_pytorch_does_not_make_is_a_refusal():
    wanted = r"aten.addmm.default at .*test_mode.py:\d+ cannot be exact: the offset"
    stricter = patch("exactgrad.torch.kernels.products.broadcasts", return_value=False)
    with stricter, exact(), pytest.raises(eg.NotCoveredError, match=wanted):
        linear(X, X, X[0, :2])


def test_inference_mode_has_the_bits_and_the_steps_of_no_grad():
    x, layer = normal(5, 4, 64).transpose(0, 1), torch.nn.Linear(64, 8)

    def run(context):
        seen = []
        with observing(lambda operator, *_: seen.append(operator)), exact(), context():
            return bits([layer(x)]), seen

    assert run(torch.inference_mode) == run(torch.no_grad)


def test_inference_mode_takes_parts_of_a_weight():
    layer, x = torch.nn.MultiheadAttention(4, 2), normal(3, 2, 4)
    weight = layer.in_proj_weight

    def run(context):
        with exact(), context():
            parts = [*weight.chunk(3), weight.narrow(0, 1, 2), weight.diff()]
            return bits([*parts, layer(x, x + 1, x + 2)[0]])

    assert run(torch.inference_mode) == run(torch.no_grad)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "options", [{}, {"tol": 0.1}, {"tol": torch.tensor(0.1)}, {"atol": torch.tensor(0.1)}]
)
def test_matrix_rank_writes_to_out(context, options):
    with exact(), context():
        out = torch.zeros(0, dtype=torch.int64)
        torch.linalg.matrix_rank(torch.eye(3)[None], **options, out=out)
    assert out.tolist() == [3]


def test_a_tensor_shaped_like_a_meta_one_has_our_bits():
    meta = torch.empty(1000, device="meta")
    with exact():
        for like in (torch.randn_like, torch.rand_like, torch.empty_like):
            found = []
            for model in (torch.ones(1000), meta):
                torch.manual_seed(0)
                torch.full((1000,), 7.0)  # freed, for `empty_like` to find
                found.append(bits([like(model, device="cpu")]))
            assert found[0] == found[1]
        assert not torch.nn.Linear(50, 20, device="meta").to_empty(device="cpu").weight.any()
        with pytest.raises(NotImplementedError, match="meta"):
            meta.to("cpu", torch.bfloat16)


def test_a_product_with_a_meta_weight_is_refused():
    with exact(), pytest.raises(eg.NotCoveredError, match="meta device"):
        linear(torch.ones(2, 2), torch.empty(2, 2, device="meta"))


def test_compiled_code_runs_eagerly_even_if_it_was_compiled_before():
    graphs = []

    def compiler(graph, inputs):
        graphs.append(graph)
        return lambda x: [torch.zeros(2)]

    def function(x):
        return (x.sin() * x).sum(1)

    compiled = torch.compile(function, backend=compiler)
    assert not compiled(X).any()
    with exact():
        assert bits([compiled(X)]) == bits([function(X)])
    assert len(graphs) == 1


def test_an_lstm_learns_from_packed_sequences():
    lstm, x = torch.nn.LSTM(3, 4), normal(5, 2, 3).requires_grad_()

    def gradients():
        packed = torch.nn.utils.rnn.pack_padded_sequence(x, [3, 5], enforce_sorted=False)
        return torch.autograd.grad(lstm(packed)[0].data.sum(), [x, *lstm.parameters()])

    with exact():
        ours = gradients()
    torch.testing.assert_close(ours, gradients())


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_binary_cross_entropy_has_a_gradient_for_its_target(reduction):
    def gradient(x, target, weight):
        loss = binary_cross_entropy(x, target.requires_grad_(), weight, reduction=reduction)
        return torch.autograd.grad(loss.sum(), target)[0]

    operands = X.sigmoid(), X.cos().abs(), X[0].abs()
    wanted = gradient(*(x.double() for x in operands))
    with exact():
        ours = gradient(*operands)
    torch.testing.assert_close(ours, wanted.float())


def test_nested_blocks_run_each_call_once_and_leave_nothing_behind():
    seen = []
    with observing(lambda operator, *_: seen.append(operator)), exact():
        with exact():
            torch._foreach_exp([X, X])
        X.neg()
    assert seen == [aten._foreach_exp.default, aten.neg.default]
    assert special.airy_ai(X).shape == X.shape
    assert torch.backends.mha.get_fastpath_enabled()


def test_follows_the_backend_and_the_order():
    x, calls = torch.tensor([2.0**24, 1, 1, -(2.0**24)]), []
    with eg.use_backend("reference"), exact(), observe_calls(calls.append):
        assert x.sum() == 0
        with eg.use_order("exact"):
            assert x.sum() == 2
    assert {call.backend.name for call in calls} == {"reference"}


def test_compute_leaves_its_arguments_alone():
    x = X.clone()
    with exact():
        wanted = X.exp()
    assert bits(compute(aten.exp_.default, [x], {})) == bits([wanted])
    assert bits(compute(aten._foreach_exp_.default, [[x]], {})) == bits([wanted])
    assert torch.equal(x, X)


def test_without_pytorch_one_line_names_the_extra():
    program = "import sys; sys.modules['torch'] = None; import exactgrad.torch"
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.stderr.endswith("needs PyTorch: pip install 'exactgrad[torch]'\n")
