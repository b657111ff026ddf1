"""What each operation means in real numbers: forward only, on numpy arrays of mpmath numbers."""

import mpmath
import numpy as np
from mpmath import mpf

from support.narrow import round_exactly

exact = np.frompyfunc(lambda x: mpf(float(x)), 1, 1)
sqrt, exp, log, sin, cos, tanh, erf = (
    np.frompyfunc(getattr(mpmath, name), 1, 1)
    for name in ("sqrt", "exp", "log", "sin", "cos", "tanh", "erf")
)
add, sub, mul, div, pow = np.add, np.subtract, np.multiply, np.divide, np.power
neg, abs, maximum, minimum, where = np.negative, np.abs, np.maximum, np.minimum, np.where
sum, mean, max, concat, matmul, matvec = np.sum, np.mean, np.max, np.concatenate, np.matmul, np.dot


def scale(x, c):
    return x * mpf(c)


def relu(x):
    return np.maximum(x, mpf(0))


def sigmoid(x):
    return (tanh(x / 2) + 1) / 2


def silu(x):
    return x * sigmoid(x)


def gelu(x, approximate="none"):
    if approximate == "none":
        return x * np.frompyfunc(mpmath.ncdf, 1, 1)(x)
    return x * sigmoid((x + x**3 * mpf("0.044715")) * mpmath.sqrt(8 / mpmath.pi))


def embedding(w, ids):
    return w[np.asarray(ids)]


def index(x, key):
    return x[key]


def reshape(x, shape):
    return x.reshape(shape)


def permute(x, dims):
    return x.transpose(dims)


def transpose(x):
    return x.swapaxes(-1, -2)


def broadcast_to(x, shape):
    return np.broadcast_to(x, shape)


def round_to(x, format, flush_to_zero=False):
    """Straight through: x plus an offset that a step too small for binary32 does not change."""
    near = x.astype(float).astype(np.float32)
    rounded = [round_exactly(value, format, flush_to_zero) for value in near.flat]
    return x + (exact(np.reshape(rounded, x.shape)) - exact(near))


def topk(x, k, dim=-1, largest=True):
    indices = np.argsort(-x if largest else x, dim).take(range(k), dim)
    return np.take_along_axis(x, indices, dim), indices


def index_add(x, dim, index, source):
    return x + np.moveaxis(
        np.moveaxis(source, dim, -1) @ np.eye(x.shape[dim], dtype=int)[index], -1, dim
    )


def index_copy(x, dim, index, source):
    n = x.shape[dim]
    last = {i % n: n + t for t, i in enumerate(index)}
    return np.concatenate([x, source], dim).take([last.get(i, i) for i in range(n)], dim)


def _shifted(x, size, stride, padding=(0, 0), dilation=(1, 1), fill=0):
    """[B, C, grid rows, grid columns, c · d]: a strided copy of x for each place in the window."""
    x = np.pad(x, [(0, 0), (0, 0), *zip(padding, padding, strict=True)], constant_values=fill)
    rows, columns = (
        [slice(i * d, n - (c - 1 - i) * d, s) for i in range(c)]
        for n, c, s, d in zip(x.shape[2:], size, stride, dilation, strict=True)
    )
    return np.stack([x[:, :, i, j] for i in rows for j in columns], -1)


def patches(x, size, stride, mode="valid"):
    if mode != "wrap_centered":
        return _shifted(x, size, stride).reshape(-1, size[0] * size[1])
    rolled = [np.roll(x, np.array(size) // 2 - at, (2, 3)) for at in np.ndindex(size)]
    return np.stack([each[:, :, :: stride[0], :: stride[1]].ravel() for each in rolled], -1)


def conv2d(x, w, bias=None, stride=(1, 1), padding=(0, 0), dilation=(1, 1), groups=1):
    inputs = np.split(_shifted(x, w.shape[2:], stride, padding, dilation), groups, 1)
    filters = np.split(w.reshape(*w.shape[:2], -1), groups)
    parts = [np.tensordot(a, b, ((1, 4), (1, 2))) for a, b in zip(inputs, filters, strict=True)]
    return np.moveaxis(np.concatenate(parts, -1) + (0 if bias is None else bias), -1, 1)


def max_pool2d(x, kernel_size, stride, padding):
    return _shifted(x, kernel_size, stride, padding, fill=-np.inf).max(-1)


def avg_pool2d(x, kernel_size, stride, padding, count_include_pad=True):
    ones = _shifted(np.ones(x.shape, int), kernel_size, stride, padding, fill=count_include_pad)
    return _shifted(x, kernel_size, stride, padding).sum(-1) / ones.sum(-1)


def matmul_nt(a, b):
    return a @ transpose(b)


def softmax(x, causal=False):
    e = exp(x)
    if causal:
        e = e * np.tri(*x.shape[-2:], x.shape[-1] - x.shape[-2], dtype=int)
    totals = e.sum(-1, keepdims=True)
    return e / np.where(totals == 0, 1, totals)


def attention(q, k, v, causal=True, scale=None):
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    return softmax(matmul_nt(q, k) * (scale or 1 / sqrt(q.shape[-1])), causal) @ v


def rmsnorm(x, eps=1e-6):
    return x / sqrt((x * x).mean(-1, keepdims=True) + eps)


def layernorm(x, eps=1e-5):
    return rmsnorm(x - x.mean(-1, keepdims=True), eps)


def rope(x, base=1e6, offset=0, frequencies=None, pairing="adjacent"):
    pairs = x.shape[-1] // 2
    frequencies = frequencies or [mpf(base) ** (mpf(-i) / pairs) for i in range(pairs)]
    y = x.copy()
    for *row, i in np.ndindex(*x.shape[:-1], pairs):
        a, b = [
            (*row, j) for j in ((2 * i, 2 * i + 1) if pairing == "adjacent" else (i, i + pairs))
        ]
        turned = mpmath.mpc(x[a], x[b]) * mpmath.expj((offset + row[-1]) * frequencies[i])
        y[a], y[b] = turned.real, turned.imag
    return y


def ssm(a, x):
    terms = [[a ** (t - s) * x[:, s] for s in range(t + 1)] for t in range(x.shape[1])]
    return np.stack([np.sum(each, axis=0) for each in terms], axis=1)


def _dft_matrix(n):
    roots = np.array([mpmath.expjpi(mpf(-2 * k) / n) for k in range(n)])
    return roots[np.outer(range(n), range(n)) % n]


def fnet(x):
    spectrum = _dft_matrix(x.shape[-2]) @ x @ _dft_matrix(x.shape[-1])
    return np.frompyfunc(mpmath.re, 1, 1)(spectrum)


def mse(p, t):
    return ((p - t) ** 2).mean()


def soft_cross_entropy(x, t):
    return np.mean(log(exp(x).sum(-1)) - (t * x).sum(-1))


def cross_entropy(x, ids):
    ids, p = np.asarray(ids), softmax(x)
    return np.mean([-log(p[i][ids[i]]) for i in np.ndindex(ids.shape) if ids[i] != -100])


def log1p(x):
    return log(1 + x)


def expm1(x):
    return exp(x) - 1


def softplus(x, beta=1, threshold=20):
    return np.where(x * beta > threshold, x, log(1 + exp(x * beta)) / beta)


def var(x, dim, correction=1):
    n = x.size // x.sum(dim).size
    return ((x * x).sum(dim) - x.sum(dim) ** 2 / n) / (n - correction)


def std(x, dim, correction=1):
    return sqrt(var(x, dim, correction))


def norm(x, dim, p=2):
    return (abs(x) ** p).sum(dim) ** (1 / mpf(p))


def logsumexp(x, dim):
    return log(exp(x).sum(dim))


def log_softmax(x, dim):
    return log(exp(x) / exp(x).sum(dim, keepdims=True))


def cumsum(x, dim):
    return x.cumsum(dim)


def binary_cross_entropy(p, t):
    return -(t * log(p) + (1 - t) * log(1 - p)).mean()


def binary_cross_entropy_with_logits(x, t):
    return binary_cross_entropy(sigmoid(x), t)
