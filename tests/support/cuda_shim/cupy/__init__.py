"""The part of CuPy that exactgrad's driver.py calls, running the same CUDA source on the host.

Put the folder above this one on the path to use it. CUDA_SHIM_LACKS takes away the `driver`, the
`device`, the `memory`, or `a driver for CuPy` or `for NVRTC`. CUDA_SHIM_SOURCES names a folder
that gets every source that is loaded.
"""

from exactgrad.backends.cuda import nvrtc

from . import cuda

__all__ = ["cuda"]
__version__ = "shim"

# A host cannot run a cubin, so the module gets the source, and the kernel cache gets nothing.
nvrtc.image = lambda source, architecture: source.encode()
nvrtc.targets = lambda: [75]
nvrtc.major = lambda: 13 if cuda.lacks("a driver for NVRTC") else 12
nvrtc.version = lambda: "not used"
