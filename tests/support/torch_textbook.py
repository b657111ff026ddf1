"""The operations of `support.calls` in PyTorch's own terms, for its autograd to differentiate."""

import numpy as np
import torch
from torch.nn import functional

from support import textbook


def __getattr__(name):
    own = {"embedding": index, "concat": torch.cat, "matvec": torch.mv, "mse": functional.mse_loss}
    is_functional = name.startswith("binary_cross") or not hasattr(torch, name)
    return own.get(name) or getattr(functional if is_functional else torch, name)


def index(x, key=None, ids=None):
    return x.flatten()[torch.tensor(_positions(x)[key if ids is None else np.array(ids)].copy())]


def _positions(x):
    return np.arange(x.numel()).reshape(x.shape)


def scale(x, c):
    return x * c


def where(mask, a, b):
    return torch.where(torch.tensor(mask), a, b)


def transpose(x):
    return x.mT


def broadcast_to(x, shape):
    return x.expand(shape)


def max(x, dims):
    return x.amax(dims)


def index_add(x, dim, index, source):
    return x.index_add(dim, torch.tensor(index) % x.shape[dim], source)


def index_copy(x, dim, index, source):
    both = torch.cat([x.flatten(), source.flatten()])
    return both[textbook.index_copy(_positions(x), dim, index, _positions(source) + x.numel())]


def patches(x, **settings):
    return x.flatten()[torch.tensor(textbook.patches(_positions(x), **settings))]


def conv2d(*operands, **settings):
    return functional.conv2d(*operands, **settings)


def round_to(x, **settings):
    values = x.detach().numpy()
    return x + torch.tensor(textbook.round_to(values, **settings).astype(float) - values)


def matmul_nt(a, b):
    return a @ b.mT


def softmax(x, causal=False):
    e = x.exp().tril(x.shape[-1] - x.shape[-2]) if causal else x.exp()
    totals = e.sum(-1, keepdim=True)
    return e / torch.where(totals == 0, 1, totals)


def attention(q, k, v, causal=True, scale=None):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return softmax(q @ k.mT * (scale or q.shape[-1] ** -0.5), causal) @ v


def rmsnorm(x, eps=1e-6):
    return functional.rms_norm(x, x.shape[-1:], eps=eps)


def layernorm(x, eps=1e-5):
    return functional.layer_norm(x, x.shape[-1:], eps=eps)


def rope(x, base=1e6, offset=0, frequencies=None, pairing="adjacent"):
    pairs = x.shape[-1] // 2
    rates = np.array(frequencies or base ** (-np.arange(pairs) / pairs))
    turns = torch.tensor(np.exp(1j * np.outer(np.arange(x.shape[-2]) + offset, rates)))
    axis = -1 if pairing == "adjacent" else -2
    y = (
        torch.complex(*x.unflatten(-1, (pairs, 2) if axis == -1 else (2, pairs)).unbind(axis))
        * turns
    )
    return torch.stack([y.real, y.imag], axis).flatten(-2)


def ssm(a, x):
    states = [x[:, 0]]
    for step in x.unbind(1)[1:]:
        states.append(a * states[-1] + step)
    return torch.stack(states, 1)


def fnet(x):
    return torch.fft.fft2(x).real


def soft_cross_entropy(x, t):
    return (x.logsumexp(-1) - (t * x).sum(-1)).mean()


def cross_entropy(x, ids):
    return functional.cross_entropy(x.flatten(0, -2), torch.tensor(ids).flatten())
