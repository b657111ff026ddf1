"""Other projects' kernels, rounding for rounding, with the same bits on every backend."""

from exactgrad.foreign.llama import (
    LlamaBlock,
    LlamaGradients,
    TapError,
    llama_backward,
    llama_tap_errors,
)
from exactgrad.foreign.softmax import (
    CrossEntropy,
    numr_softmax_backward,
    theano_cross_entropy,
    theano_cross_entropy_backward,
    theano_softmax,
)

__all__ = [
    "CrossEntropy",
    "LlamaBlock",
    "LlamaGradients",
    "TapError",
    "llama_backward",
    "llama_tap_errors",
    "numr_softmax_backward",
    "theano_cross_entropy",
    "theano_cross_entropy_backward",
    "theano_softmax",
]
