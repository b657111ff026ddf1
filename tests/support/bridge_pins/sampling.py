"""Random tensors, from PyTorch's seeded default generator or from one that is passed."""

from functools import partial

import torch

from support.bridge_pins.case import Cases, Floats, Integers, aten, fractions, positive

cases = Cases()
# The second draw shows how far the first moved the generator.
add = partial(cases.add, backward=False, repeats=2)
N = 600
X = Floats(N)


def with_generator(operator, *args):
    return operator(*args, generator=torch.Generator().manual_seed(7))


for operator, *args in (
    (aten.rand.default, [N]),
    (aten.randn.default, [N]),
    (aten.randint.default, 1000, [N]),
    (aten.randint.low, -7, 1000, [N]),
    (aten.randperm.default, N),
    (aten.rand_like.default, X),
    (aten.randn_like.default, X),
    (aten.randint_like.default, X, 1000),
    (aten.randint_like.low_dtype, X, -7, 1000),
    (aten.uniform_.default, X, -0.3, 1.7),
    (aten.normal_.default, X, -0.3, 1.7),
    (aten.normal.float_float, -0.3, 1.7, [N]),
    (aten.normal.Tensor_Tensor, Floats(20, 30), positive(30)),
    (aten.normal.Tensor_float, X, 1.7),
    (aten.normal.float_Tensor, -0.3, positive(N)),
    (aten.exponential_.default, X, 1.7),
    (aten.bernoulli_.float, X, 0.3),
    (aten.bernoulli_.Tensor, X, fractions(N)),
    (aten.bernoulli.default, fractions(N)),
    (aten.bernoulli.p, X, 0.3),
    (aten.random_.default, X),
    (aten.random_.to, X, 1000),
    (getattr(aten.random_, "from"), X, -7, 1000),
    (aten.multinomial.default, positive(20, 30), 5),
):
    add("", operator, *args)
for operator, *args in (
    (aten.rand.generator, [N]),
    (aten.randn.generator, [N]),
    (aten.randint.generator, 1000, [N]),
    (aten.randint.low_generator, -7, 1000, [N]),
    (aten.randperm.generator, N),
    (aten.rand_like.generator, X),
    (aten.randn_like.generator, X),
):
    add(str(operator).removeprefix("aten."), partial(with_generator, operator), *args)
for dtype in (torch.bool, torch.int8, torch.int64):
    add(str(dtype), aten.random_.default, Integers(2, N, dtype=dtype))
add("one", aten.multinomial.default, positive(100, 30), 1)
add("replacement", aten.multinomial.default, positive(5, 300), 100, True)
add("one row", aten.multinomial.default, positive(300), 100, True)
for label, settings in {"": (0.3, True), "all": (1.0, True), "eval": (0.3, False)}.items():
    cases.add(label, aten.native_dropout.default, X, *settings, special=2)
cases.add("dropout", torch.nn.functional.dropout, X, 0.3)
