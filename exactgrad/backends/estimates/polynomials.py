"""Short polynomials from long series, by Chebyshev economisation in integers.

A series is a list of coefficients, lowest power first, in fixed point with `PLACES` bits. That is
so many that its own rounding does not count beside float64's.
"""

from collections.abc import Sequence
from fractions import Fraction

from exactgrad.backends.arrays import nearest_float
from exactgrad.backends.formula import Operand, Scalar
from exactgrad.backends.program import mul_add

PLACES = 256
ONE = 1 << PLACES

Polynomial = tuple[float, ...]


def economised(
    series: Sequence[int], low: Fraction, high: Fraction, tolerance: Fraction
) -> Polynomial:
    """A polynomial within `tolerance` of the series on [low, high], before it is rounded.

    Each step cancels the top term with a multiple of the interval's monic Chebyshev polynomial,
    which for degree n never exceeds 2 · ((high − low) / 4)ⁿ there.
    """
    terms, budget = list(series), tolerance * ONE
    for chebyshev in reversed(_monic_chebyshev(len(terms) - 1, low, high)):
        top = terms[-1]
        budget -= 2 * abs(top) * ((high - low) / 4) ** (len(terms) - 1)
        if budget < 0:
            break
        terms = [term - (top * c >> PLACES) for term, c in zip(terms[:-1], chebyshev, strict=False)]
    return tuple(nearest_float(Fraction(term, ONE)) for term in terms)


def _monic_chebyshev(degree: int, low: Fraction, high: Fraction) -> list[list[int]]:
    """Those of degree 1 to `degree`, by their three-term recurrence."""
    centre = int((low + high) / 2 * ONE)
    damping = int(((high - low) / 4) ** 2 * ONE)
    family = [[2 * ONE], [-centre, ONE]]
    while len(family) <= degree:
        before, last = family[-2:]
        columns = zip([0, *last], [*last, 0], [*before, 0, 0], strict=True)
        family.append([a - ((centre * b + damping * c) >> PLACES) for a, b, c in columns])
    return family[1:]


def shifted_by_one(series: Sequence[int]) -> list[int]:
    """The series of f(v + 1), from that of f(v)."""
    terms = list(series)
    for done in range(len(terms)):
        for n in reversed(range(done, len(terms) - 1)):
            terms[n] += terms[n + 1]
    return terms


def horner(polynomial: Polynomial, v: Scalar) -> Scalar:
    total: Operand = polynomial[-1]
    for coefficient in reversed(polynomial[:-1]):
        total = mul_add(v, total, coefficient)
    assert isinstance(total, Scalar), "a constant is no polynomial"
    return total
