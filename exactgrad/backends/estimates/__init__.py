"""The fast backends' elementary functions: a float64 estimate, then a rounding test.

Each estimate is branch-free and comes with a bound on its relative error. Where the whole error
interval rounds to one binary32 number, that is the correctly rounded result. Where it does not,
the element is marked as doubtful and the reference computes it.

The error arguments count in u = 2⁻⁵³, the relative error of one float64 operation. They take
`mul_add` as two roundings, so they hold if it is fused, and each leaves room for the 2⁻¹¹ u that
x87's double rounding adds. Horner's rule, with the rounding of the coefficients, is off by at
most Σ (2n + 2) · |cₙ vⁿ| · u.
"""

from collections.abc import Callable

from exactgrad.backends.estimates.error_function import erf
from exactgrad.backends.estimates.exponential import exp, tanh
from exactgrad.backends.estimates.logarithm import log
from exactgrad.backends.estimates.power import power
from exactgrad.backends.estimates.rounding import fma
from exactgrad.backends.estimates.trigonometric import cos, sin
from exactgrad.backends.formula import Scalar

EXPANSIONS: dict[str, Callable[..., Scalar]] = {
    "exp": exp,
    "log": log,
    "sin": sin,
    "cos": cos,
    "tanh": tanh,
    "erf": erf,
    "pow": power,
    "fma": fma,
}
