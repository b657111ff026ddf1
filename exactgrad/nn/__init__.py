"""Layers, with PyTorch's names. docs/api.md has their arithmetic."""

from exactgrad.nn import utils
from exactgrad.nn.containers import ModuleList, Sequential
from exactgrad.nn.images import AvgPool2d, Conv2d, Flatten, MaxPool2d
from exactgrad.nn.layers import (
    GELU,
    Embedding,
    LayerNorm,
    Linear,
    ReLU,
    RMSNorm,
    SiLU,
    SwiGLU,
    Tanh,
)
from exactgrad.nn.mixers import CausalSelfAttention, StateSpace
from exactgrad.nn.module import Module, Parameter
from exactgrad.nn.placement import KVCache

__all__ = [
    "GELU",
    "AvgPool2d",
    "CausalSelfAttention",
    "Conv2d",
    "Embedding",
    "Flatten",
    "KVCache",
    "LayerNorm",
    "Linear",
    "MaxPool2d",
    "Module",
    "ModuleList",
    "Parameter",
    "RMSNorm",
    "ReLU",
    "Sequential",
    "SiLU",
    "StateSpace",
    "SwiGLU",
    "Tanh",
    "utils",
]
