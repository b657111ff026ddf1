"""The goldens that pin each operation, forward and backward, as lists of named cases.

A released list never changes: start a new one instead.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from exactgrad import ops
from exactgrad.backends.arrays import Bits, Shape
from exactgrad.backends.selection import use_order
from exactgrad.errors import ArgumentError
from exactgrad.optim import clip_grad_norm_
from exactgrad.recipes import everyday
from exactgrad.recipes.base import Bundled, Recipe, Step
from exactgrad.recipes.case import (
    Case,
    Draw,
    Samples,
    case,
    edges,
    edges_across,
    edges_down,
    given,
    in_all_flavours,
    positive,
    sized,
)
from exactgrad.tensors import Tensor

_INF, _NAN, _BIG = float("inf"), float("nan"), 1 << 24
_MATRIX = (5, 7)


def elementwise_cases() -> Iterator[list[Case]]:
    for name in ("neg", "abs", "relu", "sigmoid", "silu", "exp", "sin", "cos", "tanh", "erf"):
        yield from _unary(name, x=sized((6, 8), -6, 3))
    for name in ("sqrt", "log"):
        yield from _unary(name, x=positive((6, 8), -20, 20))
    yield case("exp, to overflow and underflow", ops.exp, x=sized((6, 8), 6, 7))
    for name in ("sin", "cos"):
        yield case(f"{name}, huge", getattr(ops, name), x=sized((6, 8), 10, 128))
    for name in ("add", "sub", "mul", "div", "maximum", "minimum", "pow"):
        function = getattr(ops, name)
        yield case(name, function, a=positive(_MATRIX) if name == "pow" else _MATRIX, b=_MATRIX)
        yield case(f"{name}, every pair of edges", function, a=edges_down, b=edges_across)
        yield case(f"{name}, broadcast", function, a=positive((5, 1)), b=(7,))
        yield case(f"{name}, one operand twice", partial(_twice, function), x=positive(_MATRIX))
    yield case("mul, underflow", ops.mul, a=sized(_MATRIX, -76, -60), b=sized(_MATRIX, -76, -60))
    yield case("div, underflow", ops.div, a=sized(_MATRIX, -76, -60), b=sized(_MATRIX, 60, 76))
    yield case("add, broadcast over two axes", ops.add, a=(3, 4, 5), b=(4, 1))
    yield case("mul, by one number", ops.mul, a=_MATRIX, b=())
    yield in_all_flavours("scale", lambda x: ops.scale(x, "0.1"), x=_MATRIX)
    chosen = np.arange(35).reshape(_MATRIX) % 3 == 0
    yield in_all_flavours("where", partial(ops.where, chosen), a=_MATRIX, b=(7,))


def _unary(name: str, x: Draw) -> Iterator[list[Case]]:
    function = getattr(ops, name)
    yield case(name, function, x=x)
    yield case(f"{name}, edges", function, x=edges)


def _twice(function: Callable[[Tensor, Tensor], Tensor], x: Tensor) -> Tensor:
    return function(x, x)


def product_cases() -> Iterator[list[Case]]:
    yield in_all_flavours("matmul", ops.matmul, a=_MATRIX, b=(7, 6))
    yield in_all_flavours("matmul_nt", ops.matmul_nt, a=_MATRIX, b=(6, 7))
    yield in_all_flavours("matvec", ops.matvec, w=_MATRIX, x=(7,))
    yield case("matmul, batched", ops.matmul, a=(2, 3, 4), b=(2, 4, 5))
    yield case("matmul, shared right", ops.matmul, a=(2, 3, 3, 4), b=(4, 5))
    yield case("matmul, both broadcast", ops.matmul, a=(2, 1, 3, 4), b=(3, 4, 5))
    yield case("matmul, two vectors", ops.matmul, a=(9,), b=(9,))
    yield case("matmul, one operand twice", lambda x: x @ x, x=(6, 6))
    yield case("matmul_nt, shared right", ops.matmul_nt, a=(2, 3, 4), b=(5, 4))
    yield case("matmul_nt, one operand twice", lambda x: ops.matmul_nt(x, x), x=_MATRIX)
    yield case("matmul, by its transpose", lambda x: x @ x.T, x=_MATRIX)
    yield case("matmul, reused weight", lambda x, w: ops.tanh(x @ w) @ w, x=(3, 5), w=(5, 5))


def movement_cases() -> Iterator[list[Case]]:
    ids = [[2, 0, 2], [4, 2, 0]]
    yield in_all_flavours("embedding", lambda w: ops.embedding(w, ids), w=_MATRIX)
    yield case("embedding, tied", lambda w: ops.matmul_nt(ops.embedding(w, ids), w), w=_MATRIX)
    yield in_all_flavours("index", lambda x: x[[3, 0, 3, 3], 1:], x=_MATRIX)
    yield case("index, one row twice", lambda x: x[1] * x[1] + x[-1], x=_MATRIX)
    yield case("index, slices", lambda x: x[::2, None, :0:-2], x=_MATRIX)
    yield in_all_flavours("views", _through_every_view, x=(2, 3, 4))
    yield case("broadcast_to", lambda x: ops.broadcast_to(x, (3, 4, 5)), x=(4, 1))
    yield case("concat", lambda a, b: ops.concat([a, b, a], 1), a=(3, 2), b=(3, 4))
    yield case("stack", lambda a, b: ops.stack([a, b, a, a], -1), a=(3, 2), b=(3, 2))
    for name in ("sum", "mean", "max"):
        function = getattr(ops, name)
        yield in_all_flavours(name, partial(function, dim=-1), x=_MATRIX)
        yield case(f"{name}, everything", function, x=_MATRIX)
        yield case(f"{name}, two axes", partial(function, dim=(0, 2), keepdim=True), x=(3, 4, 5))
    ties = [[4, 9, 9, 1], [-0.0, 0.0, -0.0, 0.0], [_INF, _NAN, 1, _NAN], [-0.0, -1, -0.0, -_INF]]
    yield case("max, ties", partial(ops.max, dim=-1), x=given(ops.tensor(ties)))
    cancelling = [[_BIG, 1, 1, -_BIG], [-0.0] * 4, [3e38, 3e38, -3e38, -3e38]]
    yield case("sum, cancellation", partial(ops.sum, dim=-1), x=given(ops.tensor(cancelling)))


def _through_every_view(x: Tensor) -> Tensor:
    moved = x.permute(2, 0, 1).reshape(4, 6).T
    return ops.concat([moved.expand(2, 6, 4), x.reshape(1, 6, 4)])


def row_cases() -> Iterator[list[Case]]:
    causal_softmax = partial(ops.softmax, causal=True)
    yield in_all_flavours("softmax", ops.softmax, x=_MATRIX)
    yield in_all_flavours("causal softmax", causal_softmax, x=_MATRIX)
    yield case("causal softmax, empty rows", causal_softmax, x=(2, 6, 4))
    yield case("softmax, underflow", ops.softmax, x=sized(_MATRIX, 4, 6))
    masked = given(ops.tensor([[0, -_INF, 1], [-_INF] * 3, [-0.0, 0, -90]]))
    yield case("softmax, masked rows", ops.softmax, x=masked)
    yield in_all_flavours("rmsnorm", ops.rmsnorm, x=_MATRIX)
    yield case("rmsnorm, no eps", partial(ops.rmsnorm, eps=0), x=sized(_MATRIX, -68, -62))

    yield _without_g(in_all_flavours("mse", ops.mse, p=_MATRIX, t=_MATRIX))
    yield _without_g(
        in_all_flavours("soft_cross_entropy", ops.soft_cross_entropy, x=_MATRIX, t=_MATRIX)
    )
    yield case("soft_cross_entropy, one row", ops.soft_cross_entropy, x=(7,), t=positive((7,)))
    x, t = given(ops.tensor([1, -_INF, 2])), given(ops.tensor([0.25, 0, 0.75]))
    yield case("soft_cross_entropy, masked term", ops.soft_cross_entropy, x=x, t=t)
    loss = ops.cross_entropy
    yield _without_g(
        in_all_flavours("cross_entropy", lambda x: loss(x, [3, 0, 6, 3, 1]), x=_MATRIX)
    )
    yield case("cross_entropy, batched", lambda x: loss(x, [[1, -100], [4, 0]]), x=(2, 2, 5))
    yield case("cross_entropy, ignored row", lambda x: loss(x, [0, -100, 2]), x=masked)
    yield case("cross_entropy, all ignored", lambda x: loss(x, [-100, -100]), x=(2, 3))
    yield case("cross_entropy, infinite", lambda x: loss(x, [1, -100, 0]), x=masked)
    for name, low in (("subnormal", -70), ("infinite", 62)):
        p = sized(_MATRIX, low, low + 3)
        yield case(f"mse, {name} loss", ops.mse, p=p, t=p)


def _without_g(cases: list[Case]) -> list[Case]:
    """A loss's gradient is one number: were it NaN, nothing would be left to compare."""
    return [each for each in cases if each.awkward != "g"]


def mixer_cases() -> Iterator[list[Case]]:
    q, kv = (2, 4, 5, 3), (2, 2, 5, 3)
    yield in_all_flavours("attention", ops.attention, q=q, k=kv, v=kv)
    unmasked = partial(ops.attention, causal=False, scale="0.3")
    yield case("attention, not causal", unmasked, q=(1, 2, 3, 4), k=(1, 1, 5, 4), v=(1, 1, 5, 2))
    for name, keys in (("more keys", (1, 2, 7, 3)), ("fewer keys", (1, 2, 2, 3))):
        yield case(f"attention, {name}", ops.attention, q=(1, 4, 4, 3), k=keys, v=keys)
    yield case("attention, one operand thrice", lambda x: ops.attention(x, x, x), x=kv)

    yield in_all_flavours("rope", ops.rope, x=(2, 5, 8))
    yield case("rope, table", lambda x: ops.rope(x, table=ops.rope_table(9, 8)), x=(2, 5, 8))
    yield case("rope, far offset", partial(ops.rope, base=10000, offset=100_000), x=(2, 5, 6))
    halves = partial(ops.rope, pairing="halves", offset=2, frequencies=["1", "0.1", "0.01"])
    yield case("rope, halves and frequencies", halves, x=(2, 5, 6))

    yield in_all_flavours("ssm", ops.ssm, a=(5,), x=(2, 6, 5))
    yield case("ssm, one sequence", ops.ssm, a=sized((5,), -3, 0), x=(9, 5))
    yield case("ssm, a decay for each sequence", ops.ssm, a=(2, 5), x=(2, 6, 5))

    # One NaN spreads over its whole matrix, so these have four.
    yield in_all_flavours("fnet", ops.fnet, x=(4, 4, 8))
    yield in_all_flavours("fnet, other sizes", ops.fnet, x=(4, 3, 5))
    for shape in ((1, 1), (1, 16), (7, 2), (6, 12)):
        yield case(f"fnet, {shape[0]} by {shape[1]}", ops.fnet, x=shape)


def gpt2_cases() -> Iterator[list[Case]]:
    for form in ("none", "tanh"):
        name, gelu = f"gelu, {form}", partial(ops.gelu, approximate=form)
        yield in_all_flavours(name, gelu, x=sized((6, 8), -6, 3))
        yield case(f"{name}, edges", gelu, x=edges)
        yield case(f"{name}, far out", gelu, x=sized((2, 8), 3, 128))
    yield in_all_flavours("layernorm", ops.layernorm, x=(12, 5))
    yield case("layernorm, eps", partial(ops.layernorm, eps="0.25"), x=(2, 3, 4))
    yield case("layernorm, two runs", ops.layernorm, x=(2, 300))


def long_sum_cases() -> Iterator[list[Case]]:
    """Every Σ of the contract, over more than one run."""
    for n in (256, 257, 512, 700):
        yield case(f"sum of {n}", partial(ops.sum, dim=-1), x=(3, n))
    yield case("sum, two axes", partial(ops.sum, dim=(0, 2)), x=(20, 2, 30))
    yield case("mean", ops.mean, x=(23, 29))
    yield in_all_flavours("broadcast", ops.mul, a=(300, 7), b=(7,))
    yield in_all_flavours("matmul", ops.matmul, a=(5, 600), b=(600, 3))
    yield case("matmul, many rows and columns", _reusing_both, a=(270, 2), b=(2, 260))
    yield case("matmul, shared right", ops.matmul, a=(3, 100, 2), b=(2, 3))
    yield case("matmul_nt", ops.matmul_nt, a=(3, 513), b=(2, 513))
    yield case("matmul_nt, tied", lambda x, w: ops.matmul_nt(x, w) @ w, x=(300, 3), w=(2, 3))
    yield case("matvec", ops.matvec, w=(3, 600), x=(600,))
    yield case("embedding", lambda w: ops.embedding(w, np.arange(900) % 3), w=(3, 4))
    yield case("softmax", ops.softmax, x=(2, 600))
    yield case("causal softmax", partial(ops.softmax, causal=True), x=(6, 260))
    keys = (1, 1, 260, 2)
    yield case("attention, many keys", ops.attention, q=(1, 2, 6, 2), k=keys, v=keys)
    keys = (1, 1, 9, 2)
    yield case("attention, many queries", ops.attention, q=(1, 40, 9, 2), k=keys, v=keys)
    yield case("rmsnorm", ops.rmsnorm, x=(2, 600))
    yield case("ssm", lambda a, x: ops.ssm(a, ops.ssm(a, x)), a=sized((5,), -2, 0), x=(3, 190, 5))
    yield case("mse", ops.mse, p=(23, 29), t=(23, 29))
    yield case("soft_cross_entropy", ops.soft_cross_entropy, x=(600,), t=positive((600,), -12, -7))
    yield case("cross_entropy, classes", lambda x: ops.cross_entropy(x, [599, 7]), x=(2, 600))
    ids = np.where(np.arange(400) % 7 == 0, -100, np.arange(400) % 3)
    yield case("cross_entropy, rows", lambda x: ops.cross_entropy(x, ids), x=(400, 3))


def _reusing_both(a: Tensor, b: Tensor) -> Tensor:
    """The later products give a and b a gradient first, so the long sums start from it."""
    return a @ b + (b @ b.T).sum() * (a.T @ a).sum()


_REPEATS = (2, -1, 0, 2, -4, 3, 2)
_IMAGES = (2, 2, 5, 7)
# Each format's fraction bits, then the binades in which it underflows and overflows.
_FORMATS = {
    "binary16": (10, (-27, -12), (14, 17)),
    "bfloat16": (7, (-127, -125), (126, 128)),
    "tf32": (10, (-127, -125), (126, 128)),
    "fp8_e4m3": (3, (-12, -4), (7, 9)),
    "fp8_e5m2": (2, (-19, -12), (14, 17)),
}


def update_cases() -> Iterator[list[Case]]:
    for name in ("index_add", "index_copy"):
        update = partial(_updated, getattr(ops, name))
        yield in_all_flavours(name, partial(update, 0), x=(4, 3), source=(7, 3))
        yield case(f"{name}, last axis", partial(update, -1), x=(2, 3, 4), source=(2, 3, 7))


def _updated(update: Callable[..., Tensor], dim: int, x: Tensor, source: Tensor) -> Tensor:
    return update(x, dim, _REPEATS, source)


def ranking_cases() -> Iterator[list[Case]]:
    yield case("topk", lambda x: x.topk(4, 1).values, x=(2, 9, 3))
    yield case("topk, edges", lambda x: x.topk(12).values, x=edges)
    yield case("topk, lowest edges", lambda x: x.topk(12, largest=False).values, x=edges)
    yield case("topk, ties", lambda x: x.topk(3).values, x=edges_down)
    yield case("argmax", lambda x: x[x.argmax(0), np.arange(6)], x=(9, 6))
    yield case("argmax, ties", lambda x: x[np.arange(len(x)), x.argmax(1)], x=edges_down)


def image_cases() -> Iterator[list[Case]]:
    for mode, stride in (("valid", (1, 2)), ("ignore_borders", (3, 3)), ("wrap_centered", (2, 3))):
        yield case(
            f"patches, {mode}", partial(ops.patches, size=3, stride=stride, mode=mode), x=_IMAGES
        )
    padded = partial(ops.conv2d, stride=(2, 1), padding=1)
    yield in_all_flavours("conv2d", padded, x=(2, 2, 4, 3), weight=(4, 2, 2, 2), bias=(4,))
    grouped = partial(ops.conv2d, padding="same", dilation=(1, 2), groups=2)
    yield case("conv2d, grouped", grouped, x=(4, 3, 4), weight=(4, 2, 2, 2))
    yield case("conv2d, many inputs", ops.conv2d, x=(1, 30, 3, 4), weight=(2, 30, 3, 3))
    yield case("conv2d, many places", ops.conv2d, x=(2, 1, 13, 13), weight=(1, 1, 2, 2), bias=(1,))
    window = {"kernel_size": 3, "stride": 2, "padding": 1}
    for name in ("max_pool2d", "avg_pool2d"):
        yield in_all_flavours(name, partial(getattr(ops, name), **window), x=_IMAGES)
    yield case("max_pool2d, ties", partial(ops.max_pool2d, **window), x=edges_across)
    uncounted = partial(ops.avg_pool2d, count_include_pad=False, **window)
    yield case("avg_pool2d, not counting padding", uncounted, x=_IMAGES)


def narrow_cases() -> Iterator[list[Case]]:
    for name, (fraction_bits, small, large) in _FORMATS.items():
        rounding = partial(ops.round_to, format=name)
        yield case(f"{name}, ties", rounding, x=partial(_near_ties, fraction_bits))
        yield case(f"{name}, edges", rounding, x=edges)
        yield case(f"{name}, large", rounding, x=sized((40,), *large))
        yield case(f"{name}, small", rounding, x=sized((40,), *small))
        yield case(
            f"{name}, flushed", partial(rounding, flush_to_zero=True), x=sized((40,), *small)
        )


def _near_ties(fraction_bits: int, samples: Samples) -> Bits:
    """Numbers halfway between two of the format's, each with its binary32 neighbours."""
    half = 1 << (22 - fraction_bits)
    floors = samples.ordinary((12, 1)) & ~np.uint32(2 * half - 1)
    return np.asarray(floors + np.array([half - 1, half, half + 1], np.uint32))


_OTHER_ORDERS = ("pairwise", "exact", "lanes:4", "lanes:4:fma", "warp:4", "strided:3")
_PRODUCT, _KEYS = {"a": (6, 11), "b": (11, 5)}, (1, 1, 7, 5)
_ORDER_CASES = (
    Case("sum", partial(ops.sum, dim=-1), {"x": (4, 301)}),
    Case("broadcast", ops.mul, {"a": (13, 3), "b": (3,)}),
    Case("matmul", ops.matmul, _PRODUCT),
    Case("matmul, subnormal", ops.matmul, _PRODUCT, "subnormal", "a"),
    Case("matmul, non-finite", ops.matmul, _PRODUCT, "non-finite", "b"),
    Case("matmul, reused", lambda x: x @ x, {"x": (6, 6)}),
    Case("attention", ops.attention, {"q": (1, 2, 6, 5), "k": _KEYS, "v": _KEYS}),
)


def _under(order: str, function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    with use_order(order):
        return function(*operands)


def _cases_under(order: str, cases: Iterable[Case]) -> list[Case]:
    return [
        replace(case, name=f"{order}: {case.name}", function=partial(_under, order, case.function))
        for case in cases
    ]


def order_cases() -> Iterator[list[Case]]:
    for order in _OTHER_ORDERS:
        yield _cases_under(order, _ORDER_CASES)


_OTHER_CORES = ("v100:binary16", "a100:tf32", "ada:fp8_e4m3", "b200:fp8_e5m2")
_HARDWARE_CASES = (
    Case("matmul", ops.matmul, {"a": (2, 37), "b": (37, 2)}),
    Case("matmul, subnormal", ops.matmul, {"a": (2, 9), "b": (9, 2)}, "subnormal", "a"),
    Case("matmul, non-finite", ops.matmul, {"a": (2, 5), "b": (5, 6)}, "non-finite", "b"),
    Case("attention", ops.attention, {"q": (1, 2, 3, 3), "k": (1, 1, 4, 3), "v": (1, 1, 4, 3)}),
    Case("conv2d", ops.conv2d, {"x": (1, 2, 3, 4), "w": (2, 2, 3, 3)}),
)


def hardware_order_cases() -> Iterator[list[Case]]:
    """Fused multiply-add and tensor cores."""
    for order in ("runs:fma", "mma:h100:bfloat16"):
        yield _cases_under(order, _HARDWARE_CASES)
    for core in _OTHER_CORES:
        yield _cases_under(f"mma:{core}", _HARDWARE_CASES[:1])


_WIDE = (131, 523)
# More than 256 runs, so that the runs' totals are themselves summed in runs.
_VERY_LONG = 66_001


def ragged_cases() -> Iterator[list[Case]]:
    for name in ("relu", "sigmoid", "silu", "exp", "sin", "cos", "tanh", "erf"):
        yield case(name, getattr(ops, name), x=sized((67, 131), -12, 7))
    for name in ("sqrt", "log"):
        yield case(name, getattr(ops, name), x=positive((67, 131), -127, 128))
    yield case("pow", ops.pow, a=positive((67, 131), -9, 9), b=(67, 131))
    yield case("arithmetic", lambda x, w, b: (x * w - b) / w, x=_WIDE, w=(523,), b=(131, 1))
    yield [Case("mul, subnormal", ops.mul, {"a": _WIDE, "b": _WIDE}, "subnormal", "a")]
    yield case("max", partial(ops.max, dim=-1), x=_WIDE)
    yield case("embedding", lambda w: ops.embedding(w, np.arange(700) * 5 % 37), w=(41, 67))
    yield case("rope", ops.rope, x=(3, 67, 34))
    yield case("fnet", ops.fnet, x=(2, 64, 32))
    yield case("fnet, other sizes", ops.fnet, x=(2, 37, 70))


def ragged_sum_cases() -> Iterator[list[Case]]:
    yield case("sum, very long", ops.sum, x=(_VERY_LONG,))
    yield case("sum, rows", partial(ops.sum, dim=1), x=_WIDE)
    yield case("mean, columns", partial(ops.mean, dim=0), x=_WIDE[::-1])
    yield case("matmul, very long", ops.matmul, a=(2, _VERY_LONG), b=(_VERY_LONG, 3))
    yield case("matmul", ops.matmul, a=(263, 515), b=(515, 131))
    yield case("matmul, batched", ops.matmul, a=(5, 13, 65), b=(5, 65, 17))
    yield case("matmul, reused weight", lambda x, w: (x @ w) @ w, x=(3, 101, 79), w=(79, 79))
    operands = {"a": (19, 259), "b": (259, 67)}
    yield [Case("matmul, subnormal", ops.matmul, operands, "subnormal", "a")]
    yield [Case("matmul, non-finite", ops.matmul, operands, "non-finite", "b")]
    yield case("matmul_nt", ops.matmul_nt, a=(67, 129), b=(321, 129))
    yield case("matmul_nt, one row", ops.matmul_nt, a=(1, 523), b=_WIDE)
    yield case("matvec", ops.matvec, w=_WIDE, x=(523,))
    yield case("softmax", ops.softmax, x=_WIDE)
    yield case("causal softmax", partial(ops.softmax, causal=True), x=(261, 277))
    q, kv = (1, 4, 135, 17), (1, 2, 261, 17)
    yield case("attention", ops.attention, q=q, k=kv, v=kv)
    heads = {"q": (2, 4, 35, 9), "k": (2, 2, 35, 9), "v": (2, 2, 35, 9)}
    yield [Case("attention, non-finite", ops.attention, heads, "non-finite", "g")]
    yield case("rmsnorm", ops.rmsnorm, x=_WIDE)
    yield case("ssm", ops.ssm, a=sized((67,), -2, 0), x=(3, 101, 67))
    yield case("mse", ops.mse, p=_WIDE, t=_WIDE)
    t = positive((19, 523), -12, -7)
    yield case("soft_cross_entropy", ops.soft_cross_entropy, x=(19, 523), t=t)
    ids = np.where(np.arange(301) % 11 == 0, -100, np.arange(301) * 7 % 259)
    yield case("cross_entropy", lambda x: ops.cross_entropy(x, ids), x=(301, 259))


def _near(centre: float, shape: Shape, ulps: int) -> Draw:
    """Up to `ulps` steps further from zero than the centre."""
    return lambda samples: (Tensor(centre).bits() + samples.integers(0, ulps + 1, shape)).astype(
        np.uint32
    )


def _with_ordinary_row(draw: Draw) -> Draw:
    def drawn(samples: Samples) -> Bits:
        rows = draw(samples)
        return np.concatenate([rows, samples.ordinary((1, rows.shape[1]))])

    return drawn


def _clipped(x: Tensor) -> Tensor:
    """x over the norm that `clip_grad_norm_` finds in a gradient of x."""
    holder = x.detach().requires_grad_()
    holder.grad = x.detach()
    return x / clip_grad_norm_(holder, 1)


def hard_cases() -> Iterator[list[Case]]:
    """What version 2 of the numerics corrects."""
    shape = (2, 37)
    kinds = {
        "constant": _near(1234.567, (1, 300), 0),
        "huge constant": _near(1e30, shape, 0),
        "offset": _near(-1e5, shape, 200),
        "coarse offset": _near(5e7, shape, 1),
        "huge offset": _near(3e38, shape, 200),
        "huge": sized(shape, 62, 64),
        "largest": sized(shape, 126, 128),
        "tiny": sized(shape, -80, -76),
    }
    functions: dict[str, Callable[..., Tensor]] = {
        "layernorm": ops.layernorm,
        "layernorm without eps": partial(ops.layernorm, eps=0),
        "rmsnorm": ops.rmsnorm,
        "rmsnorm without eps": partial(ops.rmsnorm, eps=0),
        "mean": partial(ops.mean, dim=-1),
        "mse": lambda x: ops.mse(x, ops.zeros(x.shape)),
        "cross_entropy": lambda x: ops.cross_entropy(x, np.arange(len(x))),
        "soft_cross_entropy": lambda x: ops.soft_cross_entropy(x, ops.ones(x.shape) / x.shape[1]),
        "clip_grad_norm_": _clipped,
    }
    for name, function in functions.items():
        for kind, draw in kinds.items():
            yield case(f"{name}, {kind}", function, x=_with_ordinary_row(draw))


@dataclass(frozen=True)
class CaseSettings:
    seed: int = 0

    def __post_init__(self) -> None:
        if type(self.seed) is not int or not 0 <= self.seed < 1 << 64:
            raise ArgumentError(f"the seed must be from 0 to 2**64 - 1, not {self.seed!r}")


def _recipe(name: str, *families: Callable[[], Iterator[list[Case]]]) -> Recipe[CaseSettings]:
    def cases() -> list[Case]:
        return [case for family in families for group in family() for case in group]

    def run(settings: CaseSettings, inputs: Mapping[str, bytes]) -> Iterator[Step]:
        return (case.run(settings.seed) for case in cases())

    return Recipe(name, 1, CaseSettings, run, lambda settings: len(cases()))


_ELEMENTWISE = _recipe("ops-elementwise", elementwise_cases)
_LINEAR = _recipe("ops-linear", product_cases, movement_cases)
_ROWS = _recipe("ops-rows", row_cases)
_MIXERS = _recipe("ops-mixers", mixer_cases)
_GPT2 = _recipe("ops-gpt2", gpt2_cases)
_LONG_SUMS = _recipe("ops-long-sums", long_sum_cases)
_KERNELS = _recipe(
    "ops-kernels",
    update_cases,
    ranking_cases,
    image_cases,
    narrow_cases,
)
_ORDERS = _recipe("ops-orders", order_cases)
_HARDWARE = _recipe("ops-fma-mma", hardware_order_cases)
_HARD = _recipe("ops-hard-inputs", hard_cases)
_EVERYDAY = _recipe(
    "ops-everyday",
    everyday.function_cases,
    everyday.training_cases,
    everyday.derivative_cases,
    everyday.picking_cases,
)
_RAGGED = _recipe("ops-ragged", ragged_cases)
_RAGGED_SUMS = _recipe("ops-ragged-sums", ragged_sum_cases)

_SMALL = (_ELEMENTWISE, _LINEAR, _ROWS, _MIXERS, _LONG_SUMS, _GPT2, _KERNELS, _ORDERS)
_MEDIUM = (_RAGGED, _RAGGED_SUMS)

RECIPES = (*_SMALL, _HARD, _EVERYDAY, _HARDWARE, *_MEDIUM)
BUNDLED = (
    *(Bundled(recipe.name, "small", recipe, CaseSettings()) for recipe in _SMALL),
    Bundled("ops-long-sums-sequential", "small", _LONG_SUMS, CaseSettings(), "sequential"),
    Bundled(_HARD.name, "small", _HARD, CaseSettings(), numerics=2),
    Bundled(_EVERYDAY.name, "small", _EVERYDAY, CaseSettings(), numerics=2),
    Bundled(_HARDWARE.name, "small", _HARDWARE, CaseSettings(), numerics=2),
    *(Bundled(recipe.name, "medium", recipe, CaseSettings()) for recipe in _MEDIUM),
    Bundled("ops-ragged-sums-sequential", "medium", _RAGGED_SUMS, CaseSettings(), "sequential"),
)
