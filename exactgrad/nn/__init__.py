"""Layers, with PyTorch's names. docs/api.md has their arithmetic."""

from typing import TYPE_CHECKING

from exactgrad.nn import functional, utils
from exactgrad.nn.containers import ModuleList, Sequential
from exactgrad.nn.images import AvgPool2d, Conv2d, Flatten, MaxPool2d
from exactgrad.nn.layers import (
    GELU,
    Embedding,
    Identity,
    LayerNorm,
    LeakyReLU,
    Linear,
    LogSoftmax,
    ReLU,
    RMSNorm,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    SwiGLU,
    Tanh,
)
from exactgrad.nn.losses import (
    BCELoss,
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    L1Loss,
    MSELoss,
    NLLLoss,
)
from exactgrad.nn.mixers import CausalSelfAttention, StateSpace
from exactgrad.nn.module import Module, Parameter
from exactgrad.nn.placement import KVCache
from exactgrad.nn.regularizers import BatchNorm1d, BatchNorm2d, Dropout
from exactgrad.suggestions import missing

__all__ = [
    "GELU",
    "AvgPool2d",
    "BCELoss",
    "BCEWithLogitsLoss",
    "BatchNorm1d",
    "BatchNorm2d",
    "CausalSelfAttention",
    "Conv2d",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "Flatten",
    "Identity",
    "KVCache",
    "L1Loss",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LogSoftmax",
    "MSELoss",
    "MaxPool2d",
    "Module",
    "ModuleList",
    "NLLLoss",
    "Parameter",
    "RMSNorm",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "StateSpace",
    "SwiGLU",
    "Tanh",
    "functional",
    "utils",
]


if not TYPE_CHECKING:

    def __getattr__(name):
        raise missing(__name__, name)
