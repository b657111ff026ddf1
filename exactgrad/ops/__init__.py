"""The operations, by family. Each has its backward rule directly under its forward."""

from exactgrad.ops.arithmetic import abs, add, div, maximum, minimum, mul, neg, scale, sub, where
from exactgrad.ops.convolution import avg_pool2d, conv2d, max_pool2d, patches
from exactgrad.ops.creation import from_bits, full, ones, pattern_init, tensor, zeros
from exactgrad.ops.define import operation
from exactgrad.ops.functions import (
    cos,
    erf,
    exp,
    gelu,
    log,
    pow,
    relu,
    round_to,
    sigmoid,
    silu,
    sin,
    sqrt,
    tanh,
)
from exactgrad.ops.indexing import embedding, index, index_add, index_copy
from exactgrad.ops.linear import matmul, matmul_nt, matvec
from exactgrad.ops.losses import cross_entropy, mse, soft_cross_entropy
from exactgrad.ops.mixers import attention, fnet, ssm
from exactgrad.ops.norms import layernorm, rmsnorm, softmax
from exactgrad.ops.reductions import TopK, argmax, max, mean, sum, topk
from exactgrad.ops.rotary import RopeTable, rope, rope_table
from exactgrad.ops.views import broadcast_to, concat, permute, reshape, stack, transpose

__all__ = [
    "RopeTable",
    "TopK",
    "abs",
    "add",
    "argmax",
    "attention",
    "avg_pool2d",
    "broadcast_to",
    "concat",
    "conv2d",
    "cos",
    "cross_entropy",
    "div",
    "embedding",
    "erf",
    "exp",
    "fnet",
    "from_bits",
    "full",
    "gelu",
    "index",
    "index_add",
    "index_copy",
    "layernorm",
    "log",
    "matmul",
    "matmul_nt",
    "matvec",
    "max",
    "max_pool2d",
    "maximum",
    "mean",
    "minimum",
    "mse",
    "mul",
    "neg",
    "ones",
    "operation",
    "patches",
    "pattern_init",
    "permute",
    "pow",
    "relu",
    "reshape",
    "rmsnorm",
    "rope",
    "rope_table",
    "round_to",
    "scale",
    "sigmoid",
    "silu",
    "sin",
    "soft_cross_entropy",
    "softmax",
    "sqrt",
    "ssm",
    "stack",
    "sub",
    "sum",
    "tanh",
    "tensor",
    "topk",
    "transpose",
    "where",
    "zeros",
]
