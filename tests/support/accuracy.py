"""Operations over offsets and scales, against PyTorch's binary64, in value and gradient.

`PYTHONPATH=tests python -m support.accuracy` prints the rows of the contract's table.
"""

from collections.abc import Callable
from functools import cache
from itertools import zip_longest
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

import exactgrad as eg
from exactgrad.torch import exact

LENGTHS = (12, 768)
OFFSETS = (0, 20, 250, 3e3, 1e5, 3e6)  # in standard deviations
SCALES = (1e-30, 1e-22, 1e-10, 1, 1e10, 1e20, 1e30)
CONSTANTS = (0, 1e-25, 0.1, 7.3, 1234.567, 5e7, 1e25, 1e38)
LEAST_NORMAL, ULP = 2.0**-126, 2.0**-23


@cache
def noise(n, seed=0):
    """Twelve uniform numbers add up to nearly a normal one. Each is a multiple of 2⁻¹⁶."""
    words = eg.random.Generator(seed).integers(0, 1 << 16, (12, n))
    return np.asarray(words).sum(0) / 2**16 - 6


@cache
def rows():
    found = []
    for n in LENGTHS:
        pairs = [(offset, scale) for offset in OFFSETS for scale in SCALES]
        found += [(o * (-1) ** i + noise(n, i)) * s for i, (o, s) in enumerate(pairs)]
        found += [np.full(n, constant) for constant in CONSTANTS]
        found += [noise(n, i) + 230 for i in range(12)]  # just short of a hard row
        found += [noise(n) * 4e18, noise(n) * 5e37, noise(n) * 1e36 + 3e38]
    return [row.astype(np.float32) for row in found]


@cache
def elements():
    """One row for element-wise functions: every binade, and more of where they bend."""
    sizes = np.ldexp(1.5 + noise(4 * 252) / 12, np.arange(4 * 252) // 4 - 126)
    return [np.concatenate([sizes, -sizes, noise(2000) * 3, noise(500, 1) * 30]).astype(np.float32)]


class Operation(NamedTuple):
    """`function` is for PyTorch, and `ours`, if given, is measured in its place.

    An error is in ULP of the row's largest true result, or of an element's own. `floor` gives what
    it is measured against at least, for the value and for the gradient.
    """

    name: str
    function: Callable
    ours: Callable | None = None
    floor: Callable = lambda x: (0, 0)
    inputs: Callable = rows
    truth: Callable | None = None  # where PyTorch's own binary64 fails too


def like(x, values):
    values = np.asarray(values, np.float32)
    return torch.tensor(values).to(x.dtype) if torch.is_tensor(x) else eg.tensor(values)


def other(x, *shape, seed=99):
    return like(x, noise(int(np.prod(shape or x.shape)), seed).reshape(shape or x.shape))


def spread_targets(x):
    return like(x, np.where(np.arange(x.shape[-1]) < 8, 1 / 8, 0))


def unit(x):
    return 1, 1


def of_terms(x):
    """For a sum, which may cancel."""
    return np.abs(x.astype(np.float64)).sum(), 0


def of_mean(x):
    return of_terms(x)[0] / len(x), 0


def clipped_norm(x):
    if torch.is_tensor(x):
        parameters, clip = [torch.zeros_like(x) for _ in range(2)], torch.nn.utils.clip_grad_norm_
    else:
        parameters, clip = (
            [eg.zeros(x.shape, requires_grad=True) for _ in range(2)],
            eg.optim.clip_grad_norm_,
        )
    for parameter in parameters:
        parameter.grad = x.detach() * 1
    return clip(parameters, 1)


def shifted_logsumexp(x):
    top = x.detach().max()
    return (x - top).logsumexp(0) + top


def layer_norm(x):
    return F.layer_norm(x, x.shape)


def batch_norm(x, part=0):
    mean, var = like(x, [0]), like(x, [0])
    y = F.batch_norm(x[:, None], mean, var, training=True, momentum=1)
    return (y, mean, var)[part]


def scan(x):
    states = [0]
    for row in x.reshape(-1, 4):
        states.append(0.75 * states[-1] + row)
    return torch.stack(states[1:])


def rope(x):
    angles = torch.arange(2.0, dtype=x.dtype)[:, None]
    a, b = x[:4].reshape(2, 2).split(1, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1)


def attend(attention, x):
    v = x.reshape(1, 1, -1, 4)
    return attention(other(v), other(v, seed=98), v)


def convolve(conv2d, x):
    return conv2d(x.reshape(1, 1, -1, 4), other(x, 2, 1, 2, 2))


def short_of_overflow():
    """For sums and norms, which are themselves out of range on the other rows."""
    return [row for row in rows() if np.abs(row).max() < 1e35]


def short_rows():
    return [row for row in short_of_overflow() if len(row) == LENGTHS[0]]


def squarable_rows():
    return [row for row in short_rows() if row.astype(np.float64).std() < 1e18]


def varied_rows():
    return [row for row in short_rows() if row.min() < row.max()]


def pointwise(name, function, ours=None, floor=(0, 0)):
    return Operation(name, function, ours, lambda x: floor, elements)


def linear(name, function, ours=None):
    return Operation(name, function, ours, lambda x: (np.abs(x).max(), 1), short_of_overflow)


OURS = [
    *(
        pointwise(name, getattr(torch, name), getattr(eg, name))
        for name in ("sqrt", "exp", "log", "sin", "cos")
    ),
    pointwise("tanh", torch.tanh, eg.tanh, (0, 1)),
    pointwise("erf", torch.erf, eg.erf),
    pointwise("pow", lambda x: x**3, lambda x: x**3),
    pointwise("sigmoid", torch.sigmoid, eg.sigmoid, (2**-100, 1)),
    pointwise("silu", F.silu, eg.silu, (2**-100, 1)),
    pointwise("gelu", F.gelu, eg.gelu, (1, 1)),
    pointwise(
        "gelu, tanh", lambda x: F.gelu(x, approximate="tanh"), lambda x: eg.gelu(x, "tanh"), (1, 1)
    ),
    Operation("sum", torch.sum, eg.sum, of_terms, short_of_overflow),
    Operation("mean", torch.mean, eg.mean, of_mean),
    Operation(
        "avg_pool2d",
        lambda x: F.avg_pool2d(x.reshape(1, 1, -1, 2), 2),
        lambda x: eg.avg_pool2d(x.reshape(1, 1, -1, 2), 2),
        of_mean,
    ),
    linear("matmul", *[lambda x: x[None] @ other(x, len(x), 8)] * 2),
    linear("conv2d", lambda x: convolve(F.conv2d, x), lambda x: convolve(eg.conv2d, x)),
    linear(
        "attention",
        lambda x: attend(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), x),
        lambda x: attend(eg.attention, x),
    ),
    linear("rope", rope, lambda x: eg.rope(x[:4].reshape(2, 2))),
    linear(
        "ssm",
        lambda x: scan(x[:48]),
        lambda x: eg.ssm(eg.tensor([0.75] * 4), x[:48].reshape(-1, 4)),
    ),
    linear(
        "fnet",
        lambda x: torch.fft.fft2(x[:12].reshape(3, 4)).real,
        lambda x: eg.fnet(x[:12].reshape(3, 4)),
    ),
    Operation("softmax", lambda x: x.softmax(0), eg.softmax, lambda x: (0, 1)),
    Operation("rmsnorm", lambda x: F.rms_norm(x, x.shape, eps=1e-6), eg.rmsnorm),
    Operation(
        "rmsnorm, eps=0", lambda x: F.rms_norm(x, x.shape, eps=0), lambda x: eg.rmsnorm(x, 0)
    ),
    Operation("layernorm", layer_norm, eg.layernorm),
    Operation(
        "layernorm, eps=0", lambda x: F.layer_norm(x, x.shape, eps=0), lambda x: eg.layernorm(x, 0)
    ),
    Operation("mse", lambda x: F.mse_loss(x, 0 * x.detach()), lambda x: eg.mse(x, 0 * x.detach())),
    Operation(
        "cross_entropy",
        lambda x: -x.log_softmax(0)[1],
        lambda x: eg.cross_entropy(x[None], [1]),
        unit,
    ),
    Operation(
        "soft_cross_entropy",
        lambda x: -x.log_softmax(0) @ spread_targets(x),
        lambda x: eg.soft_cross_entropy(x, spread_targets(x)),
        unit,
    ),
    Operation("clip_grad_norm_", clipped_norm, clipped_norm),
    Operation("var", torch.var, eg.var),
    Operation("std", torch.std, eg.std),
    Operation("norm", torch.linalg.vector_norm, eg.norm, inputs=short_of_overflow),
    Operation("norm, p=3", lambda x: x.norm(3), lambda x: eg.norm(x, 3), inputs=short_of_overflow),
    Operation("logsumexp", shifted_logsumexp, lambda x: eg.logsumexp(x, 0), lambda x: (1, 0)),
    Operation("log_softmax", lambda x: x.log_softmax(0), lambda x: eg.log_softmax(x, 0), unit),
    Operation("cumsum", *[lambda x: x.cumsum(0)] * 2, of_terms, short_of_overflow),
    pointwise("log1p", torch.log1p, eg.log1p),
    pointwise("expm1", torch.expm1, eg.expm1, (0, 1)),
    pointwise("softplus", F.softplus, eg.softplus, (0, 1)),
]

BRIDGE = [
    *(
        pointwise(name, getattr(torch, name))
        for name in ("rsqrt", "tan", "exp2", "log2", "log10", "log1p", "asinh", "acosh")
    ),
    pointwise("expm1", torch.expm1, floor=(0, 1)),
    pointwise("logaddexp", lambda x: torch.logaddexp(x, x.detach().roll(1)), floor=(1, 1)),
    pointwise("elu", F.elu, floor=(0, 1)),
    pointwise("softplus", F.softplus, floor=(0, 1)),
    pointwise("mish", F.mish, floor=(2**-100, 1)),
    pointwise("logsigmoid", F.logsigmoid),
    pointwise("logit", torch.logit, floor=(1, 0)),
    pointwise("hardswish", lambda x: F.hardswish(x.clamp(max=2.0**125)), floor=(0, 1)),
    pointwise(
        "binary_cross_entropy_with_logits",
        lambda x: F.binary_cross_entropy_with_logits(x, torch.full_like(x, 0.25), reduction="none"),
        floor=(0, 1),
    ),
    Operation("mean", torch.mean, floor=of_mean),
    Operation("cumsum", lambda x: x.cumsum(0), floor=of_terms, inputs=short_of_overflow),
    Operation("var", torch.var),
    Operation("std", torch.std),
    Operation("var_mean", lambda x: torch.var_mean(x.detach())[1], floor=of_mean),
    Operation("norm", torch.linalg.vector_norm, inputs=short_of_overflow),
    Operation("norm, p=3", lambda x: x.norm(3), inputs=short_of_overflow),
    Operation("norm, p=-2", lambda x: x.norm(-2)),
    Operation("dist, p=3", lambda x: x.dist(0 * x.detach(), 3), inputs=short_rows),
    Operation("atan2", lambda x: x[:6].atan2(x[6:]), inputs=short_rows),
    Operation("cov", lambda x: x.reshape(2, 6).cov(), inputs=squarable_rows),
    Operation("corrcoef", lambda x: x.reshape(2, 6).corrcoef(), inputs=varied_rows),
    Operation(
        "cosine_embedding_loss",
        lambda x: F.cosine_embedding_loss(x, other(x), torch.tensor(1)),
        floor=lambda x: (1, 0),
        inputs=short_rows,
    ),
    Operation("normalize", lambda x: F.normalize(x, dim=0), inputs=short_of_overflow),
    Operation(
        "cosine_similarity",
        lambda x: F.cosine_similarity(x, other(x), 0),
        floor=lambda x: (1, 0),
        inputs=short_of_overflow,
    ),
    Operation(
        "logsumexp", lambda x: x.logsumexp(0), floor=lambda x: (1, 0), truth=shifted_logsumexp
    ),
    Operation("log_softmax", lambda x: x.log_softmax(0), floor=unit),
    Operation("cross_entropy", lambda x: F.cross_entropy(x, torch.tensor(1)), floor=unit),
    Operation("mse_loss", lambda x: F.mse_loss(x, torch.zeros_like(x))),
    Operation("huber_loss", lambda x: F.huber_loss(x, torch.zeros_like(x))),
    Operation("layer_norm", layer_norm),
    Operation("group_norm", lambda x: F.group_norm(x.reshape(1, 2, -1), 1)),
    Operation("instance_norm", lambda x: F.instance_norm(x[None, None]), truth=layer_norm),
    Operation("batch_norm", batch_norm, truth=layer_norm),
    Operation("running_mean", lambda x: batch_norm(x, 1), floor=of_mean),
    Operation("running_var", lambda x: batch_norm(x, 2)),
    Operation("rms_norm", lambda x: F.rms_norm(x, x.shape, eps=1e-6)),
    Operation("rms_norm, eps=0", lambda x: F.rms_norm(x, x.shape, eps=0)),
    Operation("clip_grad_norm_", clipped_norm, inputs=short_of_overflow),
]
_KINDS = (("eg", OURS), ("torch", BRIDGE))
OPERATIONS = {f"{kind}.{op.name}": op for kind, ops in _KINDS for op in ops}


def _value_and_gradient(op, function, x):
    y = function(x)
    if y.requires_grad:
        g = noise(y.numel(), 97).reshape(y.shape) + 0.25
        # Above 2, so that a gradient is out of range wherever the slope alone is.
        y.backward(like(y, np.abs(g) + 2 if op.inputs is elements else g))
    results = [y.detach(), x.grad] if y.requires_grad else [y.detach()]
    return [np.array(result.numpy()).ravel() for result in results]


def computed(op, row, version):
    with eg.use_numerics(version):
        if op.ours:
            return _value_and_gradient(op, op.ours, eg.tensor(row, requires_grad=True))
        with exact():
            return _value_and_gradient(op, op.function, torch.tensor(row, requires_grad=True))


def true(op, row):
    return _value_and_gradient(
        op, op.truth or op.function, torch.tensor(row).double().requires_grad_()
    )


def errors(op, row, results, truths):
    """Of the value and of the gradient. Where the truth is not a number, anything goes."""
    found = []
    for y, truth, floor in zip(results, truths, op.floor(row), strict=False):
        with np.errstate(all="ignore"):
            counts = np.isfinite(truth) & (y != truth.astype(np.float32))
            sizes = np.where(np.isfinite(truth), np.abs(truth), 0)
            sizes = sizes if op.inputs is elements else sizes.max()
            ulps = np.abs(y - truth) / (np.maximum(sizes, max(floor, LEAST_NORMAL)) * ULP)
        found.append(np.nan_to_num(ulps[counts], nan=np.inf, posinf=np.inf).max(initial=0))
    return found


def worst_errors(op, version):
    each = [errors(op, x, computed(op, x, version), true(op, x)) for x in op.inputs()]
    return np.max(each, axis=0)


def _cell(name):
    errors = (str(ceil(error + 0.5)) for error in worst_errors(OPERATIONS[name], 2))
    return f"`{name}` | {' / '.join(errors)}"


if __name__ == "__main__":
    for ours, theirs in zip_longest(*([f"{kind}.{op.name}" for op in ops] for kind, ops in _KINDS)):
        print(f"| {_cell(ours) if ours else '|'} | {_cell(theirs) if theirs else '|'} |")
