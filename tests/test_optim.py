import math

import mpmath
import numpy as np
import pytest

import exactgrad as eg
from exactgrad.optim import SGD, AdamW, WarmupCosine, clip_grad_norm_
from support.floats import assert_same_bits, moderate

f32 = np.float32
START = moderate(np.random.default_rng(0), (2, 3))
GRADIENTS = moderate(np.random.default_rng(1), (120, 2, 3))
OPTIMIZERS = [
    lambda params: SGD(params, 0.1, 0.9, weight_decay=0.01),
    lambda params: AdamW(params, 0.1),
]


def leaf(values=START, gradient=None):
    tensor = eg.tensor(values, requires_grad=True)
    tensor.grad = gradient
    return tensor


def feed(optimizer, p, gradients):
    for g in gradients:
        p.grad = g
        optimizer.step()
    return p


@pytest.mark.parametrize(("momentum", "decay"), [(0, 0), (0, 0.03), (0.9, 0), (0.9, 0.03)])
def test_sgd_has_the_documented_bits(backend, momentum, decay):
    expected, velocity = START, f32(0)
    for g in GRADIENTS[:10]:
        velocity = f32(momentum) * velocity + (g + f32(decay) * expected)
        expected = expected - f32(0.1) * velocity
    p = leaf()
    assert_same_bits(feed(SGD([p], 0.1, momentum, weight_decay=decay), p, GRADIENTS[:10]), expected)


def test_no_decay_leaves_an_infinite_weight_infinite(backend):
    p = leaf([math.inf])
    assert feed(SGD([p], 0.1), p, [[1]]).item() == math.inf


def restated_adamw(kind, power):
    lr, beta1, beta2, eps, decay, one = map(kind, (0.01, 0.9, 0.999, 1e-8, 0.1, 1))
    p, m, v = START.astype(kind), kind(0), kind(0)
    for t, g in enumerate(GRADIENTS.astype(kind), start=1):
        m = beta1 * m + (one - beta1) * g
        v = beta2 * v + (one - beta2) * (g * g)
        root = np.sqrt(one - power(beta2, t))
        step = (lr / (one - power(beta1, t))) * (m / (np.sqrt(v) / root + eps))
        p = p * (one - lr * decay) - step
    return p


def rounded_power(beta, t):
    with mpmath.workprec(24 * t):
        exact = mpmath.mpf(float(beta)) ** t
    with mpmath.workprec(24):
        return f32(float(+exact))


def test_adamw_has_the_documented_bits_and_follows_binary64(backend):
    p = leaf()
    feed(AdamW([p], lr=0.01, weight_decay=0.1), p, GRADIENTS)
    assert_same_bits(p, restated_adamw(f32, rounded_power))
    np.testing.assert_allclose(p.numpy(), restated_adamw(np.float64, pow), rtol=2e-5, atol=2e-6)


def test_groups_override_the_defaults_and_may_change_between_steps():
    a, b = leaf([1], [1]), leaf([1], [1])
    optimizer = SGD([{"params": [a]}, {"params": b, "lr": 0.25}], lr=0.5)
    optimizer.step()
    optimizer.param_groups[0]["lr"] = 2
    optimizer.step()
    assert (a.item(), b.item()) == (-1.5, 0.5)
    optimizer.param_groups[1]["lr"] = -1
    with pytest.raises(eg.ArgumentError, match="lr must be at least 0"):
        optimizer.step()
    assert a.item() == -1.5
    optimizer.zero_grad()
    assert a.grad is b.grad is None


def test_a_parameter_counts_only_the_steps_in_which_it_had_a_gradient():
    early, late, alone = leaf(), leaf(), leaf()
    optimizer = AdamW([early, late])
    feed(optimizer, early, GRADIENTS[:3])
    assert_same_bits(late, START)
    assert_same_bits(
        feed(optimizer, late, GRADIENTS[:2]), feed(AdamW([alone]), alone, GRADIENTS[:2])
    )


def test_a_step_before_backward_leaves_the_tape_its_old_values():
    p = leaf([3], [1])
    loss, optimizer = (p * p).sum(), SGD([p], 1)
    optimizer.step()
    optimizer.zero_grad()
    loss.backward()
    assert (p.item(), p.grad.item()) == (2, 6)


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_a_saved_state_resumes_with_the_same_bits(make):
    p = leaf()
    optimizer = make([p])
    copy = leaf(feed(optimizer, p, GRADIENTS[:3]))
    optimizer.param_groups[0]["lr"] = 0.05
    saved = optimizer.state_dict()
    feed(optimizer, p, GRADIENTS[3:6])
    resumed = make([copy])
    resumed.load_state_dict(saved)
    assert_same_bits(feed(resumed, copy, GRADIENTS[3:6]), p)


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_a_saved_state_that_does_not_fit_changes_nothing(make):
    p = leaf()
    source = make([p])
    feed(source, p, GRADIENTS[:1])
    stranger = (SGD if isinstance(source, AdamW) else AdamW)([leaf()])
    for target in (make([leaf([1])]), make([leaf(), leaf()]), stranger):
        with pytest.raises(eg.ArgumentError, match="state"):
            target.load_state_dict(source.state_dict())
        assert not target.state


def test_state_is_named_after_the_parameters():
    def names(params):
        optimizer = SGD(params, momentum=0.5)
        for p in optimizer.param_groups[0]["params"]:
            p.grad = eg.ones(p.shape)
        optimizer.step()
        return [name.removesuffix(".momentum_buffer") for name in optimizer.named_state()]

    assert names(eg.nn.Sequential(eg.nn.Linear(1, 1)).parameters()) == ["0.weight", "0.bias"]
    assert names([("w", leaf())]) == ["w"]
    assert names([eg.nn.RMSNorm(1).weight, eg.nn.RMSNorm(1).weight]) == ["0", "1"]


def test_clipping_scales_all_gradients_by_their_joint_norm(backend):
    a, b = leaf([[0, 0]], [[3, 4]]), leaf(0, 12)
    params = [a, leaf(), leaf([], []), b, a]
    assert clip_grad_norm_(params, math.inf).item() == clip_grad_norm_(params, 14).item() == 13
    assert a.grad.tolist() == [[3, 4]]
    assert clip_grad_norm_(iter(params), 2).item() == 13
    assert_same_bits(a.grad, f32([[3, 4]]) * (f32(2) / (f32(13) + f32(1e-6))))
    assert b.grad.item() == pytest.approx(24 / 13)
    assert clip_grad_norm_(leaf(), 1).item() == 0


def test_clipping_sums_each_gradient_first(backend):
    # Added to 2²⁴ one by one, the ones would all be lost.
    norm = clip_grad_norm_([leaf([0], [4096]), leaf([0] * 8, [1] * 8)], math.inf)
    assert_same_bits(norm, np.sqrt(f32(2**24 + 8)))


def test_clipping_does_not_hide_a_nan(backend):
    a, b = leaf([0], [math.nan]), leaf([0], [1])
    assert math.isnan(clip_grad_norm_([a, b], 1).item())
    assert math.isnan(b.grad.item())


@pytest.mark.parametrize(("warmup", "total"), [(4, 30), (0, 7), (5, 5), (9, 3)])
def test_the_schedule_warms_up_then_follows_a_cosine(warmup, total):
    optimizer = SGD([{"params": [leaf()]}, {"params": [leaf()], "lr": 0.5}], lr=2)
    schedule = WarmupCosine(optimizer, warmup, total, final_ratio=0.1)
    for step in range(35):
        if step < warmup:
            factor = (step + 1) / warmup
        elif step < total:
            factor = 0.1 + 0.9 * (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2
        else:
            factor = 0.1
        rates = [group["lr"] for group in optimizer.param_groups]
        assert rates == pytest.approx([2 * factor, factor / 2], rel=1e-6)
        resumed = WarmupCosine(optimizer, warmup, total, final_ratio=0.1)
        resumed.load_state_dict(schedule.state_dict())
        assert resumed.get_last_lr() == rates
        schedule.step()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: SGD([]), "no parameters"),
        (lambda p: SGD(p), "list of parameters, not one Tensor"),
        (lambda p: SGD(eg.nn.Linear(1, 1)), "list of parameters, not one Linear"),
        (lambda p: SGD({p}), "set's order"),
        (lambda p: SGD([p * 2]), "leaf tensors"),
        (lambda p: SGD([{"params": [p]}, {"params": [p]}]), "listed twice"),
        (lambda p: SGD([{"lr": 1}]), "the key 'params'"),
        (lambda p: SGD([p], lr="fast"), "lr must be a number"),
        (lambda p: AdamW([p], eps=math.nan), "eps must be finite"),
        (lambda p: AdamW([p], betas=0.9), "pair of numbers"),
        (lambda p: AdamW([p], betas=(0.9, 1 - 1e-9)), "below 1 in binary32"),
        (lambda p: clip_grad_norm_([p], -1), "max_norm must be at least 0"),
        (lambda p: WarmupCosine(SGD([p]), 1, 0), "total_steps must be at least 1"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(eg.ExactGradError, match=message):
        call(leaf())
