"""True, or the same bits? Two formulas may be equal over the reals and still round differently."""

from __future__ import annotations

import operator
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, product
from math import inf, isfinite, nan, prod
from random import Random
from typing import Any, NamedTuple, TypeAlias

from exactgrad import softfloat as sf
from exactgrad.backends.arrays import Array, Shape
from exactgrad.backends.precise import MAX_WORK, PreciseKernels
from exactgrad.backends.precise.arrays import Journal, Reals
from exactgrad.backends.precise.reals import PRECISION, TWO, Real, from_number, mp
from exactgrad.backends.selection import current_backend
from exactgrad.errors import ArgumentError, ShapeError
from exactgrad.io.text import counted
from exactgrad.ops import from_bits
from exactgrad.shapes import ShapeLike, checked_shape, whole_number
from exactgrad.tape import Node, Observer, gradients_of, observe
from exactgrad.teach.accuracy import (
    SIDES,
    Accuracy,
    AccuracyTally,
    accuracy_lines,
    inputs_text,
    more_accurate,
)
from exactgrad.teach.expressions import Expression
from exactgrad.teach.user_functions import (
    MAX_ELEMENTS,
    MAX_REACH,
    as_leaves,
    in_binary32,
    one_tensor,
    parameter_names,
    precisely,
)
from exactgrad.tensors import Tensor, array_of, node_of, wrap

MAX_TRIALS = 1_000_000
MAX_NUMBERS = 5_000_000
_DIGITS = 17


Side: TypeAlias = str | Callable[..., Any]
# A gap above the first is a difference, and one below the second is high precision's own rounding.
_SIGNAL, _NOISE = TWO**-400, TWO**-800
# How far from its ideal a constant may be: a Python float, and digits such as those of pi.
_BINARY64_ROUNDING, _DIGITS_ROUNDING = TWO**-50, TWO**-160

# The bits of every element of every input, end to end.
Sample: TypeAlias = tuple[int, ...]
Interval: TypeAlias = tuple[float, float]
_TENTHS = [n / 10 for n in range(1, 10)]
_SIMPLE = [sf.from_number(x) for x in (1, 2, 3, 0, -1, 4, 5, 6, 7, 8, 9, 10, -2, -3, *_TENTHS)]
_SIZES = (0.0, 1, 100, 1e10, 1e-10, 3.4028235e38, 1e-45, inf)
_EDGES = [sf.from_number(x) for x in (*(sign * x for x in _SIZES for sign in (1, -1)), nan)]
_MAX_EDGE_CASES = 300
_SIMPLE_TRIES = 400
_MAX_SHRUNK_ELEMENTS = 32
_REDUCTIONS = {"sum", "mean", "max", "min", "var", "std", "norm", "logsumexp", "mse"}
_SIGNS = {
    ">": operator.gt,
    "<": operator.lt,
    ">=": operator.ge,
    "<=": operator.le,
    "!=": operator.ne,
}


@dataclass(frozen=True)
class Counterexample:
    inputs: dict[str, Tensor]
    element: int | None  # of the result in row-major order, if it has several
    bits: tuple[int, int]
    reals: tuple[str, str]  # as decimals, since a double may not distinguish them

    def lines(self) -> list[str]:
        typed = inputs_text(self.inputs)
        place = "" if self.element is None else f" (element {self.element} of the result)"
        sides = zip(SIDES, self.bits, self.reals, strict=True)
        return [
            (f"for example at {typed}" if typed else "there are no inputs") + place,
            *(
                f"  {side:6}{sf.to_decimal(bits):15} {bits:08X}   over the reals {real}"
                for side, bits, real in sides
            ),
        ]


@dataclass(frozen=True, repr=False)
class Comparison:
    """What sampling found. It is true if the formulas are equal and have the same bits."""

    equal: (
        bool | None
    )  # over the reals; None if no input was in both domains, or most are unresolved
    one_sided: int  # inputs at which just one formula is defined
    trials: int
    different: int  # of the trials, in some bit
    median_ulp: int | None  # among those, where both results are finite
    max_ulp: int | None
    edge_cases: int
    different_edge_cases: int
    counterexample: Counterexample | None
    unresolved: int = 0  # of the trials: a difference could hide below the precision
    domain: str | None = None  # where both sides are defined, if one is defined elsewhere too
    accuracy: tuple[Accuracy, Accuracy] | None = None  # if they are equal, and one is ever closer
    vacuous: str | None = None  # why the sides would agree here even if they were unequal
    note: str | None = None

    @property
    def more_accurate(self) -> str | None:
        """`left`, `right`, or None for neither."""
        return more_accurate(*self.accuracy) if self.accuracy else None

    @property
    def same_bits(self) -> bool:
        return not (self.different or self.different_edge_cases)

    def __bool__(self) -> bool:
        return bool(self.equal) and self.same_bits and not self.one_sided

    def __repr__(self) -> str:
        joint = "and" if bool(self.equal) == self.same_bits else "but"
        bits = "the SAME BITS" if self.same_bits else "NOT the same bits"
        lines = [f"{self._truth()}, {joint} {bits}"]
        if self.unresolved and self.equal is not False:
            lines.append(
                f"at {self.unresolved:,} random inputs a difference could hide below "
                f"{PRECISION:,} bits; try a range nearer to 1"
            )
        lines += filter(None, (self.vacuous, self.note))
        if self.one_sided:
            lines.append(f"at {self.one_sided:,} inputs just one side is defined over the reals")
        share = f"{self.different / self.trials:.1%}"
        lines.append(
            f"the bits differ at {self.different:,} of {self.trials:,} random inputs ({share})"
        )
        if self.max_ulp is not None:
            typical = counted(self.median_ulp or 0, "step")
            lines[-1] += f", typically by {typical} and at most by {self.max_ulp:,}"
        if self.edge_cases:
            counts = f"{self.different_edge_cases:,} of {self.edge_cases:,}"
            lines.append(f"and at {counts} edge cases, such as zeros, infinities and huge numbers")
        if self.accuracy:
            lines += accuracy_lines(*self.accuracy)
        if self.counterexample is not None:
            lines += self.counterexample.lines()
        return "\n  ".join(lines)

    def _truth(self) -> str:
        if self.equal is None:
            is_defined = self.unresolved or self.vacuous
            return f"{'CANNOT TELL' if is_defined else 'UNDEFINED'} over the reals"
        if not self.equal:
            return "NOT TRUE over the reals"
        if self.domain:
            return f"EQUAL over the reals only where {self.domain}"
        return "TRUE over the reals" + " where the precision can tell" * bool(self.unresolved)


def compare(
    left: Side,
    right: Side,
    *,
    shapes: Mapping[str, ShapeLike] | None = None,
    within: Interval | None = None,
    gradient: bool = False,
    trials: int = 1000,
    seed: int = 0,
    progress: Callable[[int], None] | None = None,
) -> Comparison:
    """Try two functions of tensors, or two formulas as text, on random inputs and edge cases.

    An input is one number unless `shapes` has its name. `within=(low, high)` bounds all inputs.
    With `gradient`, the tape's gradients of the summed results are compared instead.
    """
    pair, trials = _Pair((left, right), shapes or {}, gradient), whole_number(trials, "trials", 1)
    _check_limits(pair, trials, within)
    random = Random(whole_number(seed, "the seed"))
    samples = _random_samples(pair.size, trials if pair.size else 1, random, within)
    edges = _edge_samples(pair.size, random, within) if pair.size else []
    by_truth: defaultdict[str, list[Sample]] = defaultdict(list)
    truths: Counter[str] = Counter()  # of the random inputs
    differing, distances, tally = [], [], AccuracyTally()
    different = 0
    for number, sample in enumerate([*samples, *edges]):
        bits, (truth, reals) = pair.bits(sample), pair.truth(sample)
        if pair.work * len(samples) > MAX_WORK:
            raise ArgumentError(f"past the limit of {MAX_WORK:,} operations: ask for fewer trials")
        unlike = [(a, b) for a, b in bits if a != b]
        by_truth[truth].append(sample)
        differing += [sample] * bool(unlike)
        if number < len(samples):
            truths[truth] += 1
            different += bool(unlike)
            if finite := [sf.ulp_distance(a, b) for a, b in unlike if _are_finite(a, b)]:
                distances.append(max(finite))
            if truth == "equal":
                tally.add(pair.inputs(sample), bits, reals)
            if progress is not None:
                progress(number + 1)
    untrue, one_sided = by_truth["unequal"], by_truth["one-sided"]
    is_seen = by_truth["equal"] and truths["equal"] >= truths["unresolved"]
    vacuous = pair.why_vacuous(by_truth["equal"], bool(shapes)) if is_seen and not untrue else None
    equal = False if untrue else True if is_seen and not vacuous else None
    return Comparison(
        equal=equal,
        one_sided=len(one_sided),
        trials=len(samples),
        different=different,
        median_ulp=sorted(distances)[len(distances) // 2] if distances else None,
        max_ulp=max(distances, default=None),
        edge_cases=len(edges),
        different_edge_cases=len(differing) - different,
        counterexample=_counterexample(pair, untrue, differing, within),
        unresolved=truths["unresolved"],
        domain=_domain(pair, by_truth["equal"], one_sided) if equal and one_sided else None,
        accuracy=tally.result() if equal else None,
        vacuous=vacuous,
        note="e is an input here: for the constant, write exp(1)"
        if untrue and "e" in pair.shapes
        else None,
    )


def comparison_report(found: Comparison) -> dict[str, Any]:
    """For JSON. The status is `undefined` if the bits agree but equality could not be judged."""

    def listed(inputs: Mapping[str, Tensor]) -> dict[str, Any]:
        return {name: x.tolist() for name, x in inputs.items()}

    is_undefined = found.same_bits and found.equal is None
    status = "same" if found else "undefined" if is_undefined else "different"
    report = {"status": status, **vars(found), "same_bits": found.same_bits}
    if example := found.counterexample:
        report["counterexample"] = vars(example) | {
            "inputs": listed(example.inputs),
            "bits": [f"{bits:08X}" for bits in example.bits],
        }
    if found.accuracy:
        report["accuracy"] = {
            name: side._asdict() | {"max_error_at": listed(side.max_error_at)}
            for name, side in zip(SIDES, found.accuracy, strict=True)
        }
    return report | {"more_accurate": found.more_accurate}


class _Pair:
    """Two formulas over the same inputs, evaluated in binary32 and over the reals."""

    def __init__(
        self, sides: Sequence[Side], shapes: Mapping[str, ShapeLike], gradient: bool
    ) -> None:
        self._sides = [Expression(side) if isinstance(side, str) else side for side in sides]
        self._gradient = gradient
        functions = [side for side in self._sides if not isinstance(side, Expression)]
        typed = {n for side in self._sides if isinstance(side, Expression) for n in side.names}
        names = (parameter_names(functions[0]) if functions else []) or sorted(typed or shapes)
        for function in functions:
            parameter_names(function, len(names))
        if unknown := sorted({*typed, *shapes} - {*names}):
            raise ArgumentError(f"{unknown[0]!r} is not one of the inputs: {', '.join(names)}")
        self.shapes: dict[str, Shape] = {n: checked_shape(shapes.get(n, ())) for n in names}
        self.size = sum(map(prod, self.shapes.values()))
        if gradient and not self.size:
            raise ArgumentError("a gradient needs an input, and these formulas have none")
        expressions = [side for side in self._sides if isinstance(side, Expression)]
        self._typed = {from_number(n) for side in expressions for n in side.numbers}  # and so exact
        self.work = 0  # of the last evaluation at high precision

    def inputs(self, sample: Sample) -> dict[str, Tensor]:
        ends = accumulate(map(prod, self.shapes.values()))
        flat = from_bits(list(sample))._array
        return {
            name: wrap(flat[end - prod(shape) : end].reshape(shape))
            for (name, shape), end in zip(self.shapes.items(), ends, strict=True)
        }

    def _evaluate(self, sample: Sample) -> list[Tensor]:
        results = [self._one(side, self.inputs(sample)) for side in self._sides]
        if results[0].squeeze().shape != results[1].squeeze().shape:
            raise ShapeError(f"the results have shapes {results[0].shape} and {results[1].shape}")
        return results

    def _one(self, side: Callable[..., Any], inputs: dict[str, Tensor]) -> Tensor:
        if not self._gradient:
            return one_tensor(_called(side, inputs))
        be, tensors = current_backend(), list(inputs.values())
        with as_leaves(tensors, [array_of(x, be) for x in tensors]) as leaves:
            y = one_tensor(_called(side, inputs))
            gradients = gradients_of(
                node_of(y), be.broadcast_to(be.constant(1), y.shape), leaves, be
            )
        return one_tensor([wrap(gradient) for gradient in gradients])

    def bits(self, sample: Sample) -> list[tuple[int, int]]:
        """Each element of the result, from either side."""
        left, right = in_binary32(lambda: [y.bits().ravel() for y in self._evaluate(sample)])
        return list(zip(left.tolist(), right.tolist(), strict=True))

    def why_vacuous(self, agreeing: Sequence[Sample], has_shapes: bool) -> str | None:
        inputs, reductions = self.inputs(agreeing[0]), _Reductions()

        def sizes() -> list[int]:
            with observe(reductions):
                return [one_tensor(_called(side, inputs)).numel() for side in self._sides]

        is_summed = max(in_binary32(sizes)) > 1 and self._gradient
        if reductions.of_one_number and inputs and not has_shapes:
            return "a sum of one term shows nothing: give the inputs shapes, as in --shape x=3"
        gradients = (a for sample in agreeing for a, _ in self.reals(sample)[0])
        if is_summed and all(abs(a) < _SIGNAL for a in gradients):
            return "the results' sums are constant, so both gradients are 0: multiply by weights g"
        return None

    def reals(
        self, sample: Sample, nudged: Mapping[Real, Real] | None = None
    ) -> tuple[list[tuple[Real, Real]], _Sounding]:
        kernels = _Sounding(nudged)

        def run() -> list[Any]:
            return [array_of(y, current_backend()).values.flat for y in self._evaluate(sample)]

        values = list(zip(*precisely(kernels, run, exact_numbers=True), strict=True))
        self.work = kernels.journal.work
        return values, kernels

    def truth(self, sample: Sample) -> tuple[str, list[tuple[Real, Real]]]:
        """The verdict at one input, and the values over the reals.

        It is `equal`, `unequal`, `unresolved` if the precision cannot tell, `one-sided` if just
        one side is defined, or `undefined`.
        """
        if not _are_finite(*sample):
            return "undefined", []
        if not all(map(_is_moderate, sample)):
            return "unresolved", []
        values, run = self.reals(sample)
        if run.journal.reach > MAX_REACH:
            return "unresolved", values
        gap = self._gap(sample, values, run.journal)
        if gap is not None and gap > _SIGNAL:
            return "unequal", values
        if run.depth > MAX_REACH or (gap is not None and gap > _NOISE):
            return "unresolved", values
        if any(mp.isfinite(a) != mp.isfinite(b) for a, b in values):
            return "one-sided", values
        return "undefined" if gap is None else "equal", values

    def _gap(self, sample: Sample, values: list[tuple[Real, Real]], journal: Journal) -> Real:
        """The largest that no rounded constant explains, beside the values and 1; None if none."""
        defined = {i: a - b for i, (a, b) in enumerate(values) if mp.isfinite(a - b)}
        left = {i: abs(gap) for i, gap in defined.items()}

        def largest() -> Real:
            return max((gap / (1 + abs(values[i][0])) for i, gap in left.items()), default=None)

        for c, kind in journal.constants.items():
            # Python has rounded a function's 1 / 3 or math.pi before any backend sees it.
            rounding = _BINARY64_ROUNDING if issubclass(kind, float) else _DIGITS_ROUNDING
            if defined and c not in self._typed and largest() > _NOISE:
                moved, _ = self.reals(sample, {c: c * (1 + rounding)})
                for i, gap in defined.items():
                    left[i] -= abs(moved[i][0] - moved[i][1] - gap)
        return largest()


def _called(side: Callable[..., Any], inputs: dict[str, Tensor]) -> Any:
    return side(inputs) if isinstance(side, Expression) else side(*inputs.values())


class _Reductions(Observer):
    of_one_number = False

    def forward(self, op: str, operands: Sequence[Array], value: Array, node: Node | None) -> None:
        self.of_one_number |= op in _REDUCTIONS and all(x.ndim == 0 for x in operands)


# Each of these comes within about exp(−decay) of 0 or ±1, and is at last taken to be there.
_DECAYS: dict[str, Callable[[Real], Real]] = {
    "exp": abs,
    "tanh": lambda x: 2 * abs(x),
    "erf": lambda x: x * x,
}


class _Sounding(PreciseKernels):
    """Notes how many bits below 1 a run has gone, where a sum may lose a term without a trace."""

    depth: Real = 0

    def real(self, number: Any) -> Real:
        x = super().real(number)
        self._note_size(x)
        if not x and isinstance(number, str) and re.match(r"[-+0.]*[1-9]", number):
            self.depth = mp.inf  # too small even to be read
        return x

    def computed(self, op: str, operands: Sequence[Any], result: Reals) -> None:
        if op in ("mul", "div", "pow"):
            for x in result.flat:
                self._note_size(x)
        if op in _DECAYS:
            for x in filter(mp.isfinite, operands[0].flat):
                self.depth = max(self.depth, _DECAYS[op](x) / mp.ln2)

    def _note_size(self, x: Real) -> None:
        if x and mp.isfinite(x):
            self.depth = max(self.depth, abs(mp.mag(x)))


def _check_limits(pair: _Pair, trials: int, within: Interval | None) -> None:
    if pair.size > MAX_ELEMENTS:
        raise ArgumentError(f"{pair.size:,} input elements are past the limit of {MAX_ELEMENTS:,}")
    if trials > (most := min(MAX_TRIALS, MAX_NUMBERS // max(pair.size, 1))):
        raise ArgumentError(f"{trials:,} trials are past the limit of {most:,}")
    if within is not None and not (len(within) == 2 and -3.5e38 < within[0] <= within[1] < 3.5e38):
        raise ArgumentError(f"a range is two finite binary32 numbers, low then high, not {within}")


def _are_finite(*patterns: int) -> bool:
    return all(isfinite(sf.to_float(bits)) for bits in patterns)


def _domain(pair: _Pair, both: list[Sample], one_sided: list[Sample]) -> str:
    """By the inputs' signs, if those explain all that was seen."""
    conditions, unexplained, end = [], one_sided, 0

    def meets(sample: Sample, part: slice, sign: str) -> bool:
        return all(_SIGNS[sign](sf.to_float(x), 0) for x in sample[part])

    for name, shape in pair.shapes.items():
        part = slice(end, end := end + prod(shape))
        sign = next((sign for sign in _SIGNS if all(meets(x, part, sign) for x in both)), None)
        if sign and not all(meets(x, part, sign) for x in one_sided):
            conditions.append(f"{name} {sign} 0")
            unexplained = [x for x in unexplained if meets(x, part, sign)]
    if not unexplained:
        return " and ".join(conditions)
    return f"both sides are defined (not at {inputs_text(pair.inputs(unexplained[0]))})"


def _decimals(a: Real, b: Real, are_unequal: bool) -> tuple[str, str]:
    """With more digits if it takes more to show that they differ."""
    digits = _DIGITS
    if are_unequal and mp.isfinite(a - b):
        digits = max(digits, int(mp.log10(max(abs(a), abs(b)) / abs(a - b))) + 3)
    left, right = (mp.nstr(x, digits).removesuffix(".0").removeprefix("+") for x in (a, b))
    return left, right


def _counterexample(
    pair: _Pair, untrue: list[Sample], differing: list[Sample], within: Interval | None
) -> Counterexample | None:
    def is_untrue(sample: Sample) -> bool:
        return pair.truth(sample)[0] == "unequal"

    def differs(sample: Sample) -> bool:
        return any(a != b for a, b in pair.bits(sample))

    def differs_plainly(sample: Sample) -> bool:
        return any(_are_finite(*two) and sf.ulp_distance(*two) for two in pair.bits(sample))

    for fails, known in ((is_untrue, untrue), (differs_plainly, differing), (differs, differing)):
        if (found := next(filter(fails, known), None)) is not None:
            sample = _simplest(found, fails, within)
            bits, (reals, _) = pair.bits(sample), pair.reals(sample)
            gaps = [abs(a - b) if untrue and a == a and b == b else 0 for a, b in reals]
            i = max(range(len(bits)), key=lambda i: (gaps[i], bits[i][0] != bits[i][1]))
            exact = _decimals(*reals[i], are_unequal=bool(gaps[i]))
            return Counterexample(pair.inputs(sample), i if bits[1:] else None, bits[i], exact)
    return None


def _is_moderate(bits: int) -> bool:
    """Powers of such numbers cancel within the precision."""
    return (size := abs(sf.to_float(bits))) == 0 or 2.0**-64 <= size <= 2.0**64


def _random_samples(size: int, count: int, random: Random, within: Interval | None) -> list[Sample]:
    """By default of either sign, with every binary32 size from 1/16 to 16 equally likely."""

    def draw() -> int:
        if within is not None:
            return sf.from_number(random.uniform(*within))
        return random.getrandbits(1) << 31 | 0x3D800000 + random.getrandbits(26)

    return [tuple(draw() for _ in range(size)) for _ in range(count)]


def _inside(patterns: list[int], within: Interval | None) -> list[int]:
    return [x for x in patterns if within is None or within[0] <= sf.to_float(x) <= within[1]]


def _edge_samples(size: int, random: Random, within: Interval | None) -> list[Sample]:
    edges = _inside(_EDGES, within)
    if len(edges) ** min(size, 9) <= _MAX_EDGE_CASES and size <= 9:
        return list(product(edges, repeat=size))
    mixed = [tuple(random.choices(edges, k=size)) for _ in range(_MAX_EDGE_CASES * bool(edges))]
    return [*((x,) * size for x in edges), *mixed][:_MAX_EDGE_CASES]


def _simplest(found: Sample, fails: Callable[[Sample], bool], within: Interval | None) -> Sample:
    """A sample that fails as `found` does, in as few digits as a short search finds."""
    if len(found) > _MAX_SHRUNK_ELEMENTS:
        return found
    random, simple = Random(0), _inside(_SIMPLE, within)
    for attempt in range(_SIMPLE_TRIES if simple else 0):
        sample = tuple(random.choices(simple[: 2 + attempt // 10], k=len(found)))
        if fails(sample):
            found = sample
            break
    for i in [*range(len(found))] * 2:
        candidates = ((*found[:i], x, *found[i + 1 :]) for x in _simpler(found[i], within))
        found = next(filter(fails, candidates), found)
    return found


def _simpler(x: int, within: Interval | None) -> Iterator[int]:
    shortened = [sf.parse(f"{sf.to_float(x):.{digits}e}") for digits in range(7)]
    for candidate in _inside([*_SIMPLE, *shortened], within):
        if candidate == x:
            return
        yield candidate


class Identity(NamedTuple):
    """One that is true, and that binary32 does not keep."""

    about: str
    left: str
    right: str
    shapes: tuple[tuple[str, int], ...] = ()
    gradient: bool = False


_FUSED, _COMPOSED = "cross_entropy(x, 0)", "-log(softmax(x)[0])"
EXAMPLES = {
    "silu": Identity(
        "Two forms of SiLU's derivative: the tape's, and a hand-written kernel's",
        "sigmoid(x) + x * (sigmoid(x) * (1 - sigmoid(x)))",
        "sigmoid(x) * (1 + x * (1 - sigmoid(x)))",
    ),
    "reciprocal": Identity(
        "Division against a product with the reciprocal", "a / b", "a * (1 / b)"
    ),
    "softmax-loss": Identity(
        "The fused loss against the logarithm of a softmax", _FUSED, _COMPOSED, (("x", 3),)
    ),
    "softmax-gradient": Identity(
        "Their gradients: p - target against the chain rule", _FUSED, _COMPOSED, (("x", 3),), True
    ),
    "associativity": Identity("The grouping of a sum", "(a + b) + c", "a + (b + c)"),
}
