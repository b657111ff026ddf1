"""Calls of every operation, each written once for `exactgrad.ops` and for its restatement."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from support.narrow import NARROW_FORMATS


class Call(NamedTuple):
    """`function` gets the provider of the operations, then operands of these shapes."""

    name: str
    function: Callable
    shapes: tuple


def call(name, *shapes, **settings):
    operation = name.split()[0]
    return Call(name, lambda m, *operands: getattr(m, operation)(*operands, **settings), shapes)


def calling(name, function, *shapes):
    return Call(name, function, shapes)


def updating(name, shape, dim, index):
    source = list(shape)
    source[dim] = len(index)
    operation = name.split()[0]
    return calling(
        name, lambda m, x, rows: getattr(m, operation)(x, dim, index, rows), shape, tuple(source)
    )


_UNARY = "neg abs relu sigmoid silu gelu sqrt exp log sin cos tanh erf log1p expm1 softplus"
_BINARY = "add sub mul div pow maximum minimum"
_MASK = np.arange(12).reshape(3, 4) % 3 == 0
_Q, _KV = (2, 4, 3, 2), (2, 2, 3, 2)

SHORT_CALLS = [
    *(call(name, (3, 4)) for name in _UNARY.split()),
    *(call(name, (3, 4), (3, 4)) for name in _BINARY.split()),
    *(call(f"{name} broadcast", (3, 1), (4,)) for name in _BINARY.split()),
    call("mul over two axes", (2, 3, 4), (3, 1)),
    call("gelu tanh", (3, 4), approximate="tanh"),
    call("scale", (3, 4), c=0.1),
    calling("where", lambda m, a, b: m.where(_MASK, a, b), (3, 4), (4,)),
    call("embedding", (4, 3), ids=[[2, 0, 2], [2, 3, 0]]),
    call("index row", (3, 4), key=1),
    call("index slices", (3, 4), key=np.s_[::2, None, :0:-1]),
    call("index repeats", (3, 4), key=np.s_[[2, 0, 2, 2], 1:]),
    call("index mask", (3, 4), key=_MASK),
    call("reshape", (3, 4), shape=(2, -1)),
    call("permute", (2, 3, 4), dims=(2, 0, 1)),
    call("transpose", (2, 3, 4)),
    call("broadcast_to", (3, 1), shape=(2, 3, 4)),
    calling("concat", lambda m, a, b: m.concat([a, b, a], 1), (3, 2), (3, 4)),
    *(
        calling(f"{name} {dims}", lambda m, x, f=name, d=dims: getattr(m, f)(x, d), (2, 3, 4))
        for name in ("sum", "mean", "max")
        for dims in ((2,), (0, 2))
    ),
    *(
        updating(f"{name} {dim}", (3, 2, 4), dim, [2, -1, 0, 2, 0])
        for name in ("index_add", "index_copy")
        for dim in (0, -1)
    ),
    calling("topk", lambda m, x: m.topk(x, 3)[0], (3, 5)),
    calling("topk lowest", lambda m, x: m.topk(x, 2, 0, largest=False)[0], (4, 2, 3)),
    call("patches", (2, 1, 4, 5), size=(2, 3), stride=(1, 2)),
    call("patches ignoring", (1, 2, 5, 4), size=(2, 3), stride=(2, 2), mode="ignore_borders"),
    call("patches wrapping", (1, 1, 5, 4), size=(5, 3), stride=(2, 1), mode="wrap_centered"),
    call("conv2d", (2, 2, 3, 4), (2, 2, 2, 3), (2,)),
    call("conv2d padded", (1, 1, 4, 3), (2, 1, 3, 2), stride=(2, 1), padding=(1, 2)),
    call("conv2d grouped", (1, 4, 3, 3), (4, 2, 2, 1), (4,), dilation=(2, 1), groups=2),
    *(
        call(f"{name} {padding}", (1, 2, 4, 4), kernel_size=(3, 2), stride=(2, 1), padding=padding)
        for name in ("max_pool2d", "avg_pool2d")
        for padding in ((0, 0), (1, 1))
    ),
    call(
        "avg_pool2d not counting padding",
        (1, 1, 3, 4),
        kernel_size=(3, 3),
        stride=(1, 2),
        padding=(1, 1),
        count_include_pad=False,
    ),
    *(call(f"round_to {name}", (3, 4), format=name) for name in NARROW_FORMATS),
    call("round_to flushing", (3, 4), format="bfloat16", flush_to_zero=True),
    call("matmul", (3, 4), (4, 5)),
    call("matmul batched", (2, 3, 4), (2, 4, 2)),
    call("matmul shared right", (2, 3, 4), (4, 2)),
    call("matmul shared left", (3, 4), (2, 4, 2)),
    call("matmul both broadcast", (2, 1, 2, 3), (3, 3, 2)),
    call("matmul_nt", (3, 4), (5, 4)),
    call("matmul_nt shared right", (2, 3, 4), (2, 4)),
    call("matvec", (3, 4), (4,)),
    call("softmax", (3, 4)),
    call("softmax causal", (2, 3, 4), causal=True),
    call("softmax with empty rows", (5, 3), causal=True),
    call("attention", _Q, _KV, _KV),
    call("attention unmasked", (1, 2, 2, 3), (1, 1, 4, 3), (1, 1, 4, 2), causal=False, scale=0.3),
    call("attention more keys", (1, 2, 2, 2), (1, 1, 4, 2), (1, 1, 4, 2)),
    call("attention fewer keys", (1, 2, 4, 2), (1, 1, 2, 2), (1, 1, 2, 2)),
    call("rmsnorm", (3, 5)),
    call("rmsnorm eps", (3, 5), eps=0.25),
    call("layernorm", (3, 5)),
    call("layernorm eps", (3, 5), eps=0.25),
    call("rope", (2, 3, 6)),
    call("rope halves", (3, 6), base=100, offset=5, pairing="halves"),
    call("rope frequencies", (3, 4), frequencies=[0.7, 0.1]),
    call("ssm", (3,), (2, 4, 3)),
    call("fnet", (2, 2, 8)),
    call("fnet other sizes", (3, 5)),
    call("mse", (3, 5), (3, 5)),
    call("soft_cross_entropy", (5,), (5,)),
    call("soft_cross_entropy rows", (3, 5), (3, 5)),
    call("cross_entropy", (3, 5), ids=[4, 0, 2]),
    call("cross_entropy ignoring", (2, 2, 5), ids=[[4, -100], [0, 2]]),
    call("softplus with settings", (3, 4), beta=0.75, threshold=0.5),
    *(call(name, (2, 3, 2), dim=(0, 2)) for name in ("var", "std", "norm", "logsumexp")),
    call("std uncorrected", (3, 4), dim=(1,), correction=0),
    call("norm of order 3", (3, 4), p=3, dim=(0,)),
    call("cumsum", (4, 3), dim=0),
    call("log_softmax", (4, 3), dim=0),
    calling(
        "binary_cross_entropy",
        lambda m, x, t: m.binary_cross_entropy(m.sigmoid(x), m.sigmoid(t)),
        (2, 3),
        (2, 3),
    ),
    call("binary_cross_entropy_with_logits", (2, 3), (2, 3)),
    # One operand in several places: the order in which its gradient grows shows in the bits.
    calling("mul twice", lambda m, x: m.mul(x, x), (3, 4)),
    calling("matmul twice", lambda m, x: m.matmul(x, x), (4, 4)),
    calling("matmul_nt twice", lambda m, x: m.matmul_nt(x, x), (3, 4)),
    calling("matmul by a view", lambda m, x: m.matmul(x, m.transpose(x)), (3, 4)),
    calling("attention thrice", lambda m, x: m.attention(x, x, x), _KV),
    calling("tied head", lambda m, w: m.matmul_nt(m.embedding(w, [1, 0, 1]), w), (3, 4)),
    calling("index_add twice", lambda m, x: m.index_add(x, 0, [1, 1, 0], x), (3, 4)),
    calling("index_copy twice", lambda m, x: m.index_copy(x, 0, [1, 1, 0], x), (3, 4)),
    calling("diamond", lambda m, x: m.add(m.mul(m.sin(x), x), m.sub(m.tanh(x), x)), (3, 4)),
]

_MANY_KEYS, _FEW_KEYS = (1, 1, 259, 2), (1, 1, 5, 2)

LONG_CALLS = [
    *(calling(f"sum of {n}", lambda m, x: m.sum(x, (1,)), (4, n)) for n in (256, 258, 700)),
    calling("mean", lambda m, x: m.mean(x, (0, 2)), (20, 2, 30)),
    call("mul broadcast", (600, 2), (2,)),
    call("matmul", (2, 600), (600, 2)),
    call("matmul many rows", (600, 2), (2, 2)),
    call("matmul many columns", (2, 2), (2, 600)),
    call("matmul shared right", (3, 150, 2), (2, 2)),
    call("matmul shared left", (2, 2), (3, 2, 150)),
    call("matmul_nt", (3, 150, 2), (2, 2)),
    call("matvec", (600, 2), (2,)),
    call("embedding", (2, 2), ids=np.arange(700) % 2),
    call("conv2d many inputs", (1, 70, 2, 2), (2, 70, 2, 2)),
    call("conv2d many places", (2, 1, 13, 13), (2, 1, 2, 1), (2,)),
    call("avg_pool2d", (1, 3, 18, 18), kernel_size=(18, 18), stride=(1, 1), padding=(0, 0)),
    call("softmax", (2, 600)),
    call("softmax causal", (5, 515), causal=True),
    call("attention many keys", (1, 1, 5, 2), _MANY_KEYS, _MANY_KEYS),
    call("attention many queries", (1, 70, 5, 2), _FEW_KEYS, _FEW_KEYS),
    call("rmsnorm", (2, 600)),
    call("var", (2, 600), dim=(1,)),
    call("cumsum", (300,), dim=0),
    call("layernorm", (2, 600)),
    call("ssm", (3,), (50, 8, 3)),
    call("mse", (20, 30), (20, 30)),
    call("soft_cross_entropy", (600,), (600,)),
    call("cross_entropy classes", (2, 600), ids=[599, 3]),
    call("cross_entropy rows", (900, 2), ids=np.where(np.arange(900) % 7, 1, -100)),
]


def each(calls):
    """The arguments of `pytest.mark.parametrize`."""
    return {"argnames": "call", "argvalues": calls, "ids": [call.name for call in calls]}
