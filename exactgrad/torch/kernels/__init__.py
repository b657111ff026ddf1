"""Our arithmetic for PyTorch's operations, by family. Importing them fills `table.KERNELS`.

A kernel checks and adapts PyTorch's arguments, and calls `exactgrad.arith` or one primitive.
"""

from exactgrad.torch.kernels import (  # noqa: F401
    attention,
    convolution,
    losses,
    norms,
    optimizers,
    pointwise,
    products,
    ranges,
    reductions,
    sampling,
    scatter,
)
