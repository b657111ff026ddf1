"""docs/numerics.md restated with numpy's float32 `+ − · /` and plain loops.

It shares nothing with the library but the soft-float's elementary functions. A `Contract` has the
operations under the names that `exactgrad` gives them, so one function can run on either.
"""

from itertools import product

import mpmath
import numpy as np

from exactgrad import softfloat as sf
from support import orders
from support.narrow import round_exactly

F = np.float32
ZERO, ONE, TWO = F(0), F(1), F(2)


def rounded(function, *operands):
    bits = [np.where(np.isnan(x), F("nan"), x).astype(F).view(np.uint32) for x in operands]
    return np.array(np.frompyfunc(function, len(bits), 1)(*bits), np.uint32).view(F)


def exp(x):
    return rounded(sf.exp, x)


def log(x):
    return rounded(sf.log, x)


def log1p(x):
    u = ONE + x
    return np.where((u == 1) | (x == np.inf), x, log(u) * (x / (u - ONE)))


def sigma(x):
    return ONE / (ONE + exp(-x))


def rank(x):
    return (1, 0, 0) if np.isnan(x) else (0, float(x), not np.signbit(x))


def has_lost_bits(plain, careful):
    is_off = careful + (plain - careful) / F(256) != careful or (careful == 0 and plain != 0)
    return is_off and (np.isfinite(careful) or (np.isnan(plain) and not np.isnan(careful)))


def better(plain, careful):
    return careful if has_lost_bits(plain, careful) else plain


def is_out_of_range(v):
    return not v < np.inf or v * F(2**-20) == 0


def scale_of(row):
    top = float(np.abs(row).max(initial=0))
    if top > 1:
        return F(max(2.0**k for k in range(0, 128, 16) if 2.0**k < top))
    return F(min([1, *(2.0**-k for k in range(0, 150, 16) if 0 < top < 2.0**-k)]))


def root_and_unit(squares, n, eps, z):
    unit = ONE if squares == 0 or (eps / z) / z == np.inf else z
    return np.sqrt(((squares / n) * (z / unit)) * (z / unit) + (eps / unit) / unit), unit


class Value:
    def __init__(self, data):
        self.data = np.array(data, F)
        self.grad = np.zeros(self.data.shape, F)
        self.shape = self.data.shape


class Contract:
    def __init__(self, order, numerics=2):
        self.order = order
        self.corrects = numerics > 1
        self.tape = []

    def total(self, terms, start=None):
        return orders.total(self.order, list(terms), None, start)

    def dot(self, a, b, start=None, live=True):
        """A sum that is written Σ a · b, which an order may fuse."""
        a, b = (np.where(live, np.asarray(x, F), ZERO).ravel() for x in (a, b))
        return orders.total(self.order, a, b, start)

    def average(self, terms, n):
        terms = np.array(terms, F)
        total = self.total(terms)
        if not self.corrects or np.isfinite(total):
            return total / n
        z = scale_of(terms)
        return better(total / n, (self.total(terms / z) / n) * z)

    def node(self, data, rule):
        self.tape.append((Value(data), rule))
        return self.tape[-1][0]

    def backward(self, root, gradient):
        root.grad = root.grad + gradient
        for value, rule in reversed(self.tape):
            rule(value.grad)

    def give(self, x, term):
        """dx += term, or dx += Σ over the positions that x was broadcast to."""
        sources = np.broadcast_to(np.arange(x.data.size).reshape(x.shape), term.shape)
        if term.shape != x.shape:
            term = np.array([self.total(term[sources == i]) for i in range(x.data.size)], F)
        x.grad = np.array(x.grad + term.reshape(x.shape))

    def pointwise(self, y, *slopes):
        """Each slope is an operand and its term as a function of g."""
        return self.node(y, lambda g: [self.give(x, np.asarray(term(g))) for x, term in slopes])

    # Element by element

    def add(self, a, b):
        return self.pointwise(a.data + b.data, (a, lambda g: g), (b, lambda g: g))

    def sub(self, a, b):
        return self.pointwise(a.data - b.data, (a, lambda g: g), (b, lambda g: -g))

    def mul(self, a, b):
        return self.pointwise(a.data * b.data, (a, lambda g: g * b.data), (b, lambda g: g * a.data))

    def div(self, a, b):
        y = a.data / b.data
        return self.pointwise(y, (a, lambda g: g / b.data), (b, lambda g: -(g * (y / b.data))))

    def pow(self, a, b):
        x, p = a.data, b.data
        y = rounded(sf.pow, x, p)
        return self.pointwise(
            y,
            (a, lambda g: np.where(p == 0, ZERO, g * (p * rounded(sf.pow, x, p - ONE)))),
            (b, lambda g: np.where((x == 0) & (p >= 0), ZERO, g * (y * log(x)))),
        )

    def where(self, mask, a, b):
        return self.pointwise(
            np.where(mask, a.data, b.data),
            (a, lambda g: np.where(mask, g, ZERO)),
            (b, lambda g: np.where(mask, ZERO, g)),
        )

    def maximum(self, a, b):
        return self.where(np.vectorize(lambda a, b: rank(a) >= rank(b))(a.data, b.data), a, b)

    def minimum(self, a, b):
        return self.where(np.vectorize(lambda a, b: rank(-a) >= rank(-b))(a.data, b.data), a, b)

    def scale(self, x, c):
        return self.pointwise(x.data * F(c), (x, lambda g: g * F(c)))

    def neg(self, x):
        return self.pointwise(-x.data, (x, lambda g: -g))

    def abs(self, x):
        sides = [x.data > 0, x.data < 0]
        return self.pointwise(abs(x.data), (x, lambda g: np.select(sides, [g, -g], ZERO)))

    def relu(self, x):
        y = np.where(x.data <= 0, ZERO, x.data)
        return self.pointwise(y, (x, lambda g: np.where(x.data > 0, g, ZERO)))

    def sigmoid(self, x):
        y = sigma(x.data)
        return self.pointwise(y, (x, lambda g: g * (y * (ONE - y))))

    def silu(self, x):
        s = sigma(x.data)
        return self.pointwise(x.data * s, (x, lambda g: g * (s + x.data * (s * (ONE - s)))))

    def gelu(self, x, approximate="none"):
        a, half = x.data, F(0.5)
        if approximate == "none":
            cdf = half * (ONE + rounded(sf.erf, a * F(mpmath.sqrt(0.5))))
            slope = cdf + a * (exp(-half * (a * a)) * F(mpmath.npdf(0)))
        else:
            c = F(mpmath.sqrt(2 / mpmath.pi))
            t = rounded(sf.tanh, c * (a + F(0.044715) * ((a * a) * a)))
            cdf, w = half * (ONE + t), a * (half * (ONE - t * t))
            slope = cdf + c * (w + F(0.134145) * ((w * a) * a))
        return self.pointwise(a * cdf, (x, lambda g: g * slope))

    def sqrt(self, x):
        y = rounded(sf.sqrt, x.data)
        return self.pointwise(y, (x, lambda g: g / (TWO * y)))

    def exp(self, x):
        return self.pointwise(exp(x.data), (x, lambda g: g * exp(x.data)))

    def log(self, x):
        return self.pointwise(log(x.data), (x, lambda g: g / x.data))

    def sin(self, x):
        return self.pointwise(rounded(sf.sin, x.data), (x, lambda g: g * rounded(sf.cos, x.data)))

    def cos(self, x):
        sines = rounded(sf.sin, x.data)
        return self.pointwise(rounded(sf.cos, x.data), (x, lambda g: -(g * sines)))

    def tanh(self, x):
        y = rounded(sf.tanh, x.data)
        return self.pointwise(y, (x, lambda g: g * ((ONE - y) * (ONE + y))))

    def erf(self, x):
        slope = F(2 / mpmath.sqrt(mpmath.pi)) * exp(-(x.data * x.data))
        return self.pointwise(rounded(sf.erf, x.data), (x, lambda g: g * slope))

    def log1p(self, x):
        return self.pointwise(log1p(x.data), (x, lambda g: g / (ONE + x.data)))

    def expm1(self, x):
        u = exp(x.data)
        y = np.where(np.abs(x.data) < 1, (u - ONE) * (x.data / log(u)), u - ONE)
        return self.pointwise(np.where(u == 1, x.data, y), (x, lambda g: g * u))

    def softplus(self, x, beta=1, threshold=20):
        z = x.data * F(beta)
        y = np.where(z > threshold, x.data, log1p(exp(z)) / F(beta))
        return self.pointwise(y, (x, lambda g: np.where(z > threshold, g, g * sigma(z))))

    def round_to(self, x, format, flush_to_zero=False):
        y = np.array([round_exactly(value, format, flush_to_zero) for value in x.data.flat], F)
        return self.pointwise(y.reshape(x.shape), (x, lambda g: g))

    # Moving and reducing

    def picked(self, x, pick):
        """`pick` rearranges an array. Gradients go back one at a time, in row-major order."""
        sources = np.asarray(pick(np.arange(x.data.size).reshape(x.shape)))

        def rule(g):
            for source, term in zip(sources.flat, g.flat, strict=True):
                x.grad.flat[source] += term

        return self.node(pick(x.data), rule)

    def embedding(self, w, ids):
        return self.picked(w, lambda w: w[np.asarray(ids)])

    def index(self, x, key):
        return self.picked(x, lambda x: x[key])

    def reshape(self, x, shape):
        return self.picked(x, lambda x: x.reshape(shape))

    def permute(self, x, dims):
        return self.picked(x, lambda x: x.transpose(dims))

    def transpose(self, x):
        return self.picked(x, lambda x: x.swapaxes(-1, -2))

    def broadcast_to(self, x, shape):
        return self.pointwise(np.broadcast_to(x.data, shape), (x, lambda g: g))

    def concat(self, parts, dim):
        cuts = np.cumsum([part.shape[dim] for part in parts])[:-1]
        slopes = [(x, lambda g, i=i: np.split(g, cuts, dim)[i]) for i, x in enumerate(parts)]
        return self.pointwise(np.concatenate([part.data for part in parts], dim), *slopes)

    def sum(self, x, dims, n=None):
        of_row = self.total if n is None else lambda row: self.average(row, n)
        y, n = np.apply_along_axis(of_row, -1, _as_one_axis(x.data, dims)), ONE if n is None else n
        spread = lambda g: np.broadcast_to(np.expand_dims(g / n, dims), x.shape)  # noqa: E731
        return self.pointwise(y, (x, spread))

    def mean(self, x, dims):
        return self.sum(x, dims, F(_as_one_axis(x.data, dims).shape[-1]))

    def max(self, x, dims):
        first_top = lambda row: max(range(len(row)), key=lambda i: rank(row[i]))  # noqa: E731
        tops = np.apply_along_axis(first_top, -1, _as_one_axis(x.data, dims))[..., None]
        return self.picked(x, lambda x: np.take_along_axis(_as_one_axis(x, dims), tops, -1)[..., 0])

    def by_row(self, x, dims, of_row):
        """`of_row` gives a row's result, and the row's gradient as a function of that result's."""
        places = _as_one_axis(np.arange(x.data.size).reshape(x.shape), dims)
        rows = {i: of_row(x.data.flat[places[i]]) for i in np.ndindex(places.shape[:-1])}
        y = np.array([value for value, _ in rows.values()], F)

        def term(g):
            dx = np.zeros(x.shape, F)
            for i, (_, slope) in rows.items():
                dx.flat[places[i]] = slope(np.moveaxis(g, dims[0], -1)[i] if y.ndim > 1 else g[i])
            return dx

        shaped = y.reshape(places.shape[:-1] + y.shape[1:])
        return self.pointwise(np.moveaxis(shaped, -1, dims[0]) if y.ndim > 1 else shaped, (x, term))

    def var(self, x, dim, correction=1, root=False):
        def of_row(row):
            n, k, z = F(len(row)), F(len(row) - correction), scale_of(row)
            mean = lambda row: self.total(row) / n  # noqa: E731
            squares = self.dot(row - mean(row), row - mean(row))
            pivot = mean(row / z) + mean(row / z - mean(row / z))
            c = (row / z - pivot) - mean(row / z - pivot)
            q = self.dot(c, c)
            y = np.sqrt(squares / k) if root else squares / k
            has_offset = abs(mean(row)) > F(256) * np.sqrt(squares / n)
            if self.corrects and (has_offset or is_out_of_range(squares / n)):
                y = better(y, np.sqrt(q / k) * z if root else ((q / k) * z) * z)
            if root:
                return y, lambda g: ZERO if q == 0 else g * (c / np.sqrt(q * k))
            return y, lambda g: g * (((TWO * c) / k) * z)

        return self.by_row(x, dim, of_row)

    def std(self, x, dim, correction=1):
        return self.var(x, dim, correction, root=True)

    def length(self, row, p):
        if p == 2:
            z, total = scale_of(row), self.dot(row, row)
            plain, careful = np.sqrt(total), np.sqrt(self.dot(row / z, row / z)) * z
        else:
            power, top = lambda a, b: rounded(sf.pow, a, b), max(np.abs(row), key=rank)
            total, shrunk = (self.total(power(a, F(p))) for a in (np.abs(row), np.abs(row) / top))
            plain, careful = power(total, ONE / F(p)), power(shrunk, ONE / F(p)) * top
        is_hard = self.corrects and is_out_of_range(total / F(len(row)))
        return better(plain, careful) if is_hard else plain

    def norm(self, x, dim, p=2):
        def slope(g, row):
            row = row / scale_of(row)
            length = self.length(row, p)
            if p == 2:
                return ZERO if length == 0 else g * (row / length)
            size = g * rounded(sf.pow, np.abs(row) / length, F(p - 1))
            return np.where(row == 0, ZERO, np.where(row < 0, -size, size))

        return self.by_row(x, dim, lambda row: (self.length(row, p), lambda g: slope(g, row)))

    def logsumexp(self, x, dim):
        def of_row(row):
            m, e, s = self.exponentials(row)
            m = ZERO if np.isinf(m) else m
            return m + log(self.total(exp(row - m))), lambda g: g * (e / s)

        return self.by_row(x, dim, of_row)

    def log_softmax(self, x, dim):
        def of_row(row):
            m, _, s = self.exponentials(row)
            y = (row - m) - log(s)
            return y, lambda g: g - exp(y) * self.total(g)

        return self.by_row(x, (dim,), of_row)

    def cumsum(self, x, dim):
        def running(row):
            order = "runs" if self.order == "runs" else "sequential"
            return [orders.total(order, list(row[: t + 1]), None, None) for t in range(len(row))]

        return self.by_row(x, (dim,), lambda row: (running(row), lambda g: running(g[::-1])[::-1]))

    def topk(self, x, k, dim=-1, largest=True):
        def best(row):
            return sorted(range(len(row)), key=lambda i: rank(row[i]), reverse=largest)[:k]

        indices = np.apply_along_axis(best, dim, x.data)
        return self.picked(x, lambda x: np.take_along_axis(x, indices, dim)), indices

    def index_add(self, x, dim, index, source):
        y = x.data.copy()
        for i, row in zip(index, np.moveaxis(source.data, dim, 0), strict=True):
            np.moveaxis(y, dim, 0)[i] += row
        return self.pointwise(y, (x, lambda g: g), (source, lambda g: g.take(index, dim)))

    def index_copy(self, x, dim, index, source):
        y = x.data.copy()
        for i, row in zip(index, np.moveaxis(source.data, dim, 0), strict=True):
            np.moveaxis(y, dim, 0)[i] = row

        def rule(g):
            left, passed = g.copy(), np.zeros(source.shape, F)
            for t in reversed(range(len(index))):
                np.moveaxis(passed, dim, 0)[t] = np.moveaxis(left, dim, 0)[index[t]]
                np.moveaxis(left, dim, 0)[index[t]] = ZERO
            self.give(x, left)
            self.give(source, passed)

        return self.node(y, rule)

    # Images: they are [B, C, H, W], and the settings are pairs

    def patches(self, x, size, stride, mode="valid"):
        def pick(x):
            if mode == "wrap_centered":
                x = np.pad(x, [(0, 0), (0, 0), *((c // 2, c // 2) for c in size)], "wrap")
            views = np.lib.stride_tricks.sliding_window_view(x, size, (2, 3))
            return views[:, :, :: stride[0], :: stride[1]].reshape(-1, size[0] * size[1])

        return self.picked(x, pick)

    def conv2d(self, x, w, bias=None, stride=(1, 1), padding=(0, 0), dilation=(1, 1), groups=1):
        grid, pixels = _windows(x.shape, w.shape[2:], stride, padding, dilation)
        (outputs, inputs), batch = w.shape[:2], x.shape[0]
        share = outputs // groups

        def patch(b, o, at):
            channels = range(o // share * inputs, (o // share + 1) * inputs)
            return np.array([_read(x.data[b, c], pixels[at]) for c in channels]).ravel()

        y = np.zeros((batch, outputs, *grid), F)
        for b, o, at in product(range(batch), range(outputs), pixels):
            y[b, o][at] = self.dot(patch(b, o, at), w.data[o])

        def rule(g):
            for o in range(outputs):
                patches = np.array([patch(b, o, at) for b, at in product(range(batch), pixels)])
                w.grad[o] += np.reshape([self.dot(g[:, o], p) for p in patches.T], w.shape[1:])
            for b, c, at in product(range(batch), range(x.shape[1]), pixels):
                group = range(c // inputs * share, (c // inputs + 1) * share)
                filters = w.data[group, c % inputs].reshape(share, -1)
                terms = [self.dot(g[b, group, *at], weights) for weights in filters.T]
                for pixel, term in zip(pixels[at], terms, strict=True):
                    if pixel:
                        x.grad[b, c][pixel] += term

        y = self.node(y, rule)
        return y if bias is None else self.add(y, self.reshape(bias, (-1, 1, 1)))

    def max_pool2d(self, x, kernel_size, stride, padding):
        grid, pixels = _windows(x.shape, kernel_size, stride, padding)
        tops = np.zeros((*x.shape[:2], *grid, 4), int)
        for plane, at in product(np.ndindex(x.shape[:2]), pixels):
            inside = [plane + pixel for pixel in pixels[at] if pixel]
            tops[plane + at] = max(inside, key=lambda i: rank(x.data[i]))
        return self.picked(x, lambda x: x[tuple(np.moveaxis(tops, -1, 0))])

    def avg_pool2d(self, x, kernel_size, stride, padding, count_include_pad=True):
        grid, pixels = _windows(x.shape, kernel_size, stride, padding)
        n = {at: F(sum(count_include_pad or bool(p) for p in pixels[at])) for at in pixels}
        y, places = np.zeros((*x.shape[:2], *grid), F), [*product(np.ndindex(x.shape[:2]), pixels)]
        for plane, at in places:
            window = _read(x.data[plane], pixels[at])
            y[plane + at] = (
                self.average(window, n[at]) if count_include_pad else self.total(window) / n[at]
            )

        def rule(g):
            for plane, at in places:
                for pixel in filter(None, pixels[at]):
                    x.grad[plane + pixel] += g[plane + at] / n[at]

        return self.node(y, rule)

    # Products

    def matmul(self, a, b, view_a=lambda x: x, view_b=lambda x: x):
        left, right = view_a(a.data), view_b(b.data)
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        places = [np.arange(x.data.size).reshape(x.shape) for x in (a, b)]
        at_a = np.broadcast_to(view_a(places[0]), batch + left.shape[-2:])
        at_b = np.broadcast_to(view_b(places[1]), batch + right.shape[-2:])
        y = np.zeros((*batch, left.shape[-2], right.shape[-1]), F)
        # For each result in row-major order, the positions in a and in b of its factors.
        factors = [(at_a[(*n, i)], at_b[(*n, ..., j)]) for *n, i, j in np.ndindex(y.shape)]
        y.flat = [self.dot(a.data.flat[i], b.data.flat[j]) for i, j in factors]

        def rule(g):
            for x, other, side in ((a, b, 0), (b, a, 1)):
                terms = [[] for _ in range(x.data.size)]
                for g_ij, pair in zip(g.flat, factors, strict=True):
                    for own, partner in zip(pair[side], pair[1 - side], strict=True):
                        terms[own].append((g_ij, other.data.flat[partner]))
                x.grad.flat = [
                    self.dot(*np.array(terms[i]).T, dx) for i, dx in enumerate(x.grad.flat)
                ]

        return self.node(y[..., 0] if b.data.ndim == 1 else y, rule)

    def matmul_nt(self, a, b):
        return self.matmul(a, b, view_b=lambda x: x.swapaxes(-1, -2))

    def matvec(self, w, x):
        return self.matmul(w, x, view_b=lambda x: x[:, None])

    # Rows

    def exponentials(self, row, live=True):
        m = max(np.where(live, row, F("-inf")), key=rank)
        e = exp(row - m)
        return m, e, self.total(np.where(live, e, ZERO))

    def probabilities(self, row, live):
        """The row's softmax, and where it passes a gradient on."""
        m, e, s = self.exponentials(row, live)
        passes = live & (m != -np.inf)
        return np.where(passes, e / s, ZERO), passes

    def softmax(self, x, causal=False):
        live = np.broadcast_to(_covered(*x.shape[-2:]) if causal else True, x.shape)
        y, passes = np.zeros(x.shape, F), np.zeros(x.shape, bool)
        for i in np.ndindex(x.shape[:-1]):
            y[i], passes[i] = self.probabilities(x.data[i], live[i])

        def rule(g):
            for i in np.ndindex(x.shape[:-1]):
                term = y[i] * (g[i] - self.dot(y[i], g[i], live=live[i]))
                x.grad[i] += np.where(passes[i], term, ZERO)

        return self.node(y, rule)

    def attention(self, q, k, v, causal=True, scale=None):
        (batch, heads, queries, depth), keys = q.shape, k.shape[2]
        repeats = heads // k.shape[1]
        c = ONE / np.sqrt(F(depth)) if scale is None else F(scale)
        live = _covered(queries, keys) | (not causal)
        rows = [((b, h, i), (b, h // repeats), live[i]) for b, h, i in np.ndindex(q.shape[:3])]
        p, scores = np.zeros((2, batch, heads, queries, keys), F)
        y, passes = np.zeros((*q.shape[:3], v.shape[3]), F), {}
        for at, shared, seen in rows:
            products = np.array([self.dot(q.data[at], key) for key in k.data[shared]], F)
            p[at], passes[at] = self.probabilities(products * c, seen)
            y[at] = [self.dot(p[at], column, live=seen) for column in v.data[shared].T]

        def rule(g):
            for at, shared, seen in rows:
                u = np.array([self.dot(g[at], value) for value in v.data[shared]], F)
                slope = (p[at] * (u - self.dot(p[at], u, live=seen))) * c
                scores[at] = np.where(passes[at], slope, ZERO)
                for d in range(depth):
                    q.grad[at][d] = self.dot(scores[at], k.data[shared][:, d], q.grad[at][d], seen)
            for x, weights, factor in ((k, scores, q.data), (v, p, g)):
                for b, h, j, d in np.ndindex(x.shape):
                    group = slice(h * repeats, (h + 1) * repeats)
                    factors = weights[b, group, :, j], factor[b, group, :, d]
                    x.grad[b, h, j, d] = self.dot(*factors, x.grad[b, h, j, d], live[:, j])

        return self.node(y, rule)

    def row_totals(self, a, b=None):
        rows = np.ndindex(a.shape[:-1])
        totals = [self.total(a[i]) if b is None else self.dot(a[i], b[i]) for i in rows]
        return np.reshape(totals, (*a.shape[:-1], 1))

    def rmsnorm(self, x, eps=1e-6):
        n = F(x.shape[-1])
        v = self.row_totals(x.data, x.data) / n + F(eps)
        d = np.sqrt(v)
        y, moved = x.data / d, np.zeros(d.shape, bool)
        for i in np.ndindex(x.shape[:-1]):
            z = scale_of(row := x.data[i])
            root, unit = root_and_unit(self.dot(row / z, row / z), n, F(eps), z)
            if self.corrects and is_out_of_range(v[i][0]) and has_lost_bits(d[i][0], root * unit):
                y[i], d[i], moved[i] = (row / unit) / root, root * unit, True

        def term(g):
            plain = g / d - (y * self.row_totals(g, x.data)) / (n * v)
            return np.where(moved, (g - y * (self.row_totals(g, y) / n)) / d, plain)

        return self.pointwise(y, (x, term))

    def layernorm(self, x, eps=1e-5):
        n, eps = F(x.shape[-1]), F(eps)

        def mean(*factors):
            return self.row_totals(*factors) / n

        mu = mean(x.data)
        c = x.data - mu
        variance = mean(c, c)
        d = np.sqrt(variance + eps)
        y = c / d
        for i in np.ndindex(x.shape[:-1]) if self.corrects else ():
            if not (
                abs(mu[i]) > F(256) * np.sqrt(variance[i]) or is_out_of_range(variance[i] + eps)
            ):
                continue
            z = scale_of(x.data[i])
            row = x.data[i] / z
            pivot = mean(row) + mean(row - mean(row))
            rest = mean(row - pivot)
            centred = (row - pivot) - rest
            squares = self.dot(centred, centred)
            root, unit = root_and_unit(squares, n, eps, z)
            std, shift = np.sqrt(squares / n), abs((mu[i] / z - pivot) - rest)[0]
            if has_lost_bits(std + shift, std) or has_lost_bits(d[i][0], root * unit):
                y[i], d[i] = (centred * (z / unit)) / root, root * unit
        return self.pointwise(y, (x, lambda g: ((g - mean(g)) - y * mean(g, y)) / d))

    def rope(self, x, base=1e6, offset=0, frequencies=None, pairing="adjacent"):
        pairs = x.shape[-1] // 2
        if frequencies is None:
            frequencies = exp(-((np.arange(pairs, dtype=F) * log(F(base))) / F(pairs)))
        angles = (offset + np.arange(x.shape[-2])).astype(F)[:, None] * np.array(frequencies, F)
        cos, sin = rounded(sf.cos, angles), rounded(sf.sin, angles)
        i = np.arange(pairs)
        a, b = [(..., j) for j in ((2 * i, 2 * i + 1) if pairing == "adjacent" else (i, i + pairs))]
        y = np.zeros(x.shape, F)
        y[a], y[b] = x.data[a] * cos - x.data[b] * sin, x.data[a] * sin + x.data[b] * cos

        def rule(g):
            x.grad[a] += g[a] * cos + g[b] * sin
            x.grad[b] += g[b] * cos - g[a] * sin

        return self.node(y, rule)

    def ssm(self, a, x):
        """a is [C] and x is [B, T, C]."""
        batch, steps, channels = x.shape
        h = np.zeros((batch, steps + 1, channels), F)  # h[:, −1] stays +0
        for t in range(steps):
            h[:, t] = a.data * h[:, t - 1] + x.data[:, t]

        def rule(g):
            for c in range(channels):
                terms = []
                for b in range(batch):
                    r = ZERO
                    for t in reversed(range(steps)):
                        r = g[b, t, c] + a.data[c] * r
                        x.grad[b, t, c] += r
                        terms.append((r, h[b, t - 1, c]))
                a.grad[c] = self.dot(*np.array(terms).T, a.grad[c])

        return self.node(h[:, :steps], rule)

    def fnet(self, x):
        return self.pointwise(_fnet(x.data), (x, _fnet))

    # Losses

    def mse(self, p, t):
        d, n = p.data - t.data, F(p.data.size)
        y, z = self.dot(d, d) * (ONE / n), scale_of(d)
        if self.corrects and not np.isfinite(self.dot(d, d)):
            y = better(y, ((self.dot(d / z, d / z) / n) * z) * z)
        return self.pointwise(
            y,
            (p, lambda g: g * ((TWO / n) * d)),
            (t, lambda g: -(g * ((TWO / n) * d))),
        )

    def binary_cross_entropy(self, p, target):
        x, t, n = p.data, target.data, F(p.data.size)
        yes, no = (np.maximum(y, F(-100)) for y in (log(x), log1p(-x)))
        return self.pointwise(
            self.average(((t - ONE) * no - t * yes).ravel(), n),
            (p, lambda g: ((g * (x - t)) / np.maximum((ONE - x) * x, F(1e-12))) / n),
            (target, lambda g: (g * (no - yes)) / n),
        )

    def binary_cross_entropy_with_logits(self, logits, target):
        x, t, n = logits.data, target.data, F(logits.data.size)
        no, yes = (np.where(a > 0, a, ZERO) + log1p(exp(-np.abs(x))) for a in (x, -x))
        return self.pointwise(
            self.average(((ONE - t) * no + t * yes).ravel(), n),
            (logits, lambda g: (g * ((ONE - t) * sigma(x) - t * sigma(-x))) / n),
            (target, lambda g: (g * (ZERO * yes - x)) / n),
        )

    def soft_cross_entropy(self, x, t):
        losses, errors = [], np.zeros(x.shape, F)
        for i in np.ndindex(x.shape[:-1]):
            m, e, s = self.exponentials(x.data[i])
            losses.append((m + log(s)) - self.dot(t.data[i], x.data[i], live=t.data[i] != 0))
            is_distribution = ONE + abs(self.total(t.data[i]) - ONE) / F(256) == ONE
            if self.corrects and abs(m) >= 256 and is_distribution:
                gap = self.dot(t.data[i], x.data[i] - m, live=t.data[i] != 0)
                losses[-1] = better(losses[-1], log(s) - gap)
            errors[i] = e / s - t.data[i]
        rows = F(len(losses))
        return self.pointwise(
            self.average(losses, rows),
            (x, lambda g: (g / rows) * errors),
            (t, lambda g: -((g / rows) * x.data)),
        )

    def cross_entropy(self, x, ids):
        ids, losses, errors = np.asarray(ids), [], {}
        for i in (i for i in np.ndindex(ids.shape) if ids[i] != -100):
            m, e, s = self.exponentials(x.data[i])
            losses.append((m + log(s)) - x.data[i][ids[i]])
            if self.corrects and abs(m) >= 256:
                losses[-1] = better(losses[-1], log(s) - (x.data[i][ids[i]] - m))
            errors[i] = e / s
            errors[i][ids[i]] -= ONE
        count = F(len(losses))

        def rule(g):
            for i, p in errors.items():
                x.grad[i] += g * (p * (ONE / count))

        return self.node(self.average(losses, count) if losses else ZERO, rule)


def _windows(shape, size, stride, padding, dilation=(1, 1)):
    """The grid's shape, and for each of its places the pixels read there; None is padding."""
    rows, columns = (
        [range(start, n + p, d)[:c] for start in range(-p, n + p - (c - 1) * d, s)]
        for n, c, s, p, d in zip(shape[2:], size, stride, padding, dilation, strict=True)
    )
    image = set(np.ndindex(shape[2:]))
    return (len(rows), len(columns)), {
        (a, b): [pixel if pixel in image else None for pixel in product(rows[a], columns[b])]
        for a, b in np.ndindex(len(rows), len(columns))
    }


def _read(image, pixels):
    return np.array([image[pixel] if pixel else ZERO for pixel in pixels], F)


def _covered(rows, columns):
    return np.arange(columns) <= np.arange(rows)[:, None] + (columns - rows)


def _as_one_axis(x, dims):
    moved = np.moveaxis(x, dims, range(-len(dims), 0))
    return moved.reshape(*moved.shape[: -len(dims)], -1)


def _root(k, n):
    """exp(2πi · k / n), each part rounded once."""
    with mpmath.workprec(120):
        parts = mpmath.cospi(mpmath.mpf(2 * k) / n), mpmath.sinpi(mpmath.mpf(2 * k) / n)
    with mpmath.workprec(24):
        return tuple(F(+part) for part in parts)


def _times(a, b):
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _radix2(z, sign=-1):
    if len(z) == 1:
        return z
    even, odd = _radix2(z[::2], sign), _radix2(z[1::2], sign)
    pairs = [(even[k], _times(odd[k], _root(sign * k, len(z)))) for k in range(len(even))]
    upper = [(e[0] - t[0], e[1] - t[1]) for e, t in pairs]
    return [(e[0] + t[0], e[1] + t[1]) for e, t in pairs] + upper


def _dft(z):
    n = len(z)
    if n & (n - 1) == 0:
        return _radix2(z)
    size = next(1 << k for k in range(32) if 1 << k >= 2 * n - 1)
    chirp = [_root(-j * j, 2 * n) for j in range(n)]
    kernel = [(ZERO, ZERO)] * size
    for j in range(n):
        kernel[j] = kernel[-j] = _root(j * j, 2 * n)
    signal = [*map(_times, z, chirp)] + [(ZERO, ZERO)] * (size - n)
    convolved = _radix2([*map(_times, _radix2(signal), _radix2(kernel))], sign=1)
    return [*map(_times, [(re / F(size), im / F(size)) for re, im in convolved], chirp)]


def _fnet(x):
    y = np.zeros(x.shape, F)
    for i in np.ndindex(x.shape[:-2]):
        rows = [_dft([(value, ZERO) for value in row]) for row in x[i]]
        y[i] = np.array([_dft(list(column)) for column in zip(*rows, strict=True)], F)[..., 0].T
    return y
