"""bfloat16 and float16, `autocast` and `GradScaler`, and `linspace` between tensors."""

from functools import partial

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from support.bridge_pins.case import Cases, Floats, Integers, aten, positive

cases = Cases()


def narrowed(dtype, function, *args, **kwargs):
    args = tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, args)
    return function(*args, **kwargs)


def with_float32_weights(dtype, x, weight, bias):
    return aten.native_layer_norm(x.to(dtype), x.shape[-1:], weight, bias, 1e-5)


def under_autocast(dtype, x, weight, bias, ids):
    with torch.autocast("cpu", dtype):
        hidden = functional.gelu(functional.linear(x, weight, bias))
        return hidden, functional.cross_entropy(hidden, ids)


def steps(kind, p, g, **settings):
    p = p.detach().requires_grad_()
    optimizer, p.grad = kind([p], lr=0.1, weight_decay=0.1, **settings), g.detach()
    for _ in range(3):
        optimizer.step()
    return p.detach()


def scaled_steps(fused, p, g):
    """The first two overflow."""
    p, scales = p.detach().requires_grad_(), []
    optimizer = torch.optim.Adam([p], lr=0.1, fused=fused)
    scaler = torch.amp.GradScaler("cpu", 70000.0, 1.3, 0.3, growth_interval=2)
    for _ in range(7):
        optimizer.zero_grad()
        with torch.enable_grad():
            scaler.scale((p.half() * g.half()).float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return p.detach(), torch.tensor(scales)


X, ROWS, HEADS = Floats(300), Floats(12, 40), Floats(2, 2, 9, 8)
for dtype in (torch.bfloat16, torch.float16):
    for label, function, *args in (
        ("add", partial(torch.add, alpha=0.3), X, X),
        ("mul", lambda x: x * 0.1, Floats(300, low=-20, high=20)),
        ("exp", torch.exp, X),
        ("silu", functional.silu, X),
        ("glu", functional.glu, ROWS),
        ("nan_to_num", torch.nan_to_num, X),
        ("linear", functional.linear, ROWS, Floats(7, 40), Floats(7)),
        ("sum", partial(torch.sum, dim=1), ROWS),
        ("softmax", partial(torch.softmax, dim=1), ROWS),
        ("layer_norm", lambda x, w: functional.layer_norm(x, [40], w), ROWS, Floats(40)),
        ("attention", functional.scaled_dot_product_attention, HEADS, HEADS, HEADS),
        ("conv2d", functional.conv2d, HEADS, Floats(3, 2, 3, 3)),
        ("embedding", functional.embedding, Integers(12, 50), ROWS),
        ("cross_entropy", functional.cross_entropy, ROWS, Integers(40, 12)),
        ("dropout", partial(functional.dropout, p=0.3), X),
    ):
        special = 3 if label in ("add", "exp", "nan_to_num") else 0
        cases.add(f"{dtype} {label}", partial(narrowed, dtype, function), *args, special=special)
    for label, function, *args in (
        ("rand", torch.rand_like, Floats(3000)),
        ("randn", torch.randn_like, X),
        ("multinomial", partial(torch.multinomial, num_samples=5), positive(12, 40)),
        ("arange", lambda x: torch.arange(0, 70, 0.3, dtype=x.dtype), X),
        ("AdamW", partial(steps, torch.optim.AdamW, eps=1e-3), X, X),
        ("fused AdamW", partial(steps, torch.optim.AdamW, fused=True), X, X),
        ("fused SGD", partial(steps, torch.optim.SGD, fused=True, momentum=0.9), X, X),
    ):
        cases.add(f"{dtype} {label}", partial(narrowed, dtype, function), *args, backward=False)
    vectors = Floats(40), Floats(40)
    cases.add(f"{dtype} mixed layer_norm", partial(with_float32_weights, dtype), ROWS, *vectors)
    layer = Floats(7, 40), Floats(7), Integers(7, 12)
    cases.add(f"{dtype} autocast", partial(under_autocast, dtype), ROWS, *layer)

for fused in (False, True):
    cases.add(f"GradScaler {fused=}", partial(scaled_steps, fused), X, X, backward=False)

cases.add("", aten.linspace.Tensor_Tensor, Floats(), Floats(), 50, backward=False)
cases.add("", aten.linspace.Tensor_Scalar, Floats(), 7.3, 50, backward=False)
cases.add("", aten.linspace.Scalar_Tensor, -7.3, Integers(1000), 50, dtype=torch.int64)


def _experts(a, b):
    return aten._grouped_mm(a, b, torch.tensor([3, 3, 7], dtype=torch.int32))  # and a row is left


cases.add("_grouped_mm", _experts, Floats(8, 72), Floats(3, 72, 4))
