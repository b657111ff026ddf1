"""The cases of the golden `ops-everyday`: the functions and layers of a first course.

A released list never changes: start a new one instead.
"""

from collections.abc import Callable, Iterator
from functools import partial

from exactgrad import autograd, nn, ops, random
from exactgrad.nn import functional
from exactgrad.optim import Adam
from exactgrad.recipes.case import Case, case, edges, positive, sized
from exactgrad.tensors import Tensor

_ROWS = (3, 5)
_PROBABILITIES = positive(_ROWS, -6, 0)


def function_cases() -> Iterator[list[Case]]:
    pointwise: dict[str, Callable[..., Tensor]] = {
        "log1p": ops.log1p,
        "expm1": ops.expm1,
        "softplus": ops.softplus,
        "softplus with settings": partial(ops.softplus, beta=0.7, threshold=2),
        "clamp": partial(ops.clamp, min=-0.5, max=1),
        "leaky_relu": functional.leaky_relu,
    }
    for name, function in pointwise.items():
        yield case(name, function, x=sized(_ROWS, -12, 3))
        yield case(f"{name}, edges", function, x=edges)
    along_rows: dict[str, Callable[..., Tensor]] = {
        "min": ops.min,
        "var": ops.var,
        "std": partial(ops.std, correction=0),
        "norm": ops.norm,
        "norm of order 3": partial(ops.norm, p=3),
        "cumsum": ops.cumsum,
        "logsumexp": ops.logsumexp,
        "log_softmax": ops.log_softmax,
    }
    for name, function in along_rows.items():
        yield case(name, partial(function, dim=0), x=_ROWS)
        for kind, move in {"offset": 1e6, "huge": 1e30, "tiny": 1e-30}.items():
            yield case(f"{name}, {kind}", partial(_moved, function, kind, move), x=(2, 5))
    yield case("cumsum, longer than a run", partial(ops.cumsum, dim=0), x=(300,))
    yield case("dot", ops.dot, a=(5,), b=(5,))
    yield case("outer", ops.outer, a=(3,), b=(5,))
    yield case("tril and triu", lambda x: ops.tril(x, 1) - ops.triu(x, -1), x=_ROWS)
    yield case("split and sort", lambda x: ops.sort(x.clone().split(3, 1)[0]).values, x=_ROWS)
    yield case("einsum", partial(ops.einsum, "bij,jk,bkl->lb"), a=(2, 3, 4), b=(4, 3), c=(2, 3, 2))
    yield case("einsum, a trace", partial(ops.einsum, "i...i"), x=(3, 2, 3))
    yield case("arange", lambda x: x * ops.arange(0.1, 1.5, 0.3), x=(5,))
    yield case("linspace", lambda x: x * ops.linspace(-1, 0.7, 5) * ops.eye(3, 5), x=_ROWS)
    yield case("draws", _times_draws, x=_ROWS)


def _moved(function: Callable[..., Tensor], kind: str, move: float, x: Tensor) -> Tensor:
    return function(x + move if kind == "offset" else x * move, dim=-1)


def _times_draws(x: Tensor) -> Tensor:
    g = random.Generator(7)
    normal, uniform = (draw(x.shape, generator=g) for draw in (random.randn, random.rand))
    return functional.dropout(x * normal * uniform, 0.3, generator=g)[
        random.randperm(3, generator=g)
    ]


def training_cases() -> Iterator[list[Case]]:
    weights = ops.tensor([0.3, 1, 2.5, 0.7, 1.1])
    for reduction in ("mean", "sum", "none"):
        for kind in (nn.MSELoss, nn.L1Loss, nn.CrossEntropyLoss):
            loss = kind(reduction=reduction)
            yield case(f"{kind.__name__}, {reduction}", loss, x=_ROWS, t=_PROBABILITIES)
        plain = nn.BCELoss(weights, reduction=reduction)
        yield case(f"bce, {reduction}", plain, x=_PROBABILITIES, t=_PROBABILITIES)
        of_logits = nn.BCEWithLogitsLoss(weights, reduction=reduction, pos_weight=weights[::-1])
        yield case(
            f"bce of logits, {reduction}", of_logits, x=sized(_ROWS, -3, 6), t=_PROBABILITIES
        )
        of_ids = partial(nn.CrossEntropyLoss(weights, reduction=reduction), target=[4, -100, 1])
        yield case(f"cross-entropy, {reduction}", of_ids, x=_ROWS)
    yield case("batch norm, in training and after", _batch_normed, x=(4, 2, 3))
    yield case("Adam", _times_adam_steps, x=_ROWS)


def _batch_normed(x: Tensor) -> Tensor:
    layer = nn.BatchNorm1d(2)
    return ops.stack([layer(x), layer.eval()(x)])


def _times_adam_steps(x: Tensor) -> Tensor:
    w = x.detach().requires_grad_()
    optimizer = Adam([w], lr=0.1, weight_decay=0.3)
    for _ in range(3):
        w.grad = w.detach().sin()
        optimizer.step()
    return x * w.detach()


def derivative_cases() -> Iterator[list[Case]]:
    functions: dict[str, Callable[[Tensor], Tensor]] = {
        "element-wise": lambda x: ops.gelu(x.sin() / x.exp()) ** 2 + x.tanh() * x.sigmoid(),
        "products": lambda x: x @ x.T @ x,
        "rows": lambda x: ops.layernorm(x).softmax() * ops.rmsnorm(x).cumsum(0),
        "mixers": lambda x: ops.attention(x, x, ops.ssm(x[0], x)),
    }
    for name, function in functions.items():
        yield case(f"derivatives, {name}", partial(_times_derivatives, function), x=(2, 3))


def _times_derivatives(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    def loss(x: Tensor) -> Tensor:
        return ops.cross_entropy(function(x), [2, 0])

    jacobian, hessian = autograd.jacobian(function, x), autograd.hessian(loss, x)
    return x * ops.concat([jacobian, hessian, autograd.jvp(function, x, x)[1].expand(1, 3, 2, 3)])


def picking_cases() -> Iterator[list[Case]]:
    yield case("argmin", lambda x: x[ops.argmin(x, 0)], x=_ROWS)
    yield case("argmin, edges", lambda x: x.flatten()[ops.argmin(x)], x=edges)
    yield case("squeeze and unsqueeze", lambda x: (x.unsqueeze(1) * x).squeeze(), x=(3, 1))
    yield case("zeros_like", lambda x: ops.zeros_like(x) * x, x=edges)
    yield case("NLLLoss", partial(nn.NLLLoss(), target=[4, -100, 1]), x=_ROWS)
    yield case("Dropout", lambda x: nn.Dropout(0.3, generator=random.Generator(7))(x), x=_ROWS)
