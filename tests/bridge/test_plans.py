"""A planned call gives what the long way gives, and takes the long way where values ask for it."""

import threading
from contextlib import nullcontext

import pytest
import torch

from exactgrad import use_backend, use_order
from exactgrad.backends.threads import using_threads
from exactgrad.bench import small_models
from exactgrad.errors import FloatingPointStateError
from exactgrad.torch import exact, mode, plans
from support.bridge_pins import CASES, digests, read_pins
from support.cpu_modes import MODES, cpu_mode


@pytest.fixture(autouse=True)
def planning_at_once(monkeypatch):
    monkeypatch.setattr(plans, "_CALLS_BEFORE_PLANNING", 1)
    with use_backend("native"):
        yield


@pytest.fixture
def long_ways(monkeypatch):
    """The replaced operators that no plan has served."""
    operators, run = [], mode.run_replacement

    def noting(operator, *arguments):
        operators.append(operator)
        return run(operator, *arguments)

    monkeypatch.setattr(mode, "run_replacement", noting)
    return operators


def floats(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def bits(x):
    return x.stride(), x.detach().contiguous().view(torch.int32).tolist()


def check(function, usual, other):
    """Plans by the operands `usual()`, and calls with `other()`. numpy has no plans."""
    with exact():
        function(*usual())
        assert any(plan.is_replacement for plan in plans.plans.values())
        sides = []
        for backend in ("native", "numpy"):
            operands = other()
            with use_backend(backend):
                sides.append(
                    [bits(x) for x in (function(*operands), *operands) if torch.is_tensor(x)]
                )
    assert sides[0] == sides[1]


def test_plans_keep_every_pin(long_ways):
    pins, moved, counts = read_pins(), [], [0, 0]
    with using_threads(2):
        for name, case in CASES.items():
            for turn in range(2):
                moved += [name] * (digests(case) != pins[name])
                counts[turn] += len(long_ways)
                long_ways.clear()
    assert moved == []
    assert counts[1] < counts[0]


@pytest.mark.parametrize("task", ["encoder_layer", "cnn", "lstm", "mlp"])
def test_training_gives_the_same_weights(task, monkeypatch, long_ways):
    def trained():
        torch.manual_seed(0)
        with exact():
            model, loss = getattr(small_models, task)()
            optimizer = torch.optim.AdamW(model.parameters())
            for _ in range(3):
                long_ways.clear()
                optimizer.zero_grad()
                loss().backward()
                optimizer.step()
        return list(map(bits, model.parameters())), len(long_ways)

    planned, few = trained()
    plans.forget_plans()
    monkeypatch.setattr(plans, "_CALLS_BEFORE_PLANNING", 0)
    unplanned, many = trained()
    assert planned == unplanned
    assert few < many / 3


@pytest.mark.parametrize("number", [0.3, 0.0, -0.0, 1.0, 1e-45, 1e300, float("nan"), 2, True])
def test_a_plan_serves_other_numbers(number):
    def function(x, y, number):
        return x.lerp(y, number).add_(y, alpha=float(number)) * number

    x = floats(5)
    check(function, lambda: (x, floats(5, seed=1), 0.7), lambda: (x, -x, number))


def test_every_nan_is_the_canonical_one():
    def other():
        return torch.tensor([-1, 0x7F800001, 0x7F800000]).int().view(torch.float32), torch.zeros(3)

    for function in (torch.mul, torch.Tensor.mul_):
        check(function, lambda: (floats(3), floats(3)), other)


@pytest.mark.parametrize("count", [1, 500])
def test_close_calls_are_settled_also_in_place(count):
    def other():
        return (torch.full((count,), 0x41178FEB).int().view(torch.float32),)

    for function in (torch.log, torch.Tensor.log_):
        check(function, lambda: (floats(count),), other)


def test_a_hard_row_takes_the_careful_formula():
    def function(x, mean, variance):
        return torch.nn.functional.batch_norm(x, mean, variance, training=True)

    def operands(x):
        return lambda: (x, torch.zeros(4), torch.ones(4))

    hard = floats(40, 4).index_fill(1, torch.tensor([2]), 1234.567)
    check(function, operands(floats(40, 4)), operands(hard))
    check(
        lambda x: torch.layer_norm(x, [40]),
        lambda: (floats(4, 40),),
        lambda: (hard.T.contiguous(),),
    )


def test_an_operand_may_be_the_target_itself():
    check(torch.Tensor.mul_, lambda: (floats(40), floats(40)), lambda: (floats(40),) * 2)


@pytest.mark.parametrize("shift", [1, -1])
def test_an_operand_that_overlaps_the_target_is_judged_the_long_way(shift, long_ways):
    x = floats(50)
    before = bits(x)
    with exact():
        floats(40).add_(floats(40))
        long_ways.clear()
        with pytest.raises(RuntimeError, match="single memory location"):
            x[5:45].add_(x[5 + shift : 45 + shift])
    assert bits(x) == before


def test_ids_are_checked_in_every_call(long_ways):
    x, loss = floats(3, 4), torch.nn.functional.nll_loss
    check(loss, lambda: (x, torch.tensor([0, 1, 2])), lambda: (x, torch.tensor([3, -100, 0])))
    assert len(long_ways) == 2  # the first call, and numpy's
    with exact(), pytest.raises(IndexError, match="Target 4 is out of bounds"):
        loss(x, torch.tensor([0, 4, 2]))


def test_autograd_notices_a_planned_write():
    with exact():
        for _ in range(3):
            y = floats(3).requires_grad_().exp()
            y.mul_(2.5)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                y.sum().backward()


@pytest.mark.parametrize("order", ["sequential", "runs:fma"])
def test_another_order_has_plans_of_its_own(order):
    x = floats(3, 600)
    with exact():
        usual = x @ x.T
        with use_order(order):
            found = x @ x.T
            with use_backend("numpy"):
                assert bits(found) == bits(x @ x.T) != bits(usual)


@pytest.mark.parametrize("name", MODES)
def test_no_cpu_mode_changes_a_planned_call(name, long_ways):
    x, results = floats(50) * 1e-38, []
    with exact():
        for context in (nullcontext(), cpu_mode(name)):
            with context:
                results.append(bits(x * 0.1))
        assert len(long_ways) == 1
        assert (x > 0).any()
        with cpu_mode(name), pytest.raises(FloatingPointStateError):
            _ = x > 0
    assert results[0] == results[1]


@pytest.mark.parametrize("name", MODES)
def test_no_cpu_mode_reaches_a_plans_constants(name):
    ones = [torch.ones(1, 1, n) for n in (6, 82)]

    def gradients():
        backward = torch.ops.aten.upsample_nearest1d_backward
        return [backward(g, g.shape[2:], [1, 1, 2]).tolist() for g in ones]

    with exact():
        with use_backend("numpy"):
            right = gradients()
        with cpu_mode(name):
            assert [gradients() for _ in range(3)] == [right] * 3
        assert gradients() == right


@pytest.mark.parametrize("grow", [lambda y: y.resize_(99), lambda y: y.resize_as_(torch.ones(99))])
def test_views_follow_a_tensor_that_grows_whether_planned_or_not(grow):
    with exact():
        for _ in range(3):
            y = torch.ones(4) * 2.5
            view = y[:2]
            assert grow(y)[3:5].tolist() == [2.5, 0]
            y.fill_(7)
            assert view.tolist() == [7, 7]
        array = (y := torch.ones(4) * 2.5).numpy()
        grow(y).fill_(7)
        assert array.tolist() == [2.5] * 4


def test_threads_share_a_plan_and_not_its_memory():
    inputs, found = [floats(64, 64, seed=seed) for seed in range(4)], {}

    def work(x):
        with exact():
            found[id(x)] = {str(bits(torch.layer_norm(x, [64]).log_softmax(0))) for _ in range(30)}

    threads = [threading.Thread(target=work, args=(x,)) for x in inputs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [len(found[id(x)]) for x in inputs] == [1] * 4
