"""The operators that run as PyTorch's own decompositions onto our kernels.

Each has a pin, which shows when a release of PyTorch spells it differently. Read a decomposition
before you list it: one that calls Python's `math` or `**` takes its bits from the C library.
"""

from torch._decomp import decomposition_table

from exactgrad.torch.kernels.table import aten, rewrites

DECOMPOSED = (
    aten._unsafe_masked_index.default,
    aten._unsafe_masked_index_put_accumulate.default,
    aten.deg2rad.default,
    aten.dist.default,
    aten.glu.default,
    aten.glu_backward.default,
    aten.hardshrink.default,
    aten.heaviside.default,
    aten.linalg_cross.default,
    aten.rad2deg.default,
    aten.renorm.default,
    aten.rrelu_with_noise_backward.default,
    aten.softshrink.default,
    aten.trace.default,
)

for _operator in DECOMPOSED:
    rewrites(_operator)(decomposition_table[_operator])
