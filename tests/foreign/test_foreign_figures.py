"""Measures the tables of docs/differences.md. A failure prints the table as it should be."""

from pathlib import Path

import numpy as np

import exactgrad as eg
from exactgrad import foreign
from exactgrad.foreign.llama import weight_shapes
from support.tapped_llama import distance, restated

PAGE = Path(__file__).resolve().parents[2] / "docs" / "differences.md"
ROWS, COLUMNS = 64, 1000
N, HIDDEN, HEADS, TIME = 192, 512, 3, 64


def assert_on_page(rows):
    table = "".join(f"| {' | '.join(map(str, row))} |\n" for row in rows)
    assert table in PAGE.read_text(encoding="utf-8"), f"the page should say\n{table}"


def short(error):
    return f"{error:.1e}".replace("e-0", "e-")


def place(x):
    """Neighbouring binary32 numbers have neighbouring places."""
    bits = x.bits().astype(np.int64).ravel()
    return np.where(bits >> 31, (1 << 31) - bits, bits)


def compared(label, theirs, ours, truth):
    ulps = np.sort(abs(place(theirs) - place(ours)))
    share = f"{np.mean(theirs.bits() != ours.bits()):.0%}"
    errors = (short(distance(result, truth)) for result in (theirs, ours))
    return label, share, f"{ulps[len(ulps) // 2]:,}", f"{ulps[-1]:,}", *errors


def softmax_rows():
    draw = eg.random.Generator(0)
    x, g, b = draw.normal((ROWS, COLUMNS), 0, 2), draw.normal((ROWS, COLUMNS)), draw.normal(COLUMNS)
    ids, logits = draw.integers(0, COLUMNS, ROWS), (x + b).requires_grad_()
    e = np.exp(np.asarray(x, np.float64) + b.numpy())
    p64 = e / e.sum(-1, keepdims=True)
    p = eg.softmax(logits)
    p.backward(g)
    dx64 = p64 * (g.numpy() - (p64 * g.numpy()).sum(-1, keepdims=True))
    yield compared("numr backward", foreign.numr_softmax_backward(g, p), logits.grad, dx64)
    yield compared("Theano softmax", foreign.theano_softmax(x, b), p, p64)
    yield compared("… binary16", foreign.theano_softmax(x, b, storage="binary16"), p, p64)
    logits.grad = None
    ours = eg.stack([eg.cross_entropy(logits[i], ids[i]) for i in range(ROWS)])
    ours.sum().backward()
    for label, options in [
        ("`strided:256`", {}),
        ("`sequential`", {"order": "sequential"}),
        ("binary16", {"storage": "binary16"}),
    ]:
        losses, fused, _ = foreign.theano_cross_entropy(x, b, ids, **options)
        dx = foreign.theano_cross_entropy_backward(1, fused, ids, storage=options.get("storage"))
        yield compared(f"Theano losses, {label}", losses, ours, -np.log(p64[range(ROWS), ids]))
        yield compared("… probabilities", fused, p, p64)
        yield compared("… backward", dx, logits.grad, p64 - np.eye(COLUMNS)[ids])


def llama_operands():
    draw = eg.random.Generator(0)
    weights = {
        name: draw.normal(shape, *((1, "0.1") if len(shape) == 1 else (0, "0.05")))
        for name, shape in weight_shapes(N, HIDDEN).items()
    }
    return weights, draw.normal((TIME, N)), draw.normal((TIME, N), 0, "0.001")


def our_block(w, x):
    def project(x, name):
        return eg.matmul_nt(x, w[name])

    a = eg.rmsnorm(x, "1e-5") * w["attention_norm"]
    q, k, v = (project(a, f"w{name}").reshape(1, TIME, HEADS, -1).transpose(1, 2) for name in "qkv")
    x = x + project(eg.attention(q, k, v).transpose(1, 2).reshape(TIME, N), "wo")
    f = eg.rmsnorm(x, "1e-5") * w["feed_forward_norm"]
    return x + project(eg.silu(project(f, "w1")) * project(f, "w3"), "w2")


def llama_rows():
    weights, x, g = llama_operands()
    arrays = {name: w.numpy() for name, w in weights.items()}
    truth = restated(arrays, x.numpy(), g.numpy(), HEADS, np.float64)
    ours = our_block({name: w.requires_grad_() for name, w in weights.items()}, x.requires_grad_())
    ours.backward(g)
    for label, options in [("", {}), (", `1 / n` as 0.005208", {"inverse_n": "0.005208"})]:
        block = foreign.LlamaBlock(weights, HEADS, **options)
        taps = block(x)
        dx, dw, _ = foreign.llama_backward(block, x, taps, g)
        yield compared(f"Llama output{label}", taps["output"], ours, truth["output"])
        yield compared("… gradient of `x`", dx, x.grad, truth["x"])
        yield compared("… gradient of `wq`", dw["wq"], weights["wq"].grad, truth["wq"])


def test_the_comparison_with_our_operations():
    assert_on_page([*softmax_rows(), *llama_rows()])


def test_the_errors_of_the_taps():
    weights, x, g = llama_operands()
    errors = foreign.llama_tap_errors(foreign.LlamaBlock(weights, HEADS), x, g)
    assert not any(error.overflowed for error in errors.values())
    assert_on_page(
        (f"`{name}`", short(error.relative), short(error.largest), error.vanished)
        for name, error in errors.items()
    )
