"""The operators that run as PyTorch's decompositions."""

from support.bridge_pins.case import Cases, Floats, Integers, aten, booleans

cases = Cases()
X = Floats(2000)

for name in ("deg2rad", "rad2deg", "hardshrink", "softshrink"):
    cases.add("", getattr(aten, name).default, X, special=1)
cases.add("", aten.heaviside.default, X, X, special=1, backward=False)
cases.add("", aten.dist.default, Floats(300), Floats(300), 3, repeats=8)
cases.add("", aten.linalg_cross.default, Floats(300, 3), Floats(300, 3))
cases.add("", aten.renorm.default, Floats(40, 30), 2, 0, 8.5, backward=False)
cases.add("", aten.trace.default, Floats(30, 40), repeats=8)
ROWS, MASK, IDS = Floats(30, 8), booleans(90, 8), [Integers(30, 90)]
cases.add("", aten._unsafe_masked_index.default, ROWS, MASK, IDS, 0.3)
cases.add("", aten._unsafe_masked_index_put_accumulate.default, ROWS, MASK, IDS, Floats(90, 8))
