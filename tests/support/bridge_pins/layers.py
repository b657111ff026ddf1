"""Attention, convolution, pooling, norms and losses."""

from functools import partial
from math import inf

import torch
from torch.nn import functional as F

from support.bridge_pins.case import (
    Cases,
    Floats,
    Integers,
    aten,
    booleans,
    fractions,
    positive,
    tied,
)
from support.bridge_pins.reductions import EXTREMES

cases = Cases()
add = partial(cases.add, sums=True)


def channels_last(function):
    return lambda x, *rest: function(x.contiguous(memory_format=torch.channels_last), *rest)


# Attention

flash = aten._scaled_dot_product_flash_attention_for_cpu.default


def qkv(heads, groups, queries, keys, depth=6, batch=2):
    sizes = ((heads, queries), (groups, keys), (groups, keys))
    return [Floats(batch, *size, depth, high=1) for size in sizes]


def masked(q, k, v, hidden, **options):
    mask = torch.zeros(hidden.shape).masked_fill(hidden, -inf)
    return flash(q, k, v, attn_mask=mask, **options)


for causal in (False, True):
    kind = "causal" if causal else "full"
    for label, operands in {
        "square": qkv(2, 2, 19, 19),
        "long": qkv(1, 1, 270, 270, batch=1),
        "many keys": qkv(2, 2, 5, 300),
        "grouped": qkv(6, 2, 100, 11),
        "deep": qkv(2, 1, 5, 7, depth=270),
    }.items():
        add(f"{kind} {label}", flash, *operands, is_causal=causal)
    add_one = partial(cases.add, is_causal=causal)
    add_one(f"{kind} scale", flash, *qkv(2, 2, 19, 23), scale=0.3)
    add_one(f"{kind} bias", flash, *qkv(4, 2, 19, 23), attn_mask=Floats(2, 4, 19, 23, grad=False))
    add_one(f"{kind} shared bias", flash, *qkv(4, 2, 19, 23), attn_mask=Floats(19, 23, grad=False))
    add_one(f"{kind} short", flash, *qkv(8, 4, 3, 3, depth=2, batch=16), special=12)
    add_one(f"attention {kind} dead rows", masked, *qkv(4, 2, 19, 3), booleans(2, 1, 19, 3))
cases.add("in parts", flash, *qkv(16, 2, 520, 520, depth=2, batch=1), is_causal=True)
add(
    "attention with a learnt bias",
    F.scaled_dot_product_attention,
    *qkv(2, 2, 19, 23),
    Floats(19, 23),
)

# Convolution

for label, (x, weight, bias), options in (
    ("plain", [(2, 3, 13, 14), (4, 3, 3, 3), 4], {}),
    ("deep", [(1, 32, 5, 5), (3, 32, 3, 3), 3], {"padding": 1}),
    ("many filters", [(1, 2, 4, 4), (270, 2, 2, 2), 270], {}),
    (
        "strided",
        [(2, 4, 13, 14), (6, 2, 3, 2), 6],
        {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 3), "groups": 2},
    ),
    ("depthwise", [(2, 4, 9, 9), (4, 1, 3, 3), 0], {"groups": 4}),
    ("1d", [(2, 3, 150), (4, 3, 5), 4], {"stride": 2, "padding": 2}),
    ("3d", [(2, 2, 5, 6, 7), (3, 2, 2, 3, 2), 3], {"padding": 1}),
):
    operands = Floats(*x), Floats(*weight), Floats(bias) if bias else None
    add(f"conv {label}", getattr(F, f"conv{len(x) - 2}d"), *operands, **options)
for label, (x, weight, bias), options in (
    ("plain", [(2, 3, 12, 13), (3, 4, 3, 3), 4], {}),
    ("deep", [(1, 270, 3, 3), (270, 2, 2, 2), 0], {}),
    (
        "strided",
        [(2, 4, 6, 7), (4, 3, 3, 2), 6],
        {"stride": 2, "padding": 1, "output_padding": (1, 0), "dilation": (1, 2), "groups": 2},
    ),
    ("1d", [(2, 3, 150), (3, 4, 5), 4], {"stride": 2}),
):
    operands = Floats(*x), Floats(*weight), Floats(bias) if bias else None
    add(
        f"conv transposed {label}", getattr(F, f"conv_transpose{len(x) - 2}d"), *operands, **options
    )
cases.add(
    "conv short",
    F.conv2d,
    Floats(4, 4, 4, 4),
    Floats(8, 1, 2, 2),
    Floats(8),
    padding=1,
    groups=4,
    special=12,
)
cases.add("conv channels last", channels_last(F.conv2d), Floats(2, 3, 9, 9), Floats(4, 3, 3, 3))
cases.add("conv fixed input", F.conv2d, Floats(2, 3, 9, 9, grad=False), Floats(4, 3, 3, 3))
add("fold", F.fold, Floats(2, 18, 42), (8, 9), 3, special=12)
cases.add(
    "fold strided", F.fold, Floats(18, 28), (8, 9), 3, dilation=(1, 2), padding=1, stride=(2, 1)
)
add("unfold images", F.unfold, Floats(2, 3, 8, 9), 3, padding=1)

# Pooling

IMAGES, TIES = Floats(2, 3, 12, 14), tied(2, 3, 12, 14)
for label, settings in {
    "": ([2],),
    "overlapping": ([3, 4], [1, 2], [1, 2]),
    "dilated": ([3, 2], [1, 2], [1], [2, 3]),
    "ceil_mode": ([3, 3], [2, 3], [0, 1], [1], True),
    "ceil_mode past the image": ([2, 2], [13, 5], [1], [1], True),
}.items():
    cases.add(label, aten.max_pool2d_with_indices.default, TIES, *settings, special=2)
cases.add("no batch", aten.max_pool2d_with_indices.default, Floats(3, 12, 14), [5], [1])
for label, settings in {
    "": ([3],),
    "overlapping": ([3, 5], [1, 2], [1, 2]),
    "without padding": ([3, 5], [1, 2], [1, 2], False, False),
    "ceil_mode": ([3, 5], [2, 3], [1, 1], True),
    "ceil_mode without padding": ([3, 5], [2, 3], [1, 1], True, False),
    "divisor": ([3], [2], [1], False, True, 7),
}.items():
    add(label, aten.avg_pool2d.default, IMAGES, *settings, special=12)
add("wide", aten.avg_pool2d.default, Floats(3, 20, 20), [17], [1])
for grid in ([5, 4], [17, 9]):
    cases.add(str(grid), aten.adaptive_max_pool2d.default, TIES, grid, special=2)
    add(str(grid), aten._adaptive_avg_pool2d.default, IMAGES, grid, special=12)
add("wide", aten._adaptive_avg_pool2d.default, Floats(6, 35, 35), [2, 2])

# Norms

EPS = 1e-3


def affines(*shape):
    p = Floats(*shape)
    return {"affine": (p, p), "weight": (p, None), "bias": (None, p), "bare": (None, None)}


def running(channels):
    return Floats(channels, grad=False), positive(channels, grad=False)


def group_norm(*args):
    """A gradient for the statistics would make PyTorch go round the backward kernel."""
    y, mean, rstd = aten.native_group_norm.default(*args)
    return y, mean.detach(), rstd.detach()


layer_norm = aten.native_layer_norm.default
batch_norm, legit = aten.native_batch_norm.default, aten._native_batch_norm_legit
for label, affine in affines(300).items():
    add(label, layer_norm, Floats(24, 300), [300], *affine, EPS)
add("many rows", layer_norm, Floats(20, 15, 3, 5), [3, 5], *affines(3, 5)["affine"], EPS)
cases.add("short", layer_norm, Floats(400, 3), [3], None, None, EPS, special=2)
cases.add("fixed input", layer_norm, Floats(9, 30, grad=False), [30], Floats(30), None, EPS)
MAPS = Floats(3, 24, 9, 11)
for label, affine in affines(24).items():
    add(f"group_norm {label}", group_norm, MAPS, *affine, 3, 24, 99, 8, EPS)
    for training in (True, False):
        mode = "training" if training else "eval"
        add(f"{mode} {label}", batch_norm, MAPS, *affine, *running(24), training, 0.3, EPS)
AFFINE = affines(24)["affine"]
cases.add(
    "group_norm short", group_norm, Floats(200, 4, 2), None, None, 200, 4, 2, 2, EPS, special=4
)
cases.add("group_norm channels last", channels_last(F.group_norm), MAPS, 8, *AFFINE)
for training in (True, False):
    mode = "training" if training else "eval"
    add(mode, legit.default, MAPS, *AFFINE, *running(24), training, 0.3, EPS)
    operands = Floats(3, 400), Floats(400), Floats(400), *running(400)
    cases.add(f"{mode} short", batch_norm, *operands, training, 0.3, EPS, special=4)
add("", legit.no_stats, MAPS, *AFFINE, True, 0.3, EPS)
cases.add("no statistics", batch_norm, MAPS, *AFFINE, None, None, True, 0.3, EPS)
cases.add(
    "batch_norm channels last", channels_last(F.batch_norm), MAPS, *running(24), *AFFINE, True
)
add("instance_norm", F.instance_norm, MAPS, *running(24), *AFFINE)
add("rms_norm", F.rms_norm, Floats(24, 300), [300], Floats(300), EPS)
for label, x in EXTREMES.items():
    cases.add(label, layer_norm, x, [300], None, None, EPS)
    cases.add(f"group_norm {label}", group_norm, x, None, None, 8, 300, 1, 2, EPS)
    cases.add(label, legit.no_stats, x, None, None, True, 0.3, EPS)

# Losses

X, P = Floats(20, 30), fractions(20, 30)
WEIGHT, CLASS_WEIGHT = positive(30, grad=False), positive(7, grad=False)
for reduction, kind in enumerate(("none", "mean", "sum")):
    loss = partial(cases.add, sums=True, repeats=6) if reduction else partial(cases.add, special=2)
    # Binary cross-entropy refuses special values.
    bounded = partial(loss, special=0)
    loss(kind, aten.mse_loss.default, X, X, reduction)
    loss(kind, aten.huber_loss.default, X, X, reduction, 1.3)
    loss(kind, aten.smooth_l1_loss.default, X, X, reduction, 1.3)
    bounded(kind, aten.binary_cross_entropy.default, P, P, None, reduction)
    bounded(f"{kind} weight", aten.binary_cross_entropy.default, P, P, WEIGHT, reduction)
    with_logits = aten.binary_cross_entropy_with_logits.default
    loss(kind, with_logits, X, P, None, None, reduction)
    loss(f"{kind} weights", with_logits, X, P, WEIGHT, WEIGHT, reduction)
    for label, rest in {
        "": (None, reduction, -100),
        " weight, ignore_index": (CLASS_WEIGHT, reduction, 2),
    }.items():
        loss(kind + label, aten.nll_loss_forward.default, Floats(400, 7), Integers(7, 400), *rest)
        loss(
            kind + label,
            aten.nll_loss2d_forward.default,
            Floats(4, 7, 9, 11),
            Integers(7, 4, 9, 11),
            *rest,
        )
    cases.add(
        f"{kind} no batch",
        aten.nll_loss_forward.default,
        Floats(7),
        Integers(7),
        CLASS_WEIGHT,
        reduction,
        -100,
        repeats=6,
    )
    cases.add(
        f"{kind} all ignored",
        aten.nll_loss_forward.default,
        Floats(5, 7),
        Integers(1, 5),
        None,
        reduction,
        0,
    )
    loss(
        f"cross_entropy {kind} smoothed",
        F.cross_entropy,
        Floats(300, 7),
        Integers(7, 300),
        CLASS_WEIGHT,
        ignore_index=2,
        label_smoothing=0.1,
        reduction=kind,
    )
ENDS = positive(600, low=-126, high=1, bits=0)
cases.add("at the ends [special]", aten.binary_cross_entropy.default, ENDS, fractions(600), None, 0)
cases.add(
    "binary_cross_entropy of 0 and 1 [special]",
    lambda x, t: F.binary_cross_entropy(x.float(), t, reduction="none"),
    booleans(600),
    fractions(600),
)
cases.add("[overflowing squares]", aten.mse_loss.default, Floats(600, low=60, high=63), Floats(600))
