"""The Llama block of the Apple Neural Engine training code, whose kernels expose taps.

Its backward pass is written out: it reads the taps, and uses no tape.
"""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np

from exactgrad import ops
from exactgrad.arith.rounding import narrow_format
from exactgrad.backends.arrays import Array, Shape
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Number
from exactgrad.backends.selection import use_order
from exactgrad.errors import ArgumentError, ArgumentTypeError, ShapeError
from exactgrad.foreign.storage import stored
from exactgrad.nn.mixers import join_heads, split_heads
from exactgrad.ops.define import Result, operation
from exactgrad.shapes import plain_number, whole_number
from exactgrad.tape import Gradient, no_grad
from exactgrad.tensors import Tensor, TensorLike, as_tensor

Named: TypeAlias = dict[str, Tensor]

_EPS = "1e-5"
_MASKED = -65504  # the lowest binary16 number


def weight_shapes(n: int, hidden: int) -> dict[str, Shape]:
    """Matrices are [outputs, inputs]."""
    attention = dict.fromkeys(("wq", "wk", "wv", "wo"), (n, n))
    feed_forward = {"w1": (hidden, n), "w3": (hidden, n), "w2": (n, hidden)}
    return {"attention_norm": (n,), **attention, "feed_forward_norm": (n,), **feed_forward}


@dataclass(frozen=True, eq=False)
class LlamaBlock:
    """Works on [..., time, n], on the tape, under the order in force.

    `inverse_n` is 1 / n and `scale` is 1 / sqrt(n / heads) unless given. With `storage`, each tap
    is rounded to that format, and the steps after it read the rounded values.
    """

    weights: Mapping[str, Tensor] = field(repr=False)
    heads: int
    _: KW_ONLY
    inverse_n: Number | None = None
    scale: Number | None = None
    storage: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "weights", _checked_weights(self.weights))
        if self.n % whole_number(self.heads, "heads", least=1):
            raise ShapeError(f"a width of {self.n} does not divide into {self.heads} heads")
        for name in ("inverse_n", "scale"):
            if (number := getattr(self, name)) is not None:
                as_tensor(plain_number(number, name))  # a bad one fails now, not on first use
        if self.storage is not None:
            narrow_format(self.storage)

    @property
    def n(self) -> int:
        return self.weights["w1"].shape[1]

    def __call__(self, x: TensorLike) -> Named:
        """Both halves' taps, then the binary32 residual sums `middle` and `output`."""
        x = self._checked_input(x)
        attention = self.attention(x)
        middle = x + attention["output"]
        feed_forward = self.feed_forward(middle)
        return {
            **{f"attention.{name}": tap for name, tap in attention.items()},
            "middle": middle,
            **{f"feed_forward.{name}": tap for name, tap in feed_forward.items()},
            "output": middle + feed_forward["output"],
        }

    def attention(self, x: TensorLike) -> Named:
        normed = self._normed(x, "attention_norm")
        q, k, v = (self._projected(normed, name) for name in ("wq", "wk", "wv"))
        p = _probabilities(
            split_heads(q, self.heads), split_heads(k, self.heads), _score_scale(self)
        )
        result = stored(join_heads(p @ split_heads(v, self.heads)), self.storage)
        output = self._projected(result, "wo")
        return {"output": output, "q": q, "k": k, "v": v, "result": result, "normed": normed}

    def feed_forward(self, x: TensorLike) -> Named:
        normed = self._normed(x, "feed_forward_norm")
        h1, h3 = self._projected(normed, "w1"), self._projected(normed, "w3")
        gate = stored(ops.silu(h1) * h3, self.storage)
        output = self._projected(gate, "w2")
        return {"output": output, "h1": h1, "h3": h3, "gate": gate, "normed": normed}

    def _normed(self, x: TensorLike, weight: str) -> Tensor:
        x = self._checked_input(x)
        return stored((x * _inverse_rms(x, _mean_scale(self))) * self.weights[weight], self.storage)

    def _projected(self, x: Tensor, weight: str) -> Tensor:
        return stored(ops.matmul_nt(x, self.weights[weight]), self.storage)

    def _checked_input(self, values: TensorLike) -> Tensor:
        x = as_tensor(values)
        if x.ndim < 2 or x.shape[-1] != self.n:
            raise ShapeError(f"this block takes [..., time, {self.n}], not shape {x.shape}")
        return x


def _mean_scale(block: LlamaBlock) -> Tensor:
    """The norms' 1 / n."""
    return 1 / Tensor(block.n) if block.inverse_n is None else Tensor(block.inverse_n)


def _score_scale(block: LlamaBlock) -> Tensor:
    """The scores' c."""
    return 1 / ops.sqrt(block.n // block.heads) if block.scale is None else Tensor(block.scale)


def _checked_weights(given: Mapping[str, TensorLike]) -> Named:
    if not isinstance(given, Mapping):
        raise ArgumentTypeError(f"the weights must be a dict, not a {type(given).__name__}")
    names = weight_shapes(0, 0)
    for name in (*names, *given):
        if (name in names) != (name in given):
            fault = "missing" if name in names else "unknown"
            raise ArgumentError(f"the weight {name!r} is {fault}; a block has {', '.join(names)}")
    weights = {name: as_tensor(given[name]) for name in names}
    w1 = weights["w1"].shape
    if len(w1) != 2 or 0 in w1:
        raise ShapeError(f"w1 must be a matrix [hidden, n], not shape {w1}")
    for name, shape in weight_shapes(w1[1], w1[0]).items():
        if weights[name].shape != shape:
            raise ShapeError(f"beside a w1 of {w1}, {name} is {shape}, not {weights[name].shape}")
    return weights


@operation
def row_dot(be: Backend, a: Array, b: Array) -> Result:
    """Σ a · b as a column. Unlike a sum of products, an order may fuse it."""

    def backward(g: Array, da: Gradient, db: Gradient) -> None:
        da.add(lambda g, b: g * b, g, b)
        db.add(lambda g, a: g * a, g, a)

    return be.dot(a, b)[..., None], backward


def _inverse_rms(x: Tensor, inverse_n: Tensor) -> Tensor:
    return ops.pow(row_dot(x, x) * inverse_n + _EPS, "-0.5")


def _probabilities(q: Tensor, k: Tensor, c: Tensor) -> Tensor:
    """The mask is added, so later positions are computed too, and only then underflow to +0."""
    time = np.arange(q.shape[-2])
    return ops.softmax(ops.matmul_nt(q, k) * c + np.where(time <= time[:, None], 0, _MASKED))


def _as_rows(x: Tensor) -> Tensor:
    """Batch and time as one axis, in row-major order."""
    return x.reshape(prod(x.shape[:-1]), x.shape[-1])


class LlamaGradients(NamedTuple):
    x: Tensor
    weights: Named
    taps: Named  # what the backward kernels hand on, such as "attention.dq"


@no_grad()
def llama_backward(
    block: LlamaBlock, x: TensorLike, taps: Mapping[str, TensorLike], g: TensorLike
) -> LlamaGradients:
    """From `taps = block(x)`, or the same taps from elsewhere, and the output's gradient g."""
    x, g = as_tensor(x), as_tensor(g)
    if x.ndim < 2 or x.shape[-1] != block.n or g.shape != x.shape:
        raise ShapeError(f"x and g must both be [..., time, {block.n}], not {x.shape}, {g.shape}")
    sweep = _Sweep(block, taps, x.shape[:-1])
    dmiddle = sweep.norm("feed_forward_norm", sweep.read("middle"), sweep.feed_forward(g)) + g
    dx = sweep.norm("attention_norm", x, sweep.attention(dmiddle)) + dmiddle
    return LlamaGradients(dx, {name: sweep.dw[name] for name in block.weights}, sweep.written)


class _Sweep:
    """Each step takes its output's gradient, notes its weights', and returns its input's."""

    def __init__(
        self, block: LlamaBlock, taps: Mapping[str, TensorLike], rows: tuple[int, ...]
    ) -> None:
        self.block, self.taps, self.rows = block, taps, rows
        self.dw: Named = {}
        self.written: Named = {}

    def feed_forward(self, g: Tensor) -> Tensor:
        hidden = len(self.block.weights["w1"])
        h1, h3, gate = (self.read(f"feed_forward.{name}", hidden) for name in ("h1", "h3", "gate"))
        normed = self.read("feed_forward.normed")
        dgate, sigma = self.linear("w2", gate, g), ops.sigmoid(h1)
        dh1 = self.write("feed_forward.dh1", (dgate * h3) * (sigma * (1 + h1 * (1 - sigma))))
        dh3 = self.write("feed_forward.dh3", dgate * (h1 * sigma))
        dnormed = self.linear("w1", normed, dh1) + self.linear("w3", normed, dh3)
        return self.write("feed_forward.dnormed", dnormed)

    def attention(self, g: Tensor) -> Tensor:
        heads, c = self.block.heads, _score_scale(self.block)
        q, k, v = (split_heads(self.read(f"attention.{name}"), heads) for name in "qkv")
        normed = self.read("attention.normed")
        dresult = split_heads(self.linear("wo", self.read("attention.result"), g), heads)
        p = self.write("attention.p", _probabilities(q, k, c))
        dp = self.write("attention.dp", ops.matmul_nt(dresult, v))
        dscores = (p * (dp - row_dot(p, dp))) * c
        dq = self.write("attention.dq", join_heads(dscores @ k))
        dk = self.write("attention.dk", join_heads(dscores.T @ q))
        dv = self.write("attention.dv", join_heads(p.T @ dresult))
        through_scores = self.linear("wq", normed, dq) + self.linear("wk", normed, dk)
        return self.write("attention.dnormed", through_scores + self.linear("wv", normed, dv))

    def linear(self, weight: str, x: Tensor, g: Tensor) -> Tensor:
        self.dw[weight] = _as_rows(g).T @ _as_rows(x)
        return g @ self.block.weights[weight]

    def norm(self, weight: str, x: Tensor, g: Tensor) -> Tensor:
        w, inverse_n = self.block.weights[weight], _mean_scale(self.block)
        r, gx = _inverse_rms(x, inverse_n), g * x
        self.dw[weight] = _as_rows(gx * r).sum(0)
        return (g * w - x * (row_dot(gx, w) * ((r * r) * inverse_n))) * r

    def read(self, name: str, width: int | None = None) -> Tensor:
        if name not in self.taps:
            raise ArgumentError(f"the tap {name!r} is missing; pass what block(x) returns")
        tap, shape = as_tensor(self.taps[name]), (*self.rows, width or self.block.n)
        if tap.shape != shape:
            raise ShapeError(f"for this x the tap {name!r} has shape {shape}, not {tap.shape}")
        return tap

    def write(self, name: str, value: Tensor) -> Tensor:
        self.written[name] = stored(value, self.block.storage)
        return self.written[name]


class TapError(NamedTuple):
    relative: float  # ‖narrow − binary32‖₂ / ‖binary32‖₂
    largest: float  # of |narrow − binary32|
    overflowed: int  # elements that are finite only in binary32
    vanished: int  # elements that are zero only in the narrow run


@no_grad()
def llama_tap_errors(
    block: LlamaBlock, x: TensorLike, g: TensorLike | None = None
) -> dict[str, TapError]:
    """Each tap in the block's `storage`, or else in binary16, against the binary32 run.

    With the output's gradient g, the backward's taps follow the forward's.
    """
    if not isinstance(block, LlamaBlock):
        raise ArgumentTypeError(f"the block must be a LlamaBlock, not a {type(block).__name__}")
    wide = _all_taps(replace(block, storage=None), x, g)
    narrow = _all_taps(replace(block, storage=block.storage or "binary16"), x, g)
    return {name: _error(narrow[name], tap) for name, tap in wide.items()}


def _all_taps(block: LlamaBlock, x: TensorLike, g: TensorLike | None) -> Named:
    taps = block(x)
    return taps if g is None else taps | llama_backward(block, x, taps, g).taps


def _error(narrow: Tensor, wide: Tensor) -> TapError:
    overflowed = int(np.count_nonzero((abs(wide) < np.inf) & ~(abs(narrow) < np.inf)))
    vanished = int(np.count_nonzero((wide != 0) & (narrow == 0)))
    if (narrow == wide).all():
        return TapError(0.0, 0.0, overflowed, vanished)
    difference = narrow - wide
    relative = _length(difference) / _length(wide)
    return TapError(relative.item(), abs(difference).max().item(), overflowed, vanished)


def _length(x: Tensor) -> Tensor:
    """The 2-norm, scaled first so that no square overflows or is lost."""
    largest = abs(x).max()
    if not 0 < largest.item() < np.inf:
        return largest
    scaled = x / largest
    with use_order("runs"):
        return largest * ops.sqrt((scaled * scaled).sum())
