"""Our arithmetic for PyTorch's operations, by family. Importing them fills `table.KERNELS`.

A kernel checks and adapts PyTorch's arguments, and calls `exactgrad.arith` or one primitive.
"""

from exactgrad.torch.kernels import (  # noqa: F401
    attention,
    complex_numbers,
    convolution,
    ctc,
    decompositions,
    distances,
    distributions,
    fourier,
    groups,
    linalg,
    losses,
    margins,
    norms,
    optimizers,
    pointwise,
    pooling,
    products,
    pytorch_stream,
    ranges,
    reductions,
    resampling,
    sampling,
    scatter,
    special,
    statistics,
)
