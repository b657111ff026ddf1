"""The goldens that pin other projects' kernels. Released lists never change: start a new one."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeAlias

from exactgrad import foreign, ops
from exactgrad.backends.arrays import Shape
from exactgrad.backends.selection import use_order
from exactgrad.foreign.llama import weight_shapes
from exactgrad.recipes.base import Bundled, Recipe, Step
from exactgrad.recipes.case import Flavour, Samples
from exactgrad.recipes.operations import CaseSettings
from exactgrad.tensors import Tensor

# Draws its operands, and gives its outputs and gradients.
Results: TypeAlias = tuple[Mapping[str, Tensor], Mapping[str, Tensor]]
Kernel: TypeAlias = Callable[[Samples], Results]

_AWKWARD: tuple[Flavour, ...] = ("subnormal", "non-finite")


def _drawn(samples: Samples, shape: Shape, flavour: Flavour = "ordinary") -> Tensor:
    """With zeros of both signs among them."""
    if flavour == "ordinary":
        return ops.from_bits(samples.with_zeros(samples.ordinary(shape)))
    return ops.from_bits(samples.awkward(shape, flavour))


def _numr(samples: Samples, n: int, flavour: Flavour = "ordinary") -> Results:
    g, y = _drawn(samples, (4, n), flavour), abs(_drawn(samples, (4, n)))
    return {}, {"x": foreign.numr_softmax_backward(g, y)}


def _softmax(samples: Samples, n: int, flavour: Flavour = "ordinary", **options: Any) -> Results:
    x, b = _drawn(samples, (4, n), flavour).requires_grad_(), _drawn(samples, (n,)).requires_grad_()
    y = foreign.theano_softmax(x, b, **options)
    y.backward(_drawn(samples, y.shape))
    return {"y": y.detach()}, {"x": x.grad, "b": b.grad}


def _loss(
    samples: Samples,
    shape: Shape,
    flavour: Flavour = "ordinary",
    storage: str | None = None,
    **options: Any,
) -> Results:
    x, b = _drawn(samples, shape, flavour), _drawn(samples, shape[-1:]).requires_grad_()
    ids, g = samples.integers(0, shape[-1], shape[:-1]), _drawn(samples, shape[:-1])
    losses, p, argmax = foreign.theano_cross_entropy(x, b, ids, storage=storage, **options)
    losses.backward(g)
    dx = foreign.theano_cross_entropy_backward(g, p, ids, storage=storage)
    outputs = {"losses": losses.detach(), "probabilities": p, "argmax": Tensor(argmax)}
    return outputs, {"x": dx, "b": b.grad}


def _llama(
    samples: Samples, flavour: Flavour = "ordinary", order: str = "runs", **options: Any
) -> Results:
    shapes = weight_shapes(n=6, hidden=7)
    weights = {name: ops.from_bits(samples.ordinary(s, (-3, 0))) for name, s in shapes.items()}
    block = foreign.LlamaBlock(weights, heads=2, **options)
    # Only g is awkward: one NaN in x would leave nothing else to pin.
    x, g = _drawn(samples, (2, 5, 6)), _drawn(samples, (2, 5, 6), flavour)
    with use_order(order):
        taps = block(x)
        gradients = foreign.llama_backward(block, x, taps, g)
    return taps, {"x": gradients.x, **gradients.weights, **gradients.taps}


def _softmax_kernels() -> Iterator[tuple[str, Kernel]]:
    for n in (7, 16, 53):
        yield f"numr, {n} columns", partial(_numr, n=n)
    for n in (1, 21, 75):
        yield f"theano softmax, {n} columns", partial(_softmax, n=n)
    yield "theano softmax, binary16", partial(_softmax, n=37, storage="binary16")
    yield "theano loss, 300 columns", partial(_loss, shape=(2, 300))
    for order in ("sequential", "strided:8"):
        yield f"theano loss, {order}", partial(_loss, shape=(6, 21), order=order)
        narrow = partial(_loss, shape=(6, 21), order=order, storage="binary16")
        yield f"theano loss, {order}, binary16", narrow
    for flavour in _AWKWARD:
        yield f"numr, {flavour}", partial(_numr, n=37, flavour=flavour)
        yield f"theano softmax, {flavour}", partial(_softmax, n=37, flavour=flavour)
        yield f"theano loss, {flavour}", partial(_loss, shape=(4, 11), flavour=flavour)


def _llama_kernels() -> Iterator[tuple[str, Kernel]]:
    yield "llama", _llama
    yield "llama, six decimals", partial(_llama, inverse_n="0.166667", scale="0.577350")
    yield "llama, binary16", partial(_llama, storage="binary16")
    yield "llama, lanes:4:fma", partial(_llama, order="lanes:4:fma")
    yield "llama, subnormal g", partial(_llama, flavour="subnormal")
    yield "llama, binary16, subnormal g", partial(_llama, flavour="subnormal", storage="binary16")


def _recipe(name: str, kernels: Mapping[str, Kernel]) -> Recipe[CaseSettings]:
    def run(settings: CaseSettings, inputs: Mapping[str, bytes]) -> Iterator[Step]:
        for case, kernel in kernels.items():
            outputs, gradients = kernel(Samples(settings.seed, case))
            yield Step(name=case, outputs=outputs, gradients=gradients)

    return Recipe(name, 1, CaseSettings, run, lambda settings: len(kernels))


RECIPES = (
    _recipe("foreign-softmax", dict(_softmax_kernels())),
    _recipe("foreign-llama", dict(_llama_kernels())),
)
BUNDLED = tuple(Bundled(recipe.name, "small", recipe, CaseSettings()) for recipe in RECIPES)
