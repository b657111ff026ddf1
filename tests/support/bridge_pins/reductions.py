"""Sums, moments, norms, extremes, softmax, matrix products and additions at indices."""

from functools import partial
from math import inf

import torch
from torch.nn import functional as F

from support.bridge_pins.case import Cases, Floats, Integers, aten, booleans, positive, tied

cases = Cases()
add = partial(cases.add, sums=True)
ROWS, SHORT, CUBE, ALL = Floats(24, 300), Floats(400, 3), Floats(19, 24, 17), Floats(20, 30)
# Where an offset cancels, or a square leaves binary32's range.
EXTREMES = {
    "[huge offset]": positive(8, 300, low=125, high=127),
    "[overflowing squares]": Floats(8, 300, low=64, high=70),
    "[underflowing squares]": Floats(8, 300, low=-80, high=-70),
}

for operator in (
    *(aten.sum.dim_IntList, aten.nansum.default, aten.mean.dim, aten.logsumexp.default),
    *(aten.var.correction, aten.std.correction, aten.var_mean.correction, aten.std_mean.correction),
):
    add("", operator, ROWS, [1])
    cases.add("two axes", operator, CUBE, [2, 0], keepdim=True)
    cases.add("short", operator, SHORT, [1], special=2)
for operator in (aten.var.correction, aten.std_mean.correction):
    for correction in (0, 0.3, 5):
        cases.add(f"correction {correction}", operator, SHORT, [1], correction=correction)
for operator in (aten.sum.default, aten.mean.default, aten.var.correction, aten.norm.Scalar):
    add("whole", operator, ALL, repeats=8)
add("three levels", aten.sum.dim_IntList, Floats(2, 66000, grad=False), [1])
cases.add("empty", aten.sum.dim_IntList, Floats(3, 0), [1])
cases.add("of integers", aten.sum.default, Integers(1 << 30, 600), dtype=torch.float32)

for p in (2, 1, 0, 3, 0.7, -1.3, inf, -inf):
    cases.add(
        str(p), aten.linalg_vector_norm.default, ROWS, p, [1], sums=abs(p) < inf, backward=p != 0
    )
    cases.add(
        f"{p} short", aten.linalg_vector_norm.default, SHORT, p, [1], special=2, backward=p != 0
    )
add("", aten.norm.ScalarOpt_dim, CUBE, None, [0, 2], True)
add("", aten.norm.ScalarOpt_dtype, ALL, 3, dtype=torch.float32, repeats=8)
add("", aten.norm.ScalarOpt_dim_dtype, ROWS, 2, [1], False, dtype=torch.float32)
for label, x in EXTREMES.items():
    cases.add(label, aten.linalg_vector_norm.default, x, 2, [1])
    cases.add(label, aten.std_mean.correction, x, [1])

add("", aten.cumsum.default, Floats(4, 700), 1)
add("first axis", aten.cumsum.default, Floats(300, 2, 3), 0)
cases.add("three levels", aten.cumsum.default, Floats(66000, grad=False), 0)
cases.add("short", aten.cumsum.default, SHORT, 1, special=2)

TIES = tied(100, 7)
for operator in (aten.amax.default, aten.amin.default):
    cases.add("", operator, TIES, [1], special=2)
    cases.add("two axes", operator, CUBE, [0, 2], True)
for operator in (aten.max.default, aten.min.default):
    cases.add("", operator, tied(7), special=2, repeats=12)
for operator in (aten.max.dim, aten.min.dim):
    cases.add("", operator, TIES, 1, special=2)
for operator in (aten.argmax.default, aten.argmin.default):
    cases.add("", operator, TIES, 1, special=2, backward=False)
    cases.add("whole", operator, ALL, backward=False)
cases.add("", aten.aminmax.default, TIES, dim=1, special=2)
for descending in (False, True):
    cases.add(f"largest={descending}", aten.topk.default, TIES, 3, 1, descending, special=2)
    cases.add(f"descending={descending}", aten.sort.default, TIES, 0, descending, special=2)
    cases.add(
        f"descending={descending}",
        aten.sort.stable,
        TIES,
        stable=True,
        descending=descending,
        special=2,
    )

for operator, rest in (
    (aten._softmax.default, [False]),
    (aten._log_softmax.default, [False]),
    (aten._safe_softmax.default, []),
):
    add("", operator, ROWS, 1, *rest)
    cases.add("middle axis", operator, CUBE, 1, *rest)
    cases.add("short", operator, Floats(1000, 2), 1, *rest, special=1)
    cases.add("[huge offset]", operator, positive(8, 300, low=20, high=21), 1, *rest)

for operator, a, b, result in (
    (aten.addmm.default, Floats(9, 300), Floats(300, 11), Floats(11)),
    (aten.baddbmm.default, Floats(3, 5, 300), Floats(3, 300, 7), Floats(3, 5, 7)),
    (aten.addbmm.default, Floats(3, 9, 100), Floats(3, 100, 11), Floats(9, 11)),
    (aten.addmv.default, Floats(40, 300), Floats(300), Floats(40)),
    (aten.addr.default, Floats(300), Floats(11), Floats(300, 11)),
):
    add("", operator, result, a, b)
    cases.add("scaled", operator, result, a, b, beta=0.3, alpha=1.7)
    cases.add("beta 0", operator, result, a, b, beta=0)
    cases.add("beta 0, scaled", operator, result, a, b, beta=0, alpha=1.7)
for beta in (0, 0.3):
    cases.add(
        f"short, beta {beta}",
        aten.addmm.default,
        Floats(30, 30),
        Floats(30, 2),
        Floats(2, 30),
        beta=beta,
        special=2,
    )
add("", aten.mm.default, Floats(9, 600), Floats(600, 11))
add("tall", aten.mm.default, Floats(300, 5), Floats(5, 270))
cases.add("short", aten.mm.default, Floats(30, 2), Floats(2, 30), special=2)
add("", aten.bmm.default, Floats(3, 5, 300), Floats(3, 300, 7))
add("", aten.mv.default, ROWS, Floats(300))
for operator in (aten.dot.default, aten.vdot.default):
    add("", operator, Floats(600), Floats(600), repeats=8)

add("embedding", F.embedding, Integers(3, 30, 30), Floats(4, 9))
cases.add("embedding padding", F.embedding, Integers(9, 300), Floats(9, 9), padding_idx=2)
cases.add(
    "embedding frequency",
    F.embedding,
    Integers(9, 300),
    Floats(9, 9),
    padding_idx=2,
    scale_grad_by_freq=True,
)
add("", aten.index_add.default, Floats(3, 9), 0, Integers(3, 900), Floats(900, 9))
cases.add(
    "alpha",
    aten.index_add.default,
    Floats(9, 40),
    1,
    Integers(40, 90),
    Floats(9, 90),
    alpha=0.3,
    special=4,
)
add("", aten.scatter_add.default, Floats(9, 3), 1, Integers(3, 9, 900), Floats(9, 900))
cases.add(
    "first axis",
    aten.scatter_add.default,
    Floats(40, 9),
    0,
    Integers(40, 90, 7),
    Floats(90, 7),
    special=4,
)
cases.add(
    "larger source",
    aten.scatter_add.default,
    Floats(9, 9),
    0,
    Integers(9, 30, 7),
    Floats(40, 8),
    backward=False,
)
cases.add("empty", aten.scatter_add.default, Floats(9), 0, Integers(9, 0), Floats(0))
for operator in (aten.index_put.default, aten._index_put_impl.default):
    add("", operator, Floats(3, 9), [Integers(3, 900)], Floats(900, 9), True)
    cases.add(
        "two indices",
        operator,
        Floats(9, 9),
        [Integers(9, 200), Integers(9, 200)],
        Floats(200),
        True,
        special=4,
    )
cases.add(
    "mask",
    aten.index_put.default,
    Floats(90, 9),
    [booleans(90)],
    Floats(1, 1, 9),
    True,
    backward=False,
)
add("index", lambda x, at: x[:, at], Floats(9, 5), Integers(5, 300))
add("", aten.unfold.default, Floats(3, 90, 2), 1, 20, 3)

# Rows whose offset is thousands of times their spread, and gradients that autograd composes.
for label, function in {
    "var": lambda x: (x + 1e5).var(1),
    "std_mean": lambda x: torch.std_mean(x + 1e5, 0),
    "logsumexp": lambda x: (x + 1e5).logsumexp(1),
    "layer_norm": lambda x: torch.nn.functional.layer_norm(x + 1e5, [300]),
    "mean": lambda x: (x * 5e37).mean(1),
}.items():
    cases.add(f"{label} [hard rows]", function, Floats(8, 300))
cases.add(
    "log10 [near powers]", lambda x: (10 ** x.round()).log10(), Floats(300, high=5), backward=False
)
